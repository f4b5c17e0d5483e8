"""One GEMM's arguments, as the torch ops hand them to the checks, the reference and the kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .chain import Chain, is_gated


class LinearCall(NamedTuple):
    x: torch.Tensor
    x_scale: torch.Tensor | None
    weight: torch.Tensor
    weight_scale: torch.Tensor | None
    chain: Chain
    out_dtype: torch.dtype
    accumulate_into: torch.Tensor | None = None

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.weight.shape[-2] // (1 + is_gated(self.chain.steps("epilogue"))))

    def tensors(self) -> list[torch.Tensor | None]:
        return [self.x, self.x_scale, self.weight, self.weight_scale, self.accumulate_into, *self.chain.tensors]


# The output, followed by its scales if it is FP8.
Result = list[torch.Tensor]
Runner = Callable[[LinearCall], Result]
