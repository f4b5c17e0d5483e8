"""`Format`: how an operand lies in memory. `cast/operand.j2` tells the kernels the same."""

from typing import NamedTuple

import torch

from .blocks import FP4, FP4_GROUP, FP8


class Format(NamedTuple):
    dtype: torch.dtype
    scale_rows: int = 1  # that share a scale. The recipe says how many columns do

    @property
    def is_cast(self) -> bool:
        """Whether it comes with scales. Otherwise a kernel casts it."""
        return self.dtype in (FP8, FP4)

    @property
    def element_bytes(self) -> int:
        return self.dtype.itemsize

    @property
    def is_packed(self) -> bool:
        """Whether an element holds two values, which a kernel decodes. Each row then has scales of its own."""
        return self.dtype == FP4

    @property
    def value_bytes(self) -> float:
        """That a kernel reads for each value."""
        return 1 / 2 + 1 / FP4_GROUP if self.is_packed else self.element_bytes
