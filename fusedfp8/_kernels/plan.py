"""The run-time half of a launch: the order of the tiles, and who casts what when."""

import math
from typing import NamedTuple

from .._base.blocks import BLOCK, ceil_div, round_up
from .config import MATH_WARPS, STRIP_ROWS, Origin, layout_of
from .counters import TOKEN_COUNTERS, WEIGHT_COUNTERS
from .problem import Problem
from .tiling import Tiling


class Pass(NamedTuple):
    """See `PassPlan` in `arguments.cuh`."""

    band_rows: int
    counter_shift: int = 0
    batch: int = 1
    first_help: int = 0
    later_help: int = 0
    prefetch: int = 0


class Plan(NamedTuple):
    tiling: Tiling
    token_pass: Pass
    weight_pass: Pass
    prefetch_blocks: int
    next_may_start: int
    early_stages: int
    weights_read_once: bool


def make_plan(problem: Problem, m: int, tiling: Tiling, *, limited: bool = False, band: int = 0) -> Plan:
    """`m` is the most rows there can be."""
    token_pass = _token_pass(problem, m, tiling, band or _band_height(problem, tiling))
    weight_pass = _weight_pass(problem, tiling, token_pass.band_rows // tiling.cluster_tokens)
    config = tiling.config
    stage_bytes = config.features * BLOCK * problem.weight_dtype.itemsize
    prefetch_blocks = ceil_div(config.ctas_per_sm * (32 << 10), stage_bytes)
    # A kernel that started early would take the SMs that a limit is meant to keep free.
    return Plan(
        tiling,
        token_pass,
        weight_pass,
        prefetch_blocks,
        0 if limited else config.ctas_per_sm,
        layout_of(problem, config).stages,
        tiling.down <= max(1, problem.experts),
    )


def _band_height(problem: Problem, tiling: Tiling) -> int:
    """In clusters' tiles. A wave that is about square reads the least memory."""
    square = math.sqrt(tiling.clusters * tiling.cluster_columns * (1 + problem.gated) / tiling.cluster_tokens)
    if tiling.across <= 2.5 * tiling.clusters / square:
        return max(1, round(tiling.clusters / tiling.across))
    return ceil_div(tiling.down, max(1, round(tiling.down / square)))


def _counter_shift(problem: Problem, bands: int, counters: int) -> int:
    """Neighbours along K share a counter if there are too few for one each."""
    shift = 0
    while bands * ceil_div(problem.k_blocks, 1 << shift) > counters:
        shift += 1
    return shift


def _token_pass(problem: Problem, m: int, tiling: Tiling, height: int) -> Pass:
    config = tiling.config
    most_down = ceil_div(m, tiling.cluster_tokens) + problem.experts
    height = max(min(tiling.down, height), ceil_div(most_down, TOKEN_COUNTERS))
    if problem.experts:
        m = tiling.down * tiling.cluster_tokens  # padding takes tickets too
    band_rows = round_up(height * tiling.cluster_tokens, STRIP_ROWS)  # a strip must not straddle two bands
    strips = ceil_div(m, STRIP_ROWS) * problem.k_blocks
    prefetch = min(strips, tiling.ctas * config.warps)
    if config.token_origin is not Origin.SHARED_PASS:
        return Pass(band_rows, prefetch=prefetch)

    # What the cast warps cannot finish while a wave multiplies falls to the math warps.
    rows_per_wave = tiling.cluster_tokens * tiling.clusters / tiling.across
    first_rows = min(m, max(band_rows, rows_per_wave))
    blocks = problem.k_blocks / tiling.split
    by_cast_warps = config.cast_warps * blocks * max(config.tokens * config.features / 32768 * 0.75, 0.2) / 1.3
    first_need, later_need = (
        rows / STRIP_ROWS * problem.k_blocks / tiling.ctas for rows in (first_rows, rows_per_wave)
    )
    first_help = max(first_need - by_cast_warps, min(MATH_WARPS, first_need - config.cast_warps + 1), 0)
    return Pass(
        band_rows,
        _counter_shift(problem, ceil_div(most_down, height), TOKEN_COUNTERS),
        batch=4 if strips > 32 * tiling.ctas else 2 if strips > 12 * tiling.ctas else 1,
        first_help=math.ceil(first_help),
        later_help=max(0, math.ceil(later_need - by_cast_warps)),
        prefetch=prefetch,
    )


def _weight_pass(problem: Problem, tiling: Tiling, band_height: int) -> Pass:
    config = tiling.config
    if config.weight_origin is not Origin.SHARED_PASS:
        return Pass(BLOCK)
    if problem.experts:
        return _stack_pass(problem, tiling)
    # A band is the first wave's columns. A tile must not straddle two, and a gated one has rows in both halves.
    rows = problem.n if problem.gated else ceil_div(tiling.clusters, band_height) * tiling.cluster_columns
    band_rows = round_up(max(rows, ceil_div(problem.n, WEIGHT_COUNTERS)), math.lcm(BLOCK, tiling.cluster_columns))
    blocks = ceil_div(min(band_rows, problem.n), BLOCK) * problem.k_blocks
    share = ceil_div(blocks, tiling.ctas)
    return Pass(
        band_rows,
        _counter_shift(problem, ceil_div(problem.n, band_rows), WEIGHT_COUNTERS),
        first_help=share,
        later_help=share,
    )


def _stack_pass(problem: Problem, tiling: Tiling) -> Pass:
    """A band is one expert's weight, or as few as there are counters for."""
    experts = ceil_div(problem.experts, WEIGHT_COUNTERS)
    band_rows = experts * round_up(problem.n, BLOCK)
    tile_blocks = tiling.config.features / BLOCK * problem.k_blocks / tiling.split
    later_help = math.ceil(tile_blocks * min(1, problem.experts / tiling.down))
    return Pass(
        band_rows,
        _counter_shift(problem, ceil_div(problem.experts, experts), WEIGHT_COUNTERS),
        first_help=max(later_help, ceil_div(band_rows // BLOCK * problem.k_blocks, tiling.ctas)),
        later_help=later_help,
    )
