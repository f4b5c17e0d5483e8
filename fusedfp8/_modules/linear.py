"""`FusedFP8Linear`."""

from typing import Self, cast

import torch
from torch import nn

from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import Recipe
from .._functional import shortcut
from .._functional.dense import linear_of_parts, recipe_for
from .._fusion.request import mark_for_fusion
from .freezable import Freezable, check_limits


class FusedFP8Linear(Freezable, nn.Linear):
    """An `nn.Linear`, with the same constructor and state dict, that multiplies in FP8.

    Its float weight is cast on every call, so a change to it always counts. `freeze()` keeps only FP8, which is
    faster and halves the memory; the state dict is then `weight`, `weight_scale_inv` and `bias`.

    If `weight_grad_into` is set to an FP32 tensor, the weight's gradient is added to it and not to `weight.grad`.
    """

    _weight_names = ("weight",)
    weight_grad_into: torch.Tensor | None = None
    _fuses = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
    ) -> None:
        check_limits(in_features=in_features, out_features=out_features)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = recipe_for(recipe)

    @classmethod
    def from_linear(cls, layer: nn.Linear, *, recipe: Recipe | None = None) -> Self:
        """A layer that shares `layer`'s parameters, and by default its recipe."""
        if not isinstance(layer, nn.Linear):
            raise TypeError(f"layer must be an nn.Linear, not {type(layer).__name__}")
        if not isinstance(layer.weight, nn.Parameter) or nn.parameter.is_lazy(layer.weight):
            raise TypeError("layer's weight must be a plain Parameter, not a lazy or parametrized one")
        fused = cls(layer.in_features, layer.out_features, bias=False, device="meta")
        fused.recipe = recipe_for(recipe or (layer.recipe if isinstance(layer, FusedFP8Linear) else None))
        fused.weight, fused.bias, fused._fuses = layer.weight, layer.bias, getattr(layer, "_fuses", True)
        if isinstance(layer, FusedFP8Linear) and layer.frozen:
            if fused.recipe != layer.recipe:
                raise ValueError(f"recipe must be the frozen layer's own, {layer.recipe}, not {recipe}")
            fused._share_frozen_weights(layer)
        return fused.train(layer.training)

    def forward(self, input: torch.Tensor | FP8Tensor) -> torch.Tensor:
        (weight, scale), bias = self._weight_parts("weight"), self._parameter("bias")
        if self.weight_grad_into is None:  # asked here too, since even one more call shows in the host time
            product = shortcut.linear(input, weight, scale, bias, self.recipe)
            if product is not None:
                return product
        out = linear_of_parts(
            input, weight, scale, bias, recipe=self.recipe, weight_grad_into=self.weight_grad_into, name="input"
        )
        return mark_for_fusion(out) if self._fuses else cast(torch.Tensor, out)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._state_in_words()}"
