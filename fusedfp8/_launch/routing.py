"""Launches the small kernels around an expert layer's GEMMs."""

import torch
from torch import Tensor

from .._formats.blocks import BLOCK, FP8, ceil_div, scale_block_stride
from .._formats.recipe import Recipe, empty_scales_for, has_plain_blocks
from .._jit.driver import Grid
from .._planning import arguments
from .._planning.source import combine_source, swiglu_gradient_source
from .steps import launch_once

SORT_THREADS, COMBINE_THREADS, GRADIENT_WARPS = 1024, 128, 4
PLACE_THREADS, BLOCK_LANES = 128, 8
# Each CTA of the sort reads every id, so more of them would only crowd L2.
MOST_SORT_CTAS = 32
LEAST_SORT_SHARE = 256  # choices; a CTA's warps place theirs one after another


def sort_grid(choices: int) -> Grid:
    return Grid((min(MOST_SORT_CTAS, ceil_div(choices, LEAST_SORT_SHARE)), 1), SORT_THREADS)


def place_grid(row_blocks: int) -> Grid:
    return Grid((ceil_div(row_blocks * BLOCK_LANES, PLACE_THREADS), 1), PLACE_THREADS)


def combine_grid(tokens: int, width: int) -> Grid:
    return Grid((tokens * ceil_div(width, 8 * COMBINE_THREADS), 1), COMBINE_THREADS)


def combine(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    rows, positions, weights = (_dense(each) for each in (rows, positions, weights))
    width, top_k = rows.shape[-1], positions.shape[-1]
    out = rows.new_empty((*positions.shape[:-1], width))
    argument = arguments.Combination(*(tensor.data_ptr() for tensor in (rows, weights, positions, out)), top_k)
    ctas = combine_grid(positions.numel() // top_k, width).ctas[0]
    launch_once(combine_source(rows.dtype, weights.dtype, width), rows.get_device(), [argument], ctas, COMBINE_THREADS)
    return out


def swiglu_gradient(
    sums: Tensor, d_inner: Tensor, positions: Tensor, weights: Tensor, recipe: Recipe | None = None
) -> list[Tensor]:
    assert recipe is None or (has_plain_blocks(recipe) and d_inner.shape[1] % BLOCK == 0)
    inputs = [_dense(each) for each in (sums, d_inner, positions, weights.float())]
    outputs = empty_swiglu_gradient(sums, d_inner, positions, weights, recipe)
    argument = arguments.SwigluGradient(*(tensor.data_ptr() for tensor in (*inputs, *outputs)))
    argument.choices, argument.scale_block_stride = positions.numel(), scale_block_stride(len(sums))
    source, ctas = swiglu_gradient_source(d_inner.shape[1], recipe), ceil_div(positions.numel(), GRADIENT_WARPS)
    launch_once(source, sums.get_device(), [argument], ctas, 32 * GRADIENT_WARPS)
    return outputs


def empty_swiglu_gradient(
    sums: Tensor, d_inner: Tensor, positions: Tensor, _: Tensor, recipe: Recipe | None
) -> list[Tensor]:
    cast = [sums.new_empty(sums.shape, dtype=FP8), empty_scales_for(sums, recipe)] if recipe else []
    d_weights = sums.new_empty(positions.shape, dtype=torch.float32)
    return [sums.new_empty(sums.shape), sums.new_empty(d_inner.shape), d_weights, *cast]


def _dense(tensor: Tensor) -> Tensor:
    """A hook on saved tensors may hand one back at any address."""
    return tensor.contiguous() if tensor.data_ptr() % 16 == 0 else tensor.clone(memory_format=torch.contiguous_format)
