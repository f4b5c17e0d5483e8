"""An engine's dense layer: its weight, how that loads, and its call."""

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..._checkpoints.grid import MX, PER_TENSOR
from ..._formats.fp8_tensor import FP8Tensor
from ..._functional.dense import linear_of_parts
from . import loading
from .shards import Placed, Shard
from .storage import Storage, Unsupported

# Which of a layer's stacked matrices a tensor holds: one, several, or with None all.
ShardId = int | str | Sequence[int] | None
QKV = {"q": 0, "k": 1, "v": 2}
# The classes whose sharding we repeat. Both engines have them.
KNOWN_LAYERS = ("Replicated", "ColumnParallel", "MergedColumnParallel", "QKVParallel", "RowParallel")


def check_loader(layer: nn.Module, engine_layers: ModuleType) -> None:
    def loaders(kind: type) -> list[object]:
        return [getattr(kind, name, None) for name in ("weight_loader", "weight_loader_v2")]

    if loaders(type(layer)) not in [loaders(getattr(engine_layers, name + "Linear")) for name in KNOWN_LAYERS]:
        raise Unsupported(f"{type(layer).__name__} loads its weight in a way of its own")


class Dense:
    """The engines' loaders assume that shards hold whole blocks, so this has its own."""

    def __init__(self, name: str, storage: Storage, shard: Shard, dtype: torch.dtype) -> None:
        self.name, self.storage, self.shard, self.dtype = name, storage, shard, dtype
        # Plain values, which Dynamo traces without a guard on each field of the shard.
        self.lead = shard.columns.offset
        self.kept_rows = [(part.offset, part.span.size) for part in shard.parts] if shard.pads_rows else []
        self.pairs = loading.Pairs(name)

    def create_weights(self, layer: nn.Module) -> None:
        def load_weight(param: torch.Tensor, loaded_weight: torch.Tensor, loaded_shard_id: ShardId = None) -> None:
            self._load_weight(layer, loaded_weight, self._parts(loaded_shard_id))

        def load_scale(param: torch.Tensor, loaded_weight: torch.Tensor, loaded_shard_id: ShardId = None) -> None:
            self._load_scale(layer, loaded_weight, self._parts(loaded_shard_id))

        loaders = load_weight, load_scale
        loading.add_weight(layer, "weight", self.shard.shape, self.storage, loaders, input_dim=1, output_dim=0)
        self._declare_sizes(layer.weight, getattr(layer, "weight" + self.storage.scale_suffix))

    def _declare_sizes(self, weight: Any, scale: Any) -> None:
        """In a reload, vLLM holds a layer's tensors until each parameter's loader has copied this many elements."""
        weight.weight_loader_numel = sum(part.span.size for part in self.shard.parts) * self.shard.columns.span.size
        if self.storage.in_floats:  # the weight's loader then writes the scales too
            weight.weight_loader_numel += scale.numel()
            scale.weight_loader_numel = 0

    def check_loaded(self, layer: nn.Module) -> None:
        self.pairs.check_complete()
        loading.check_loaded(self.name, self.weight(layer).scale.isnan())

    def weight(self, layer: nn.Module) -> FP8Tensor:
        return loading.weight_of(layer, "weight", self.storage)

    def tensors(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight's values and scales, for a call, which should not pay to wrap them."""
        return layer.weight, getattr(layer, "weight" + self.storage.scale_suffix)

    def dequantize(self, layer: nn.Module) -> torch.Tensor:
        """The shard, without its padding."""
        padded = self.weight(layer).dequantize()
        return torch.cat([padded[part.values[0], self.lead :] for part in self.shard.parts]).to(self.dtype)

    def apply(self, layer: nn.Module, x: torch.Tensor | FP8Tensor, bias: torch.Tensor | None) -> Any:
        if self.lead:
            x = nn.functional.pad(x.dequantize().to(self.dtype) if isinstance(x, FP8Tensor) else x, (self.lead, 0))
        out_dtype, recipe = self.dtype if isinstance(x, FP8Tensor) else None, self.storage.recipe
        if not self.kept_rows:
            return linear_of_parts(x, *self.tensors(layer), bias, out_dtype=out_dtype, recipe=recipe)
        padded: Any = linear_of_parts(x, *self.tensors(layer), out_dtype=out_dtype, recipe=recipe)
        out = torch.cat([padded.narrow(-1, offset, size) for offset, size in self.kept_rows], -1)
        return out if bias is None else out + bias

    def _parts(self, shard_id: ShardId) -> Sequence[Placed]:
        if shard_id is None:
            return self.shard.parts
        if isinstance(shard_id, str):
            return [self.shard.parts[QKV[shard_id]]]
        return [self.shard.parts[index] for index in ([shard_id] if isinstance(shard_id, int) else shard_id)]

    def _load_weight(self, layer: Any, tensor: torch.Tensor, parts: Sequence[Placed]) -> None:
        loading.check_values(self.name, tensor, self.storage)
        if tensor.shape != (shape := self._stored_shape(parts)):
            raise ValueError(f"{self.name}'s weight must be {list(shape)} in the checkpoint, not {list(tensor.shape)}")
        if self.storage.grid == MX:
            self._load_pair(layer, "values", tensor, parts)
        else:
            self._write_weight(layer, tensor, parts)

    def _load_scale(self, layer: Any, tensor: torch.Tensor, parts: Sequence[Placed]) -> None:
        grid, recipe = self.storage.grid, self.storage.recipe
        if grid == MX:
            return self._load_pair(layer, "scales", tensor, parts)
        if grid == PER_TENSOR and len(parts) > 1:  # each is padded to blocks of its own, and gets the one scale
            for part in parts:
                self._load_scale(layer, tensor, [part])
            return
        starts = [0, *itertools.accumulate(part.span.whole for part in parts[:-1])]
        if any(start % part.block for start, part in zip(starts, parts)):
            raise ValueError(f"{self.name} is stored as one matrix, and a block spans two of its projections")
        scale = grid.scale_for(f"{self.name}'s scale", tensor, self._stored_shape(parts), recipe)
        for start, part in zip(starts, parts):
            self._write_scale(layer, scale[start // part.block :], part)

    def _load_pair(self, layer: Any, kind: str, tensor: torch.Tensor, parts: Sequence[Placed]) -> None:
        if pair := self.pairs.add(tuple(parts), kind, tensor.detach()):
            values, scale = pair[0].to(layer.weight.device), pair[1]
            self._write_weight(layer, MX.floats(f"{self.name}'s scale", values, scale, self.storage.recipe), parts)

    def _write_weight(self, layer: Any, tensor: torch.Tensor, parts: Sequence[Placed]) -> None:
        weight = layer.weight.data
        for part, values in zip(parts, tensor.split([part.span.whole for part in parts])):
            if self.storage.is_cast:
                cast = loading.cast_whole(values, weight.device, self.dtype, self.storage)
                self._write_scale(layer, cast.scale, part)
                values = cast.data
            (our_rows, rows), (our_columns, columns) = part.values, self.shard.columns.values
            weight[our_rows, our_columns].copy_(values[rows, columns])
        if self.lead:  # an engine may have discarded the memory, and NaN times the input's zeros would be NaN
            weight[:, : self.lead].zero_()

    def _write_scale(self, layer: Any, scale: torch.Tensor, part: Placed) -> None:
        (our_rows, rows), (our_columns, columns) = part.scales, self.shard.columns.scales
        getattr(layer, "weight" + self.storage.scale_suffix).data[our_rows, our_columns].copy_(scale[rows, columns])

    def _stored_shape(self, parts: Sequence[Placed]) -> tuple[int, int]:
        return sum(part.span.whole for part in parts), self.shard.columns.span.whole
