"""The kernels that could serve a problem, and how each divides shared memory."""

import enum
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._calls.call import MAX_WEIGHTS
from .._formats.blocks import BLOCK, FP8, round_up
from .._formats.recipe import has_plain_blocks, has_whole_rows
from .problem import Grouping, Problem

MATH_WARPS = 8
SCALE_WARPS = 4  # beside FP4 weights
STRIP_ROWS = 16
TRANSPOSED_STRIP_ROWS = 64
MAX_BOX = 256  # elements on a side of what TMA copies
MAX_CLUSTER = 8  # the largest portable one
# Past that, K is cut into slices for several clusters. These splits fill the card with 10, 7, 6, ... 1 tiles.
LONG_SPLITS = 12, 16, 20, 28, 40, 60, 120
SHORTEST_SLICED_PART = 4  # products; shorter ones do not pay for the trip through global memory
MAX_STAGES = 16
MOST_FP4_ROWS_IN_FLIGHT = 6 * 256  # over all stages. With more, memory serves them more slowly
MOST_OVERLAPPED_K_BLOCKS = 12  # past that a tile's ends count for little, and the plain loop is faster
SM_SHARED_BYTES = 228 * 1024
RESERVED_BYTES_PER_CTA = 1024
CASTER_BYTES = 224  # `ForCasters` in `shared_storage.cuh`
MAILBOX_BYTES = 640  # `AmaxMailbox` in the same file, two for each math warp
DECODE_TABLE_BYTES, ROW_SCALE_BYTES = 2112, 8  # `DecodeStorage` in `fp4/decode.cuh`
EXCHANGE_BYTES = 17920  # `BlockExchange` in `both_ways.cuh`


class Source(enum.IntEnum):
    """How an operand reaches the tensor cores. See `cast/operand.cuh`."""

    FP8 = enum.auto()
    SHARED_PASS = enum.auto()
    IN_STAGE = enum.auto()
    FP4 = enum.auto()


class Config(NamedTuple):
    tile_m: int  # tokens
    tile_n: int  # weight rows
    token_source: Source
    weight_source: Source
    swap_ab: bool = False  # the weights are wgmma's A
    split_k: bool = False  # a cluster can divide a tile's K, since its sums leave through shared memory
    multicast: str = ""  # the operand that a pair of CTAs shares: "tokens", "weights" or none
    cast_warps: int = 3
    lean_producers: bool = False  # they cast nothing, and leave their registers to the other warps
    ctas_per_sm: int = 1  # two leave room for the next kernel to start beside this one
    casters: bool = False  # some clusters cast, both ways, before they take tiles: see `gemm/casters.cuh`

    @property
    def mma_n(self) -> int:
        """The N of one wgmma. Its product and the tile's accumulator must fit in registers together."""
        width = self.tile_m if self.swap_ab else self.tile_n
        return BLOCK if width == 2 * BLOCK else width

    @property
    def parcel_pairs(self) -> int:
        """See `split_k.cuh`. Large parcels travel in whole lines. Small ones deal out evenly, which saves room."""
        has_large_stages = self.weight_source is Source.IN_STAGE or self.tile_n > BLOCK
        return 1 if self.tile_m <= 32 or has_large_stages else 2 if self.tile_m <= 64 else 4

    @property
    def warps(self) -> int:
        return MATH_WARPS + 1 + self.cast_warps + SCALE_WARPS * (self.weight_source is Source.FP4)

    @property
    def registers(self) -> tuple[int, int]:
        """For each math thread and each producer thread; zeros if they keep the equal shares they start with."""
        if self.weight_source is Source.FP4:  # the scale warps get the rest
            return (200, 40 if self.lean_producers else 48) if self.token_source is Source.FP8 else (184, 72)
        if self.lean_producers:
            return 240, 24
        return (216, 72) if self.cast_warps == 3 and self.ctas_per_sm == 1 else (0, 0)

    @property
    def name(self) -> str:
        parts = ["few" if self.swap_ab else "many", f"{self.tile_m}x{self.tile_n}"]
        if self.split_k and not self.swap_ab:
            parts.append("split_k")
        if self.multicast:
            parts.append(f"pair_{self.multicast}")
        for letter, source in (("x", self.token_source), ("w", self.weight_source)):
            if source is not Source.FP8:
                parts.append(f"{letter}_{source.name.lower()}")
        if self.casters:
            parts.append("casters")
        if self.cast_warps != 3:
            parts.append(f"{self.cast_warps}_cast_warps")
        if self.ctas_per_sm == 2:
            parts.append("half_sm")
        return "_".join(parts)


class Layout(NamedTuple):
    """`SharedStorage` in `shared_storage.cuh`. The kernel asserts that it fits."""

    stages: int
    weight_rows_per_scale: int  # that share a scale wherever a tile starts
    chunk_bytes: int
    output_bytes: int
    shared_bytes: int
    weight_scale_stages: int
    stages_operand: bool = False  # see `output_buffers.cuh`


def _stage_bytes(problem: Problem, config: Config) -> int:
    weight_bytes, token_bytes, barriers = config.tile_n * BLOCK, config.tile_m * BLOCK, 3
    if config.weight_source is Source.IN_STAGE:
        weight_bytes *= problem.weight_format.element_bytes
        barriers += 1
    if config.weight_source is Source.FP4:
        weight_bytes = config.tile_n * (BLOCK // 2 + ROW_SCALE_BYTES) + 4 * config.tile_m
        barriers += 1
    if config.token_source is Source.IN_STAGE:
        token_bytes *= problem.x_dtype.itemsize * (2 if problem.gated_input else 1)
    scale_bytes = 4 * round_up(scale_box(problem, config), 32) * (2 if problem.sums_rows else 1)
    return weight_bytes + token_bytes + scale_bytes + 8 * barriers


def _chunk_bytes(problem: Problem, config: Config) -> int:
    """The width of a TMA store; 0 if threads store for themselves."""
    if config.split_k:
        return 0
    if problem.out_dtype == FP8:
        return min(BLOCK, tile_columns(problem, config))
    rows_are_aligned = all(width % 8 == 0 for width in problem.product_widths)
    return math.gcd(BLOCK, 2 * config.mma_n) if problem.out_dtype.itemsize == 2 and rows_are_aligned else 0


def partial_sum_bytes(config: Config, split: int) -> int:
    """That a CTA is sent: see `split_k.cuh`."""
    parcels = round_up(config.tile_m // 2 // config.parcel_pairs, split)
    return round_up(parcels * config.parcel_pairs * (config.tile_n + 4) * 8, 128)


@functools.lru_cache(4096)
def layout_of(problem: Problem, config: Config) -> Layout:
    # The up half of a single gated weight starts wherever the gate half ends.
    up_start = problem.out_width if problem.gated and not problem.joint_heights else 0
    rows_per_scale = math.gcd(problem.weight_format.scale_rows, weight_run(problem, config), up_start)
    rows_per_scale = rows_per_scale if rows_per_scale >= 16 else 1
    if config.weight_source is Source.FP4:  # its own scales lie elsewhere, so these take the least room
        rows_per_scale = config.tile_n
    scales = config.tile_n // rows_per_scale
    scale_stages = 64 if scales <= 2 else 32 if scales <= 16 else 8
    padded_scales = round_up(scales, 32 if problem.weight_scales_by_tma else 4 if scales > 2 else 1)

    expert_table_bytes = 3 * 4 * round_up(problem.experts, 64) + 3 * 32 if problem.experts else 0
    fixed_bytes = 4 * scale_stages * padded_scales + expert_table_bytes + (256 if problem.weight_scales_by_tma else 128)
    fixed_bytes += CASTER_BYTES * config.casters + MAILBOX_BYTES * _shares_amax(problem, config)
    fixed_bytes += DECODE_TABLE_BYTES * (config.weight_source is Source.FP4)
    room = SM_SHARED_BYTES // config.ctas_per_sm - RESERVED_BYTES_PER_CTA - fixed_bytes
    stage_bytes, most_stages = _stage_bytes(problem, config), min(MAX_STAGES, scale_stages)
    if config.weight_source is Source.FP4:
        most_stages = min(most_stages, MOST_FP4_ROWS_IN_FLIGHT // config.tile_n)

    output_bytes, chunk_bytes = 128, _chunk_bytes(problem, config)
    if config.split_k:
        output_bytes = max(partial_sum_bytes(config, size) for size in _cluster_sizes(config))
    elif chunk_bytes:
        # At least 2 KB a warp; and whatever the stages leave, up to a whole tile.
        chunk_for_all = MATH_WARPS * 16 * chunk_bytes
        spare = room - min(most_stages, (room - MATH_WARPS * 2048) // stage_bytes) * stage_bytes
        output_bytes = min(spare, 2 * max(config.tile_m, BLOCK) * config.tile_n) // chunk_for_all * chunk_for_all
    stages = min(most_stages, (room - output_bytes) // stage_bytes)
    shared_bytes = stages * stage_bytes + output_bytes + fixed_bytes
    stages_operand = _stages_operand(problem, config, stages, output_bytes)
    return Layout(stages, rows_per_scale, chunk_bytes, output_bytes, shared_bytes, scale_stages, stages_operand)


def _stages_operand(problem: Problem, config: Config, stages: int, output_bytes: int) -> bool:
    buffer_bytes = MATH_WARPS * 16 * _chunk_bytes(problem, config)
    if problem.stageable_operand is None or not buffer_bytes or config.weight_source is Source.IN_STAGE:
        return False
    if config.tile_m < BLOCK:  # its buffers are for both warpgroups' rows
        return False
    buffers = sum(size // buffer_bytes for size in (output_bytes, config.tile_m * BLOCK, config.tile_n * BLOCK))
    return buffers * buffer_bytes >= 2 * config.tile_m * config.tile_n and problem.k_blocks >= stages


class CasterMaps(NamedTuple):
    """How many matrices TMA brings for casters: see `gemm/caster_inputs.cuh`. They load the others themselves."""

    tokens: int  # with a prologue's held operands
    weights: int


def caster_maps_of(problem: Problem, config: Config) -> CasterMaps:
    def suits_tma(dtype: torch.dtype, width: int) -> bool:
        return config.casters and dtype.itemsize == 2 and width % 8 == 0

    tokens = weights = 0
    if suits_tma(problem.x_dtype, problem.prologue_width):
        tokens = 1 + len(problem.held_operands)
    weight_width = problem.n if problem.weight_transposed else problem.k
    if config.weight_source is Source.SHARED_PASS and suits_tma(problem.weight_format.dtype, weight_width):
        # How many an input gradient stacks is known only at its launch.
        weights = MAX_WEIGHTS if problem.weight_transposed else len(problem.heights)
    return CasterMaps(tokens, weights)


def scale_box(problem: Problem, config: Config) -> int:
    """How many token scales a stage holds; see `SCALES_START_EARLY` in `traits.cuh`."""
    return config.tile_m + 4 * bool(problem.grouping is Grouping.M and config.token_source is not Source.IN_STAGE)


def unit_rows(problem: Problem, scale_rows: int) -> int:
    """Of one ticket in a shared pass; `UNIT_ROWS` in `cast/operand.cuh`."""
    if scale_rows > 1:
        return BLOCK
    return 1 if has_whole_rows(problem.recipe) else TRANSPOSED_STRIP_ROWS if problem.x_transposed else STRIP_ROWS


def _cluster_sizes(config: Config) -> list[int]:
    if config.weight_source is Source.FP4:  # other sizes would round the partial sums' room up, at the price of a stage
        return [1, 2, 3, 4, 6, 8]
    # At half an SM each, the time of other sizes is erratic.
    return [size for size in range(1, MAX_CLUSTER + 1) if config.ctas_per_sm == 1 or size.bit_count() == 1]


def splits_of(problem: Problem, config: Config) -> list[int]:
    """Into how many parts K can be cut."""
    if not config.split_k:
        return [1]
    sliced = LONG_SPLITS if may_slice_k(problem, config) else ()
    return [
        *(size for size in _cluster_sizes(config) if size <= problem.k_sums),
        *(split for split in sliced if split * SHORTEST_SLICED_PART <= problem.k_sums),
    ]


def may_slice_k(problem: Problem, config: Config) -> bool:
    """Only few tiles leave SMs for it. Other kernels are compiled without it."""
    is_long = problem.grouping is Grouping.K or problem.k_sums >= LONG_SPLITS[0] * SHORTEST_SLICED_PART
    is_narrow = problem.n <= LONG_SPLITS[-1] // LONG_SPLITS[0] * config.tile_n
    return config.split_k and config.ctas_per_sm == 1 and not problem.experts and is_long and is_narrow


def tile_columns(problem: Problem, config: Config) -> int:
    return config.tile_n // 2 if problem.gated else config.tile_n


def weight_run(problem: Problem, config: Config) -> int:
    """The rows of a stage that are neighbours in a weight. `WEIGHT_RUN` in `traits.cuh`."""
    return config.mma_n // 2 if problem.gated and not config.swap_ab else tile_columns(problem, config)


def _shares_amax(problem: Problem, config: Config) -> bool:
    return problem.out_dtype == FP8 and tile_columns(problem, config) < BLOCK


def overlaps_ends(problem: Problem, config: Config) -> bool:
    """See `gemm/tile_ends.cuh`."""
    # An operand stage would be needed before it has landed, and keeping the sums takes registers.
    if layout_of(problem, config).stages_operand or problem.keeps_sums:
        return False
    has_two_fragments = not config.split_k and config.tile_m * config.tile_n == 2 * BLOCK * config.mma_n
    has_plain_loop = has_plain_blocks(problem.recipe) and config.weight_source is not Source.IN_STAGE
    is_short = problem.grouping is not Grouping.K and 2 <= problem.k_blocks <= MOST_OVERLAPPED_K_BLOCKS
    return has_two_fragments and has_plain_loop and is_short


@functools.lru_cache(256)
def legal_configs(problem: Problem) -> tuple[Config, ...]:
    if problem.weight_format.is_packed:
        return tuple(config for config in _decoding_configs(problem) if _fits(problem, config))
    configs = [*_many_token_configs(problem), *_few_token_configs(problem)]
    if problem.casts_both_ways:
        configs = [config._replace(casters=True) for config in configs]
    elif problem.copies_transposed and problem.x_dtype == torch.bfloat16:  # which a cast both ways rounds to
        # They pay only over several waves of the largest tiles.
        largest = [each for each in configs if each.tile_m * each.tile_n == 2 * BLOCK**2 and each.multicast]
        configs += [each._replace(casters=True) for each in largest]
    return tuple(config for config in configs if _fits(problem, config))


def _plain_sources(problem: Problem) -> tuple[Source, Source]:
    tokens, weights = (
        Source.FP8 if is_cast else Source.SHARED_PASS
        for is_cast in (problem.x_dtype == FP8, problem.weight_format.is_cast)
    )
    return tokens, Source.SHARED_PASS if problem.weight_transposed else weights


def _stages_can_cast(problem: Problem) -> bool:
    """A stage holds one block, the way it is stored."""
    return has_plain_blocks(problem.recipe) and problem.k % 8 == 0 and problem.grouping is not Grouping.K


def _stages_can_cast_weights(problem: Problem) -> bool:
    # In a stack, the rows after a ragged weight's are the next expert's, and would enter its last block's amax.
    ragged_stack = problem.experts and problem.n % BLOCK
    plain_floats = not problem.weight_format.is_cast and not (
        problem.gated or ragged_stack or problem.weight_transposed
    )
    return plain_floats and _stages_can_cast(problem)


def _many_token_configs(problem: Problem) -> Iterator[Config]:
    sources = _plain_sources(problem)
    lean = problem.weight_scales_by_tma and problem.x_dtype == FP8
    for tile_n, multicast in itertools.product((64, 96, 112, 128), ("", "tokens")):
        yield Config(256, tile_n, *sources, multicast=multicast, lean_producers=lean)
    for tile_n, multicast in itertools.product((32, 64, 96, 112, 128, 160, 176, 192, 256), ("", "tokens", "weights")):
        yield Config(128, tile_n, *sources, multicast=multicast, lean_producers=lean)
    # It leaves one warpgroup idle, but spreads a small product over twice the SMs.
    if sources == (Source.FP8, Source.FP8) and problem.grouping is Grouping.NONE and has_plain_blocks(problem.recipe):
        yield Config(64, 32, *sources, lean_producers=lean)
    if _stages_can_cast_weights(problem):
        yield from (Config(tile_m, BLOCK, sources[0], Source.IN_STAGE) for tile_m in (128, 256))


def _few_token_configs(problem: Problem) -> Iterator[Config]:
    plain_tokens, plain_weights = _plain_sources(problem)
    weights = Source.IN_STAGE if _stages_can_cast_weights(problem) else plain_weights
    for tile_m, tile_n in itertools.product((8, 16, 32, 64, 96, 128), (128, 256)):
        has_plain_floats = plain_tokens is not Source.FP8 and not problem.casts_both_ways
        in_stage = has_plain_floats and tile_m <= 64 and _stages_can_cast(problem)
        for source in [plain_tokens] * (not in_stage or tile_m >= 32) + [Source.IN_STAGE] * in_stage:
            config = functools.partial(Config, tile_m, tile_n, source, weights, swap_ab=True, split_k=True)
            if tile_m * tile_n <= 96 * 256 and (weights is not Source.IN_STAGE or tile_n == BLOCK):
                yield config()
                if source is Source.IN_STAGE and tile_m >= 32 and weights is Source.FP8 and tile_m * tile_n <= 8192:
                    yield config(cast_warps=7)
                # Half an SM has too few registers for the shared pass.
                if weights is Source.FP8 and tile_m <= 32 and tile_n == BLOCK and source is not Source.SHARED_PASS:
                    yield config(ctas_per_sm=2)


def _decoding_configs(problem: Problem) -> Iterator[Config]:
    """Only wgmma's A can come from registers, so FP4 weights are always swapped. See `fp4/mainloop.cuh`."""
    lean = problem.x_dtype == FP8 and not problem.gathered
    for config in _few_token_configs(problem):
        # The scale warps leave no room for more warps. A tile of 128 tokens is slower than one of 96.
        if config.cast_warps == 3 and config.ctas_per_sm == 1 and config.tile_m < BLOCK:
            for tile_m in (48, 64) if config.tile_m == 64 else (config.tile_m,):  # padding costs more here
                yield config._replace(weight_source=Source.FP4, tile_m=tile_m, lean_producers=lean)


def _has_registers(problem: Problem, config: Config) -> bool:
    """For a scale on each column, beside the product and the accumulator."""
    if config.swap_ab:
        return True
    if has_whole_rows(problem.recipe):
        return config.mma_n < 192
    accumulator, product, scales = config.tile_m * config.tile_n // 256, config.mma_n // 2, config.mma_n // 4
    room = 224 if config.lean_producers else 160  # past that, ptxas spills
    return problem.weight_scales_by_tma and config.tile_n <= 160 and accumulator + product + scales <= room


def _has_slots(problem: Problem, config: Config, layout: Layout) -> bool:
    """For the floats of a caster's turn: `SLOTS` in `caster_inputs.cuh`."""
    weight_bytes = problem.weight_format.element_bytes if config.weight_source is Source.IN_STAGE else 1
    free = layout.stages * (config.tile_m + config.tile_n * weight_bytes) * BLOCK
    free += (0 if config.split_k else layout.output_bytes) - problem.k // problem.prologue_width * EXCHANGE_BYTES
    return free // (2 * BLOCK**2) >= max(2, 1 + problem.gated_input + len(problem.held_operands))


def _fits(problem: Problem, config: Config) -> bool:
    layout = layout_of(problem, config)
    if (problem.gated or problem.out_dtype == FP8) and config.tile_n % BLOCK:
        return False
    if problem.gated and config.tile_n == BLOCK and (config.swap_ab or config.casters):
        return False
    # An FP8 output needs its whole scale block in one tile, or in a pair's.
    if _shares_amax(problem, config) and config.multicast != "tokens":
        return False
    if layout.weight_rows_per_scale == 1 and not _has_registers(problem, config):
        return False
    if config.casters and not _has_slots(problem, config, layout):
        return False
    if problem.gathered and config.multicast == "tokens":
        return False
    # An expert's few tokens are one tile, and are cast in its stages.
    if (problem.shares_tokens or problem.combines) and (config.tile_m > 8 or config.token_source is Source.SHARED_PASS):
        return False
    # The shared pass numbers whole strips of each expert's tiles.
    if problem.experts and config.token_source is Source.SHARED_PASS and config.tile_m % unit_rows(problem, 1):
        return False
    return scale_box(problem, config) <= MAX_BOX and layout.stages >= (
        2 if config.swap_ab and config.weight_source is Source.IN_STAGE else 3
    )
