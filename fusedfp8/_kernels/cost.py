"""Predicts a kernel's time, in microseconds."""

from .._base.blocks import BLOCK, ceil_div
from .config import Origin
from .problem import Problem
from .tiling import Tiling, live_experts


def predict(problem: Problem, m: int, tiling: Tiling) -> float:
    config = tiling.config
    area = config.tokens * config.features
    weight_size = problem.weight_dtype.itemsize if config.weight_origin is Origin.IN_STAGE else 1
    multiply = (
        area
        / 32
        / 1500
        * (1 + (32 + 16 * config.swapped) / config.part_width * 0.3)
        * (1 if config.multicast else 1.04)
    )
    receive = (config.tokens + config.features * weight_size) * BLOCK / 70e3
    cast = config.tokens / 16 / config.cast_warps * 0.8 if config.token_origin is Origin.IN_STAGE else 0
    block = max(multiply, receive, cast, 0.15, 0.8 * (config.weight_origin is Origin.IN_STAGE))
    finish = area / 32768 * (3 if config.swapped else 1)
    compute = tiling.waves * (ceil_div(problem.k_blocks, tiling.split) * block + finish)
    memory = live_experts(problem, m) * problem.n * problem.k * problem.weight_dtype.itemsize / 2.9e6 + finish
    start = 2 * (config.token_origin is Origin.SHARED_PASS) + (config.ctas_per_sm == 1) + 0.1 * tiling.split
    if config.weight_origin is Origin.SHARED_PASS:
        start += memory
    return start + float((compute**4 + memory**4) ** 0.25)
