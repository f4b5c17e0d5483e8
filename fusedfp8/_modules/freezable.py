"""What every module with FP8 weights shares: freezing, and keeping frozen weights intact."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import nn

from .._base.blocks import FP8
from .._base.fp8_tensor import check_dtypes
from .._base.recipe import DEFAULT, Recipe, weight_scale_shape
from .._torch.functional import quantize_weight

SCALE_SUFFIX = "_scale_inv"  # DeepSeek-V3's name. Values are multiplied by it.
Parts = tuple[torch.Tensor, torch.Tensor]  # FP8 values, and their scales


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive int, not {size!r}")


class Freezable(nn.Module):
    """A module whose `_weight_names` are float parameters until `freeze`, and FP8 ones with scales after it."""

    _weight_names: ClassVar[tuple[str, ...]]
    recipe: Recipe = DEFAULT

    @property
    def frozen(self) -> bool:
        return self._weight_names[0] + SCALE_SUFFIX in self._buffers

    def freeze(self) -> Self:
        """Cast the weights once and keep only FP8. They stop training, and stop being shared with other modules."""
        if not self.frozen:
            for name in self._weight_names:
                if not isinstance(getattr(self, name), nn.Parameter):
                    raise TypeError(f"{name} must be a plain Parameter: remove its pruning or parametrization first")
            # All are cast before any is replaced, so a failure leaves the module as it was.
            for name, cast in [(name, self._quantized(name, getattr(self, name))) for name in self._weight_names]:
                self._keep(name, *cast)
        return self

    def _state_in_words(self) -> str:
        return f"frozen={self.frozen}" + f", recipe={self.recipe}" * (self.recipe != DEFAULT)

    @property
    def _input_width(self) -> int:
        return self._weight_parts(self._weight_names[0])[0].shape[-1]

    def _float_shape(self, name: str) -> torch.Size:
        """A subclass may pad a weight as it freezes it."""
        return self._weight_parts(name)[0].shape

    @staticmethod
    def _scale_shape(shape: tuple[int, ...], recipe: Recipe) -> tuple[int, ...]:
        return weight_scale_shape(shape, recipe)

    def _adopted(self) -> None:
        """Stands in for the constructor when another library's module takes this class."""

    def _quantized(self, name: str, weight: torch.Tensor) -> Parts:
        cast = quantize_weight(weight, self.recipe)
        return cast.data, cast.scale

    def _keep(self, name: str, data: torch.Tensor, scale: torch.Tensor) -> None:
        setattr(self, name, nn.Parameter(data, requires_grad=False))
        self.register_buffer(name + SCALE_SUFFIX, scale)

    def _share_frozen_weights(self, owner: "Freezable") -> None:
        for name in self._weight_names:
            data, scale = owner._weight_parts(name)
            setattr(self, name, data)
            self.register_buffer(name + SCALE_SUFFIX, scale)

    def _parameter(self, name: str) -> Any:
        """`getattr` finds one only after a failed lookup, which takes a twentieth of a small call's host time."""
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def _weight_parts(self, name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self._parameter(name), self._buffers.get(name + SCALE_SUFFIX)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`.to(dtype)` would convert FP8 values and round their scales. They follow only a change of device."""
        kept = [part for name in self._weight_names for part in self._weight_parts(name)] if self.frozen else []

        def apply(tensor: torch.Tensor) -> torch.Tensor:
            if not any(tensor is each for each in kept):
                return fn(tensor)
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(apply, recurse)  # type: ignore[no-any-return]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A plain copy between FP8 and floats would drop the scales. A module that refuses is left unchanged."""
        try:
            for name in self._weight_names:
                state_dict.update(self._entries_to_load(state_dict, prefix, name))
        except (TypeError, ValueError) as error:
            errors: list[str] = rest[-1]
            errors.append(f"{prefix}{name}: {error}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def _entries_to_load(self, state_dict: dict[str, Any], prefix: str, name: str) -> dict[str, torch.Tensor]:
        key, scale_key = prefix + name, prefix + name + SCALE_SUFFIX
        weight, scale = state_dict.get(key), state_dict.get(scale_key)
        own, own_scale = self._weight_parts(name)
        if weight is None:
            if scale is not None:
                raise ValueError(f"the checkpoint has {scale_key} but not the values it scales")
            return {}
        if own_scale is None:
            if weight.dtype == FP8:
                raise ValueError("the checkpoint is FP8, so call freeze() on the module before loading it")
            return {}
        if weight.shape != own.shape and (weight.dtype == FP8 or weight.shape != self._float_shape(name)):
            raise ValueError(f"the checkpoint's shape must be {list(own.shape)}, not {list(weight.shape)}")
        if scale is None and weight.dtype == FP8:
            raise ValueError(f"the checkpoint is FP8 but lacks {scale_key}")
        if scale is not None and scale.shape != own_scale.shape:
            raise ValueError(f"{scale_key} must be {list(own_scale.shape)}, not {list(scale.shape)}")
        if scale is None:
            weight, scale = self._quantized(name, weight if own.is_meta else weight.to(own.device))
        check_dtypes(weight, scale)
        return {key: weight, scale_key: scale.float()}
