"""Making one of our modules out of another library's, in place."""

from torch import nn

from .._formats.recipe import DEFAULT, Recipe
from .freezable import Freezable, announce_layer


def adopt(module: nn.Module, cls: type[Freezable], recipe: Recipe = DEFAULT) -> Freezable:
    """Only the class changes, so parameters, ties, hooks and references to the module all stay."""
    announce_layer()
    cls._adopted(module)  # type: ignore[arg-type]
    vars(module)["recipe"] = recipe
    module.__class__ = cls
    assert isinstance(module, Freezable)
    if has_accelerate_hook(module):
        vars(module)["_old_forward"] = cls.forward.__get__(module)
    elif is_own_forward(module):
        del module.forward
    return module


def has_accelerate_hook(module: nn.Module) -> bool:
    """It replaces the instance's `forward`, and calls the one that the class had then."""
    return "_old_forward" in vars(module)


def is_own_forward(module: nn.Module) -> bool:
    """Removing accelerate's hook leaves the class's own method on the instance."""
    method = vars(module).get("forward")
    return getattr(method, "__self__", None) is module and getattr(method, "__name__", None) == "forward"
