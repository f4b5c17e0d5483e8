"""`FusedFP8Linear`."""

from typing import Self, cast

import torch
from torch import nn

from .._base.fp8_tensor import FP8Tensor
from .._torch.functional import linear_of_parts, parts
from .freezable import Freezable


class FusedFP8Linear(Freezable, nn.Linear):
    """An `nn.Linear`, with the same constructor and state dict, that multiplies in FP8.

    Its float weight is cast on every call, so a change to it always counts. `freeze()` keeps only FP8, which is
    faster and halves the memory; the state dict is then `weight`, `weight_scale_inv` and `bias`.
    """

    _weight_names = ("weight",)

    @classmethod
    def from_linear(cls, layer: nn.Linear) -> Self:
        """A layer that shares `layer`'s parameters."""
        if not isinstance(layer, nn.Linear):
            raise TypeError(f"layer must be an nn.Linear, not {type(layer).__name__}")
        if not isinstance(layer.weight, nn.Parameter) or nn.parameter.is_lazy(layer.weight):
            raise TypeError("layer's weight must be a plain Parameter, not a lazy or parametrized one")
        fused = cls(layer.in_features, layer.out_features, bias=False, device="meta")
        fused.weight, fused.bias = layer.weight, layer.bias
        if isinstance(layer, FusedFP8Linear) and layer.frozen:
            fused.register_buffer("weight_scale_inv", layer._weight_parts("weight")[1])
        return fused.train(layer.training)

    def forward(self, input: torch.Tensor | FP8Tensor) -> torch.Tensor:
        return cast(torch.Tensor, linear_of_parts(*parts("input", input), *self._weight_parts("weight"), self.bias))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, frozen={self.frozen}"
