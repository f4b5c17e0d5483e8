"""`convert`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import nn

from .._base.recipe import Recipe, check_recipe
from .._modules.adopt import adopt
from .._modules.freezable import Freezable
from .._modules.fuse import fuse_model
from .selection import select, transformers_models


@dataclass(frozen=True)
class Report:
    converted: list[str]  # the layers that now run in FP8
    left: dict[str, str]  # the others, each with its reason
    fused: list[str] = field(default_factory=list)  # the MLPs that are fused without torch.compile
    unfused: dict[str, str] = field(default_factory=dict)  # modules like them that are not, each with its reason

    def __str__(self) -> str:
        lines = [f"  {name}: {reason}" for name, reason in self.left.items()]
        if self.fused or self.unfused:
            lines.append(f"Modules fused without torch.compile: {len(self.fused)}. Left: {len(self.unfused)}.")
            lines += [f"  {name}: {reason}" for name, reason in self.unfused.items()]
        return "\n".join([f"Layers converted: {len(self.converted)}. Left: {len(self.left)}.", *lines])


def convert(
    model: nn.Module,
    *,
    freeze: bool = False,
    skip: str | Iterable[str] = (),
    recipe: Recipe | None = None,
    min_features: int = 1024,
    fuse: bool = False,
) -> Report:
    """Make a model's `nn.Linear`, `Conv1D` and transformers expert modules run in FP8, in place.

    Args:
        model: its modules, parameters, ties and hooks stay the same objects.
        freeze: keep only FP8 weights. Each float weight is released before the next is cast.
        skip: shell-style patterns for layers to leave. Each matches whole parts of a dotted name.
        recipe: for the layers that are not frozen yet. By default fusedfp8's own keep theirs.
        min_features: a layer with fewer inputs or outputs is left.
        fuse: under torch.compile, join layers and take in the ops around them. Without it, fuse MLPs.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip must be a string or a list of strings, not {skip!r}")
    if not isinstance(min_features, int) or min_features < 0:
        raise ValueError(f"min_features must be an int of 0 or more, not {min_features!r}")
    check_recipe(recipe)
    if not isinstance(fuse, bool):
        raise TypeError(f"fuse must be True or False, not {fuse!r}")

    report, taken = Report([], {}), []
    for module, names, verdict in select(model, freeze, patterns, min_features):
        if isinstance(verdict, str):
            report.left.update(dict.fromkeys(names, verdict))
        else:
            layer = module if isinstance(module, Freezable) else adopt(module, verdict)
            if recipe and not layer.frozen:
                layer.recipe = recipe
            taken.append(layer)
            report.converted.extend(names)
    if freeze and taken:
        _freeze_keeping_ties(taken)
        for each in transformers_models(model).values():
            from .._hf.scheme import record

            record(each)
    return Report(report.converted, report.left, *fuse_model(model, taken)) if fuse else report


def _freeze_keeping_ties(modules: list[Freezable]) -> None:
    sharers: dict[tuple[object, ...], list[Freezable]] = defaultdict(list)
    for module in modules:
        weights = (id(getattr(module, name)) for name in module._weight_names)
        sharers[type(module), module.recipe, *weights].append(module)
    for first, *others in sharers.values():
        first.freeze()
        for other in others:
            other._share_frozen_weights(first)
