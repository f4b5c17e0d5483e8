"""Predicts a kernel's time from its work and its traffic.

Times are in microseconds and rates in bytes per microsecond. The constants are a least-squares fit to timings on an
H100 SXM, and `fusedfp8 bench sweep` shows how well they pick.
"""

import math

from .._base.blocks import BLOCK, ceil_div
from .config import STRIP_ROWS, Origin, layout_of
from .problem import Problem
from .tiling import Tiling, live_experts, resident_clusters

CARD_SMS = 132

# Traffic. SMs that want the same line at once share one read of L2, which tokens gain most from.
MEMORY_RATE = 3.15e6
L2_TOKEN_RATE = 34.9e6
L2_WEIGHT_RATE = 8.76e6
SM_RATE = 107e3
SM_MEMORY_RATE = 78.1e3
LOAD_LATENCY = 1.15
PAIR_LATENCY = 0.208
# Of overlapping things the slowest counts, and the others the more the lower this is. See `_slowest`.
BLOCK_SHARPNESS = 3.26
KERNEL_SHARPNESS = 3.68

# One block of K.
MULTIPLY = 0.346  # for each 128x128 of a tile
MULTIPLY_SWAPPED = 0.468
TURNAROUND = 0.00303
SCALE_SLOT = 0.00645  # each of a tile's weight scales
CAST_TOKEN_GROUP = 0.191  # eight rows, by one warp
CAST_PROLOGUE = 0.165
CAST_SCALING = 0.57  # the power by which more cast warps help
CAST_WEIGHT_BLOCK = 0.782
ZERO_FILL_ROW = 2.65e-05
POWER_REGAINED = 0.577  # the share of idle SMs' power that raises the others' clock

# The end of a tile.
STORE = 0.577  # for each 128x128
STORE_NARROW = 0.21  # more, for each further TMA store that 128 bytes of a row take
STORE_SWAPPED = 0.372
LAY_OUT = 0.333
ADD_SPLITS = 2.69
MEET = 0.664
MEET_CTA = 0.0271

# Once for a launch.
START = 0.824
START_CROWDED = 0.0291  # if no SM is free for the next kernel to start on
START_CROWDED_HALF = 2.04
START_FULL_SM = 0.933
START_CLUSTER = 0.0535
START_CLUSTERS_CROWDED = 0.0435
START_SHARED_PASS = 2
START_IN_STAGE = 0.138
FIRST_FETCH = 0.0345  # of the first stage, and again of the last, in blocks' worth of memory traffic
CAST_STRIP = 0.0922  # what a CTA loses for each, beside its tiles or ahead of them
CAST_WEIGHT_RATE = 1.85e6
CAST_WEIGHT_BY_CTA = 0.74


def predict(problem: Problem, m: int, tiling: Tiling) -> float:
    config, experts = tiling.config, live_experts(problem, m)
    tiles, blocks = tiling.down * tiling.across, ceil_div(problem.k_blocks, tiling.split)
    rows = min(config.tokens, m / experts)
    busy = min(tiling.ctas, tiles * tiling.cluster)
    # The experts' tile count is only an expectation, which evens out the last wave.
    waves = max(1, tiles / tiling.clusters + 0.4) if problem.experts else tiling.waves
    finish = _finish(problem, tiling, rows)
    work = waves * (blocks * _block(problem, m, tiling, rows, busy) + finish)
    if config.token_origin is Origin.SHARED_PASS:
        work += CAST_STRIP * ceil_div(m, STRIP_ROWS) * problem.k_blocks / tiling.ctas

    weight_bytes = experts * problem.n * problem.k * problem.weight_dtype.itemsize
    start = _start(tiling, busy)
    if config.weight_origin is Origin.SHARED_PASS:
        by_ctas = CAST_WEIGHT_BY_CTA * weight_bytes / BLOCK**2 / tiling.ctas
        start += _slowest(KERNEL_SHARPNESS, weight_bytes / CAST_WEIGHT_RATE, by_ctas)
        weight_bytes /= problem.weight_dtype.itemsize
    other_bytes = m * (problem.k * problem.x_dtype.itemsize + problem.out_width * problem.out_dtype.itemsize)
    moved = weight_bytes * (1 + FIRST_FETCH / (waves * blocks)) + other_bytes
    memory = moved * _slowest(KERNEL_SHARPNESS, 1 / MEMORY_RATE, 1 / (busy * SM_MEMORY_RATE))
    return start + _slowest(KERNEL_SHARPNESS, work, memory + finish)


def _slowest(sharpness: float, *times: float) -> float:
    """Of things that overlap. Two that are nearly as slow as each other also get in each other's way."""
    return math.pow(sum(time**sharpness for time in times), 1 / sharpness)


def _block(problem: Problem, m: int, tiling: Tiling, rows: float, busy: int) -> float:
    config, layout = tiling.config, layout_of(problem, tiling.config)
    # A warpgroup with no rows skips its turn, but the other must still stop to scale its product.
    tokens = config.tokens if config.swapped or rows > 64 else 0.75 * config.tokens
    multiply = TURNAROUND + tokens * config.features / BLOCK**2 * (MULTIPLY_SWAPPED if config.swapped else MULTIPLY)
    multiply += SCALE_SLOT * config.features / max(16, layout.weight_rows_per_slot)
    multiply *= 1 - POWER_REGAINED * max(0, 1 - busy / CARD_SMS)

    token_bytes, weight_bytes, cast = min(config.tokens, m) * BLOCK, config.features * BLOCK, 0.0
    if config.token_origin is Origin.IN_STAGE:
        token_bytes *= problem.x_dtype.itemsize * (1 + problem.gated_input)
        group = CAST_TOKEN_GROUP + CAST_PROLOGUE * problem.has_prologue
        cast = group * math.ceil(rows / 8) / config.cast_warps**CAST_SCALING
    if config.weight_origin is Origin.IN_STAGE:
        weight_bytes *= problem.weight_dtype.itemsize
        multiply += CAST_WEIGHT_BLOCK

    from_l2 = token_bytes / (1 + (config.multicast == "tokens")) / L2_TOKEN_RATE
    from_l2 += weight_bytes / (1 + (config.multicast == "weights")) / L2_WEIGHT_RATE
    latency = (LOAD_LATENCY + PAIR_LATENCY * bool(config.multicast)) / layout.stages
    times = multiply, cast, (token_bytes + weight_bytes) / SM_RATE, busy * from_l2, latency
    return _slowest(BLOCK_SHARPNESS, *times) + ZERO_FILL_ROW * _rows_past_the_edge(problem, m, tiling)


def _rows_past_the_edge(problem: Problem, m: int, tiling: Tiling) -> float:
    """That TMA fills with zeros, in one block of a wave. The shared pass has spare rows instead."""
    config = tiling.config
    if config.token_origin is Origin.SHARED_PASS or problem.experts or (m <= config.tokens and not config.multicast):
        return 0
    return -m % tiling.cluster_tokens * tiling.across * tiling.split / tiling.waves


def _finish(problem: Problem, tiling: Tiling, rows: float) -> float:
    config = tiling.config
    if not config.swapped:
        stores = BLOCK / (layout_of(problem, config).chunk_bytes or BLOCK)
        return (STORE + STORE_NARROW * (stores - 1)) * config.tokens * config.features / BLOCK**2
    for_each_row = STORE_SWAPPED / tiling.split + ADD_SPLITS * (1 - 1 / tiling.split)
    sums = (LAY_OUT * config.tokens + for_each_row * rows) * config.features / BLOCK**2
    return MEET + MEET_CTA * (tiling.split - 1) + sums


def _start(tiling: Tiling, busy: int) -> float:
    config, crowding = tiling.config, min(1, busy / CARD_SMS)
    time = START + START_CLUSTER * (tiling.cluster - 1)
    time += START_FULL_SM + START_CROWDED * crowding if config.ctas_per_sm == 1 else START_CROWDED_HALF * crowding**4
    if tiling.cluster > 2:
        time += START_CLUSTERS_CROWDED * min(1, tiling.clusters / resident_clusters(tiling.cluster, CARD_SMS)) ** 8
    return (
        time
        + {Origin.FP8: 0, Origin.IN_STAGE: START_IN_STAGE, Origin.SHARED_PASS: START_SHARED_PASS}[config.token_origin]
    )
