"""Takes a call that needs gradients to its `autograd.Function`, through a torch op if a compiler is tracing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._calls.call import Backprop, LinearCall, Weight
from .._calls.moe_call import MoECall
from .._calls.outputs import DeclaredOutputs, Outputs
from .._formats.blocks import FP8
from .._formats.recipe import has_plain_blocks
from .._torch_ops import library, schemas
from . import moe_gradients
from .gradients import NO_BUFFER, Buffer
from .product import Product, differentiable_inputs, with_anchor
from .refusal import WithoutBackward


def linear(call: LinearCall, backprop: Backprop) -> tuple[Outputs, Tensor | None]:
    """The outputs, and an FP8 product's anchor."""
    if torch.compiler.is_compiling():
        tensors = differentiable_gemm(*schemas.gemm_arguments(call, backprop))
    else:
        tensors = _linear(call, backprop)
    if call.out_dtype != FP8:
        return Outputs(tensors), None
    return DeclaredOutputs.of(call).unflatten(tensors), tensors[-1]


def moe(call: MoECall, anchor: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        return _traced_moe(*schemas.moe_arguments(call), anchor)  # type: ignore[no-any-return]
    return _moe(call, anchor)


def _moe(call: MoECall, anchor: Tensor | None) -> Tensor:
    weights = Weight(call.gate_up, call.gate_up_scale), Weight(call.down, call.down_scale)
    if what := _why_no_backward(call.x_scale, weights):
        return WithoutBackward.apply(what, lambda: [library.moe(call)], anchor, *call.inputs())[0]  # type: ignore[no-any-return]
    return moe_gradients.Experts.apply(call, *moe_gradients.differentiable_inputs(call, anchor))  # type: ignore[no-any-return]


def _linear(call: LinearCall, backprop: Backprop) -> list[Tensor]:
    """The flattened outputs, followed by an FP8 product's anchor."""
    (weight, *others), buffer = backprop.masters or [each.data for each in call.weights], NO_BUFFER
    if what := _why_linear_has_no_backward(call, [weight, *others]):
        inputs = backprop.anchor, *call.inputs(), *backprop.masters
        return list(WithoutBackward.apply(what, lambda: with_anchor(library.linear(call)), *inputs))
    if backprop.weight_grad_into is not None:
        weight = weight.view_as(weight)  # autograd tells whether it will run a view's node, but not a leaf's
        buffer = Buffer(backprop.weight_grad_into, weight.grad_fn)
    x, how = call.x if call.x_scale is None else backprop.anchor, (backprop.recompute, backprop.transposed_master)
    return list(Product.apply((call, buffer, *how), *differentiable_inputs(call, x, [weight, *others])))


def _why_linear_has_no_backward(call: LinearCall, weights: Sequence[Tensor]) -> str | None:
    if call.groups is not None and call.groups.masked:
        return "masked_linear"
    if what := _why_no_backward(call.x_scale, call.weights):
        return what
    if not has_plain_blocks(call.recipe) and any(each.requires_grad for each in weights):
        return f"{call.recipe!r} with a weight that is not frozen"
    return None


def _why_no_backward(x_scale: Tensor | None, weights: Sequence[Weight]) -> str | None:
    if x_scale is not None and x_scale.requires_grad:
        return "an FP8Tensor's scale"
    for data, scale, _ in weights:
        if scale is not None and scale.requires_grad:
            return "an FP8Tensor's scale"
        if scale is not None and data.requires_grad:
            return "an FP8 weight with requires_grad=True"
    return None


def _open_moe(*arguments: Any) -> Tensor:
    anchor = arguments[-1] if len(arguments) > schemas.MOE_COUNT else None
    return _moe(schemas.moe_call(*arguments), anchor)


# Dynamo cannot trace a backward pass that calls autograd. It takes these ops whole, and AOTAutograd then opens them.
differentiable_gemm = library.define_composite(
    f"differentiable_gemm({schemas.GEMM}) -> Tensor[]",
    lambda *arguments: _linear(schemas.gemm_call(*arguments), schemas.gemm_backprop(*arguments)),
)
_traced_moe = library.define_composite(f"differentiable_moe({schemas.MOE}, Tensor? anchor=None) -> Tensor", _open_moe)
