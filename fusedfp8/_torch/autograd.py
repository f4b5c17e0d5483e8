"""Gives a call the backward pass that suits it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.blocks import FP8
from .._base.call import LinearCall, Weight
from .._base.chain import flatten
from .._base.moe_call import MoECall
from .._base.outputs import DeclaredOutputs, Outputs
from .._base.recipe import has_plain_blocks
from ..epilogues import bias
from . import library, moe_gradients, schemas
from .cast_weights import Masters
from .gradients import NO_BUFFER, Buffer, Product
from .grouped_gradients import GroupedProduct
from .op_gradients import Chained, differentiable_inputs, with_anchor
from .refusal import WithoutBackward

BIAS_ALONE = flatten((), [bias(torch.empty(0, device="meta"))]).text


def is_plain(call: LinearCall) -> bool:
    """What `nn.Linear` could be asked."""
    takes_floats = call.x_scale is None and call.out_dtype != FP8
    return takes_floats and len(call.weights) == 1 and call.chain.text in ("", BIAS_ALONE)


def linear(
    call: LinearCall, anchor: Tensor | None, into: Tensor | None, recompute: bool, masters: Masters
) -> tuple[Outputs, Tensor | None]:
    """The outputs, and an FP8 product's anchor. `anchor` is an FP8 x's, and `into` takes the weight's gradient."""
    if not torch.compiler.is_compiling():
        tensors = _linear(call, anchor, into, recompute, masters)
    elif len(call.weights) == 1:
        options = *schemas.options_of(call), recompute, list(masters.floats) or None, masters.transposed
        tensors = _traced_linear(*schemas.inputs_of(call), call.out_dtype, anchor, into, *options)
    else:
        tensors = _traced_joint_linear(*schemas.write_joint(call), anchor, recompute, list(masters.floats) or None)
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


def _linear(
    call: LinearCall, anchor: Tensor | None, into: Tensor | None, recompute: bool | None, masters: Masters
) -> Sequence[Tensor]:
    """The flattened outputs, followed by an FP8 product's anchor."""
    if what := _why_linear_has_no_backward(call, masters):
        inputs = anchor, *call.inputs(), *masters.floats
        return WithoutBackward.apply(what, lambda: with_anchor(library.linear(call)), *inputs)  # type: ignore[no-any-return]
    (weight, *others), buffer = masters.floats or [each.data for each in call.weights], NO_BUFFER
    if into is not None:
        weight = weight.view_as(weight)  # autograd tells whether it will run a view's node, but not a leaf's
        buffer = Buffer(into, weight.grad_fn)
    if is_plain(call):
        bias = call.chain.tensors[0] if call.chain.tensors else None
        if call.groups:
            return (GroupedProduct.apply(call.x, weight, bias, (call, True)),)
        return (Product.apply(call.x, weight, bias, (call, buffer, masters.transposed)),)
    source = call.x if call.x_scale is None else anchor
    rest = differentiable_inputs(call)[1 + len(call.weights) :]
    return Chained.apply(call, buffer, (recompute, masters.transposed), source, weight, *others, *rest)  # type: ignore[no-any-return]


def _why_linear_has_no_backward(call: LinearCall, masters: Masters) -> str | None:
    if call.groups is not None and call.groups.masked:
        return "masked_linear"
    if what := _why_no_backward(call.x_scale, call.weights):
        return what
    trains = any(each.requires_grad for each in masters.floats or [weight.data for weight in call.weights])
    return f"{call.recipe!r} with a weight that is not frozen" if trains and not has_plain_blocks(call.recipe) else None


def _why_no_backward(x_scale: Tensor | None, weights: Sequence[Weight]) -> str | None:
    if x_scale is not None and x_scale.requires_grad:
        return "an FP8Tensor's scale"
    for data, scale, _ in weights:
        if scale is not None and scale.requires_grad:
            return "an FP8Tensor's scale"
        if scale is not None and data.requires_grad:
            return "an FP8 weight with requires_grad=True"
    return None


def _open_linear(*arguments: Any) -> list[Tensor]:
    out_dtype, anchor, into, *options = arguments[schemas.INPUT_COUNT :]
    call = schemas.call_of(arguments[: schemas.INPUT_COUNT], out_dtype, *options[: schemas.OPTION_COUNT])
    return list(_linear(call, anchor, into, *_last_options(*options[schemas.OPTION_COUNT :])))


def _open_joint_linear(*arguments: Any) -> list[Tensor]:
    anchor, *options = arguments[schemas.JOINT_COUNT :]
    return list(_linear(schemas.read_joint(*arguments[: schemas.JOINT_COUNT]), anchor, None, *_last_options(*options)))


def _last_options(
    recompute: bool | None = None, masters: list[Tensor] | None = None, transposed: Tensor | None = None
) -> tuple[bool | None, Masters]:
    """The dispatcher leaves out last arguments that have their defaults. Version 0.1 exported none of them."""
    return recompute, Masters(masters or (), transposed)


def _open_moe(*arguments: Any) -> Tensor:
    anchor = arguments[-1] if len(arguments) > schemas.MOE_COUNT else None
    return _moe(schemas.moe_call(*arguments), anchor)


# Dynamo cannot trace a backward pass that calls autograd. It takes these ops whole, and AOTAutograd then opens them.
_traced_linear = library.define_composite(
    f"differentiable_linear({schemas.INPUTS}, ScalarType out_dtype, Tensor? anchor, Tensor? into, {schemas.OPTIONS},"
    " bool? recompute=None, Tensor[]? masters=None, Tensor? transposed=None) -> Tensor[]",
    _open_linear,
)
_traced_joint_linear = library.define_composite(
    f"differentiable_joint_linear({schemas.JOINT}, Tensor? anchor, bool? recompute=None, Tensor[]? masters=None)"
    " -> Tensor[]",
    _open_joint_linear,
)
_traced_moe = library.define_composite(f"differentiable_moe({schemas.MOE}, Tensor? anchor=None) -> Tensor", _open_moe)
