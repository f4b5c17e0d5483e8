"""Weights that are cast ahead of their GEMMs. Those read the FP8, and the gradient goes to the float master."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._calls.call import LinearCall, Weight
from .._formats.recipe import key_of

aten = torch.ops.aten


class CastWeight:
    """Within `cast_once`, a weight has one as its `fp8_cast`."""

    def __init__(self, values: Tensor, scale: Tensor, transposed: Tensor | None, recipe_key: str) -> None:
        self.values, self.scale, self.recipe_key = values, scale, recipe_key
        self.transposed = transposed  # `values.T` with rows of its own, which the input gradient otherwise makes
        self.check: Callable[[], None] | None = None  # raises if it is known to be stale

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled weight has None in its place, since nothing would watch that copy for changes."""
        return type(None), ()


class GatheredWeight(Tensor):
    """What FSDP2 takes for the whole float weight, and gives the gradient. It holds only the FP8."""

    fp8_data: Tensor
    fp8_scale: Tensor
    recipe_key: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, data: Tensor, scale: Tensor, recipe_key: str, dtype: torch.dtype) -> Any:
        weight = Tensor._make_wrapper_subclass(cls, data.shape, dtype=dtype, device=data.device)
        torch._C._set_throw_on_mutable_data_ptr(weight)  # it has no memory, so C++ that asks for that would crash
        return weight

    def __init__(self, data: Tensor, scale: Tensor, recipe_key: str, dtype: torch.dtype) -> None:
        self.fp8_data, self.fp8_scale, self.recipe_key = data, scale, recipe_key

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["fp8_data", "fp8_scale"], (self.recipe_key, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], metadata: tuple[Any, ...], shape: Any, strides: Any) -> Tensor:
        return GatheredWeight(inner["fp8_data"], inner["fp8_scale"], *metadata)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight, kwargs = args[0], kwargs or {}
        if func in (aten.zeros_like.default, aten.empty_like.default):
            return func(weight.fp8_data, **{"dtype": weight.dtype, **kwargs})
        if func.overloadpacket in (aten.detach, aten.alias, aten.view, aten.as_strided):
            view = func(weight.fp8_data, *args[1:], **kwargs)
            if view.shape == weight.shape and view.is_contiguous():
                with torch.inference_mode(weight.is_inference()):
                    return GatheredWeight(view, weight.fp8_scale, weight.recipe_key, weight.dtype)
        raise RuntimeError(
            f"a weight that was gathered in FP8 has no floats for {func}: name its layer in gather_in_fp8's `skip`"
        )


def with_cast_weights(call: LinearCall) -> tuple[LinearCall, list[Tensor], Tensor | None]:
    """With the floats that they were cast from, and a lone one's transposed copy. Every weight must have a cast."""
    weights, transposed = [], None
    for data, _, bias in call.weights:
        cast = _cast_of(data, key_of(call.recipe))
        if cast is None:
            return call, [], None
        weights.append(Weight(cast.values, cast.scale, bias))
        transposed = cast.transposed if len(call.weights) == 1 else None
    masters = [each.data for each in call.weights]
    return call._replace(weights=weights), masters, transposed


def _cast_of(weight: Tensor, recipe_key: str) -> CastWeight | None:
    """A pass that gives the weight no gradient casts it afresh, so an evaluation may swap other values in."""
    if type(weight) is GatheredWeight:
        cast = CastWeight(weight.fp8_data, weight.fp8_scale, None, weight.recipe_key)
    elif weight.requires_grad and torch.is_grad_enabled() and hasattr(weight, "fp8_cast"):
        cast = weight.fp8_cast
    else:
        return None
    if cast is None or cast.recipe_key != recipe_key:
        return None
    if not torch.compiler.is_compiling() and cast.check is not None:
        cast.check()
    return cast
