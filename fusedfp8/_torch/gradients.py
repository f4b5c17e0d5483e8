"""The two gradient GEMMs, and a plain layer's training step: three launches, and no cast kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.call import Gradient, LinearCall, Training, Weight
from .._base.chain import NO_OPS, Chain
from .._base.outputs import Outputs
from .._base.recipe import Recipe
from . import library
from .other_recipes import in_plain_blocks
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


class Transposed(NamedTuple):
    """A transposed copy. With no scale it is only a view of floats, which the weight gradient casts."""

    values: Tensor
    scale: Tensor | None = None


def transposed_copy_in(outputs: Outputs) -> Transposed | None:
    values = outputs.transposed_values
    return None if values is None else Transposed(values, outputs.transposed_scale)


def input_gradient(
    dy: Tensor,
    weights: Sequence[Weight],
    dtype: torch.dtype,
    recipe: Recipe,
    *,
    for_weights: bool,
    bias_dtype: torch.dtype | None,
    chain: Chain = NO_OPS,
) -> tuple[Tensor, Transposed | None]:
    """`dy @ weights`, and `for_weights` dy's transposed copy. A prologue makes the real dy from the given one."""
    training = Training(Gradient.INPUT, for_weights, bias_dtype if for_weights else None)
    weights, recipe, chain = in_plain_blocks(weights, recipe, chain)
    transposed = [Weight(data.T, None if scale is None else scale.T) for data, scale, _ in weights]
    outputs = library.linear(LinearCall(dy, None, transposed, chain, dtype, recipe, training=training))
    return outputs.products[0], transposed_copy_in(outputs)


def weight_gradient(
    dy: Transposed, x: Transposed, dtype: torch.dtype, recipe: Recipe, bias_dtype: torch.dtype | None, into: Buffer
) -> tuple[Tensor | None, Tensor | None]:
    """Unless it goes `into` a buffer; and the bias's."""
    call = LinearCall(*dy, [Weight(*x)], NO_OPS, dtype, recipe, training=Training(Gradient.WEIGHT, False, bias_dtype))
    if into.tensor is None:
        outputs = library.linear(call)
        return outputs.products[0], outputs.bias_gradient
    outputs = library.linear(call._replace(out_dtype=torch.float32, targets=[into.tensor], accumulates=True))
    return None, outputs.bias_gradient


class Product(torch.autograd.Function):
    """A call with one weight, a float x, a float output and no op but a bias. The tensors are the call's.

    It saves x's transposed copy in FP8, and the weight itself: a cast copy would undo FSDP's sharding.
    If the call's weight was cast ahead, `weight` is its master, and `how` may end with its transposed copy.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: tuple[LinearCall, Buffer, Tensor | None]
    ) -> Tensor:
        call, into, weight_copy = how
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        outputs = library.linear(call._replace(training=Training(copies_transposed=True)) if wants_weight else call)
        transposed = transposed_copy_in(outputs) or ()
        if wants_x:
            save(ctx, call.weight if weight_copy is None else weight_copy.T, call.weight_scale, *transposed)
        elif wants_weight:
            save(ctx, None, None, *transposed)
        bias_dtype = bias.dtype if bias is not None and wants_bias else None
        # Other layers, and other steps, change `into` before this backward pass runs. So it is not a saved tensor.
        ctx.layer = into, call.recipe, x.shape, x.dtype, weight.dtype, bias_dtype
        return outputs.products[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        weight, weight_scale, *x_transposed = saved(ctx) or (None, None)
        into, recipe, x_shape, x_dtype, weight_dtype, bias_dtype = ctx.layer
        wants_weight = bool(x_transposed) and into.is_wanted()
        dy = dy.reshape(math.prod(dy.shape[:-1]), dy.shape[-1])
        dx = copy = None
        if weight is not None:
            weights = [Weight(weight, weight_scale)]
            dx, copy = input_gradient(dy, weights, x_dtype, recipe, for_weights=wants_weight, bias_dtype=bias_dtype)
            dx = dx.view(x_shape)
        if not wants_weight:
            return dx, None, dy.sum(0, dtype=torch.float32).to(bias_dtype) if bias_dtype else None, None
        operands = copy or Transposed(dy.T), Transposed(*x_transposed)
        return dx, *weight_gradient(*operands, weight_dtype, recipe, bias_dtype, into), None
