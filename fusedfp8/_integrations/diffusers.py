"""Lets diffusers save frozen weights, and offload them to disk.

A hook for a module's stored tensors, in `save_pretrained` and in `ModuleGroup`, would replace both patches.
"""

import copy
import functools
from typing import Any

from diffusers.hooks.group_offloading import ModuleGroup
from diffusers.models.modeling_utils import ModelMixin

from .._frozen.layout import SCALE_SUFFIX
from .._frozen.transparent import TransparentWeight
from .._modules.freezable import Freezable

STOCK_SAVE = ModelMixin.save_pretrained


@functools.wraps(STOCK_SAVE)
def save_pretrained(self: Any, *arguments: Any, **options: Any) -> Any:
    """It writes floats: diffusers reads no FP8 checkpoint, and would take one's values without their scales."""
    modules = self.named_modules(remove_duplicate=False)
    frozen = {path: module for path, module in modules if isinstance(module, Freezable) and module.frozen}
    if not frozen:
        return STOCK_SAVE(self, *arguments, **options)
    state = self.state_dict()
    for path, layer in frozen.items():
        for name in layer._weight_names:
            state[f"{path}.{name}"] = layer._dequantized(name).detach().cpu()
            state.pop(f"{path}.{name}{SCALE_SUFFIX}", None)
    twin = copy.copy(self)
    twin.state_dict = lambda: state
    return STOCK_SAVE(twin, *arguments, **options)


ModelMixin.save_pretrained = save_pretrained

STOCK_GROUP_INIT = ModuleGroup.__init__


@functools.wraps(STOCK_GROUP_INIT)
def _new_group(self: Any, *arguments: Any, **options: Any) -> None:
    """It refuses to write a tensor subclass to disk. So it is given a transparent weight's values and scales."""
    STOCK_GROUP_INIT(self, *arguments, **options)
    if self.offload_to_disk_path is None:
        return
    for weight in [each for each in self.tensor_to_key if isinstance(each, TransparentWeight)]:
        key = self.tensor_to_key.pop(weight)
        self.tensor_to_key |= dict(zip(weight.parts(), (key, key + SCALE_SUFFIX)))
    self.key_to_tensor = {key: tensor for tensor, key in self.tensor_to_key.items()}


ModuleGroup.__init__ = _new_group
