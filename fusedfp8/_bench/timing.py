"""Side-by-side timing of whole pipelines: gaps between launches count, and no operand is left in L2."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from .._formats.blocks import ceil_div, round_up

Name = TypeVar("Name")
# Runs a pipeline once, on the set of operands with this index.
Contender = Callable[[int], object]

COLD_BYTES = 200_000_000  # four times an H100's L2
MAX_COPIES = 256


@dataclass(frozen=True)
class Method:
    """A sample is a short burst after a pause, at full clocks; or, sustained, it follows that long a run of the
    same work, so that the power limit bites."""

    rounds: int = 7
    sustain_ms: float = 0
    pause_ms: float = 15
    kernel_between: bool = False  # an ordinary kernel after each call, which dependent launch cannot overlap
    back_to_back: bool = False  # for a suite that would otherwise use `race_after_a_kernel`


class Row(NamedTuple):
    """What a suite measured for one token count and shape."""

    tokens: int
    shape: tuple[int, ...]
    microseconds: dict[str, float]
    ratios: dict[str, float]
    notes: Mapping[str, str] = {}


def copies_for(operand_bytes: int) -> int:
    """How many sets of operands a race must rotate through."""
    return min(MAX_COPIES, max(2, ceil_div(COLD_BYTES, operand_bytes)))


def race(contenders: Mapping[Name, Contender], copies: int, method: Method) -> dict[Name, float]:
    """Each contender's median microseconds per call, from interleaved replays of CUDA graphs."""
    calls = round_up(4 if copies < 4 else 24, copies)
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    flush, bystander = (torch.zeros(size, dtype=torch.uint8, device="cuda") for size in (COLD_BYTES, 1))
    graphs = {}
    for name, contender in contenders.items():
        contender(0)
        torch.cuda.synchronize()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graphs[name].capture_begin(pool)
            for index in range(calls):
                contender(index % copies)
                if method.kernel_between:
                    bystander.add_(1)
            graphs[name].capture_end()

    samples: dict[Name, list[float]] = {name: [] for name in graphs}
    for _ in range(method.rounds):
        for name, graph in graphs.items():
            replays = 1
            if method.sustain_ms:
                replays = max(1, int(method.sustain_ms / _milliseconds(graph, 1)))
                _milliseconds(graph, replays)
            else:
                # By reading, as a write would leave L2 full of lines for the contender to write back.
                flush.view(torch.int32).max()
                time.sleep(method.pause_ms / 1000)
            samples[name].append(_milliseconds(graph, replays) * 1000 / (calls * replays))
    return {name: statistics.median(values) for name, values in samples.items()}


def race_after_a_kernel(
    contenders: Mapping[Name, Contender], x: torch.Tensor, copies: int, method: Method
) -> dict[Name, float]:
    """As in a model: an ordinary kernel writes `x` just before each call. That kernel's own time is taken off."""
    source = x.clone()

    def after_writing(contender: Contender) -> Contender:
        return lambda index: (torch.neg(source, out=x), contender(index))

    runs: dict[Name | None, Contender] = {name: after_writing(each) for name, each in contenders.items()}
    times = race(runs | {None: after_writing(lambda _: None)}, copies, method)
    return {name: times[name] - times[None] for name in contenders}


def _milliseconds(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(1_000_000)  # the host queues the replay meanwhile
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def host_microseconds(
    functions: Mapping[Name, Callable[[], object]], rounds: int = 15, calls: int = 200
) -> dict[Name, float]:
    """Median time to queue one eager call. A round is too short to fill the GPU's queue."""
    samples: dict[Name, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            samples[name].append((time.perf_counter() - start) * 1e6 / calls)
    return {name: statistics.median(values) for name, values in samples.items()}
