"""The floats that were written to a frozen weight. They stay on the host, so that later writes add up exactly."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats.blocks import BLOCK
from .._formats.recipe import weight_scale_rows
from .dither import dithered_cast
from .layout import Layout, Parts

LEAST_SIMILARITY = 0.5  # as a cosine. Floats that are less like the old ones are another weight, and no update


class Master(NamedTuple):
    """Of one matrix."""

    floats: Tensor
    grid: Tensor  # the scales before the first write
    seed: int
    cast: Parts  # a load may overwrite the weight unseen, so the floats count only while it holds these


class Masters:
    """A weight and its views share one. `first` is where their matrices start in a stack."""

    def __init__(self, by_matrix: dict[int, Master] | None = None, first: int = 0) -> None:
        self.by_matrix, self.first = {} if by_matrix is None else by_matrix, first

    def of_matrix(self, index: int) -> "Masters":
        return Masters(self.by_matrix, self.first + index)

    def copy(self) -> "Masters":
        return Masters(dict(self.by_matrix), self.first)

    def take_from(self, other: "Masters", matrices: int) -> None:
        for index in range(matrices):
            if master := other.by_matrix.get(other.first + index):
                self.by_matrix[self.first + index] = master
            else:
                self.by_matrix.pop(self.first + index, None)

    def clear(self) -> None:
        self.by_matrix.clear()

    def read(self, parts: Parts, layout: Layout, dtype: torch.dtype) -> Tensor:
        """The weight's floats, on its device."""
        data, scale = parts
        if not self.by_matrix or not _can_reach_the_host(data):
            return layout.dequantize(data, scale, dtype)
        if data.ndim > 2:
            return torch.stack([self.of_matrix(i).read(each, layout, dtype) for i, each in enumerate(zip(data, scale))])
        master = self._current(parts)
        return master.floats.to(data.device, dtype, copy=True) if master else layout.dequantize(data, scale, dtype)

    def cast(self, parts: Parts, layout: Layout, old: Tensor, new: Tensor, may_replace: bool) -> Parts:
        """What the weight must hold, now that its floats are `new`. With `may_replace`, no arithmetic made those."""
        data, scale = parts
        if data.ndim > 2:
            matrices = enumerate(zip(data, scale))
            casts = [self.of_matrix(i).cast(each, layout, old[i], new[i], may_replace) for i, each in matrices]
            return torch.stack([each[0] for each in casts]), torch.stack([each[1] for each in casts])
        if torch.equal(old, new):  # casting again would round a publisher's scales
            return parts
        if may_replace and not _are_alike(old, new):
            self.by_matrix.pop(self.first, None)
            return layout.quantize(new)

        master = self._current(parts)
        grid, seed = master[1:3] if master else (_on_host(scale), int(data.view(torch.uint8).sum()))
        cast = _keeping_updates(new, layout, grid.to(new.device), seed)
        if torch.equal(layout.dequantize(*cast, new.dtype), new):
            self.by_matrix.pop(self.first, None)
        else:
            self.by_matrix[self.first] = Master(_on_host(new), grid, seed, (_on_host(cast[0]), _on_host(cast[1])))
        return cast

    def _current(self, parts: Parts) -> Master | None:
        master = self.by_matrix.get(self.first)
        return master if master and all(map(torch.equal, map(_bits, master.cast), map(_bits, parts))) else None

    # It is in a weight's metadata, which compilers copy, compare and hash. No graph depends on it.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Masters)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Masters()"

    def __reduce__(self) -> tuple[Any, ...]:
        return Masters, ()


def cast_again(floats: Tensor, layout: Layout, grid: Tensor | None) -> Parts:
    """For freezing and loading. Floats that came from a frozen weight with the scales `grid` keep any small update."""
    shape = layout.scale_shape(layout.frozen_shape(floats.shape))
    if grid is None or type(grid) is not Tensor or grid.is_meta or floats.is_meta or grid.shape != shape:
        return layout.quantize(floats)
    floats, grid = floats.detach(), grid.to(floats.device)
    if floats.ndim > 2:
        data, scale = zip(*(cast_again(matrix, layout, each) for matrix, each in zip(floats, grid)))
        return torch.stack(data), torch.stack(scale)
    # Other floats are the rule, and a few rows tell them.
    matrix, rows = layout.as_multiplied(layout.padded(floats)), BLOCK // weight_scale_rows(layout.recipe)
    is_update = dithered_cast(matrix[:BLOCK], (grid.mT if layout.transposed else grid)[:rows], layout.recipe, 0)
    return (
        _keeping_updates(floats, layout, grid, int(grid.view(torch.int32).sum()))
        if is_update
        else layout.quantize(floats)
    )


def _keeping_updates(floats: Tensor, layout: Layout, grid: Tensor, seed: int) -> Parts:
    matrix = layout.as_multiplied(layout.padded(floats))
    cast = dithered_cast(matrix, grid.mT if layout.transposed else grid, layout.recipe, seed)
    if cast is None:
        return layout.quantize(floats)
    return (cast[0].mT, cast[1].mT) if layout.transposed else cast


def _are_alike(old: Tensor, new: Tensor) -> bool:
    return bool(torch.cosine_similarity(old.flatten().float(), new.flatten().float(), 0) >= LEAST_SIMILARITY)


def _can_reach_the_host(data: Tensor) -> bool:
    """A graph that is being traced or captured reads the FP8."""
    return type(data) is Tensor and not data.is_meta and not (data.is_cuda and torch.cuda.is_current_stream_capturing())


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.cpu().view(torch.uint8 if tensor.itemsize == 1 else torch.int32)
