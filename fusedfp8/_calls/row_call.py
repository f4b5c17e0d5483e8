"""A row pass: prologues and the cast, as a launch of their own that holds each row whole."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._formats.blocks import BLOCK, FP8, empty_rows
from .._formats.recipe import Recipe, empty_scales_for
from .._ops.chain import Chain, is_gated

MAX_ROW_PASS_WIDTH = 256 * BLOCK  # a CTA holds a row in its registers


class KeptRows(NamedTuple):
    """A value on the way to the cast that is stored too, for other readers."""

    after: int  # this many ops
    dtype: torch.dtype


class RowCall(NamedTuple):
    x: torch.Tensor
    prologue: Chain
    recipe: Recipe
    kept: Sequence[KeptRows] = ()

    @property
    def width(self) -> int:
        return self.x.shape[-1] // (2 if is_gated(self.prologue.steps()) else 1)

    def empty_outputs(self) -> list[torch.Tensor]:
        """The FP8 values, their scales, and the kept rows."""
        shape = (*self.x.shape[:-1], self.width)
        values = empty_rows(self.x, shape, FP8)
        kept = [self.x.new_empty(shape, dtype=each.dtype) for each in self.kept]
        return [values, empty_scales_for(values, self.recipe), *kept]
