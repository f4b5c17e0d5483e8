"""Finds a model's frozen layers."""

from torch import nn

from .._formats.recipe import Recipe
from .freezable import Freezable


def frozen_layers(model: nn.Module) -> dict[str, Freezable]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, Freezable) and module.frozen}


def frozen_recipes(model: nn.Module) -> list[Recipe]:
    return list(dict.fromkeys(each.recipe for each in frozen_layers(model).values()))
