"""Where a rank's part of a dense layer lies in the checkpoint's matrices, and in its own weight.

A shard may start inside a block, and so may the second of two stacked matrices. The weight is then padded so that
every value keeps its block, and thus its scale. Nothing is cast twice.

    checkpoint  |  block 0  |  block 1  |  block 2  |
    rank 1                        [=================]
    its weight              [lead |=================]
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..._formats.blocks import BLOCK, ceil_div, round_up
from ..._formats.recipe import Recipe, has_whole_rows


class Span(NamedTuple):
    """A rank's rows, or columns, of one of the checkpoint's matrices."""

    start: int
    size: int
    whole: int  # of all ranks

    @classmethod
    def of_rank(cls, whole: int, size: int, rank: int) -> "Span":
        return cls(rank * size if size < whole else 0, size, whole)


class Placed(NamedTuple):
    """A span, and where it starts in the rank's weight."""

    span: Span
    offset: int
    block: int  # how many of its rows or columns share a scale; 0 for all

    @property
    def values(self) -> tuple[slice, slice]:
        """In the weight, and in the checkpoint."""
        start, size, _ = self.span
        return slice(self.offset, self.offset + size), slice(start, start + size)

    @property
    def scales(self) -> tuple[slice, slice]:
        if not self.block:
            return slice(0, 1), slice(0, 1)
        ours, theirs = (slice(each.start // self.block, ceil_div(each.stop, self.block)) for each in self.values)
        return ours, theirs


class Shard(NamedTuple):
    parts: tuple[Placed, ...]  # the rows of each stacked matrix
    columns: Placed

    @classmethod
    def of(cls, rows: Sequence[Span], columns: Span, recipe: Recipe) -> "Shard":
        if has_whole_rows(recipe):
            return cls(_place(rows, 1), Placed(columns, 0, 0))
        return cls(_place(rows, BLOCK), *_place([columns], BLOCK))

    @property
    def shape(self) -> tuple[int, int]:
        return self.parts[-1].values[0].stop, self.columns.values[0].stop

    @property
    def pads_rows(self) -> bool:
        return self.shape[0] != sum(part.span.size for part in self.parts)


def _place(spans: Sequence[Span], block: int) -> tuple[Placed, ...]:
    placed, end = [], 0
    for span in spans:
        placed.append(Placed(span, round_up(end, block) + span.start % block, block))
        end = placed[-1].offset + span.size
    return tuple(placed)
