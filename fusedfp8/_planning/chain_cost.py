"""Predicts a chain's time, and picks its tiling, or separate launches. Units are those of `cost.py`."""

import functools
import itertools

from .._formats.blocks import ceil_div
from .card import Card
from .cast_apart import may_cast_apart, predict_apart, predict_together
from .chain import STAGE_BYTES, ChainTiling, chain_kernels, step_tilings
from .cost import slowest
from .problem import Problem

CLUSTER_SIZES = 2, 3, 4, 6, 8  # never 1: see `run_chain`

MEMORY_RATE = 3.14e6
SM_RATE = 72e3  # into one SM
SHARPNESS = 4.65  # see `slowest`
START = 3.04
HAND_OVER = 0.624
FILLED = 0.356  # the share of the pipeline that a hand-over leaves full
MULTIPLY, MULTIPLY_TOKEN = 0.152, 0.0027  # a stage, and more for each token of the tile
OVERLAP = 1.5  # of two separate launches, beyond what `predict` knows
# The end of a tile.
FINISH = 1.5
FINISH_TOKEN = 0.0148  # for each that a CTA stores
MEET = 0.16  # if K is split
SEND_TOKEN = 0.0251  # more, for each token and half


def predict_chain(tiling: ChainTiling, m: int) -> float:
    """Two clocks run through the steps: when memory has brought a step's weights, and when its product is stored."""
    kernel, loaded, stored = tiling.kernel, 0.0, 0.0
    for problem, layout, step in zip(kernel.problems, kernel.layouts, tiling.steps):
        ready, halves = stored + HAND_OVER, 1 + problem.gated
        stages = step.waves * halves * ceil_div(problem.k_blocks, step.split)
        late_stages = max(0, stages - FILLED * layout.stages)
        memory = problem.n * problem.k / MEMORY_RATE
        loaded = max(loaded + memory, ready + memory * late_stages / stages)

        finish = FINISH + FINISH_TOKEN * ceil_div(m, step.split) + (MEET + SEND_TOKEN * m * halves) * (step.split > 1)
        work = stages * (MULTIPLY + MULTIPLY_TOKEN * kernel.tile_m) + (step.waves - 1) * finish
        stored = ready + slowest(SHARPNESS, work, loaded - ready, late_stages * STAGE_BYTES / SM_RATE) + finish
    return START + stored


def predict_separate(problem: Problem, m: int, card: Card) -> float:
    together = predict_together(problem, m, card)
    return min(together, predict_apart(problem, m, card)) if may_cast_apart(problem, in_fused_model=True) else together


@functools.lru_cache(4096)
def choose_chain(problems: tuple[Problem, ...], m: int, card: Card) -> ChainTiling | None:
    """None if separate launches are faster."""
    kernel = next((each for each in chain_kernels(problems) if m <= each.tile_m), None)
    if kernel is None:
        return None
    options = [
        ChainTiling(kernel, cluster, steps)
        for cluster in filter(card.holds, CLUSTER_SIZES)
        for steps in itertools.product(*(step_tilings(kernel, index, cluster, card) for index in range(len(problems))))
    ]
    best = min(options, key=lambda each: predict_chain(each, m), default=None)
    separate = sum(predict_separate(each, m, card) for each in problems) - OVERLAP * (len(problems) - 1)
    return best if best and predict_chain(best, m) < separate else None
