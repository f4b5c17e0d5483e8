"""Gives a call the backward pass that suits it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.blocks import FP8
from .._base.call import LinearCall, MoECall
from .._base.chain import flatten
from .._base.recipe import has_plain_blocks
from ..epilogues import bias
from . import library
from .gradients import Buffer, Product
from .op_gradients import Chained, with_anchor
from .refusal import WithoutBackward

BIAS_ALONE = flatten((), [bias(torch.empty(0, device="meta"))]).text


def is_plain(call: LinearCall) -> bool:
    """What `nn.Linear` could be asked."""
    return call.x_scale is None and call.out_dtype != FP8 and call.chain.text in ("", BIAS_ALONE)


def linear(call: LinearCall, anchor: Tensor | None, into: Tensor | None) -> Sequence[Tensor]:
    """`anchor` is an FP8 x's, and `into` takes the weight's gradient."""
    if torch.compiler.is_compiling():
        return _traced_linear(*library.inputs_of(call), call.out_dtype, anchor, into)  # type: ignore[no-any-return]
    return _linear(call, anchor, into)


def moe(call: MoECall) -> Tensor:
    return _traced_moe(*library.layer_of(call))  # type: ignore[no-any-return]


def _linear(call: LinearCall, anchor: Tensor | None, into: Tensor | None) -> Sequence[Tensor]:
    source, operands = call.x if call.x_scale is None else anchor, call.chain.tensors
    weight, scales = call.weight, (call.x_scale, call.weight_scale)
    if what := _why_no_backward(call):
        return WithoutBackward.apply(what, lambda: with_anchor(call), source, weight, *scales, *operands)  # type: ignore[no-any-return]
    buffer = Buffer()
    if into is not None:
        weight = weight.view_as(weight)  # autograd tells whether it will run a view's node, but not a leaf's
        buffer = Buffer(into, weight.grad_fn)
    if is_plain(call):
        return (Product.apply(call.x, weight, operands[0] if operands else None, call, buffer, True),)
    return Chained.apply(call, buffer, source, weight, *operands)  # type: ignore[no-any-return]


def _why_no_backward(call: LinearCall) -> str | None:
    if call.groups:
        return "experts"
    if any(scale is not None and scale.requires_grad for scale in (call.x_scale, call.weight_scale)):
        return "an FP8Tensor's scale"
    if call.weight_scale is not None and call.weight.requires_grad:
        return "an FP8 weight with requires_grad=True"
    return None if has_plain_blocks(call.recipe) else repr(call.recipe)


def _moe(*arguments: Any) -> Tensor:
    call = library.moe_call(*arguments)
    return WithoutBackward.apply("experts", lambda: [library.moe(call)], *call.tensors())[0]  # type: ignore[no-any-return]


# Dynamo cannot trace a backward pass that calls autograd. It takes these ops whole, and AOTAutograd then opens them.
_traced_linear = library.define_composite(
    f"differentiable_linear({library.INPUTS}, ScalarType out_dtype, Tensor? anchor, Tensor? into) -> Tensor[]",
    lambda *arguments: list(_linear(library.linear_call(*arguments[:-2]), *arguments[-2:])),
)
_traced_moe = library.define_composite(f"differentiable_moe({library.LAYER}) -> Tensor", _moe)
