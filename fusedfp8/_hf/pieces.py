"""Where a layer's weight lies in a checkpoint. transformers renames tensors as it loads, and stacks the experts."""

from typing import NamedTuple

import torch
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from .._base.blocks import BLOCK, ceil_div, round_up
from .._base.recipe import Recipe, weight_scale_rows

Index = tuple[int | slice, ...]


class Piece(NamedTuple):
    """One stored tensor, as an index into a frozen weight and one into its scale."""

    values: Index = ()
    scales: Index = ()


def padded_shape(name: str, shape: torch.Size) -> tuple[int, ...]:
    """A float weight's shape once it is frozen: see `ConvertedExperts`."""
    if name.endswith("gate_up_proj"):
        return shape[0], 2 * round_up(shape[1] // 2, BLOCK), shape[2]
    return (*shape[:2], round_up(shape[2], BLOCK)) if len(shape) == 3 else tuple(shape)


def stored_pieces(model: nn.Module, name: str, shape: torch.Size, recipe: Recipe) -> dict[str, Piece]:
    """The pieces of the weight with this name and float shape, by key. None at all, if its blocks would not survive."""
    if len(shape) == 2:
        weight = torch.empty(shape, device="meta")
        return {key: Piece() for key, each in revert_weight_conversion(model, {name: weight}).items() if each is weight}

    # Number each expert's matrices, and see where transformers would save each number.
    halves = 2 if name.endswith("gate_up_proj") else 1
    numbers = torch.arange(shape[0] * halves).view(-1, halves, 1)
    saved = revert_weight_conversion(model, {name: numbers})
    if len(saved) != numbers.numel():
        whole = padded_shape(name, shape) == shape
        return {key: Piece() for key, each in saved.items() if each is numbers and whole}
    rows = shape[1] // halves
    scale_rows, pieces = weight_scale_rows(recipe), {}
    for key, number in saved.items():
        expert, half = divmod(int(number), halves)
        first = half * round_up(rows, BLOCK)
        values = expert, slice(first, first + rows), slice(shape[2])
        pieces[key] = Piece(values, (expert, slice(first // scale_rows, ceil_div(first + rows, scale_rows))))
    return pieces
