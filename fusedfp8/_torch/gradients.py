"""A plain layer's training step: three launches, and no cast kernel."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.call import LinearCall, Training
from .._base.chain import NO_OPS
from .._base.recipe import key_of
from . import library
from .refusal import refuse_second_derivatives


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """Autograd refuses tensors that were made in inference mode, as a frozen weight may be. They are held aside."""
    ctx.aside = {index: each for index, each in enumerate(tensors) if each is not None and each.is_inference()}
    ctx.save_for_backward(*(None if index in ctx.aside else each for index, each in enumerate(tensors)))


def saved(ctx: Any) -> list[Any]:
    return [ctx.aside.get(index, each) for index, each in enumerate(ctx.saved_tensors)]


class Buffer(NamedTuple):
    """Where a weight's gradient is added, if not to its `.grad`."""

    tensor: Tensor | None = None
    node: Any = None  # through which the gradient would go

    def is_wanted(self) -> bool:
        """`needs_input_grad` ignores the `inputs` of a backward pass, and autograd cannot discard an addition."""
        return self.node is None or torch._C._will_engine_execute_node(self.node)


class Product(torch.autograd.Function):
    """A call with a float x, a float output and no op but a bias. The tensors are the call's.

    It saves x's columns in FP8, and the weight itself: a cast copy would undo FSDP's sharding.
    Unless it `multiplies`, the output holds nothing, and only its gradients are right.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: LinearCall,
        into: Buffer,
        multiplies: bool,
    ) -> Tensor:
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        if multiplies:
            out, *columns = library.linear(
                call._replace(training=Training(keeps_columns=True)) if wants_weight else call
            )
        else:
            out = x.new_empty((), dtype=call.out_dtype).expand(call.out_shape)
            columns = library.quantize_columns(x, key_of(call.recipe)) if wants_weight else []
        if wants_x or wants_weight:
            save(ctx, *((call.weight, call.weight_scale) if wants_x else (None, None)), *columns)
        # Other layers, and other steps, change `into` before this backward pass runs. So it is not a saved tensor.
        ctx.into, ctx.recipe, ctx.x_shape = into, call.recipe, x.shape
        ctx.dtypes = x.dtype, weight.dtype, bias.dtype if bias is not None and wants_bias else None
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        weight, weight_scale, *x_columns = saved(ctx) or (None, None)
        if not ctx.into.is_wanted():
            x_columns = []
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        dy = dy.reshape(math.prod(dy.shape[:-1]), dy.shape[-1])
        dx, dy_columns = None, [dy.T, None]
        if weight is not None:
            training = Training("input", True, bias_dtype) if x_columns else Training("input")
            transposed = weight.T, None if weight_scale is None else weight_scale.T
            dx, *kept = library.linear(
                LinearCall(dy, None, *transposed, NO_OPS, x_dtype, None, None, ctx.recipe, training)
            )
            dx, dy_columns = dx.view(ctx.x_shape), [*kept] or dy_columns
        if not x_columns:
            return dx, None, dy.sum(0, dtype=torch.float32).to(bias_dtype) if bias_dtype else None, None, None, None

        training = Training("weight", False, bias_dtype)
        into = ctx.into.tensor
        call = LinearCall._make([*dy_columns, *x_columns, NO_OPS, weight_dtype, into, None, ctx.recipe, training])
        result = library.linear(call)
        return dx, result[0] if into is None else None, result[1] if bias_dtype else None, None, None, None
