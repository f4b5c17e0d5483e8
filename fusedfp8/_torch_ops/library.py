"""Registers the torch ops, so that torch.compile and CUDA graphs see each launch as one node."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch.autograd import forward_ad

from .._calls.call import LinearCall
from .._calls.chain_call import Earlier, flatten_returned, one_by_one
from .._calls.checks import check_linear, check_moe, check_quantize, check_quantize_weight, check_row_pass
from .._calls.moe_call import MoECall
from .._calls.outputs import DeclaredOutputs, Outputs, empty_outputs
from .._calls.row_call import RowCall
from .._formats.blocks import FP8, empty_transposed_copy, width_of, with_padded_rows
from .._formats.recipe import DEFAULT, Recipe, empty_scales_for, recipe_of, weight_scale_shape
from . import dispatch, schemas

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


def _fake_linear(call: LinearCall) -> Outputs:
    check_linear(call)
    return empty_outputs(call)


def _fake_moe(call: MoECall) -> Tensor:
    check_moe(call)
    return call.x.new_empty(call.x.shape, dtype=call.out_dtype)


def _fake_row_pass(call: RowCall) -> list[Tensor]:
    check_row_pass(call)
    return call.empty_outputs()


def _fake_quantize(x: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    check_quantize(x)
    return x.new_empty(x.shape, dtype=FP8), empty_scales_for(x, recipe)


def _fake_quantize_weight(weight: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    check_quantize_weight(weight)
    return _empty_weight(weight, weight.shape, recipe)


def _empty_weight(like: Tensor, shape: tuple[int, ...], recipe: Recipe) -> tuple[Tensor, Tensor]:
    scale = like.new_empty(weight_scale_shape(shape, recipe), dtype=torch.float32)
    return with_padded_rows(like.new_empty(shape, dtype=FP8)), scale


def _define_through(schema: str, adapt: Callable[..., Any], run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`adapt(function, *arguments)` calls either implementation."""
    return define(schema, functools.partial(adapt, run), functools.partial(adapt, fake))


def _into(run: Callable[[LinearCall], Outputs], *arguments: Any) -> Tensor:
    """An op that changes a tensor cannot return it, nor a list. So this is the bias gradient, or empty."""
    outputs = run(schemas.gemm_call(*arguments))
    return outputs.products[0].new_empty(0) if outputs.bias_gradient is None else outputs.bias_gradient


def _through_chain(run: Callable[[Sequence[LinearCall]], list[Outputs]], *arguments: Any) -> list[Tensor]:
    steps = schemas.chain_steps(*arguments)
    return flatten_returned(steps, run(steps))


def _define_cast(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    schema = f"{name}(Tensor x, str recipe) -> (Tensor, Tensor)"
    return _define_through(schema, lambda cast, x, recipe: cast(x, recipe_of(recipe)), run, fake)


gemm = _define_through(
    f"gemm({schemas.GEMM}) -> Tensor[]",
    lambda run, *arguments: run(schemas.gemm_call(*arguments)).flatten(),
    dispatch.linear,
    _fake_linear,
)
gemm_into = _define_through(
    f"gemm_into({schemas.GEMM}, Tensor(a!)[] targets) -> Tensor", _into, dispatch.linear_into, _fake_linear
)
GEMMS = gemm, gemm_into
gemm_chain = _define_through(
    f"gemm_chain({schemas.GEMM_CHAIN}) -> Tensor[]",
    _through_chain,
    dispatch.chain,
    lambda steps: one_by_one(steps, _fake_linear),
)
_moe = _define_through(
    f"moe({schemas.MOE}) -> Tensor", lambda run, *arguments: run(schemas.moe_call(*arguments)), dispatch.moe, _fake_moe
)
row_pass_op = _define_through(
    f"row_pass({schemas.ROW_PASS}) -> Tensor[]",
    lambda run, *arguments: run(schemas.row_call(*arguments)),
    dispatch.row_pass,
    _fake_row_pass,
)
quantize = _define_cast("quantize", dispatch.quantize, _fake_quantize)
quantize_weight = _define_cast("quantize_weight", dispatch.quantize_weight, _fake_quantize_weight)
decode_weight = define(
    "decode_weight(Tensor data, Tensor scale) -> (Tensor, Tensor)",
    dispatch.decode_weight,
    lambda data, _: _empty_weight(data, (*data.shape[:-1], width_of(data)), DEFAULT),
)
cast_columns = _define_through(
    f"cast_columns(Tensor x, Tensor? x_scale, {schemas.CHAIN}, str recipe) -> (Tensor, Tensor)",
    lambda run, *arguments: run(schemas.columns_call(*arguments)),
    dispatch.cast_columns,
    lambda call: empty_transposed_copy(call.x, call.x.shape[0], call.width),
)


def linear(call: LinearCall) -> Outputs:
    if call.targets:
        bias_gradient = gemm_into(*schemas.gemm_arguments(call), list(call.targets))
        return DeclaredOutputs.of(call).unflatten([*call.targets, bias_gradient])
    if call.x.is_cuda and nothing_is_watching(call.inputs()):
        return dispatch.linear(call)
    return DeclaredOutputs.of(call).unflatten(gemm(*schemas.gemm_arguments(call)))


def chain(steps: Sequence[LinearCall]) -> list[Tensor]:
    """The outputs that `is_returned` names, in their order."""
    inputs = [each for step in steps for each in step.inputs() if not isinstance(each, Earlier)]
    if steps[0].x.is_cuda and nothing_is_watching(inputs):
        return flatten_returned(steps, dispatch.chain(steps))
    return gemm_chain(*schemas.chain_arguments(steps))  # type: ignore[no-any-return]


def row_pass(call: RowCall) -> list[Tensor]:
    if call.x.is_cuda and nothing_is_watching([call.x, *call.prologue.tensors]):
        return dispatch.row_pass(call)
    return row_pass_op(*schemas.row_arguments(call))  # type: ignore[no-any-return]


def moe(call: MoECall) -> Tensor:
    if call.x.is_cuda and nothing_is_watching(call.inputs()):
        return dispatch.moe(call)
    return _moe(*schemas.moe_arguments(call))  # type: ignore[no-any-return]


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def nothing_is_watching(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the dispatcher would only hand the call on. That trip takes a third of a small call's host time."""
    if torch.compiler.is_compiling() or in_forward_mode():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or tensor.is_neg()):
            return False
    core = torch._C
    return not (core._len_torch_dispatch_stack() or core._are_functorch_transforms_active() or core._is_tracing())
