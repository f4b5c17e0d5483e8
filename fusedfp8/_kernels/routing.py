"""Launches the small kernels around an expert layer's GEMMs."""

import torch

from .._base.blocks import ceil_div
from .._jit.driver import Grid, launch_once
from . import arguments
from .source import combine_source, swiglu_gradient_source

SORT_THREADS, COMBINE_THREADS, GRADIENT_WARPS = 1024, 128, 4
# Each CTA of the sort reads every id, so more of them would only crowd L2.
MOST_SORT_CTAS = 32
LEAST_SORT_SHARE = 256  # choices; a CTA's warps place theirs one after another


def sort_grid(choices: int) -> Grid:
    return Grid((min(MOST_SORT_CTAS, ceil_div(choices, LEAST_SORT_SHARE)), 1), SORT_THREADS)


def combine_grid(tokens: int, width: int) -> Grid:
    return Grid((tokens * ceil_div(width, 8 * COMBINE_THREADS), 1), COMBINE_THREADS)


def combine(rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    rows, positions, weights = (_dense(each) for each in (rows, positions, weights))
    width, top_k = rows.shape[-1], positions.shape[-1]
    out = rows.new_empty((*positions.shape[:-1], width))
    argument = arguments.Combination(*(tensor.data_ptr() for tensor in (rows, weights, positions, out)), top_k)
    ctas = combine_grid(positions.numel() // top_k, width).ctas[0]
    launch_once(combine_source(rows.dtype, weights.dtype, width), rows.get_device(), [argument], ctas, COMBINE_THREADS)
    return out


def swiglu_gradient(
    sums: torch.Tensor, d_inner: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    inputs = [_dense(each) for each in (sums, d_inner, positions, weights.float())]
    outputs = torch.empty_like(inputs[0]), torch.empty_like(inputs[1]), inputs[3].new_empty(positions.shape)
    argument = arguments.SwigluGradient(*(tensor.data_ptr() for tensor in (*inputs, *outputs)), positions.numel())
    source, ctas = swiglu_gradient_source(d_inner.shape[1]), ceil_div(positions.numel(), GRADIENT_WARPS)
    launch_once(source, sums.get_device(), [argument], ctas, 32 * GRADIENT_WARPS)
    return outputs


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """A hook on saved tensors may hand one back at any address."""
    return tensor.contiguous() if tensor.data_ptr() % 16 == 0 else tensor.clone(memory_format=torch.contiguous_format)
