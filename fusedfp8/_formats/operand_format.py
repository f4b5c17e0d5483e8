"""`Format`: how an operand lies in memory. `cast/operand.j2` tells the kernels the same."""

from typing import NamedTuple

import torch

from .blocks import FP8


class Format(NamedTuple):
    dtype: torch.dtype
    scale_rows: int = 1  # that share a scale. The recipe says how many columns do

    @property
    def is_cast(self) -> bool:
        """Whether it comes with scales. Otherwise a kernel casts it."""
        return self.dtype == FP8

    @property
    def element_bytes(self) -> int:
        return self.dtype.itemsize
