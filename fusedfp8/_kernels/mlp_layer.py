"""A launcher for an MLP's two GEMMs, with their weights and biases worked into the arguments already."""

import functools
import itertools
from typing import NamedTuple

import torch

from .._base.blocks import BLOCK, ROW_ALIGNMENT, ceil_div, round_up, scale_block_stride
from .._base.call import LinearCall
from .._jit import driver
from .addressing import contiguous_layout, locate_rows
from .cast_apart import CastApart
from .launch import WORKSPACE_ALIGNMENT, Launch
from .launcher import Launcher, reserve
from .operands import RECENT
from .plain_layer import FixedOperands
from .steady import Placement, SteadyGemm


class MLPLayer:
    """The first GEMM gives FP8. Its values, their scales and both workspaces share one allocation."""

    def __init__(self, first: Launcher | CastApart, second: Launcher, calls: tuple[LinearCall, LinearCall]) -> None:
        self.launchers, self.device = (first, second), second.device
        self.first = FixedOperands(first.fused if isinstance(first, CastApart) else first, calls[0])
        self.second = FixedOperands(second, calls[1])
        self.needs_no_copy = self.first.needs_no_copy and self.second.needs_no_copy
        self.n, self.out_dtype = len(calls[1].weight), calls[1].out_dtype
        self.steady: tuple[torch.Size, _Plan, SteadyGemm, SteadyGemm] | None = None  # as a `PlainLayer`'s

    def run(self, x: torch.Tensor) -> torch.Tensor | None:
        """None if a separate cast is faster for this many tokens."""
        device, steady, address = self.device, self.steady, x.data_ptr()
        if not driver.is_current(device):
            return driver.on_device(device, self.run, x)
        if steady is None or steady[0] != x.shape or address % ROW_ALIGNMENT or not x.is_contiguous():
            return self._run_any(x)
        _, plan, first, second = steady
        inner = driver.empty(device, plan.ends[-1:], (1,), torch.uint8)
        out, start = driver.empty(device, plan.out_shape, plan.out_strides, self.out_dtype), inner.data_ptr()
        first(address, start)
        second(start, out.data_ptr())
        return out

    def _run_any(self, x: torch.Tensor) -> torch.Tensor | None:
        if (plan := _plan(*self.launchers, x.shape)) is None:
            return None
        first, second, m, shape, strides, value_stride, block_stride, (scales, first_room, second_room, end) = plan
        held: list[torch.Tensor] = []
        start, out = reserve(self.device, end, held), driver.empty(self.device, shape, strides, self.out_dtype)
        inner, inner_scales = (start, value_stride), (start + scales, 1, block_stride)
        self.first.run(first, m, locate_rows(x, held), None, inner, start + scales, start + first_room)
        self.second.run(second, m, inner, inner_scales, (out.data_ptr(), self.n), 0, start + second_room)
        if first_room == end and len(held) == 1:  # no workspace, and x is read where it lies
            between = Placement(value_stride, scales)
            gemms = (
                self.first.steady(first, m, Placement(x.shape[-1]), between),
                self.second.steady(second, m, between, Placement(self.n)),
            )
            self.steady = x.shape, plan, *gemms
        return out


class _Plan(NamedTuple):
    first: Launch
    second: Launch
    m: int
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    value_stride: int
    scale_block_stride: int
    ends: tuple[int, ...]  # of the values, the scales and each workspace, in their allocation


@functools.lru_cache(RECENT)
def _plan(first: Launcher | CastApart, second: Launcher, x_shape: torch.Size) -> _Plan | None:
    m, shape, strides = contiguous_layout(x_shape, second.problem.n)
    if isinstance(first, CastApart):
        if first.is_faster(m):
            return None
        first = first.fused
    launches, width = (first.launch_for(m), second.launch_for(m)), second.problem.k
    value_stride, block_stride = round_up(width, ROW_ALIGNMENT), scale_block_stride(m)
    sizes = m * value_stride, 4 * ceil_div(width, BLOCK) * block_stride, *(each.workspace_bytes for each in launches)
    ends = tuple(itertools.accumulate(round_up(size, WORKSPACE_ALIGNMENT) for size in sizes))
    return _Plan(*launches, m, shape, strides, value_stride, block_stride, ends)
