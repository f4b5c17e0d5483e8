"""Converted and compiled decoder blocks, beside a serving engine's. Weights are cold and activations hot, as in a
model: each block reads the output of the one before."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from .._convert.convert import convert
from .._formats.blocks import ceil_div
from . import baselines, engine
from .decoder import DecoderBlock, Shape
from .linear import random_bf16
from .timing import COLD_BYTES, Contender, Method, Row, race
from .warming import Job

STANDARD_BLOCKS = (
    Shape(4096, 4096, 1024, 14336),  # Llama-3 8B
    Shape(2560, 4096, 1024, 9728),  # Qwen3 4B
    Shape(8192, 1024, 128, 3584),  # one of Llama-3 70B's eight shards
)
STANDARD_TOKENS = (1, 16, 32, 64, 256, 512, 4096)
BLOCKS = 4  # in a row, in one graph: a chain reaches from one into the next
FORMS = ("unfused", "fused", "BF16")
MAX_GRAPHS = 256  # every shape and form is a graph of the same `forward`, of which Dynamo allows eight

Step = Callable[[Tensor], Tensor]


@functools.cache
def _float_models(shape: Shape) -> list[nn.Sequential]:
    copies = ceil_div(COLD_BYTES, BLOCKS * sum(n * k for n, k in shape.joined_weights))
    with torch.device("cuda"):
        models = [nn.Sequential(*(DecoderBlock(shape) for _ in range(BLOCKS))) for _ in range(copies)]
    return [model.bfloat16().eval().requires_grad_(False) for model in models]


def compiled(model: nn.Module, form: str) -> Step:
    if form == "fused":
        convert(model := copy.deepcopy(model), freeze=True)
    elif form == "unfused":
        convert(model := copy.deepcopy(model), freeze=True, fuse=False)
    # Only a dimension that is marked becomes dynamic, and not the widths when a second shape arrives.
    return torch.compile(model, fullgraph=True, dynamic=False)


@functools.cache
def _compiled_models(shape: Shape, form: str) -> list[Step]:
    return [compiled(model, form) for model in _float_models(shape)]


@functools.cache
def _engine_models(shape: Shape) -> list[list[engine.EngineBlock]]:
    return [[engine.EngineBlock(cast(DecoderBlock, block)) for block in model] for model in _float_models(shape)]


def _through_engine(blocks: Sequence[engine.EngineBlock], residual: Tensor, x: Tensor) -> Tensor:
    for block in blocks:
        x = block(x, residual)
    return x


def _races_the_engine(shape: Shape) -> bool:
    return baselines.deep_gemm() is not None and engine.accepts(shape)


def _random_tokens(m: int, shape: Shape) -> Tensor:
    x = random_bf16(1, m, shape.hidden)
    torch._dynamo.maybe_mark_dynamic(x, 1)  # so one graph serves every count above one
    return x


@torch.no_grad()
def _through(steps: Iterable[Step], x: Tensor) -> Tensor:
    with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
        for step in steps:
            x = step(x)
    return x


def _in_a_row(steps: Sequence[Step], x: Tensor) -> Contender:
    latest = [x]

    def run(index: int) -> None:
        # A graph starts from x, which outlives it. The output of a call before the capture would not.
        if torch.cuda.is_current_stream_capturing():
            latest.append(steps[index](latest.pop()))
        else:
            steps[index](x)

    return run


@torch.no_grad()
def against_engine(m: int, hidden: int, queries: int, keys: int, intermediate: int, method: Method) -> Row:
    shape = Shape(hidden, queries, keys, intermediate)
    x = _random_tokens(m, shape)
    steps = {form: _compiled_models(shape, form) for form in FORMS}
    outputs = {form: _through(models, x) for form, models in steps.items()}
    runs = {form: _in_a_row(models, x) for form, models in steps.items()}
    if _races_the_engine(shape):
        residual = torch.zeros_like(x[0])
        models: list[Step] = [functools.partial(_through_engine, each, residual) for each in _engine_models(shape)]
        outputs["engine"] = _through(models, x[0]) + residual
        runs["engine"] = _in_a_row(models, x[0])

    times = {name: time / BLOCKS for name, time in race(runs, len(_float_models(shape)), method).items()}
    ratios = {f"vs {name}": times[name] / times["fused"] for name in ("engine", "unfused", "BF16") if name in times}
    # Against what the blocks add to x, or the residual would hide an error.
    added = (outputs["BF16"].float() - x).norm()
    errors = {
        f"{name} error": f"{(outputs[name].float() - outputs['BF16']).norm() / added:.1%}"
        for name in ("fused", "engine")
        if name in outputs
    }
    return Row(m, shape, times, ratios, errors)


def _compile_form(shape: Shape, form: str, token_counts: Iterable[int]) -> None:
    for m in token_counts:
        _through(_compiled_models(shape, form), _random_tokens(m, shape))


def compile_jobs(cases: Iterable[tuple[int, ...]]) -> list[Job]:
    """The longest come first."""
    token_counts = defaultdict(list)
    for m, *sizes in cases:
        token_counts[Shape(*sizes)].append(m)
    forms = {
        form: [functools.partial(_compile_form, shape, form, counts) for shape, counts in token_counts.items()]
        for form in FORMS
    }
    gemms = [
        functools.partial(engine.compile_deep_gemm, n, k, counts)
        for shape, counts in token_counts.items()
        if _races_the_engine(shape)
        for n, k in shape.joined_weights
    ]
    return [*forms["unfused"], *forms["fused"], *gemms, *forms["BF16"]]
