"""Layers that an engine can run only in floats, though the checkpoint has them, or a part of them, in FP8."""

from typing import Any

import torch
from torch import nn

from ..._formats.blocks import FP8
from . import loading
from .storage import Storage


def widening(method: Any, name: str, storage: Storage) -> Any:
    """Lets one of the engine's methods for floats load FP8 too. Not by a subclass: the engines go by a class's name."""
    pairs, create, finish = loading.Pairs(name), method.create_weights, method.process_weights_after_loading

    def create_weights(layer: Any, *sizes: Any, weight_loader: loading.Loader, **attributes: Any) -> None:
        def load_part(part: str, tensor: torch.Tensor, shard: tuple[Any, ...]) -> None:
            if pair := pairs.add(str(shard), part, tensor):
                floats = storage.grid.floats(f"{name}'s scale", *pair, storage.recipe, layer.weight.dtype)
                weight_loader(layer.weight, floats, *shard)

        def load_weight(param: nn.Parameter, loaded_weight: torch.Tensor, *shard: Any) -> None:
            if loaded_weight.dtype == FP8:
                load_part("values", loaded_weight, shard)
            else:
                weight_loader(param, loaded_weight, *shard)

        def load_scale(param: nn.Parameter, loaded_weight: torch.Tensor, *shard: Any) -> None:
            load_part("scales", loaded_weight, shard)

        create(layer, *sizes, weight_loader=load_weight, **attributes)
        for suffix in (storage.scale_suffix, loading.other_suffix(storage)):
            loading.add_inlet(layer, "weight" + suffix, load_scale)
        loading.ignore_static_scales(layer, storage)

    def process_weights_after_loading(layer: Any) -> None:
        pairs.check_complete()
        finish(layer)

    vars(method).update(create_weights=create_weights, process_weights_after_loading=process_weights_after_loading)
    return method
