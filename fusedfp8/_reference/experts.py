"""An expert layer, and the parts of its backward pass that are not a `linear`."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._calls.call import LinearCall
from .._calls.moe_call import Kept, MoECall
from .._calls.outputs import Outputs
from .._formats.recipe import Recipe
from .._ops.chain import NO_OPS
from .cast import quantize
from .linear import block_product, linear
from .routing import combine, run_ends, sort_by_expert


def moe(call: MoECall, kept: Kept | None, run: Callable[[LinearCall], Outputs]) -> Tensor:
    """It fills `kept`. `run` is for the two GEMMs."""
    routing, x = sort_by_expert(call.ids, len(call.down)), call.x.reshape(call.ids.shape[:-1].numel(), call.x.shape[-1])
    if call.x_scale is None:
        first = call.first_gemm(*quantize(x, call.recipe), routing)
    else:
        first = call.first_gemm(x, call.x_scale.reshape(len(x), call.x_scale.shape[-1]), routing)
    if kept is not None:
        sums = linear(first._replace(chain=NO_OPS, out_dtype=torch.bfloat16)).products[0]
        for target, value in zip(kept, (*routing, sums)):
            target.copy_(value)
    rows = run(call.second_gemm(run(first), routing)).products[0]
    return combine(rows, routing.positions, call.weights)


def weight_gradient(
    dy: Tensor,
    dy_sources: Tensor | None,
    x: Tensor,
    x_sources: Tensor | None,
    offsets: Tensor,
    dtype: torch.dtype,
    recipe: Recipe,
) -> Tensor:
    """`dy.T @ x` over each expert's rows, whose blocks of 128 tokens start with its first."""
    ends = run_ends(offsets, len(dy if dy_sources is None else dy_sources)).tolist()
    gradient = dy.new_zeros((len(ends), dy.shape[1], x.shape[1]), dtype=dtype)
    for expert, run in enumerate(map(slice, [0, *ends], ends)):
        if run.start < run.stop and gradient.numel():
            dy_rows, x_rows = (each[run if by is None else by[run]] for each, by in ((dy, dy_sources), (x, x_sources)))
            gradient[expert] = block_product(*quantize(dy_rows.T, recipe), *quantize(x_rows.T, recipe), recipe)
    return gradient


def sum_by_expert(rows: Tensor, offsets: Tensor) -> Tensor:
    """In FP32, and in a fixed order on any device."""
    if not rows.numel():
        return rows.new_zeros((len(offsets), rows.shape[1]), dtype=torch.float32)
    bounds = torch.nn.functional.pad(run_ends(offsets, len(rows)), (1, 0))
    return torch.segment_reduce(rows.float(), "sum", offsets=bounds, unsafe=True)


def weights_of_rows(positions: Tensor, weights: Tensor) -> Tensor:
    """Each sorted row's routing weight, `[rows, 1]` in FP32. Rows of no expert get zero."""
    rows = positions.numel()
    places = positions.where(positions >= 0, rows).flatten().long()
    return weights.new_zeros(rows + 1, dtype=torch.float32).scatter(0, places, weights.flatten().float())[:rows, None]


def of_choices(values: Tensor, positions: Tensor) -> Tensor:
    """From a value for each sorted row to one for each choice. A choice of no expert gets zero."""
    return values[positions.clamp(min=0)].where(positions >= 0, 0)


def swiglu_gradient(
    sums: Tensor, d_inner: Tensor, positions: Tensor, weights: Tensor, recipe: Recipe | None
) -> list[Tensor]:
    """See `experts/swiglu_gradient.cuh`. With a recipe, the cast of the first result follows the others."""
    width, row_weights = d_inner.shape[1], weights_of_rows(positions, weights)
    gate, up = sums[:, :width].float(), sums[:, width:].float()
    sigmoid, gradient = gate.sigmoid(), d_inner * row_weights
    silu = gate * sigmoid
    d_sums = torch.cat([gradient * up * (sigmoid + silu * (1 - sigmoid)), gradient * silu], 1).bfloat16()
    inner = silu * up
    d_weights = of_choices((d_inner * inner).sum(1), positions)
    return [d_sums, (inner * row_weights).bfloat16(), d_weights, *(quantize(d_sums, recipe) if recipe else ())]
