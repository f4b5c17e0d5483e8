"""Gradients through prologues, epilogues and FP8 activations.

The forward pass is the fused launch. The backward pass differentiates the ops' PyTorch meaning around a plain layer,
whose GEMMs are still the FP8 kernels.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._base.blocks import FP8
from .._base.call import LinearCall, Result
from .._base.chain import NO_OPS, Chain
from .._base.contract import Op
from .._base.fp8_tensor import FP8Tensor
from .._reference.linear import apply_steps
from . import library
from .gradients import Buffer, Product, save, saved
from .refusal import refuse_second_derivatives

ADDITIONS = ("AddBackward0", "AddBackward1", "SubBackward0", "SubBackward1", "torch::autograd::AccumulateGrad")

# Scales are padded to four tokens. If Inductor saved or read them, it would compile again for other token counts.
_contiguous_copy = library.define(
    "contiguous_copy(Tensor x) -> Tensor",
    lambda x: x.clone(memory_format=torch.contiguous_format),
    lambda x: x.new_empty(x.shape),
)


def with_anchor(call: LinearCall) -> Result:
    """The call's result. An FP8 one is followed by its `FP8Tensor._anchor`."""
    result = library.linear(call)
    if call.out_dtype == FP8:
        result.append(call.x.new_empty((), dtype=torch.bfloat16).expand(call.out_shape))
    return result


class Chained(torch.autograd.Function):
    """`source` is the call's x, or its anchor if it is FP8."""

    @staticmethod
    def forward(
        ctx: Any, call: LinearCall, into: Buffer, source: Tensor | None, weight: Tensor, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        result = with_anchor(call)
        ctx.mark_non_differentiable(*result[:-1])
        ctx.set_materialize_grads(False)
        x_scale = call.x_scale
        if x_scale is not None and isinstance(x_scale.stride(-1), torch.SymInt):
            x_scale = _contiguous_copy(x_scale)
        save(ctx, call.x, x_scale, call.weight, call.weight_scale, *operands)
        ctx.into, ctx.recipe, ctx.text, ctx.numbers = into, call.recipe, call.chain.text, call.chain.numbers
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        x, x_scale, weight, weight_scale, *operands = saved(ctx)
        needs = list(ctx.needs_input_grad[2:])
        needs[1] &= ctx.into.is_wanted()
        if (dy := gradients[-1]) is None or not any(needs):
            return (None,) * len(ctx.needs_input_grad)
        if x_scale is not None:
            x = FP8Tensor(x, x_scale).dequantize().bfloat16()
        leaves = [each.detach().requires_grad_(need) for each, need in zip((x, weight, *operands), needs)]
        chain = Chain(ctx.text, leaves[2:], ctx.numbers)
        call = LinearCall(leaves[0], None, leaves[1], weight_scale, chain, dy.dtype, recipe=ctx.recipe)
        with torch.enable_grad(), torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            y = _unfused(call, Buffer(ctx.into.tensor))
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(torch.autograd.grad(y, wanted, dy.reshape(y.shape).float(), allow_unused=True))
        return None, None, *(next(found) if need else None for need in needs)


def _unfused(call: LinearCall, into: Buffer) -> Tensor:
    # FP16 has too little range for what lies between the ops.
    between = torch.bfloat16 if call.x.dtype == torch.bfloat16 else torch.float32
    x, factor = apply_steps(call.chain.steps("prologue"), call.x.reshape(call.rows, call.x.shape[-1]).float())
    epilogue = call.chain.steps("epilogue")
    plain = call._replace(x=x.to(between), chain=NO_OPS, out_dtype=between)
    multiplies = factor is not None or not all(_only_adds(step.op) for step in epilogue)
    product = Product.apply(plain.x, plain.weight, None, plain, into, multiplies).float()
    return apply_steps(epilogue, product if factor is None else product * factor)[0]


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
            if node.name() not in ADDITIONS:
                return False
            nodes += [earlier for earlier, _ in node.next_functions]
    return nodes[0] is not None
