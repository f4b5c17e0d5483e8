"""`convert`."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from .._formats.blocks import FLOAT_DTYPES
from .._formats.recipe import Recipe
from .._modules.adapters import BASE_LAYER
from .._modules.adopt import adopt
from .._modules.freezable import Freezable, check_flags
from .._modules.fuse import AFTER_CONVERT, fused_layers, set_fusion
from .report import Report, report_on
from .selection import checked_options, is_prequantized, select, transformers_models


def convert(
    model: nn.Module,
    *,
    freeze: bool = False,
    transparent: bool = True,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    recipe: Recipe | None = None,
    min_features: int | None = None,
    fuse: bool = True,
) -> Report:
    """Make a model's `nn.Linear`, `Conv1D` and transformers expert modules run in FP8, in place.

    Args:
        model: its modules, parameters, ties and hooks stay the same objects.
        freeze: keep only FP8 weights. Each float weight is released before the next is cast.
        transparent: frozen weights act as the float ones to other code. Otherwise they are the raw FP8 values.
        skip: shell-style patterns for layers to leave. Each matches whole parts of a dotted name.
        include: patterns for layers to take whatever their role or size, such as the output head. `skip` wins.
        recipe: for the layers that are not frozen yet. By default fusedfp8's own keep theirs.
        min_features: a layer with fewer inputs or outputs is left. By default, every layer that gains is taken.
        fuse: under torch.compile, join layers and take in the ops around them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    rules = checked_options(skip, include, recipe, min_features)
    check_flags(freeze=freeze, transparent=transparent, fuse=fuse)

    converted: list[str] = []
    left: dict[str, str] = {}
    taken = []
    dtype = next((each.dtype for each in model.parameters() if each.dtype in FLOAT_DTYPES), torch.bfloat16)
    for module, names, verdict in select(model, freeze, rules):
        if isinstance(verdict, str):
            left.update(dict.fromkeys(names, verdict))
        else:
            layer = _take(module, verdict, dtype)
            if recipe and not layer.frozen:
                layer.recipe = recipe
            taken.append(layer)
            converted.extend(names)
    # Our layers fuse from the start, so `fuse=False` must also reach those that are left.
    set_fusion(taken if fuse else fused_layers(model).values(), fuse)
    for prepare in AFTER_CONVERT:
        prepare(model)
    frozen = [layer for layer in taken if freeze or layer.frozen]
    adapted = {module._modules.get(BASE_LAYER) for module in model.modules()}
    for first, *others in sharers(frozen):
        first.freeze(transparent or not adapted.isdisjoint([first, *others]))
        for other in others:
            other._share_frozen_weights(first)
    for each in transformers_models(model).values() if frozen else ():
        from .._checkpoints.scheme import give_own_config, record

        give_own_config(each)
        record(each)
    rules.warn_of_unmet(left)
    return report_on(model, converted, left)


def _take(module: nn.Module, cls: type[Freezable], dtype: torch.dtype) -> Freezable:
    if is_prequantized(module):
        from .._checkpoints.prequantized import take

        return take(module, cls, dtype)
    return module if isinstance(module, Freezable) else adopt(module, cls)


def sharers(layers: list[Freezable]) -> list[list[Freezable]]:
    """The layers, in groups that have the same weights."""
    groups: dict[tuple[object, ...], list[Freezable]] = defaultdict(list)
    for layer in layers:
        weights = (id(getattr(layer, name)) for name in layer._weight_names)
        groups[type(layer), layer.recipe, *weights].append(layer)
    return list(groups.values())
