"""Gradients through prologues, epilogues and FP8 activations.

The forward pass is the fused launch. The backward pass differentiates the ops' PyTorch meaning around a plain layer,
whose GEMMs are still the FP8 kernels.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._base.blocks import FP8
from .._base.call import Groups, LinearCall, Weight
from .._base.chain import NO_OPS, Chain
from .._base.contract import Op
from .._base.fp8_tensor import FP8Tensor
from .._reference.linear import apply_epilogue, apply_steps
from . import library
from .gradients import NO_BUFFER, Buffer, Product, save, saved
from .grouped_gradients import GroupedProduct, SortedRows
from .refusal import refuse_second_derivatives

ADDITIONS = ("AddBackward0", "AddBackward1", "SubBackward0", "SubBackward1", "torch::autograd::AccumulateGrad")

# Scales are padded to four tokens. If Inductor saved or read them, it would compile again for other token counts.
_contiguous_copy = library.define(
    "contiguous_copy(Tensor x) -> Tensor",
    lambda x: x.clone(memory_format=torch.contiguous_format),
    lambda x: x.new_empty(x.shape),
)


def savable_scale(scale: Tensor | None) -> Tensor | None:
    return _contiguous_copy(scale) if scale is not None and isinstance(scale.stride(-1), torch.SymInt) else scale


def with_anchor(call: LinearCall) -> list[Tensor]:
    """The call's flattened outputs. An FP8 product's `FP8Tensor._anchor` follows them."""
    tensors = library.linear(call).flatten()
    if call.out_dtype == FP8:
        tensors.append(call.x.new_empty((), dtype=torch.bfloat16).expand(tensors[0].shape))
    return tensors


def differentiable_inputs(call: LinearCall) -> list[Tensor | None]:
    """x, the weights, their biases, and the ops' tensors."""
    weights = call.weights
    return [call.x, *(each.data for each in weights), *(each.bias for each in weights), *call.chain.tensors]


class Chained(torch.autograd.Function):
    """It takes the call's `differentiable_inputs`, with an FP8 x's anchor in the place of x."""

    @staticmethod
    def forward(ctx: Any, call: LinearCall, into: Buffer, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        tensors = with_anchor(call)
        if call.out_dtype == FP8:
            ctx.mark_non_differentiable(*tensors[:-1])
        ctx.set_materialize_grads(False)
        offsets = None if call.groups is None else call.groups.bounds
        scales = savable_scale(call.x_scale), *(weight.scale for weight in call.weights)
        save(ctx, offsets, *scales, *differentiable_inputs(call))
        ctx.into, ctx.recipe, ctx.text, ctx.numbers = into, call.recipe, call.chain.text, call.chain.numbers
        ctx.weights, ctx.products = len(call.weights), len(call.product_widths)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        count, (offsets, x_scale, *rest) = ctx.weights, saved(ctx)
        scales, inputs = rest[:count], rest[count:]
        needs = list(ctx.needs_input_grad[2:])
        needs[1] &= ctx.into.is_wanted()
        dys = {index: dy for index, dy in enumerate(gradients[-ctx.products :]) if dy is not None}
        if not dys or not any(needs):
            return (None,) * len(ctx.needs_input_grad)
        if x_scale is not None:
            inputs[0] = FP8Tensor(inputs[0], x_scale).dequantize().bfloat16()
        leaves: list[Any] = [
            each if each is None else each.detach().requires_grad_(need) for each, need in zip(inputs, needs)
        ]
        x, operands = leaves[0], leaves[1 + 2 * count :]
        weights = [Weight(*each) for each in zip(leaves[1:], scales, leaves[1 + count :])]
        call = LinearCall(x, None, weights, Chain(ctx.text, operands, ctx.numbers), x.dtype, ctx.recipe)
        with torch.enable_grad(), torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            ys = _unfused(call, Buffer(ctx.into.tensor)) if offsets is None else _unfused_experts(call, offsets)
        followed = [index for index in dys if ys[index].requires_grad]
        if not followed:
            return (None,) * len(ctx.needs_input_grad)
        wanted = [leaf for leaf, need in zip(leaves, needs) if need]
        seeds = [dys[index].reshape(ys[index].shape).float() for index in followed]
        found = iter(torch.autograd.grad([ys[index] for index in followed], wanted, seeds, allow_unused=True))
        return None, None, *(next(found) if need else None for need in needs)


def _unfused_experts(call: LinearCall, offsets: Tensor) -> list[Tensor]:
    rows = SortedRows(offsets, call.x.shape[0])
    call = call._replace(x=rows.masked(call.x), chain=rows.chain(call.chain), groups=Groups(offsets))
    return [rows.masked(y) for y in _unfused(call, NO_BUFFER)]


def _unfused(call: LinearCall, into: Buffer) -> list[Tensor]:
    # FP16 has too little range for what lies between the ops.
    between = torch.bfloat16 if call.x.dtype == torch.bfloat16 else torch.float32
    x, factor = apply_steps(call.chain.steps("prologue"), call.x.reshape(call.rows, call.x.shape[-1]).float())
    x, epilogue = x.to(between), call.chain.steps("epilogue")
    multiplies = factor is not None or not all(_only_adds(step.op) for step in epilogue)
    products = []
    for data, scale, _ in call.weights:
        plain = LinearCall(x, None, [Weight(data, scale)], NO_OPS, between, call.recipe, groups=call.groups)
        if call.groups is None:
            product = Product.apply(x, data, None, (plain, into, multiplies)).float()
        else:
            product = GroupedProduct.apply(x, data, None, (plain, multiplies)).float()
        products.append(product if factor is None else product * factor)
    return apply_epilogue(epilogue, products, [weight.bias for weight in call.weights])


@functools.cache
def _only_adds(op: Op) -> bool:
    """Then its gradients do not depend on its input, and the product need not be computed again."""
    inputs = [torch.empty(1, 1, device="meta", requires_grad=True) for _ in range(1 + op.gated + len(op.parameters))]
    try:
        nodes = [op.meaning(*inputs).grad_fn]
    except (RuntimeError, TypeError):  # it reads a Scalar's value
        return False
    for node in nodes:
        if node is not None:
            if isinstance(node, torch.autograd.function.BackwardCFunction) or node.name() not in ADDITIONS:
                return False
            nodes += [earlier for earlier, _ in node.next_functions]
    return nodes[0] is not None
