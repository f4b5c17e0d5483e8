"""Format 1's programs with ops keep their gradients' rounding: they multiply again, and run the ops in PyTorch."""

from typing import Any

import torch
from torch import Tensor

from .._autograd import differentiable
from .._autograd.chain_gradients import apply_chain, differentiate, dtype_between_ops
from .._autograd.product import with_anchor
from .._autograd.refusal import refuse_second_derivatives
from .._autograd.saved import save, saved
from .._calls.call import Backprop, LinearCall, Weight
from .._formats.blocks import FP8
from .._formats.fp8_tensor import FP8Tensor
from .._ops.chain import NO_OPS
from .._reference.linear import apply_steps
from .._torch_ops import library


class Format1Product(torch.autograd.Function):
    """It takes the call and any `weight_grad_into`; then x or its anchor, the weight, and the ops' tensors."""

    @staticmethod
    def forward(ctx: Any, call: LinearCall, into: Tensor | None, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        tensors = with_anchor(library.linear(call))
        if call.out_dtype == FP8:
            ctx.mark_non_differentiable(*tensors[:-1])
        save(ctx, call.x, call.x_scale, call.weight, call.weight_scale, *call.chain.tensors)
        ctx.chain, ctx.recipe, ctx.into = call.chain._replace(tensors=[]), call.recipe, into
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        x, x_scale, weight, weight_scale, *operands = saved(ctx)
        between = dtype_between_ops(x)

        def layer(x: Tensor, weight: Tensor, *operands: Tensor) -> Tensor:
            chain = ctx.chain._replace(tensors=list(operands))
            values, factor = apply_steps(chain.steps("prologue"), x.reshape(-1, x.shape[-1]).float())
            plain = LinearCall(values.to(between), None, [Weight(weight, weight_scale)], NO_OPS, between, ctx.recipe)
            product = differentiable.linear(plain, Backprop(weight_grad_into=ctx.into))[0].products[0].float()
            return apply_chain(chain.only("epilogue"), product if factor is None else product * factor)

        floats = x if x_scale is None else FP8Tensor(x, x_scale, ctx.recipe).dequantize().bfloat16()
        return None, None, *differentiate(layer, [floats, weight, *operands], ctx.needs_input_grad[2:], gradients[-1])
