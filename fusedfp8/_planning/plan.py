"""The run-time half of a launch: the order of the tiles, and who casts what when."""

import math

from .._formats.blocks import BLOCK, FP8, ceil_div, round_up
from .._formats.recipe import has_whole_rows
from .arguments import PASS_COUNTERS, CasterPlan, NextKernel, PassPlan, Plan, StepPlan, divisor, raster
from .config import MATH_WARPS, STRIP_ROWS, TRANSPOSED_STRIP_ROWS, Source, unit_rows
from .problem import Problem
from .tiling import Tiling

# Of weights, that a CTA asks into L2 while the previous kernel ends. A cast's own accesses queue behind any more.
PREFETCH_BYTES, PREFETCH_BYTES_WITHOUT_CAST = 16 << 10, 32 << 10
# Microseconds, beside wgmma: a cast warp's strip; a block of K, for each element of a tile and at the least.
STRIP_TIME, BLOCK_TIME_PER_ELEMENT, LEAST_BLOCK_TIME = 2.3, 0.75 / (128 * 256), 0.2
LARGE_WEIGHT = 1 << 24  # elements
TRANSPOSED_COPY_COST = 1.15  # what it multiplies a strip's time by
NO_PASS, NO_CASTERS, NO_STEP = PassPlan(), CasterPlan(), StepPlan()


def make_plan(
    problem: Problem, m: int, tiling: Tiling, *, limited: bool = False, copies_transposed: bool = False
) -> Plan:
    """`m` is the most rows there can be."""
    config = tiling.config
    # Making the transposed copy of 128 tokens is spread over their tickets, so the last 128 all need theirs.
    rows_to_cast = round_up(m, BLOCK) if copies_transposed else m
    token_pass, group_rows = _token_pass(problem, rows_to_cast, tiling, copies_transposed)
    if limited:  # a kernel that started early would take the SMs that a limit is meant to keep free
        next_may_start = NextKernel.AT_END
    else:
        next_may_start = NextKernel.AT_START if config.ctas_per_sm == 1 else NextKernel.AFTER_LOADS
    stage_bytes = int(config.tile_n * BLOCK * problem.weight_format.value_bytes)
    prefetch_bytes = PREFETCH_BYTES_WITHOUT_CAST if config.token_source is Source.FP8 else PREFETCH_BYTES
    prefetch_blocks = ceil_div(config.ctas_per_sm * prefetch_bytes, stage_bytes)
    group_height = group_rows // tiling.cluster_tokens
    weights_read_once = tiling.down <= max(1, problem.experts)
    return Plan(
        raster(tiling.down, tiling.across, group_height),
        divisor(tiling.split // tiling.slices),
        divisor(tiling.slices),
        divisor(tiling.split),
        token_pass,
        _weight_pass(problem, tiling, group_height) if config.weight_source is Source.SHARED_PASS else NO_PASS,
        _caster_plan(tiling, group_height),
        NO_STEP,
        prefetch_blocks,
        next_may_start,
        weights_read_once,
        problem.k,
        m // problem.experts if problem.masked else 0,
    )


def _first_wave(tiling: Tiling) -> int:
    """In clusters."""
    return tiling.clusters - tiling.casters.clusters if tiling.casters and tiling.casters.waves else tiling.clusters


def _caster_plan(tiling: Tiling, group_height: int) -> CasterPlan:
    if not tiling.casters:
        return NO_CASTERS
    others, waves_per_group = (
        tiling.clusters - tiling.casters.clusters,
        group_height * tiling.across / _first_wave(tiling),
    )
    return CasterPlan(others, others * tiling.casters.waves, tiling.casters.turns_of_others, waves_per_group)


def _strips_in_a_unit(problem: Problem) -> float:
    """The work of one ticket for tokens."""
    if has_whole_rows(problem.recipe):
        return 2 * round_up(problem.k_blocks, 4) / STRIP_ROWS
    return TRANSPOSED_STRIP_ROWS / STRIP_ROWS if problem.x_transposed else problem.recipe.block_k / BLOCK


def _casts_weights_first(problem: Problem, tiling: Tiling) -> bool:
    return tiling.config.weight_source is Source.SHARED_PASS and not problem.experts


def _group_height(problem: Problem, tiling: Tiling) -> int:
    """In clusters' tiles. A wave that is about square reads the least memory."""
    if tiling.casters:
        return tiling.casters.group_height
    square = math.sqrt(tiling.clusters * tiling.cluster_columns * (1 + problem.gated) / tiling.cluster_tokens)
    if _casts_weights_first(problem, tiling) and problem.x_dtype != FP8:
        square /= 2  # then the first raster group of tokens is ready by the time they are
    if tiling.across <= 1.5 * tiling.clusters / square:
        # Rounded up, or the first wave would reach into the second group, which is cast after the whole of the first.
        height = ceil_div(tiling.clusters, tiling.across)
    else:
        height = ceil_div(tiling.down, max(1, round(tiling.down / square)))
    # Experts share no weights, so a raster group spans several only if all their tiles start at once.
    return min(height, ceil_div(tiling.down, problem.experts)) if problem.experts and tiling.waves > 1 else height


def _counter_shift(problem: Problem, groups: int, counters: int) -> int:
    """Neighbours along K share a counter if there are too few for one each."""
    shift = 0
    while groups * ceil_div(problem.k_scales, 1 << shift) > counters:
        shift += 1
    return shift


def _token_pass(problem: Problem, m: int, tiling: Tiling, copies_transposed: bool) -> tuple[PassPlan, int]:
    """And the rows of a raster group, which the tiles share with it."""
    config, counters = tiling.config, PASS_COUNTERS["tokens"]
    each = BLOCK if config.casters else unit_rows(problem, 1)
    most_down = ceil_div(m, tiling.cluster_tokens) + problem.experts
    height = max(min(tiling.down, _group_height(problem, tiling)), ceil_div(most_down, counters))
    # Neither a tile nor a unit may straddle two raster groups.
    group_rows = round_up(height * tiling.cluster_tokens, math.lcm(STRIP_ROWS, each, tiling.cluster_tokens))
    shift = _counter_shift(problem, ceil_div(most_down, height), counters)
    if config.casters:
        order = raster(ceil_div(m, each), ceil_div(problem.prologue_width, BLOCK), group_rows // each)
        return PassPlan(order, shift), group_rows
    order = raster(ceil_div(m, each), problem.k_scales, group_rows // each)
    if problem.experts:
        m = tiling.down * tiling.cluster_tokens  # padding takes tickets too
    units = ceil_div(m, each) * problem.k_scales
    prefetch = min(units, tiling.ctas * config.warps)
    if config.token_source is not Source.SHARED_PASS:
        return PassPlan(order, prefetch=prefetch), group_rows

    strips_in_a_unit = _strips_in_a_unit(problem)
    strips_each = strips_in_a_unit * TRANSPOSED_COPY_COST if copies_transposed else strips_in_a_unit
    # What the cast warps cannot finish while a wave multiplies falls to the math warps.
    rows_per_wave = tiling.cluster_tokens * tiling.clusters / tiling.slices / tiling.across
    first_rows = min(m, max(group_rows, rows_per_wave))
    blocks = problem.k_blocks / tiling.split
    block_time = max(config.tile_m * config.tile_n * BLOCK_TIME_PER_ELEMENT, LEAST_BLOCK_TIME)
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
    return PassPlan(
        order, shift, math.ceil(batch / strips_in_a_unit), math.ceil(first_help), later_help, prefetch
    ), group_rows


def _rows_of_a_wave(problem: Problem, tiling: Tiling, group_height: int) -> int | None:
    """Of the weights, in whole tiles. None if a tile could then straddle two raster groups."""
    tile_rows = tiling.cluster_columns * (1 + problem.gated)
    whole = math.lcm(BLOCK, tile_rows)
    # See `INTERLEAVES_HALVES` in `traits.cuh`.
    if problem.out_width % BLOCK if problem.gated else any(height % whole for height in problem.heights[:-1]):
        return None
    wanted = ceil_div(_first_wave(tiling), group_height) * tile_rows
    return round_up(max(wanted, ceil_div(problem.n, PASS_COUNTERS["weights"])), whole)


def _weight_pass(problem: Problem, tiling: Tiling, group_height: int) -> PassPlan:
    counters, each = PASS_COUNTERS["weights"], unit_rows(problem, problem.weight_format.scale_rows)
    # The pass numbers the rows of several weights one after another, each padded to whole blocks.
    rows = sum(round_up(height, BLOCK) for height in problem.joint_heights) or problem.n
    if problem.experts:
        # A raster group is one expert's weight, or as few as there are counters for.
        group_rows = ceil_div(problem.experts, counters) * round_up(rows, BLOCK)
        groups = ceil_div(problem.experts * round_up(rows, BLOCK), group_rows)
    elif tiling.casters:
        everything = round_up(rows, math.lcm(BLOCK, tiling.cluster_columns))
        group_rows = _rows_of_a_wave(problem, tiling, group_height) or everything
        groups = ceil_div(rows, group_rows)
    else:
        # A large weight is read fastest along its rows; a small one in a single raster group, so that tiles start
        # while its last columns are cast. A tile must not straddle two groups, as a gated or a joint one could.
        by_rows = rows * problem.k > LARGE_WEIGHT and not (problem.gated or problem.joint_heights)
        wanted = ceil_div(rows, counters) if by_rows else rows
        group_rows = round_up(wanted, math.lcm(BLOCK, tiling.cluster_columns))
        groups = ceil_div(rows, group_rows)
    batch = min(32, math.ceil(4 / _strips_in_a_unit(problem))) if has_whole_rows(problem.recipe) else 1
    order = raster(ceil_div(rows, each), problem.k_scales, group_rows // each)
    return PassPlan(order, _counter_shift(problem, groups, counters), batch)
