"""Importing this makes a diffusers model's `save_pretrained` write frozen weights as floats.

diffusers reads no FP8 checkpoint, and would take one's values without their scales.
"""

import copy
import functools
from typing import Any

from diffusers.models.modeling_utils import ModelMixin

from .._modules.freezable import Freezable
from .._modules.layout import SCALE_SUFFIX

STOCK_SAVE = ModelMixin.save_pretrained


@functools.wraps(STOCK_SAVE)
def save_pretrained(self: Any, *arguments: Any, **options: Any) -> Any:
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
