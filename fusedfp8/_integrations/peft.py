"""Prepares frozen layers as peft wraps or copies them.

peft has no hook for that, so we watch where modules are placed, and tell them by their names.
"""

import weakref

from torch import nn

from .._modules.adapters import BASE_LAYER, TRAINED_COPIES
from .._modules.freezable import Freezable

_holders_of_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _when_placed(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == BASE_LAYER and isinstance(child, Freezable) and child.frozen and not child._transparent:
        child.freeze()
    elif name == TRAINED_COPIES and isinstance(child, nn.ModuleDict):
        _holders_of_copies.add(child)
    elif child is not None and isinstance(parent, nn.ModuleDict) and parent in _holders_of_copies:
        for layer in child.modules():
            if isinstance(layer, Freezable):
                layer.unfreeze()


nn.modules.module.register_module_module_registration_hook(_when_placed)
