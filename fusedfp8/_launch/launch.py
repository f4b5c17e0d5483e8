"""A loaded kernel, and its launch for a few neighbouring token counts. Neither holds an address, or ever changes."""

from typing import NamedTuple

from .._formats.blocks import ROW_ALIGNMENT, ceil_div, round_up, scale_block_stride
from .._jit import driver
from .._planning.arguments import Plan
from .._planning.config import Config, Layout, Source, caster_maps_of, layout_of
from .._planning.problem import Problem
from .._planning.source import gemm_source
from .._planning.tiling import Tiling, spare_rows

WORKSPACE_ALIGNMENT = 128


class WeightWorkspace(NamedTuple):
    """The shared pass's room for the weights."""

    offsets: list[tuple[int, int]]  # of each one's values and of its scales
    size: int


def _value_bytes(rows: int, k: int) -> int:
    return round_up(rows * round_up(k, ROW_ALIGNMENT), WORKSPACE_ALIGNMENT)


def _weight_workspace(problem: Problem, config: Config) -> WeightWorkspace:
    offsets, size, stacked = [], 0, max(1, problem.experts)
    for height in problem.heights if config.weight_source is Source.SHARED_PASS else ():
        scale_offset = size + _value_bytes(stacked * height, problem.k)
        offsets.append((size, scale_offset))
        # A weight that is FP8 already, and is only transposed, keeps its own scales.
        scales = (
            0
            if problem.weight_format.is_cast
            else ceil_div(height, problem.weight_format.scale_rows) * problem.k_scales
        )
        size = scale_offset + round_up(4 * stacked * scales, WORKSPACE_ALIGNMENT)
    return WeightWorkspace(offsets, size)


class Kernel:
    """Or one step of a chain's."""

    def __init__(self, problem: Problem, config: Config, layout: Layout, handle: driver.Handle) -> None:
        self.problem, self.config, self.layout, self.handle = problem, config, layout, handle
        self.caster_maps = caster_maps_of(problem, config)
        self.threads = 32 * config.warps
        self.weight_workspace = _weight_workspace(problem, config)

    @classmethod
    def load(cls, problem: Problem, config: Config, device: int) -> "Kernel":
        """The device must be current."""
        layout = layout_of(problem, config)
        return cls(problem, config, layout, driver.load(gemm_source(problem, config), device, layout.shared_bytes))


class Launch:
    """The workspace holds the weights, the tokens' values, their scales, and then the sums of K's slices."""

    __slots__ = (
        "follows_cast",
        "grid",
        "kernel",
        "needs_counters",
        "plan",
        "problem",
        "slice_offset",
        "token_rows",
        "token_scale_stride",
        "token_stride",
        "token_value_bytes",
        "workspace_bytes",
    )

    def __init__(
        self, kernel: Kernel, problem: Problem, m: int, tiling: Tiling, plan: Plan, follows_cast: bool = False
    ) -> None:
        """`problem` is the kernel's, with the K of this launch. `m` is the most rows that it serves.

        A cast kernel that it follows leaves the tokens where the shared pass would.
        """
        self.kernel, self.problem, self.follows_cast = kernel, problem, follows_cast
        ctas = tiling.cluster, tiling.clusters
        self.grid = driver.Grid(ctas, kernel.threads, kernel.layout.shared_bytes, tiling.cluster > 1)
        self.plan = bytes(plan)
        self.token_rows = self.token_stride = self.token_scale_stride = self.token_value_bytes = 0
        self.workspace_bytes = kernel.weight_workspace.size
        shares_tokens = kernel.config.token_source is Source.SHARED_PASS
        self.needs_counters = shares_tokens or self.workspace_bytes > 0 or tiling.slices > 1
        if shares_tokens or follows_cast:
            self.token_rows = rows = m + spare_rows(problem, m, tiling)
            self.token_stride, self.token_scale_stride = round_up(problem.k, ROW_ALIGNMENT), scale_block_stride(rows)
            self.token_value_bytes = _value_bytes(rows, problem.k)
            self.workspace_bytes += self.token_value_bytes + 4 * problem.token_scale_blocks * self.token_scale_stride
        self.slice_offset = round_up(self.workspace_bytes, WORKSPACE_ALIGNMENT)
        if tiling.slices > 1:
            # `PairSums` in `split_k.cuh`: two tokens' four columns, and their row sums.
            per_slice = kernel.config.tile_m // 2 * kernel.config.tile_n // 4 * 40
            self.workspace_bytes = self.slice_offset + tiling.clusters * per_slice

    def tokens_in(self, workspace: int) -> tuple[tuple[int, int], tuple[int, int, int]]:
        """Where their values and their scales lie, with the strides."""
        start = workspace + self.kernel.weight_workspace.size
        return (start, self.token_stride), (start + self.token_value_bytes, 1, self.token_scale_stride)
