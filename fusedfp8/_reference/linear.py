"""The GEMM and its ops."""

import math
from collections.abc import Iterator, Sequence

import torch

from .._calls.call import ColumnsCall, Gradient, Groups, LinearCall, Weight
from .._calls.outputs import Outputs, empty_outputs
from .._calls.row_call import RowCall
from .._formats.blocks import BLOCK, FP4, transposed_scales
from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import Recipe, has_whole_rows
from .._ops.chain import Chain, Step, is_gated
from .._ops.contract import Kind, check_unchanged, shape_in_meaning
from .._ops.scalars import as_tensor
from .cast import quantize, quantize_columns, quantize_weight
from .decode import decode


def apply_steps(steps: Sequence[Step], x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The ops' meaning on `x [rows, width]`, and the row factor if the last op makes one."""
    factor = None
    for op, operands in steps:
        rows, width = x.shape[0], x.shape[1] // (1 + op.gated)
        values = [
            _shaped(operand.to(x.dtype), parameter.kind, rows, width)
            if isinstance(operand, torch.Tensor)
            else as_tensor(op, parameter.name, operand, x)
            for parameter, operand in zip(op.parameters, operands)
        ]
        check_unchanged(op)
        halves = (x[:, ::2], x[:, 1::2]) if op.interleaved else (x[:, :width], x[:, width:])
        result = op.meaning(*(halves if op.gated else (x,)), *values)
        x, factor = result if op.term else (result, None)
        if x.ndim < 2 or (x.shape[1] != width and not op.second):  # it reads only operands, or only sums
            x = x.expand(rows, width)
    return x, factor


def _shaped(operand: torch.Tensor, kind: Kind, rows: int, width: int) -> torch.Tensor:
    if kind is Kind.PerColumn and operand.ndim == 2:  # the experts' backward pass has given it a row for each row
        return operand
    if kind is Kind.PerBatch:
        samples = math.prod(operand.shape[:-1])
        operand = operand.reshape(samples, 1, width).expand(samples, rows // samples if rows else 0, width)
    return operand.reshape(shape_in_meaning(kind, rows, width))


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


def apply_epilogue(
    steps: Sequence[Step], products: Sequence[torch.Tensor], biases: Sequence[torch.Tensor | None]
) -> list[torch.Tensor]:
    """On each weight's product, unless a gated op takes two of them as its halves."""
    biased = [product if bias is None else product + bias.float() for product, bias in zip(products, biases)]
    if is_gated(steps) and len(biased) > 1:
        biased = [torch.cat(biased, dim=1)]
    return [apply_steps(steps, product)[0] for product in biased]


def linear(call: LinearCall) -> Outputs:
    outputs = empty_outputs(call)
    with torch.autocast(call.x.device.type, enabled=False):
        if call.stacks_weights:
            call = call._replace(weights=[_stacked(call.weights)])
        if call.casts_both_ways:
            x = _rounded_prologue(call.chain, call.x.reshape(call.rows, call.x.shape[-1]))
            call = call._replace(x=x, chain=call.chain.only("epilogue"))
        if outputs.transposed_values is not None and outputs.transposed_scale is not None:
            x = call.x.reshape(call.rows, call.x.shape[-1])
            values, scale = quantize_columns(x, call.recipe, call.training.bias_dtype is not None)
            outputs.transposed_values.copy_(values)
            outputs.transposed_scale.copy_(scale)
        if call.training.gradient == Gradient.WEIGHT:
            call = _with_shaped_scales(call)
        if outputs.bias_gradient is not None and call.x_scale is not None:
            outputs.bias_gradient.copy_(call.x_scale[:, call.x_scale.shape[1] // 2 :].sum(1))
        _store_products(call, outputs)
    return outputs


def row_pass(call: RowCall) -> list[torch.Tensor]:
    outputs = values, scale, *kept = call.empty_outputs()
    if not values.numel():
        return [each.zero_() for each in outputs]
    x, factor = call.x.reshape(-1, call.x.shape[-1]).float(), None
    with torch.autocast(x.device.type, enabled=False):
        for count, step in enumerate(call.prologue.steps(), 1):
            x, factor = apply_steps([step], x)
            for rows in (rows for each, rows in zip(call.kept, kept) if each.after == count):
                rows.copy_(x.reshape(rows.shape))
    cast_values, cast_scale = quantize(x, call.recipe)
    values.copy_(cast_values.reshape(values.shape))
    scale.copy_((cast_scale if factor is None else cast_scale * factor).reshape(scale.shape))
    return outputs


def cast_columns(call: ColumnsCall) -> tuple[torch.Tensor, torch.Tensor]:
    x = call.x if call.x_scale is None else FP8Tensor(call.x, call.x_scale, call.recipe).dequantize()
    return quantize_columns(_rounded_prologue(call.prologue, x), call.recipe)


def _rounded_prologue(chain: Chain, x: torch.Tensor) -> torch.Tensor:
    return apply_steps(chain.steps("prologue"), x.float())[0].bfloat16()


def _stacked(weights: Sequence[Weight]) -> Weight:
    scales = [scale for _, scale, _ in weights if scale is not None]
    return Weight(torch.cat([data for data, _, _ in weights], -1), torch.cat(scales, -1) if scales else None)


def _with_shaped_scales(call: LinearCall) -> LinearCall:
    """A weight gradient's operands, as FP8 with a row of scales for each row."""
    dy, scale = call.x, call.x_scale
    if scale is None:
        dy, scale = quantize_columns(dy.T, call.recipe, call.training.bias_dtype is not None)
    assert call.weight_scale is not None
    x = Weight(call.weight, transposed_scales(call.weight_scale, len(call.weight)))
    return call._replace(x=dy, x_scale=transposed_scales(scale, len(dy)), weights=[x])


def _store_products(call: LinearCall, outputs: Outputs) -> None:
    kept = outputs.kept_sums
    products, written = _of_experts(call, call.groups, kept) if call.groups else (_unrounded(call, kept), None)
    for product, out in zip(products, outputs.products):
        product = product.reshape(out.shape)
        if outputs.scale is not None:
            product, scale = quantize(product.bfloat16(), call.recipe)
            outputs.scale.copy_(scale)
        elif call.accumulates:
            product = out + product
        if call.targets and written is not None:
            product = product.to(out.dtype).where(written.view(*out.shape[:-1], 1), out)
        out.copy_(product)


def _of_experts(call: LinearCall, groups: Groups, kept: torch.Tensor | None) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The product, and which of its rows belong to an expert."""
    out = call.x.new_zeros(call.rows, call.product_widths[0], dtype=torch.float32)
    written = out.new_zeros(call.rows, dtype=torch.bool)
    for expert, rows in enumerate(_runs(call, groups) if out.numel() else ()):
        if rows.start < rows.stop:
            out[rows] = _unrounded(_one_expert(call, groups, expert, rows), None if kept is None else kept[rows])[0]
            written[rows] = True
    return [out], written


def _runs(call: LinearCall, groups: Groups) -> Iterator[slice]:
    """Bounds are clamped as the kernels clamp them."""
    limit, end = call.row_shape[-1], 0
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
        [Weight(call.weight[expert], None if call.weight_scale is None else call.weight_scale[expert])],
        call.chain.with_tensors(operand),
        call.out_dtype,
        call.recipe,
    )


def _unrounded(call: LinearCall, kept: torch.Tensor | None) -> list[torch.Tensor]:
    """It fills `kept` with the sums."""
    rows = math.prod(call.x.shape[:-1])
    x, factor = call.x.reshape(rows, call.x.shape[-1]), None
    if call.x_scale is None:
        x, factor = apply_steps(call.chain.steps("prologue"), x.float())
        x, x_scale = quantize(x, call.recipe)
    else:
        x_scale = call.x_scale.reshape(rows, call.x_scale.shape[-1])
    products = []
    for data, scale, _ in call.weights:
        weight = quantize_weight(data, call.recipe) if scale is None else (data, scale)
        product = block_product(x, x_scale, *(decode(*weight) if data.dtype == FP4 else weight), call.recipe)
        products.append(product if factor is None else product * factor)
    if kept is not None:
        kept.copy_(torch.cat(products, 1))
    return apply_epilogue(call.chain.steps("epilogue"), products, [weight.bias for weight in call.weights])
