"""A launcher for an MLP's two GEMMs, with their weights and biases worked into the arguments already."""

import functools
from typing import Any

import torch

from .._base.blocks import BLOCK, ROW_ALIGNMENT, ceil_div, round_up, scale_block_stride
from .._base.call import LinearCall
from .._jit import driver
from .addressing import locate_rows
from .cast_apart import CastApart
from .launch import WORKSPACE_ALIGNMENT, Launch
from .launcher import NO_WORKSPACE, Launcher, reserve
from .operands import (
    REMEMBERED,
    Rows,
)
from .plain_layer import FixedOperands, Workspace


class MLPLayer:
    """The first GEMM gives FP8. Its values and its scales share one allocation."""

    def __init__(self, first: Launcher | CastApart, second: Launcher, calls: tuple[LinearCall, LinearCall]) -> None:
        self.casts_apart = first.is_faster if isinstance(first, CastApart) else None
        self.first, self.second = first.fused if isinstance(first, CastApart) else first, second
        self.operands = FixedOperands(self.first, calls[0]), FixedOperands(second, calls[1])
        self.n, inner_width = calls[1].weight.shape
        self.inner_stride, self.inner_blocks = round_up(inner_width, ROW_ALIGNMENT), ceil_div(inner_width, BLOCK)
        self.out_dtype, self.out_device = calls[1].out_dtype, calls[1].x.device

    def __call__(self, x: torch.Tensor) -> torch.Tensor | None:
        """None if a separate cast is faster for this many tokens."""
        device = self.first.device
        if not driver.is_current(device):
            return driver.on_device(device, self, x)
        *row_shape, k = x.shape
        m = x.numel() // k
        if (plan := _plan(self, m)) is None:
            return None
        first, second, value_bytes, inner_bytes = plan
        stream = driver.current_stream(device)
        held: list[torch.Tensor] = []
        first_room = reserve(first, x, stream, held) if first.workspace_bytes else NO_WORKSPACE
        second_room = reserve(second, x, stream, held) if second.workspace_bytes else NO_WORKSPACE
        inner = torch.empty(inner_bytes, dtype=torch.uint8, device=self.out_device)
        out = torch.empty((*row_shape, self.n), dtype=self.out_dtype, device=self.out_device)
        values = inner.data_ptr()
        addresses = locate_rows(x, held), values, values + value_bytes, out.data_ptr()
        of_first, of_second = _parameters(self, first, second, m, *addresses, first_room, second_room)
        driver.launch(first.kernel.handle, first.grid, stream, of_first)
        driver.launch(second.kernel.handle, second.grid, stream, of_second)
        return out


@functools.lru_cache(REMEMBERED)
def _plan(layer: MLPLayer, m: int) -> tuple[Launch, Launch, int, int] | None:
    """The launches, the bytes of the values between them, and those bytes with the scales'."""
    if layer.casts_apart and layer.casts_apart(m):
        return None
    value_bytes = round_up(m * layer.inner_stride, WORKSPACE_ALIGNMENT)
    inner_bytes = value_bytes + 4 * layer.inner_blocks * scale_block_stride(m)
    return layer.first.launch_for(m), layer.second.launch_for(m), value_bytes, inner_bytes


@functools.lru_cache(REMEMBERED)
def _parameters(
    layer: MLPLayer,
    first: Launch,
    second: Launch,
    m: int,
    x: Rows,
    values: int,
    scales: int,
    out: int,
    first_room: Workspace,
    second_room: Workspace,
) -> tuple[Any, Any]:
    inner, inner_scales = (values, layer.inner_stride), (scales, 1, scale_block_stride(m))
    return (
        layer.operands[0].parameters(first, m, x, None, inner, scales, first_room),
        layer.operands[1].parameters(second, m, inner, inner_scales, (out, layer.n), 0, second_room),
    )
