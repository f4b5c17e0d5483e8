"""Registers the torch ops, so that torch.compile and CUDA graphs see each launch as one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.blocks import FP8, empty_token_scales, weight_scale_shape
from .._base.call import Groups, LinearCall, MoECall, Result
from .._base.chain import Chain
from . import dispatch
from .checks import check_linear, check_moe, check_quantize, check_quantize_weight

_library = torch.library.Library("fusedfp8", "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedfp8::{name}", fake, lib=_library)
    return getattr(torch.ops.fusedfp8, name).default


def _fake_linear(call: LinearCall) -> Result:
    check_linear(call)
    out = call.x.new_empty(call.out_shape, dtype=call.out_dtype)
    return [out, empty_token_scales(out, out.shape)] if call.out_dtype == FP8 else [out]


def _fake_moe(call: MoECall) -> Tensor:
    check_moe(call)
    return call.x.new_empty(call.x.shape, dtype=call.out_dtype)


def _fake_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    check_quantize(x)
    return x.new_empty(x.shape, dtype=FP8), empty_token_scales(x, x.shape)


def _fake_quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    check_quantize_weight(weight)
    return weight.new_empty(weight.shape, dtype=FP8), weight.new_empty(
        weight_scale_shape(weight.shape), dtype=torch.float32
    )


# An op takes no object, so a call is flattened on its way in and put together again inside.
_CHAIN = "str chain, Tensor[] tensors, float[] numbers"
_GROUPING = "Tensor? bounds, bool masked, SymInt expected_rows"
_INPUTS = f"Tensor x, Tensor? x_scale, Tensor weight, Tensor? weight_scale, {_CHAIN}, {_GROUPING}"
_LAYER = "Tensor x, Tensor gate_up, Tensor? gate_up_scale, Tensor down, Tensor? down_scale, Tensor ids, Tensor weights"


def grouping_of(call: LinearCall) -> tuple[Tensor | None, bool, int]:
    groups = call.groups
    return (None, False, 0) if groups is None else (groups.bounds, groups.masked, groups.expected_rows)


def inputs_of(call: LinearCall) -> tuple[Any, ...]:
    return call.x, call.x_scale, call.weight, call.weight_scale, *call.chain, *grouping_of(call)


def linear_call(*arguments: Any) -> LinearCall:
    """From the arguments of `linear` or of `linear_into`."""
    x, x_scale, weight, weight_scale, text, tensors, numbers, bounds, masked, expected_rows, *output = arguments
    target, adds = output if len(output) == 2 else (None, False)
    groups = None if bounds is None else Groups(bounds, masked, expected_rows, None if adds else target)
    chain, out_dtype = Chain(text, tensors, numbers), output[0] if target is None else target.dtype
    return LinearCall(x, x_scale, weight, weight_scale, chain, out_dtype, target if adds else None, groups)


def moe_call(*arguments: Any) -> MoECall:
    *layer, text, tensors, numbers, out_dtype = arguments
    return MoECall._make([*layer, Chain(text, tensors, numbers), out_dtype])


def _define_on_call(
    schema: str, rebuild: Callable[..., Any], run: Callable[[Any], Any], fake: Callable[[Any], Any]
) -> Any:
    def on_arguments(function: Callable[[Any], Any]) -> Callable[..., Any]:
        def op(*arguments: Any) -> Any:
            result = function(rebuild(*arguments))
            return None if schema.endswith("-> ()") else result

        return op

    return define(schema, on_arguments(run), on_arguments(fake))


_linear = _define_on_call(
    f"linear({_INPUTS}, ScalarType out_dtype) -> Tensor[]", linear_call, dispatch.linear, _fake_linear
)
linear_into = _define_on_call(
    f"linear_into({_INPUTS}, Tensor(a!) into, bool adds) -> ()", linear_call, dispatch.linear, _fake_linear
)
_moe = _define_on_call(f"moe({_LAYER}, {_CHAIN}, ScalarType out_dtype) -> Tensor", moe_call, dispatch.moe, _fake_moe)
quantize = define("quantize(Tensor x) -> (Tensor, Tensor)", dispatch.quantize, _fake_quantize)
quantize_weight = define(
    "quantize_weight(Tensor weight) -> (Tensor, Tensor)", dispatch.quantize_weight, _fake_quantize_weight
)


def linear(call: LinearCall) -> Result:
    if _nothing_is_watching(call):
        return dispatch.linear(call)
    return _linear(*inputs_of(call), call.out_dtype)  # type: ignore[no-any-return]


def moe(call: MoECall) -> Tensor:
    return _moe(*call[:7], *call.activation, call.out_dtype)  # type: ignore[no-any-return]


def _nothing_is_watching(call: LinearCall) -> bool:
    """Whether the dispatcher would only hand the call on. That trip takes a third of a small call's host time."""
    if torch.compiler.is_compiling() or not call.x.is_cuda:
        return False
    for tensor in call.tensors():
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or tensor.is_neg()):
            return False
    core = torch._C
    return not (core._len_torch_dispatch_stack() or core._are_functorch_transforms_active() or core._is_tracing())
