"""The run-time half of a launch: the order of the tiles, and who casts what when."""

import enum
import math
from typing import NamedTuple

from .._base.blocks import BLOCK, ceil_div, round_up
from .._base.recipe import has_whole_rows
from .config import MATH_WARPS, SLICE_COLUMNS, STRIP_ROWS, Origin, unit_rows
from .counters import TOKEN_COUNTERS, WEIGHT_COUNTERS
from .problem import Problem
from .tiling import Tiling

PREFETCH_BYTES = 32 << 10  # of weights, that a CTA asks into L2 while the previous kernel ends
# Microseconds, beside wgmma: a cast warp's strip; a block of K, for each element of a tile and at the least.
STRIP_TIME, BLOCK_TIME_PER_ELEMENT, LEAST_BLOCK_TIME = 2.3, 0.75 / (128 * 256), 0.2
LARGE_WEIGHT = 1 << 24  # elements
KEEPING_COLUMNS = 1.15  # what it multiplies a strip's time by


class NextKernel(enum.IntEnum):
    """See `arguments.cuh`."""

    AT_END = 0
    AT_START = 1
    AFTER_LOADS = 2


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
    rows_to_cast: int
    token_pass: Pass
    weight_pass: Pass
    prefetch_blocks: int
    next_may_start: NextKernel
    weights_read_once: bool


def make_plan(problem: Problem, m: int, tiling: Tiling, *, limited: bool = False, keeps_columns: bool = False) -> Plan:
    """`m` is the most rows there can be."""
    if keeps_columns:
        m = round_up(m, BLOCK)  # a slice goes with a strip, so it takes the strips of whole blocks
    token_pass = _token_pass(problem, m, tiling, _band_height(problem, tiling), keeps_columns)
    weight_pass = _weight_pass(problem, tiling)
    config = tiling.config
    stage_bytes = config.features * BLOCK * problem.weight_dtype.itemsize
    next_may_start = NextKernel.AT_START if config.ctas_per_sm == 1 else NextKernel.AFTER_LOADS
    return Plan(
        tiling,
        m,
        token_pass,
        weight_pass,
        prefetch_blocks=ceil_div(config.ctas_per_sm * PREFETCH_BYTES, stage_bytes),
        # A kernel that started early would take the SMs that a limit is meant to keep free.
        next_may_start=NextKernel.AT_END if limited else next_may_start,
        weights_read_once=tiling.down <= max(1, problem.experts),
    )


def _strips_in_a_unit(problem: Problem) -> float:
    """The work of one ticket for tokens."""
    if has_whole_rows(problem.recipe):
        return 2 * round_up(problem.k_blocks, 4) / STRIP_ROWS
    return SLICE_COLUMNS / STRIP_ROWS if problem.transposes_tokens else problem.recipe.block_k / BLOCK


def _casts_weights_first(problem: Problem, tiling: Tiling) -> bool:
    return tiling.config.weight_origin is Origin.SHARED_PASS and not problem.experts


def _band_height(problem: Problem, tiling: Tiling) -> int:
    """In clusters' tiles. A wave that is about square reads the least memory."""
    square = math.sqrt(tiling.clusters * tiling.cluster_columns * (1 + problem.gated) / tiling.cluster_tokens)
    if _casts_weights_first(problem, tiling):
        square /= 2  # then the first band of tokens is ready by the time they are
    if tiling.across <= 1.5 * tiling.clusters / square:
        # Rounded up, or the first wave would reach into the second band, which is cast after the whole of the first.
        height = ceil_div(tiling.clusters, tiling.across)
    else:
        height = ceil_div(tiling.down, max(1, round(tiling.down / square)))
    # Experts share no weights, so a band spans several only if all their tiles start at once.
    return min(height, ceil_div(tiling.down, problem.experts)) if problem.experts and tiling.waves > 1 else height


def _counter_shift(problem: Problem, bands: int, counters: int) -> int:
    """Neighbours along K share a counter if there are too few for one each."""
    shift = 0
    while bands * ceil_div(problem.k_scales, 1 << shift) > counters:
        shift += 1
    return shift


def _token_pass(problem: Problem, m: int, tiling: Tiling, height: int, keeps_columns: bool) -> Pass:
    config = tiling.config
    most_down = ceil_div(m, tiling.cluster_tokens) + problem.experts
    height = max(min(tiling.down, height), ceil_div(most_down, TOKEN_COUNTERS))
    if problem.experts:
        m = tiling.down * tiling.cluster_tokens  # padding takes tickets too
    each, strips_each = unit_rows(problem, 1), _strips_in_a_unit(problem) * (KEEPING_COLUMNS if keeps_columns else 1)
    # Neither a tile nor a unit may straddle two bands.
    band_rows = round_up(height * tiling.cluster_tokens, math.lcm(STRIP_ROWS, each, tiling.cluster_tokens))
    units = ceil_div(m, each) * problem.k_scales
    prefetch = min(units, tiling.ctas * config.warps)
    if config.token_origin is not Origin.SHARED_PASS:
        return Pass(band_rows, prefetch=prefetch)

    # What the cast warps cannot finish while a wave multiplies falls to the math warps.
    rows_per_wave = tiling.cluster_tokens * tiling.clusters / tiling.across
    first_rows = min(m, max(band_rows, rows_per_wave))
    blocks = problem.k_blocks / tiling.split
    block_time = max(config.tokens * config.features * BLOCK_TIME_PER_ELEMENT, LEAST_BLOCK_TIME)
    by_cast_warps = config.cast_warps * blocks * block_time / STRIP_TIME / strips_each
    first_need, later_need = (rows / each * problem.k_scales / tiling.ctas for rows in (first_rows, rows_per_wave))
    # No tile can start on part of a whole row.
    in_time = first_need * config.cast_warps / config.warps if has_whole_rows(problem.recipe) else by_cast_warps
    first_help = max(first_need - in_time, min(MATH_WARPS, first_need - config.cast_warps + 1), 0)
    later_help = round_up(max(0, int(later_need - by_cast_warps)), MATH_WARPS)
    if _casts_weights_first(problem, tiling) and tiling.waves > 1 and first_need < by_cast_warps:
        first_help = 0
    # Larger draws share a fence, but leave a short pass to few warps.
    strips = units * strips_each / tiling.ctas
    batch = 4 if strips > 32 else 2 if strips > 12 else 1
    return Pass(
        band_rows,
        _counter_shift(problem, ceil_div(most_down, height), TOKEN_COUNTERS),
        batch=math.ceil(batch / _strips_in_a_unit(problem)),
        first_help=math.ceil(first_help),
        later_help=later_help,
        prefetch=prefetch,
    )


def _weight_pass(problem: Problem, tiling: Tiling) -> Pass:
    if tiling.config.weight_origin is not Origin.SHARED_PASS:
        return Pass(BLOCK)
    if problem.experts:
        # A band is one expert's weight, or as few as there are counters for.
        rows, each = problem.experts * round_up(problem.n, BLOCK), round_up(problem.n, BLOCK)
        band_rows = ceil_div(problem.experts, WEIGHT_COUNTERS) * each
    else:
        # A tile must not straddle two bands, and a gated one has rows in both halves. A large weight is read fastest
        # along its rows; a small one in a single band, so that tiles start while its last columns are cast.
        rows = problem.n
        wanted = 1 if rows * problem.k > LARGE_WEIGHT and not problem.gated else rows
        band_rows = round_up(max(wanted, ceil_div(rows, WEIGHT_COUNTERS)), math.lcm(BLOCK, tiling.cluster_columns))
    batch = min(32, math.ceil(4 / _strips_in_a_unit(problem))) if has_whole_rows(problem.recipe) else 1
    return Pass(band_rows, _counter_shift(problem, ceil_div(rows, band_rows), WEIGHT_COUNTERS), batch)
