"""A plain layer's training step: three launches, and no cast kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.call import Gradient, LinearCall, Training, Weight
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


NO_BUFFER = Buffer()


class Product(torch.autograd.Function):
    """A call with one weight, a float x, a float output and no op but a bias. The tensors are the call's.

    It saves x's transposed copy in FP8, and the weight itself: a cast copy would undo FSDP's sharding.
    Unless it `multiplies`, the output holds nothing, and only its gradients are right.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: tuple[LinearCall, Buffer, bool]
    ) -> Tensor:
        call, into, multiplies = how
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        transposed: Sequence[Tensor | None] = ()
        if not multiplies:
            out = x.new_empty((), dtype=call.out_dtype).expand(*call.row_shape, len(weight))
            if wants_weight:
                transposed = library.quantize_columns(x, key_of(call.recipe))
        elif wants_weight:
            outputs = library.linear(call._replace(training=Training(copies_transposed=True)))
            out, transposed = outputs.products[0], (outputs.transposed_values, outputs.transposed_scale)
        else:
            out = library.linear(call).products[0]
        if wants_x:
            save(ctx, call.weight, call.weight_scale, *transposed)
        elif wants_weight:
            save(ctx, None, None, *transposed)
        # Other layers, and other steps, change `into` before this backward pass runs. So it is not a saved tensor.
        ctx.layer = (
            into,
            call.recipe,
            x.shape,
            x.dtype,
            weight.dtype,
            bias.dtype if bias is not None and wants_bias else None,
        )
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        weight, weight_scale, *x_transposed = saved(ctx) or (None, None)
        into, recipe, x_shape, x_dtype, weight_dtype, bias_dtype = ctx.layer
        wants_weight = bool(x_transposed) and into.is_wanted()
        dy = dy.reshape(math.prod(dy.shape[:-1]), dy.shape[-1])
        dx, dy_values, dy_scale = None, dy.T, None
        if weight is not None:
            training = Training(Gradient.INPUT, wants_weight, bias_dtype if wants_weight else None)
            weights = [Weight(weight.T, None if weight_scale is None else weight_scale.T)]
            outputs = library.linear(LinearCall(dy, None, weights, NO_OPS, x_dtype, recipe, training=training))
            dx = outputs.products[0].view(x_shape)
            if outputs.transposed_values is not None:
                dy_values, dy_scale = outputs.transposed_values, outputs.transposed_scale
        if not wants_weight:
            return dx, None, dy.sum(0, dtype=torch.float32).to(bias_dtype) if bias_dtype else None, None

        training = Training(Gradient.WEIGHT, False, bias_dtype)
        call = LinearCall(dy_values, dy_scale, [Weight(*x_transposed)], NO_OPS, weight_dtype, recipe, training=training)
        if into.tensor is None:
            outputs = library.linear(call)
            return dx, outputs.products[0], outputs.bias_gradient, None
        outputs = library.linear(call._replace(out_dtype=torch.float32, targets=[into.tensor], accumulates=True))
        return dx, None, outputs.bias_gradient, None
