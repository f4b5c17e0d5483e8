"""Launches the stand-alone cast."""

import ctypes
import math

import torch

from .._formats.blocks import BLOCK, FP4_GROUP, FP8, ceil_div, empty_rows, width_of
from .._formats.recipe import DEFAULT, Recipe, empty_scales_for, has_whole_rows, weight_scale_rows, weight_scale_shape
from .._jit.driver import Grid
from .._jit.render import Program
from .._planning.arguments import Matrix
from .._planning.config import STRIP_ROWS
from .._planning.source import decode_weight_source, quantize_source, weight_copies_source
from .addressing import addressable, row_stride
from .steps import launch_once

WARPS = 4


def quantize(x: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    values, scale = empty_rows(x, x.shape, FP8), empty_scales_for(x, recipe)
    cast_tokens(x, values, scale, recipe)
    return values.contiguous(), scale


def cast_tokens(x: torch.Tensor, values: torch.Tensor, scale: torch.Tensor, recipe: Recipe = DEFAULT) -> None:
    rows = math.prod(x.shape[:-1])
    ctas = token_cast_grid(rows, scale.shape[-1], recipe).ctas[0]
    matrix = Matrix(rows=rows, scale_row_stride=1, scale_block_stride=scale.stride(-1))
    _launch(quantize_source(x.dtype, x.shape[-1], 1, recipe), x, values, scale, matrix, ctas)


def token_cast_grid(rows: int, scales: int, recipe: Recipe) -> Grid:
    """`scales` are each row's."""
    warps = rows if has_whole_rows(recipe) else ceil_div(rows, STRIP_ROWS) * scales
    return Grid((ceil_div(warps, WARPS), 1), 32 * WARPS)


def quantize_weight(weight: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    values = empty_rows(weight, weight.shape, FP8)
    scale = weight.new_empty(weight_scale_shape(weight.shape, recipe), dtype=torch.float32)
    if has_whole_rows(recipe):
        cast_tokens(weight, values, scale, recipe)
    else:
        source = quantize_source(weight.dtype, weight.shape[-1], weight_scale_rows(recipe), recipe)
        matrix = Matrix(rows=weight.shape[-2], scale_row_stride=scale.shape[-1])
        _launch(source, weight, values, scale, matrix, scale.numel())
    return values, scale


def decode_weight(data: torch.Tensor, exponents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    shape, exponents = (*data.shape[:-1], width_of(data)), exponents.contiguous()
    values, scale = (
        empty_rows(data, shape, FP8),
        data.new_empty(weight_scale_shape(shape, DEFAULT), dtype=torch.float32),
    )
    matrix = Matrix(rows=shape[-2], sources=exponents.data_ptr())
    _launch(decode_weight_source(shape[-1]), data, values, scale, matrix, scale.numel(), BLOCK * BLOCK // FP4_GROUP)
    return values, scale


def weight_copies(weight: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, ...]:
    """The values, their scales, their transposed copy, and the floats' `checksums`."""
    n, k = weight.shape
    values, transposed = empty_rows(weight, (n, k), FP8), empty_rows(weight, (k, n), FP8)
    scale = weight.new_empty(weight_scale_shape(weight.shape, recipe), dtype=torch.float32)
    straight = Matrix(values=values.data_ptr(), value_stride=row_stride(values), scales=scale.data_ptr())
    copy = Matrix(values=transposed.data_ptr(), value_stride=row_stride(transposed))
    return values, scale, transposed, _read_blocks(weight, recipe, straight, copy)


def checksums(weight: torch.Tensor) -> torch.Tensor:
    return _read_blocks(weight, None, Matrix(), Matrix())


def _read_blocks(weight: torch.Tensor, recipe: Recipe | None, straight: Matrix, transposed: Matrix) -> torch.Tensor:
    weight, (n, k) = addressable(weight), weight.shape
    transposed.floats, transposed.float_stride = weight.data_ptr(), row_stride(weight)
    blocks = ceil_div(n, BLOCK) * ceil_div(k, BLOCK)
    sums = weight.new_empty(blocks * WARPS, dtype=torch.int32)
    parameters = straight, transposed, ctypes.c_void_p(sums.data_ptr())
    launch_once(weight_copies_source(weight.dtype, n, k, recipe), weight.get_device(), parameters, blocks, 32 * WARPS)
    return sums


def _launch(
    source: Program,
    x: torch.Tensor,
    values: torch.Tensor,
    scale: torch.Tensor,
    matrix: Matrix,
    ctas: int,
    threads: int = 32 * WARPS,
) -> None:
    x = addressable(x)
    matrix.floats, matrix.values, matrix.scales = x.data_ptr(), values.data_ptr(), scale.data_ptr()
    matrix.float_stride, matrix.value_stride = row_stride(x), row_stride(values)
    launch_once(source, x.get_device(), [matrix], ctas, threads)
