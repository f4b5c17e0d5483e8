"""The kernels of a chain, and how its steps share the grid. See `gemm/chain.cuh`."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._calls.chain_call import MAX_STEPS
from .._formats.blocks import BLOCK, FP8, ceil_div, round_up
from .._formats.recipe import has_plain_blocks
from .arguments import NextKernel, Plan, StepPlan, divisor, raster
from .card import Card
from .config import (
    MAX_CLUSTER,
    MAX_STAGES,
    RESERVED_BYTES_PER_CTA,
    SM_SHARED_BYTES,
    STRIP_ROWS,
    Config,
    Layout,
    Source,
    layout_of,
    partial_sum_bytes,
)
from .problem import Grouping, Problem
from .tiling import Tiling

TILE_TOKENS = 8, 16, 32, 64
# Of weights, that the grid has asked for and not got: once a step has its tokens, and before.
BYTES_IN_FLIGHT, BYTES_IN_FLIGHT_WAITING = 8 << 20, 4 << 20
STAGE_BYTES = BLOCK * BLOCK
PREFETCH_BLOCKS = 4
BARRIER_BYTES = 256  # and the other small members of `Storage`


class ChainKernel(NamedTuple):
    """One for each step. The layouts differ only in how many weight rows share a scale."""

    problems: tuple[Problem, ...]
    configs: tuple[Config, ...]
    layouts: tuple[Layout, ...]

    @property
    def tile_m(self) -> int:
        return self.configs[0].tile_m


class ChainTiling(NamedTuple):
    kernel: ChainKernel
    cluster: int  # CTAs
    steps: tuple[Tiling, ...]  # their clusters are the kernel's teams

    @property
    def clusters(self) -> int:
        return ceil_div(max(step.ctas for step in self.steps), self.cluster)


def _can_be_a_step(problem: Problem) -> bool:
    """A step streams FP8 weights, and a tile's columns must be whole blocks of the next step's tokens."""
    is_dense = problem.grouping is Grouping.NONE and not (problem.weight_transposed or problem.accumulates)
    is_inference = not (problem.copies_transposed or problem.keeps_sums)
    is_cast = problem.weight_dtype == FP8 and has_plain_blocks(problem.recipe)
    return is_dense and is_inference and is_cast and not problem.gated_input and problem.n * problem.k > 0


@functools.lru_cache(256)
def chain_kernels(problems: tuple[Problem, ...]) -> tuple[ChainKernel, ...]:
    """For each of `TILE_TOKENS`. There are none if the steps can only run one by one."""
    hands_on = all(len(problem.product_widths) == 1 for problem in problems[:-1])
    if not (1 < len(problems) <= MAX_STEPS and hands_on and all(map(_can_be_a_step, problems))):
        return ()
    return tuple(_kernel(problems, tile_m) for tile_m in TILE_TOKENS)


def _kernel(problems: tuple[Problem, ...], tile_m: int) -> ChainKernel:
    configs = tuple(_config(problem, tile_m) for problem in problems)
    alone = [layout_of(*step) for step in zip(problems, configs)]
    scales = max(BLOCK // layout.weight_rows_per_scale for layout in alone)
    scale_stages = min(layout.weight_scale_stages for layout in alone)
    fixed_bytes = 4 * scale_stages * round_up(scales, 4 if scales > 2 else 1) + BARRIER_BYTES
    token_scale_bytes = 4 * round_up(tile_m, 32) * (1 + any(problem.sums_rows for problem in problems))
    stage_bytes = STAGE_BYTES + tile_m * BLOCK + token_scale_bytes + 3 * 8
    # There is room to cut a plain step's K as far as a cluster can. A gated one has twice the sums.
    sum_bytes = max(partial_sum_bytes(each, 1 if each.tile_n > BLOCK else MAX_CLUSTER) for each in configs)

    def shared_bytes(stages: int) -> int:
        return stages * stage_bytes + sum_bytes + fixed_bytes

    room = SM_SHARED_BYTES - RESERVED_BYTES_PER_CTA
    stages = max(each for each in range(min(MAX_STAGES, scale_stages) + 1) if shared_bytes(each) <= room)
    sizes = sum_bytes, shared_bytes(stages), scale_stages
    layouts = tuple(Layout(stages, each.weight_rows_per_scale, 0, *sizes, False) for each in alone)
    return ChainKernel(problems, configs, layouts)


def _config(problem: Problem, tile_m: int) -> Config:
    tokens = Source.FP8 if problem.x_dtype == FP8 else Source.SHARED_PASS
    return Config(tile_m, BLOCK * (1 + problem.gated), tokens, Source.FP8, swap_ab=True, split_k=True, cast_warps=1)


def step_tilings(kernel: ChainKernel, index: int, cluster: int, card: Card) -> Iterator[Tiling]:
    """One for each split that the cluster allows."""
    problem, config = kernel.problems[index], kernel.configs[index]
    tiles = sum(ceil_div(width, BLOCK) for width in problem.product_widths)
    for split in range(1, min(cluster, problem.k_blocks) + 1):
        if cluster % split == 0 and partial_sum_bytes(config, split) <= kernel.layouts[index].output_bytes:
            waves = ceil_div(tiles, card.resident_clusters(cluster) * cluster // split)
            yield Tiling(config, split, split, config.tile_m, BLOCK, 1, tiles, waves, ceil_div(tiles, waves), None)


def chain_plans(tiling: ChainTiling) -> Sequence[Plan]:
    kernel, plans = tiling.kernel, list[Plan]()
    strips = ceil_div(kernel.tile_m, STRIP_ROWS) * kernel.problems[0].k_blocks
    writers = min(strips, tiling.clusters * tiling.cluster)
    for step in tiling.steps:
        windows = (
            min(max(1, round(limit / STAGE_BYTES / step.ctas)), kernel.layouts[0].stages)
            for limit in (BYTES_IN_FLIGHT, BYTES_IN_FLIGHT_WAITING)
        )
        plans.append(
            Plan(
                raster(1, step.across, 1),
                divisor(step.split),
                divisor(1),
                divisor(step.split),
                step=StepPlan(step.clusters, writers, *windows),
                prefetch_blocks=0 if plans else PREFETCH_BLOCKS,
                next_may_start=NextKernel.AT_START,
                weights_read_once=True,
            )
        )
        writers = step.ctas
    return plans
