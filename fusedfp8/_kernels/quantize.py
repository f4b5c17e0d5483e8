"""Launches the stand-alone cast."""

import math

import torch

from .._base.blocks import BLOCK, ceil_div, empty_token_scales, weight_scale_shape
from .._jit.driver import launch_once
from .addressing import addressable, empty_values, row_stride
from .arguments import Matrix
from .config import STRIP_ROWS
from .source import quantize_source

WARPS = 4


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values, scale = empty_values(x, x.shape), empty_token_scales(x, x.shape)
    cast_tokens(x, values, scale)
    return values.contiguous(), scale


def cast_tokens(x: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    rows = math.prod(x.shape[:-1])
    strips = ceil_div(rows, STRIP_ROWS) * ceil_div(x.shape[-1], BLOCK)
    _launch(x, values, scale, Matrix(rows=rows, scale_block_stride=scale.stride(-1)), 1, ceil_div(strips, WARPS))


def quantize_weight(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values = empty_values(weight, weight.shape)
    scale = weight.new_empty(weight_scale_shape(weight.shape), dtype=torch.float32)
    _launch(
        weight, values, scale, Matrix(rows=weight.shape[-2], scale_row_stride=scale.shape[-1]), BLOCK, scale.numel()
    )
    return values.contiguous(), scale


def _launch(
    x: torch.Tensor, values: torch.Tensor, scale: torch.Tensor, matrix: Matrix, scale_rows: int, grid: int
) -> None:
    x, device = addressable(x), x.get_device()
    matrix.floats, matrix.values, matrix.scales = x.data_ptr(), values.data_ptr(), scale.data_ptr()
    matrix.float_stride, matrix.value_stride = row_stride(x), row_stride(values)
    launch_once(quantize_source(x.dtype, x.shape[-1], scale_rows), device, [matrix], grid, 32 * WARPS)
