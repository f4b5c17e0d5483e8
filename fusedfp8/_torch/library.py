"""Registers the torch ops, so that torch.compile and CUDA graphs see each launch as one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.blocks import FP8, empty_token_scales, weight_scale_shape
from .._base.call import LinearCall, Result
from .._base.chain import Chain
from . import dispatch
from .checks import check_linear, check_quantize, check_quantize_weight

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


def _returning(run: Callable[[LinearCall], Result]) -> Callable[..., Result]:
    def op(x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None, chain: str,
           tensors: list[Tensor], numbers: list[float], out_dtype: torch.dtype) -> Result:  # fmt: skip
        return run(LinearCall(x, x_scale, weight, weight_scale, Chain(chain, tensors, numbers), out_dtype))

    return op


def _accumulating(run: Callable[[LinearCall], Result]) -> Callable[..., None]:
    def op(x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None, chain: str,
           tensors: list[Tensor], numbers: list[float], into: Tensor) -> None:  # fmt: skip
        run(LinearCall(x, x_scale, weight, weight_scale, Chain(chain, tensors, numbers), torch.float32, into))

    return op


def _fake_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    check_quantize(x)
    return x.new_empty(x.shape, dtype=FP8), empty_token_scales(x, x.shape)


def _fake_quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    check_quantize_weight(weight)
    return weight.new_empty(weight.shape, dtype=FP8), weight.new_empty(
        weight_scale_shape(weight.shape), dtype=torch.float32
    )


_INPUTS = "Tensor x, Tensor? x_scale, Tensor weight, Tensor? weight_scale, str chain, Tensor[] tensors, float[] numbers"

_linear = define(
    f"linear({_INPUTS}, ScalarType out_dtype) -> Tensor[]", _returning(dispatch.linear), _returning(_fake_linear)
)
accumulate = define(
    f"accumulate({_INPUTS}, Tensor(a!) into) -> ()", _accumulating(dispatch.linear), _accumulating(_fake_linear)
)
quantize = define("quantize(Tensor x) -> (Tensor, Tensor)", dispatch.quantize, _fake_quantize)
quantize_weight = define(
    "quantize_weight(Tensor weight) -> (Tensor, Tensor)", dispatch.quantize_weight, _fake_quantize_weight
)


def linear(call: LinearCall) -> Result:
    if _nothing_is_watching(call):
        return dispatch.linear(call)
    return _linear(call.x, call.x_scale, call.weight, call.weight_scale, *call.chain, call.out_dtype)  # type: ignore[no-any-return]


def _nothing_is_watching(call: LinearCall) -> bool:
    """Whether the dispatcher would only hand the call on. That trip takes a third of a small call's host time."""
    if torch.compiler.is_compiling() or not call.x.is_cuda:
        return False
    for tensor in call.tensors():
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or tensor.is_neg()):
            return False
    core = torch._C
    return not (core._len_torch_dispatch_stack() or core._are_functorch_transforms_active() or core._is_tracing())
