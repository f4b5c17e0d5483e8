"""Predicts a chain's time, and picks its tiling, or separate launches. Units are those of `cost.py`."""

import functools
import itertools

from .._formats.blocks import ceil_div
from .card import Card
from .cast_apart import after_the_cast, can_cast_apart
from .chain import STAGE_BYTES, ChainTiling, chain_kernels, step_tilings
from .choice import cheapest
from .config import Source
from .cost import predict_cast_apart, predict_prologue
from .problem import Problem

CLUSTER_SIZES = 2, 3, 4, 6, 8

MEMORY_RATE = 3.05e6
SM_RATE = 60e3
START = 2.0
HAND_OVER = 3.0
MULTIPLY, MULTIPLY_TOKEN = 0.18, 0.0025
FINISH, FINISH_TOKEN, MEET = 0.4, 0.02, 0.3
CAST_LAP, CAST_BLOCK = 0.8, 0.002


def predict_chain(tiling: ChainTiling, m: int) -> float:
    """Two clocks run through the steps: when memory has brought a step's weights, and when its product is stored."""
    kernel, loaded, stored = tiling.kernel, 0.0, 0.0
    for problem, layout, step in zip(kernel.problems, kernel.layouts, tiling.steps):
        tile_stages = ceil_div(problem.k_blocks, step.split) * (1 + problem.gated)
        stages = step.waves * tile_stages
        is_handed_over = stored > 0 or step.config.token_source is Source.SHARED_PASS
        ready = stored + HAND_OVER * is_handed_over
        # The pipeline fills while the tokens are handed over.
        remaining = max(0, stages - layout.stages) / stages if is_handed_over else 1
        memory = problem.n * problem.k / MEMORY_RATE
        loaded = max(loaded + memory, ready + remaining * memory)

        finish = FINISH + MEET * (step.split > 1) + FINISH_TOKEN * (1 + problem.gated) * ceil_div(m, step.split)
        work = stages * (MULTIPLY + MULTIPLY_TOKEN * kernel.tile_m) + (step.waves - 1) * finish
        stored = max(loaded, ready + max(work, remaining * stages * STAGE_BYTES / SM_RATE)) + finish
    return START + stored


def predict_separate(problem: Problem, m: int, card: Card) -> float:
    tiling, time = cheapest(problem, m, card, False)
    time += predict_prologue(problem, m, tiling)
    if problem.has_prologue and can_cast_apart(problem):
        return min(time, predict_cast_apart(problem, m) + cheapest(after_the_cast(problem), m, card, False)[1])
    return time


@functools.lru_cache(4096)
def choose_chain(problems: tuple[Problem, ...], m: int, card: Card) -> ChainTiling | None:
    """None if separate launches are faster."""
    kernel = next((each for each in chain_kernels(problems) if m <= each.tile_m), None)
    if kernel is None:
        return None
    options = [
        ChainTiling(kernel, cluster, steps)
        for cluster in CLUSTER_SIZES
        for steps in itertools.product(*(step_tilings(kernel, index, cluster, card) for index in range(len(problems))))
    ]
    best = min(options, key=lambda each: predict_chain(each, m))
    return best if predict_chain(best, m) < sum(predict_separate(each, m, card) for each in problems) else None
