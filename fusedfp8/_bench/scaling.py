"""How time and scratch memory grow with the token count."""

import torch

from .._functional.dense import linear, quantize_weight
from .._functional.experts import moe
from . import training
from .experts import TOP_K, random_routing
from .linear import random_bf16
from .timing import Contender, Method, Row, race

EXPERTS, COPIES = 16, 2


def _scratch_bytes(run: Contender) -> int:
    """All that a call allocates at its peak, with its results."""
    torch.cuda.reset_peak_memory_stats()
    run(0)
    memory = torch.cuda.memory_stats()
    return int(memory["requested_bytes.all.peak"] - memory["requested_bytes.all.current"])


def ten_times_the_tokens(m: int, n: int, k: int, method: Method) -> Row:
    weights = [random_bf16(n, k) for _ in range(COPIES)]
    frozen = [quantize_weight(each) for each in weights]
    gate_up, down = (quantize_weight(random_bf16(EXPERTS, *shape)) for shape in ((n // 4 * 2, k), (k, n // 4)))

    def calls(tokens: int) -> dict[str, Contender]:
        x, dy = [random_bf16(tokens, k) for _ in range(COPIES)], random_bf16(tokens, n)
        ids, scores = random_routing(tokens, EXPERTS, TOP_K, skewed=False)
        return {
            "frozen": lambda i: linear(x[i], frozen[i]),
            "training": lambda i: training.fused(x[i], weights[i], dy),
            "moe": lambda i: moe(x[i], gate_up, down, ids, scores),
        }

    few, many = calls(m), calls(10 * m)
    times = race(few | {f"{name}, 10 M": run for name, run in many.items()}, COPIES, method)
    ratios = {f"{name} time": times[f"{name}, 10 M"] / times[name] for name in few}
    ratios |= {f"{name} scratch": _scratch_bytes(many[name]) / _scratch_bytes(few[name]) for name in few}
    return Row(m, (n, k), times, ratios)
