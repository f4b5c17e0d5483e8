"""The kernels that could serve a problem, and how each divides shared memory."""

import enum
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .._base.blocks import BLOCK, FP8, round_up
from .._base.recipe import has_plain_blocks, has_whole_rows
from .problem import Problem

MATH_WARPS = 8
STRIP_ROWS = 16
SLICE_COLUMNS = 64
MAX_BOX = 256  # elements on a side of what TMA copies
MAX_SPLIT = 8  # the largest portable cluster
MAX_STAGES = 16
SM_SHARED_BYTES = 228 * 1024
RESERVED_BYTES_PER_CTA = 1024


class Origin(enum.Enum):
    """How an operand reaches the tensor cores; `Source` in `arguments.cuh`."""

    FP8 = enum.auto()
    SHARED_PASS = enum.auto()
    IN_STAGE = enum.auto()


@dataclass(frozen=True)
class Config:
    tokens: int  # in a tile
    features: int  # weight rows in a tile
    token_origin: Origin
    weight_origin: Origin
    swapped: bool = False
    multicast: str = ""  # the operand that a pair of CTAs shares: "tokens", "weights" or none
    cast_warps: int = 3
    lean_producers: bool = False  # they cast nothing, and leave their registers to the math warps
    ctas_per_sm: int = 1  # two leave room for the next kernel to start beside this one

    @property
    def part_width(self) -> int:
        """The N of one wgmma. Its product and the tile's totals must fit in registers together."""
        width = self.tokens if self.swapped else self.features
        return BLOCK if width == 2 * BLOCK else width

    @property
    def warps(self) -> int:
        return MATH_WARPS + 1 + self.cast_warps

    @property
    def registers(self) -> tuple[int, int]:
        """For each math thread and each producer thread; zeros if they keep the equal shares they start with."""
        if self.lean_producers:
            return 240, 24
        return (216, 72) if self.cast_warps == 3 and self.ctas_per_sm == 1 else (0, 0)

    @property
    def name(self) -> str:
        parts = ["few" if self.swapped else "many", f"{self.tokens}x{self.features}"]
        parts += [f"pair_{self.multicast}"] * bool(self.multicast)
        for letter, origin in (("x", self.token_origin), ("w", self.weight_origin)):
            parts += [f"{letter}_{origin.name.lower()}"] * (origin is not Origin.FP8)
        parts += [f"{self.cast_warps}_casters"] * (self.cast_warps != 3) + ["half_sm"] * (self.ctas_per_sm == 2)
        return "_".join(parts)


class Layout(NamedTuple):
    """`Shared` in `pipeline.cuh`, which asserts that it fits."""

    stages: int
    weight_rows_per_slot: int  # that share a scale wherever a tile starts
    chunk_bytes: int
    output_bytes: int
    shared_bytes: int
    scale_ring: int


@functools.lru_cache(4096)
def layout_of(problem: Problem, config: Config) -> Layout:
    rows_per_slot = math.gcd(problem.weight_scale_rows, config.features, problem.out_width if problem.gated else 0)
    rows_per_slot = rows_per_slot if rows_per_slot >= 16 else 1
    slots = config.features // rows_per_slot
    scale_ring = 64 if slots <= 2 else 32 if slots <= 16 else 8
    scale_ring_bytes = 4 * scale_ring * round_up(slots, 32 if problem.is_weight_gradient else 4 if slots > 2 else 1)
    weight_bytes, token_bytes = config.features * BLOCK, config.tokens * BLOCK
    if config.weight_origin is Origin.IN_STAGE:
        weight_bytes *= problem.weight_dtype.itemsize
    if config.token_origin is Origin.IN_STAGE:
        token_bytes *= problem.x_dtype.itemsize * (1 + problem.gated_input)
    token_slots = round_up(scale_box(problem, config), 32)
    barriers = 3 + (config.weight_origin is Origin.IN_STAGE)
    stage_bytes = weight_bytes + token_bytes + 4 * token_slots * (1 + problem.sums_rows) + 8 * barriers
    expert_table_bytes = 3 * 4 * round_up(problem.experts, 64) + 3 * 32 if problem.experts else 0
    fixed_bytes = scale_ring_bytes + expert_table_bytes + 128 * (1 + problem.is_weight_gradient)
    room = SM_SHARED_BYTES // config.ctas_per_sm - RESERVED_BYTES_PER_CTA - fixed_bytes
    most_stages = min(MAX_STAGES, scale_ring)

    chunk_bytes = 0
    if config.swapped:
        output_bytes = config.tokens * (config.features + 4) * 4
    else:
        if problem.out_dtype == FP8:
            chunk_bytes = BLOCK
        elif problem.out_dtype.itemsize == 2 and problem.out_width % 8 == 0:
            chunk_bytes = math.gcd(BLOCK, 2 * config.part_width)
        # At least 2 KB a warp; and whatever the stages leave, up to a whole tile.
        chunk_for_all = MATH_WARPS * 16 * max(chunk_bytes, 1)
        spare = room - min(most_stages, (room - MATH_WARPS * 2048) // stage_bytes) * stage_bytes
        output_bytes = (
            min(spare, 2 * config.tokens * config.features) // chunk_for_all * chunk_for_all if chunk_bytes else 128
        )
    stages = min(most_stages, (room - output_bytes) // stage_bytes)
    return Layout(
        stages, rows_per_slot, chunk_bytes, output_bytes, stages * stage_bytes + output_bytes + fixed_bytes, scale_ring
    )


def scale_box(problem: Problem, config: Config) -> int:
    """How many token scales a stage holds; see `SCALES_START_EARLY` in `pipeline.cuh`."""
    return config.tokens + 4 * bool(problem.experts and config.token_origin is not Origin.IN_STAGE)


def unit_rows(problem: Problem, scale_rows: int) -> int:
    """Of one ticket in a shared pass; `UNIT_ROWS` in `pipeline.cuh`."""
    if scale_rows > 1:
        return BLOCK
    return 1 if has_whole_rows(problem.recipe) else SLICE_COLUMNS if problem.transposes_tokens else STRIP_ROWS


def splits_of(problem: Problem, config: Config) -> list[int]:
    splits = range(1, (min(MAX_SPLIT, problem.k_sums) if config.swapped else 1) + 1)
    # At half an SM each, the time of other cluster sizes is erratic.
    return [split for split in splits if config.ctas_per_sm == 1 or split.bit_count() == 1]


def tile_columns(problem: Problem, config: Config) -> int:
    return config.features // (1 + problem.gated)


@functools.lru_cache(256)
def legal_configs(problem: Problem) -> tuple[Config, ...]:
    return tuple(
        config for config in (*_many_token_configs(problem), *_few_token_configs(problem)) if _fits(problem, config)
    )


def _plain_origins(problem: Problem) -> tuple[Origin, Origin]:
    tokens, weights = (
        Origin.FP8 if dtype == FP8 else Origin.SHARED_PASS for dtype in (problem.x_dtype, problem.weight_dtype)
    )
    return tokens, Origin.SHARED_PASS if problem.transposes_weight else weights


def _stages_can_cast(problem: Problem) -> bool:
    """A stage holds one block, the way it is stored."""
    return has_plain_blocks(problem.recipe) and problem.k % 8 == 0 and not problem.is_weight_gradient


def _stages_can_cast_weights(problem: Problem) -> bool:
    # In a stack, the rows after a ragged weight's are the next expert's, and would enter its last block's amax.
    ragged_stack = problem.experts and problem.n % BLOCK
    plain_floats = problem.weight_dtype != FP8 and not (problem.gated or ragged_stack or problem.transposes_weight)
    return plain_floats and _stages_can_cast(problem)


def _many_token_configs(problem: Problem) -> Iterator[Config]:
    origins = _plain_origins(problem)
    lean = problem.is_weight_gradient and not problem.transposes_tokens
    for features, multicast in itertools.product((64, 96, 112, 128), ("", "tokens")):
        yield Config(256, features, *origins, multicast=multicast, lean_producers=lean)
    for features, multicast in itertools.product((32, 64, 96, 112, 128, 160, 176, 192, 256), ("", "tokens", "weights")):
        yield Config(128, features, *origins, multicast=multicast, lean_producers=lean)
    if _stages_can_cast_weights(problem):
        yield from (Config(tokens, BLOCK, origins[0], Origin.IN_STAGE) for tokens in (128, 256))


def _few_token_configs(problem: Problem) -> Iterator[Config]:
    plain_tokens, plain_weights = _plain_origins(problem)
    weights = Origin.IN_STAGE if _stages_can_cast_weights(problem) else plain_weights
    for tokens, features in itertools.product((8, 16, 32, 64, 96, 128), (128, 256)):
        in_stage = (
            plain_tokens is not Origin.FP8 and tokens <= 64 and _stages_can_cast(problem) and not problem.gathered
        )
        for origin in [plain_tokens] * (not in_stage or tokens >= 32) + [Origin.IN_STAGE] * in_stage:
            config = functools.partial(Config, tokens, features, origin, weights, swapped=True)
            if tokens * features <= 96 * 256 and (weights is not Origin.IN_STAGE or features == BLOCK):
                yield config()
                if origin is Origin.IN_STAGE and tokens >= 32 and weights is Origin.FP8 and tokens * features <= 8192:
                    yield config(cast_warps=7)
                # Half an SM has too few registers for the shared pass.
                if weights is Origin.FP8 and tokens <= 32 and features == BLOCK and origin is not Origin.SHARED_PASS:
                    yield config(ctas_per_sm=2)


def _has_registers(problem: Problem, config: Config) -> bool:
    """For a scale on each column, beside the product and the totals."""
    if config.swapped:
        return True
    if has_whole_rows(problem.recipe):
        return config.part_width < 192
    totals, product, scales = config.tokens * config.features // 256, config.part_width // 2, config.part_width // 4
    room = 224 if config.lean_producers else 160  # past that, ptxas spills
    return problem.is_weight_gradient and config.features <= 160 and totals + product + scales <= room


def _fits(problem: Problem, config: Config) -> bool:
    layout = layout_of(problem, config)
    # A gate needs its up block in the same tile, and an FP8 output its whole scale block.
    if (problem.gated and config.features != 2 * BLOCK) or (problem.out_dtype == FP8 and config.features % BLOCK):
        return False
    if layout.weight_rows_per_slot == 1 and not _has_registers(problem, config):
        return False
    # The shared pass numbers whole strips of each expert's tiles.
    if problem.experts and config.token_origin is Origin.SHARED_PASS and config.tokens % unit_rows(problem, 1):
        return False
    return scale_box(problem, config) <= MAX_BOX and layout.stages >= (
        2 if config.swapped and config.weight_origin is Origin.IN_STAGE else 3
    )
