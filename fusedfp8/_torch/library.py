"""Registers the torch ops, so that torch.compile and CUDA graphs see each launch as one node."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch.autograd import forward_ad

from .._base.blocks import FP8, empty_columns
from .._base.call import Groups, LinearCall, MoECall, Result, Runner, Training
from .._base.chain import Chain
from .._base.recipe import Recipe, empty_scales_for, key_of, recipe_of, weight_scale_shape
from . import dispatch
from .checks import check_linear, check_moe, check_quantize, check_quantize_weight

_library = torch.library.Library("fusedfp8", "DEF")
_implementations: dict[Any, Callable[..., Any]] = {}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PLAIN_KEYS = [
    torch.DispatchKeySet(backend).add(autograd).raw_repr()
    for backend, autograd in ((DispatchKey.CUDA, DispatchKey.AutogradCUDA), (DispatchKey.CPU, DispatchKey.AutogradCPU))
]


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedfp8::{name}", fake, lib=_library)
    op = getattr(torch.ops.fusedfp8, name).default
    _implementations[op] = run
    return op


def define_composite(schema: str, run: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.fusedfp8, name).default


def define_autograd(op: Any, run: Callable[..., Any]) -> None:
    _library.impl(op, run, "Autograd", with_keyset=True)


def below_autograd(op: Any, keys: Any, *arguments: Any) -> Any:
    if keys.raw_repr() in _PLAIN_KEYS:  # a second trip through the dispatcher would double its cost
        return _implementations[op](*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _fake_linear(call: LinearCall) -> Result:
    check_linear(call)
    out, (_, keeps_columns, bias_dtype) = call.x.new_empty(call.out_shape, dtype=call.out_dtype), call.training
    if keeps_columns:
        return [out, *empty_columns(out, call.rows, call.x.shape[-1], bias_dtype is not None)]
    if bias_dtype:
        return [out, out.new_empty(call.rows, dtype=bias_dtype)]
    return [out, empty_scales_for(out, call.recipe)] if call.out_dtype == FP8 else [out]


def _fake_moe(call: MoECall) -> Tensor:
    check_moe(call)
    return call.x.new_empty(call.x.shape, dtype=call.out_dtype)


def _fake_quantize(x: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    check_quantize(x)
    return x.new_empty(x.shape, dtype=FP8), empty_scales_for(x, recipe)


def _fake_quantize_weight(weight: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    check_quantize_weight(weight)
    scale = weight.new_empty(weight_scale_shape(weight.shape, recipe), dtype=torch.float32)
    return weight.new_empty(weight.shape, dtype=FP8), scale


# An op takes no object, so a call is flattened on its way in and put together again inside.
_CHAIN = "str chain, Tensor[] tensors, float[] numbers"
_GROUPING = "Tensor? bounds, bool masked, SymInt expected_rows"
_TRAINING = "str gradient, bool keeps_columns, ScalarType? bias_dtype"
INPUTS = (
    f"Tensor x, Tensor? x_scale, Tensor weight, Tensor? weight_scale, {_CHAIN}, {_GROUPING}, str recipe, {_TRAINING}"
)
LAYER = (
    "Tensor x, Tensor gate_up, Tensor? gate_up_scale, Tensor down, Tensor? down_scale, Tensor ids, Tensor weights, "
    f"{_CHAIN}, ScalarType out_dtype, str recipe"
)


def inputs_of(call: LinearCall) -> tuple[Any, ...]:
    groups = call.groups
    grouping = (None, False, 0) if groups is None else (groups.bounds, groups.masked, groups.expected_rows)
    operands = call.x, call.x_scale, call.weight, call.weight_scale
    return *operands, *call.chain, *grouping, key_of(call.recipe), *call.training


def layer_of(call: MoECall) -> tuple[Any, ...]:
    return *call[:7], *call.activation, call.out_dtype, key_of(call.recipe)


def linear_call(*arguments: Any) -> LinearCall:
    """From the arguments of `linear` or of `linear_into`."""
    x, x_scale, weight, weight_scale, text, tensors, numbers, bounds, masked, expected_rows, recipe, *rest = arguments
    training, output = Training(*rest[:3]), rest[3:]
    target, adds = output if len(output) == 2 else (None, False)
    groups = None if bounds is None else Groups(bounds, masked, expected_rows, None if adds else target)
    chain, out_dtype = Chain(text, tensors, numbers), output[0] if target is None else target.dtype
    into = target if adds else None
    return LinearCall(x, x_scale, weight, weight_scale, chain, out_dtype, into, groups, recipe_of(recipe), training)


def moe_call(*arguments: Any) -> MoECall:
    *layer, text, tensors, numbers, out_dtype, recipe = arguments
    return MoECall._make([*layer, Chain(text, tensors, numbers), out_dtype, recipe_of(recipe)])


def _define_through(schema: str, adapt: Callable[..., Any], run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`adapt(function, *arguments)` calls either implementation."""
    return define(schema, functools.partial(adapt, run), functools.partial(adapt, fake))


def _into(run: Runner, *arguments: Any) -> Tensor:
    """An op that changes a tensor cannot return it, nor a list. So this is the bias gradient, or empty."""
    out, *rest = run(linear_call(*arguments))
    return rest[0] if rest else out.new_empty(0)


def _define_cast(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    schema = f"{name}(Tensor x, str recipe) -> (Tensor, Tensor)"
    return _define_through(schema, lambda cast, x, recipe: cast(x, recipe_of(recipe)), run, fake)


_linear = _define_through(
    f"linear({INPUTS}, ScalarType out_dtype) -> Tensor[]",
    lambda run, *arguments: run(linear_call(*arguments)),
    dispatch.linear,
    _fake_linear,
)
_linear_into = _define_through(
    f"linear_into({INPUTS}, Tensor(a!) into, bool adds) -> Tensor", _into, dispatch.linear_into, _fake_linear
)
_moe = _define_through(
    f"moe({LAYER}) -> Tensor", lambda run, *arguments: run(moe_call(*arguments)), dispatch.moe, _fake_moe
)
PRODUCTS = _linear, _linear_into, _moe
quantize = _define_cast("quantize", dispatch.quantize, _fake_quantize)
quantize_weight = _define_cast("quantize_weight", dispatch.quantize_weight, _fake_quantize_weight)
quantize_columns = _define_cast("quantize_columns", dispatch.quantize_columns, lambda x, _: empty_columns(x, *x.shape))


def linear(call: LinearCall) -> Result:
    if (target := call.target) is not None:
        return [target, _linear_into(*inputs_of(call), target, call.accumulate_into is not None)]
    if call.x.is_cuda and _nothing_is_watching(tensors := call.tensors()):
        return dispatch.linear(call, tensors)
    return _linear(*inputs_of(call), call.out_dtype)  # type: ignore[no-any-return]


def moe(call: MoECall) -> Tensor:
    return _moe(*layer_of(call))  # type: ignore[no-any-return]


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def _nothing_is_watching(tensors: list[Tensor | None]) -> bool:
    """Whether the dispatcher would only hand the call on. That trip takes a third of a small call's host time."""
    if torch.compiler.is_compiling() or in_forward_mode():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or tensor.is_neg()):
            return False
    core = torch._C
    return not (core._len_torch_dispatch_stack() or core._are_functorch_transforms_active() or core._is_tracing())
