"""Predicts a kernel's time from its work and its traffic.

Times are in microseconds and rates in bytes per microsecond. The constants are fitted to timings on an H100 SXM,
and those of a launch's start to calls that follow an ordinary kernel. `fusedfp8 bench sweep` shows how well they pick.
"""

import math

from .._formats.blocks import BLOCK, FP8, ceil_div
from .._formats.recipe import has_whole_rows
from .card import MENU_CARD
from .casters import POWER_REGAINED
from .config import STRIP_ROWS, Config, Source, layout_of
from .problem import Problem
from .tiling import Tiling, fills_its_tiles, live_experts

CARD_SMS = MENU_CARD.sms

# Traffic. SMs that want the same line at once share one read of L2, which tokens gain most from.
MEMORY_RATE = 3.42e6  # above the card's peak, since a launch's first reads overlap its start
L2_TOKEN_RATE = 21.3e6
L2_WEIGHT_RATE = 7.27e6
SM_RATE = 109e3  # into one SM
OPEN_ROWS = 0.0428  # this and the next two are shares of the weight's traffic; see `_scatter`
IDLE_SMS = 0.425
HALF_SM = 0.0255
READ_AGAIN = 0.3  # a further share, which nothing hides, when swapped tiles read the same weights
LOAD_LATENCY = 1.44  # a lap of the ring takes at least this long
PAIR_LATENCY = 0.316  # more, when a pair must both release a stage
PAIR_TOKENS_LATENCY = 0.35  # and more again, when its narrow tiles share tokens, and other pairs read their weights
# Of overlapping things the slowest counts, and the others the more the lower this is. See `slowest`.
BLOCK_SHARPNESS = 5.7
KERNEL_SHARPNESS = 4.04

# One block of K.
MULTIPLY = 0.341  # for each 128x128 of a tile
MULTIPLY_SWAPPED = 0.457
MULTIPLY_ALONE = 0.115  # by one warpgroup, whose waits nothing hides
SCALE_SLOT = 0.00626  # each of a tile's weight scales
CAST_TOKEN_GROUP = 0.23  # eight rows, by one warp
CAST_PROLOGUE = 0.246
CAST_SCALING = 0.611  # the power by which more cast warps help
CAST_WEIGHT_BLOCK = 0.501  # in a stage, beside the other warpgroup's product
CAST_WEIGHT_BLOCK_SWAPPED = 0.562
PREPARE_STAGE = 0.14  # of FP4. This and the next two are fitted on an H200, where the SMs bind
DECODE = 0.125  # for each 128 rows
MULTIPLY_DECODED = 0.455  # for each 128x128
ZERO_FILL_ROW = 2.68e-05
READ_POWER_RATE = 598e3  # reads of L2 take power from the tensor cores

# The end of a tile.
STORE = 0.705  # for each 128x128
STORE_NARROW = 0.206  # more, for each further TMA store that 128 bytes of a row take
STORE_SWAPPED = 0.242  # this and the next two likewise
LAY_OUT = 0.845
ADD_SPLITS = 2.4
MEET = 0.623  # the barriers of a swapped tile
MEET_CTA = 0.0317  # more, for each further CTA of a split
MEET_CLUSTERS = 2.0  # in global memory, if K is sliced
ADD_SLICE = 0.15  # for each sixteen tokens of a CTA

# Once for a launch.
START = 2.54
START_CROWDED_HALF = 1.55  # if it takes half of every SM, two of its CTAs tend to land on one
START_FULL_SM = 0.756  # beside a GEMM in a chain, which it cannot overlap
START_BACKLOG = 0.168  # the share of the first lap's casts that shows, since its stages land together
START_PAIR_TOKENS = 0.789
START_CLUSTERS_CROWDED = 0.377  # if it needs every large cluster that the card has
START_SHARED_PASS = 1.95
START_IN_STAGE = 0.0882
CAST_STRIP = 0.132  # what a CTA loses for each, beside its tiles or ahead of them
COPY_STRIP = 0.24  # more, if the cast warps make a transposed copy too
CAST_WEIGHT_RATE = 2.09e6  # the shared pass over a float weight, which little overlaps
CAST_WEIGHT_BY_CTA = 0.438  # one block of it

# The prologue and the cast as a launch of their own.
CAST_APART = 0.25  # so little, since it hides the GEMM's own start
CAST_APART_IN_CHAIN = 1.6  # more, where the previous GEMM would have done so
CAST_APART_RATE = 3.2e6
CAST_APART_ROW = 0.0012  # however short it is, since each starts a CTA
PROLOGUE_STRIP = 0.2  # what a prologue adds to CAST_STRIP
PROLOGUE_START = 1.5  # and to START_SHARED_PASS
FIRST_WAVE_STRIP = 0.15  # without one, what is added for the strips that the first tiles wait for
HAND_OVER = 1.0  # and to their start


def predict_cast_apart(problem: Problem, m: int) -> float:
    read = problem.x_dtype.itemsize * (2 if problem.gated_input else 1)
    row = max(problem.k * (read + 1) / CAST_APART_RATE, CAST_APART_ROW)
    return CAST_APART + CAST_APART_IN_CHAIN * _follows_a_gemm(problem) + m * row


def _follows_a_gemm(problem: Problem) -> bool:
    """Floats without a prologue come from an ordinary kernel, which no launch overlaps."""
    return problem.x_dtype == FP8 or problem.has_prologue


def predict_pass(problem: Problem, m: int, tiling: Tiling) -> float:
    """What more a shared pass costs. It is nearly alike for every tile shape, so `predict` leaves it out."""
    if tiling.config.token_source is not Source.SHARED_PASS:
        return 0
    strips = ceil_div(m, STRIP_ROWS) * problem.k_blocks / tiling.ctas
    if problem.has_prologue:
        return PROLOGUE_START + PROLOGUE_STRIP * strips
    return HAND_OVER + FIRST_WAVE_STRIP * strips / tiling.waves


def predict_transposed_copy(problem: Problem, m: int, tiling: Tiling) -> float:
    """What it adds without casters. `predict` leaves it out, so that training splits K just as inference does."""
    return COPY_STRIP * ceil_div(m, STRIP_ROWS) * problem.k_blocks / tiling.ctas


def predict(problem: Problem, m: int, tiling: Tiling) -> float:
    config, experts = tiling.config, live_experts(problem, m)
    tiles, blocks = tiling.down * tiling.across, ceil_div(problem.k_blocks, tiling.split)
    rows = min(config.tile_m, m / experts)
    busy = min(tiling.ctas, tiles * tiling.cluster)
    waves: float = tiling.waves
    if problem.experts and not fills_its_tiles(problem, m, tiling.cluster_tokens):
        waves = max(1, tiles / tiling.clusters + 0.4)  # an uncertain count evens out the last wave
    finish = _finish(problem, tiling, rows)
    work = waves * (blocks * _block(problem, m, tiling, rows, busy) + finish)
    if config.token_source is Source.SHARED_PASS and not tiling.casters:
        work += CAST_STRIP * ceil_div(m, STRIP_ROWS) * problem.k_blocks / tiling.ctas

    weight_bytes = experts * problem.n * problem.k * problem.weight_format.value_bytes
    start = _start(problem, tiling, rows, busy)
    if tiling.casters:
        start += tiling.casters.time
    elif config.weight_source is Source.SHARED_PASS:
        by_ctas = CAST_WEIGHT_BY_CTA * weight_bytes / BLOCK**2 / tiling.ctas
        start += slowest(KERNEL_SHARPNESS, weight_bytes / CAST_WEIGHT_RATE, by_ctas)
    if config.weight_source is Source.SHARED_PASS:
        weight_bytes /= problem.weight_format.element_bytes
    other_bytes = m * (problem.k * problem.x_dtype.itemsize + problem.out_width * problem.out_dtype.itemsize)
    memory = (weight_bytes * _scatter(tiling, busy) + other_bytes) / MEMORY_RATE
    if config.swap_ab and tiling.down > 1 and not problem.experts:
        start += READ_AGAIN * weight_bytes / MEMORY_RATE
    return start + slowest(KERNEL_SHARPNESS, work, memory + finish)


def slowest(sharpness: float, *times: float) -> float:
    """Of things that overlap. Two that are nearly as slow as each other also get in each other's way."""
    return math.pow(sum(time**sharpness for time in times), 1 / sharpness)


def _scatter(tiling: Tiling, busy: int) -> float:
    """Memory is fastest when every SM reads, and when few rows of the weight are open at once."""
    open_rows = busy * tiling.config.tile_n / tiling.split / (CARD_SMS * BLOCK)
    too_few = IDLE_SMS * max(0, 1 - busy / CARD_SMS) if tiling.config.ctas_per_sm == 1 else HALF_SM
    return 1 + OPEN_ROWS * open_rows + too_few


def _block(problem: Problem, m: int, tiling: Tiling, rows: float, busy: int) -> float:
    config, layout = tiling.config, layout_of(problem, tiling.config)
    # A warpgroup with no rows skips its turn, but the other must still stop to scale its product.
    skips = rows <= 64 and not config.swap_ab and config.weight_source is not Source.IN_STAGE
    tokens = 0.75 * config.tile_m if skips else config.tile_m
    multiply = tokens * config.tile_n / BLOCK**2 * (MULTIPLY_SWAPPED if config.swap_ab else MULTIPLY)
    if not has_whole_rows(problem.recipe):
        multiply += SCALE_SLOT * config.tile_n / max(16, layout.weight_rows_per_scale)
    multiply *= 1 - POWER_REGAINED * max(0, 1 - busy / CARD_SMS)
    if config.tile_m < BLOCK and not config.swap_ab:
        multiply = MULTIPLY_ALONE

    token_bytes, weight_bytes, cast = min(config.tile_m, m) * BLOCK, config.tile_n * BLOCK, 0.0
    if config.token_source is Source.IN_STAGE:
        token_bytes *= problem.x_dtype.itemsize * (1 + problem.gated_input)
        cast = _cast_in_stage(problem, config, rows)
    if config.weight_source is Source.IN_STAGE:
        weight_bytes *= problem.weight_format.element_bytes
        multiply += CAST_WEIGHT_BLOCK_SWAPPED if config.swap_ab else CAST_WEIGHT_BLOCK

    if config.weight_source is Source.FP4:
        weight_bytes //= 2
        multiply = PREPARE_STAGE + (DECODE + MULTIPLY_DECODED * config.tile_m / BLOCK) * config.tile_n / BLOCK

    token_reads = token_bytes / (1 + (config.multicast == "tokens"))
    weight_reads = weight_bytes / (1 + (config.multicast == "weights"))
    from_l2 = token_reads / L2_TOKEN_RATE + weight_reads / L2_WEIGHT_RATE
    multiply += (token_reads + weight_reads) / READ_POWER_RATE
    latency = _lap(problem, tiling) / (layout.stages + 1 - problem.recipe.block_k // BLOCK)
    times = multiply, cast, (token_bytes + weight_bytes) / SM_RATE, busy * from_l2, latency
    return slowest(BLOCK_SHARPNESS, *times) + ZERO_FILL_ROW * _rows_past_the_edge(problem, m, tiling)


def _lap(problem: Problem, tiling: Tiling) -> float:
    config = tiling.config
    lags = config.multicast == "tokens" and config.tile_n < BLOCK and tiling.down > 1 and not problem.experts
    return LOAD_LATENCY + PAIR_LATENCY * bool(config.multicast) + PAIR_TOKENS_LATENCY * lags


def _rows_past_the_edge(problem: Problem, m: int, tiling: Tiling) -> float:
    """That TMA fills with zeros, in one block of a wave. The shared pass has spare rows instead."""
    config = tiling.config
    if config.token_source is Source.SHARED_PASS or problem.experts or (m <= config.tile_m and not config.multicast):
        return 0
    return -m % tiling.cluster_tokens * tiling.across * tiling.split / tiling.waves


def _finish(problem: Problem, tiling: Tiling, rows: float) -> float:
    config = tiling.config
    if not config.split_k:
        stores = BLOCK / (layout_of(problem, config).chunk_bytes or BLOCK)
        return (STORE + STORE_NARROW * (stores - 1)) * config.tile_m * config.tile_n / BLOCK**2
    for_each_row = STORE_SWAPPED / tiling.cluster + ADD_SPLITS * (1 - 1 / tiling.cluster)
    sums = (LAY_OUT * config.tile_m + for_each_row * rows) * config.tile_n / BLOCK**2
    slices = (
        MEET_CLUSTERS + ADD_SLICE * tiling.slices * math.ceil(rows / tiling.cluster / 16) if tiling.slices > 1 else 0
    )
    return MEET + MEET_CTA * (tiling.cluster - 1) + sums + slices


def _start(problem: Problem, tiling: Tiling, rows: float, busy: int) -> float:
    config = tiling.config
    casts = {Source.FP8: 0, Source.IN_STAGE: START_IN_STAGE, Source.SHARED_PASS: START_SHARED_PASS}
    time = START + casts[config.token_source] + START_PAIR_TOKENS * (config.multicast == "tokens")
    if tiling.cluster > 4 and tiling.clusters >= MENU_CARD.resident_clusters(tiling.cluster):
        time += START_CLUSTERS_CROWDED
    if config.token_source is Source.IN_STAGE:
        backlog = min(layout_of(problem, config).stages, problem.k_blocks / tiling.split)
        time += START_BACKLOG * backlog * _cast_in_stage(problem, config, rows)
    if not _follows_a_gemm(problem):
        return time
    return time + (START_FULL_SM if config.ctas_per_sm == 1 else START_CROWDED_HALF * min(1, busy / CARD_SMS) ** 4)


def _cast_in_stage(problem: Problem, config: Config, rows: float) -> float:
    group = CAST_TOKEN_GROUP + CAST_PROLOGUE * problem.has_prologue
    return float(group * math.ceil(rows / 8) / config.cast_warps**CAST_SCALING)
