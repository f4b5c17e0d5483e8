"""The GEMM and its ops."""

import math
from collections.abc import Iterator, Sequence

import torch

from .._base.blocks import BLOCK, FP8, column_scales
from .._base.call import Groups, LinearCall, Result
from .._base.chain import Step
from .._base.contract import Kind
from .._base.recipe import Recipe, has_whole_rows
from .cast import quantize, quantize_columns, quantize_weight


def apply_steps(steps: Sequence[Step], x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The ops' meaning on `x [rows, width]`, and the row factor if the last op makes one."""
    factor = None
    for op, operands in steps:
        rows, width = x.shape[0], x.shape[1] // (1 + op.gated)
        shapes = {Kind.Scalar: (), Kind.PerRow: (rows, 1), Kind.PerColumn: (width,), Kind.PerElement: (rows, width)}
        values = [
            operand.to(x.dtype).reshape(shapes[parameter.kind]) if isinstance(operand, torch.Tensor) else operand
            for parameter, operand in zip(op.parameters, operands)
        ]
        result = op.meaning(*((x[:, :width], x[:, width:]) if op.gated else (x,)), *values)
        x, factor = result if op.term else (result, None)
    return x, factor


def block_product(
    x: torch.Tensor, x_scale: torch.Tensor, weight: torch.Tensor, weight_scale: torch.Tensor, recipe: Recipe
) -> torch.Tensor:
    """`x @ weight.T` in FP32, scaled and added block by block as the kernel does."""
    if len(weight_scale) != len(weight):
        weight_scale = weight_scale.repeat_interleave(BLOCK, dim=0)[: len(weight)]
    total = x_scale.new_zeros(len(x), len(weight))
    if not total.numel():
        return total
    for block, first in enumerate(range(0, x.shape[1], recipe.block_k)):
        columns = slice(first, first + recipe.block_k)
        # In FP64 a block's sum is exact, so it depends neither on the batch nor on the BLAS.
        product = (x[:, columns].double() @ weight[:, columns].double().T).float()
        total += product if has_whole_rows(recipe) else product * (x_scale[:, block, None] * weight_scale[:, block])
    return total * (x_scale * weight_scale.T) if has_whole_rows(recipe) else total


def linear(call: LinearCall) -> Result:
    gradient, keeps_columns, bias_dtype = call.training
    with torch.autocast(call.x.device.type, enabled=False):
        if gradient == "weight":
            return _weight_gradient(call)
        result = _rounded(call)
        if keeps_columns:
            result += quantize_columns(call.x.reshape(call.rows, call.x.shape[-1]), call.recipe, bias_dtype is not None)
        return result


def _weight_gradient(call: LinearCall) -> Result:
    dy, scale, bias_dtype = call.x, call.x_scale, call.training.bias_dtype
    if scale is None:
        dy, scale = quantize_columns(dy.T, call.recipe, bias_dtype is not None)
    assert call.weight_scale is not None
    scale, of_x = column_scales(scale, len(dy)), column_scales(call.weight_scale, len(call.weight))
    result = _rounded(call._replace(x=dy, x_scale=scale, weight_scale=of_x))
    return [*result, scale[:, scale.shape[1] // 2 :].sum(1).to(bias_dtype)] if bias_dtype else result


def _rounded(call: LinearCall) -> Result:
    out, written = _of_experts(call, call.groups) if call.groups else (_unrounded(call), None)
    out, target = out.reshape(call.out_shape), call.target
    if target is None and call.out_dtype == FP8:
        return list(quantize(out.bfloat16(), call.recipe))
    if target is None:
        return [
            out.to(call.out_dtype, memory_format=torch.contiguous_format, copy=True)
        ]  # not a view, which could not be changed in place
    out = out.to(target.dtype) if call.accumulate_into is None else target + out
    return [target.copy_(out if written is None else out.where(written.view(*out.shape[:-1], 1), target))]


def _of_experts(call: LinearCall, groups: Groups) -> tuple[torch.Tensor, torch.Tensor]:
    """The output's rows, and which of them belong to an expert."""
    out = call.x.new_zeros(call.rows, call.out_shape[-1], dtype=torch.float32)
    written = out.new_zeros(call.rows, dtype=torch.bool)
    for expert, rows in enumerate(_runs(call, groups) if out.numel() else ()):
        if rows.start < rows.stop:
            out[rows], written[rows] = _unrounded(_one_expert(call, groups, expert, rows)), True
    return out, written


def _runs(call: LinearCall, groups: Groups) -> Iterator[slice]:
    """Bounds are clamped as the kernels clamp them."""
    limit, end = call.out_shape[-2], 0
    for expert, bound in enumerate(groups.bounds.clamp(0, limit).tolist()):
        begin = expert * limit if groups.masked else end
        end = begin + bound if groups.masked else max(begin, bound)
        yield slice(begin, end)


def _one_expert(call: LinearCall, groups: Groups, expert: int, rows: slice) -> LinearCall:
    def operand(kind: Kind, value: torch.Tensor) -> torch.Tensor:
        if kind in (Kind.PerRow, Kind.PerElement):
            return value.reshape(call.rows, -1)[rows]
        return value[expert] if value.ndim == 2 else value

    source_rows = rows if groups.sources is None else groups.sources[rows]
    return LinearCall(
        call.x.flatten(0, -2)[source_rows],
        None if call.x_scale is None else call.x_scale.flatten(0, -2)[source_rows],
        call.weight[expert],
        None if call.weight_scale is None else call.weight_scale[expert],
        call.chain.with_tensors(operand),
        call.out_dtype,
        recipe=call.recipe,
    )


def _unrounded(call: LinearCall) -> torch.Tensor:
    rows = math.prod(call.x.shape[:-1])
    x, factor = call.x.reshape(rows, call.x.shape[-1]), None
    if call.x_scale is None:
        x, factor = apply_steps(call.chain.steps("prologue"), x.float())
        x, x_scale = quantize(x, call.recipe)
    else:
        x_scale = call.x_scale.reshape(rows, call.x_scale.shape[-1])
    weight = (
        quantize_weight(call.weight, call.recipe) if call.weight_scale is None else (call.weight, call.weight_scale)
    )
    product = block_product(x, x_scale, *weight, call.recipe)
    return apply_steps(call.chain.steps("epilogue"), product if factor is None else product * factor)[0]
