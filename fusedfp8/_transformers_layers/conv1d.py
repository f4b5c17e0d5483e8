"""GPT-2's linear layer."""

from typing import cast

import torch
from transformers.pytorch_utils import Conv1D

from .._formats.fp8_tensor import FP8Tensor
from .._frozen.layout import Layout
from .._functional.dense import linear_of_parts
from .._fusion.request import mark_for_fusion
from .._modules.freezable import Freezable


class FusedFP8Conv1D(Freezable, Conv1D):  # type: ignore[misc]
    """`weight` is `[in, out]`, so a float one costs a transposing copy on each call.

    A frozen one keeps that shape, and so its checkpoints, but lies in memory as `[out, in]`.
    """

    _weight_names = ("weight",)
    _fuses = True
    bias: torch.Tensor

    @property
    def _input_width(self) -> int:
        return cast(int, self.nx)

    def _layout(self, name: str) -> Layout:
        return Layout(self.recipe, transposed=True)

    def forward(self, x: torch.Tensor | FP8Tensor) -> torch.Tensor:
        weight, scale = self._weight_parts("weight")
        transposed = weight.T, None if scale is None else scale.T
        out = linear_of_parts(x, *transposed, self.bias, recipe=self.recipe)
        return mark_for_fusion(out) if self._fuses else cast(torch.Tensor, out)

    def __repr__(self) -> str:
        return f"FusedFP8Conv1D(nf={self.nf}, nx={self.nx}, {self._state_in_words()})"
