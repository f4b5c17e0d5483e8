"""Finds the gate and the up projection in the output of one layer that computes both."""

from typing import cast

from torch import fx

from .._lowering.aten import name_of
from . import nodes
from .nodes import same, value, width


def halves_of(product: fx.Node) -> list[fx.Node] | None:
    """The two halves of its columns, if nothing else of it is read."""
    pieces = [each for reader in nodes.readers(product) for each in _column_pieces(reader)]
    half = width(product) // 2
    if len(pieces) != 2 or not all(piece and same(2 * width(piece), width(product)) for _, piece in pieces):
        return None
    by_start = {start: piece for start, piece in pieces if piece}
    return [by_start[0], by_start[half]] if by_start.keys() == {0, half} else None


def _column_pieces(node: fx.Node) -> list[tuple[int, fx.Node | None]]:
    """Each with its first column. A node that does anything else gives a piece of None."""
    name, args = name_of(node.target), node.args
    if name in ("slice", "split", "split_with_sizes") and not node.kwargs:
        last = -1, value(nodes.source(node)).ndim - 1
        if name == "slice":
            _, dimension, start, _, step = (*args, None, None, None, None)[:5]
            if dimension in last and step in (None, 1) and isinstance(start or 0, int):
                return [(slice(start, None).indices(int(width(nodes.source(node))))[0], node)]
        elif args[2:] and args[2] in last:
            widths = [int(piece.shape[-1]) for piece in node.meta["val"]]
            return [(sum(widths[: cast(int, each.args[1])]), each) for each in node.users]
    return [(0, None)]
