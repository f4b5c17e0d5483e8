"""Layers that transformers has loaded in FP8, with its own quantizer or with compressed-tensors'."""

from typing import Any

import torch
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

from .._formats.blocks import BLOCK, FP8
from .._formats.recipe import Recipe
from .._frozen.forms import is_sharded
from .._frozen.layout import COMPRESSED_SUFFIX, SCALE_SUFFIX, Layout
from .._modules.adopt import adopt, has_accelerate_hook
from .._modules.freezable import Freezable
from .._modules.linear import FusedFP8Linear
from .._transformers_layers.experts import ConvertedExperts, why_not_these_fp8_experts
from .formats import read_group
from .grid import Grid, widen


def is_prequantized(module: Any) -> bool:
    if isinstance(module, FP8Linear) or _is_compressed(module):
        return bool(module.weight.dtype == FP8)
    return isinstance(module, FP8Experts)


def _is_compressed(module: nn.Module) -> bool:
    return type(module) is nn.Linear and hasattr(module, "quantization_scheme")


def replacement(module: Any) -> type[Freezable] | str:
    """The class, or the reason why there is none."""
    if type(module) is not FP8Linear and isinstance(module, FP8Linear):
        return f"{type(module).__name__} is a subclass of FP8Linear"
    if isinstance(module, FP8Experts) and (reason := why_not_these_fp8_experts(module)):
        return reason
    if isinstance(module, FP8Linear) and tuple(module.block_size or ()) not in ((BLOCK, BLOCK), (BLOCK, 2 * BLOCK)):
        return f"its FP8 blocks are {module.block_size}, not 128x128: load the model with FusedFP8Config"
    if isinstance(module, FP8Linear) and module.activation_scheme != "dynamic":
        return "its activations have a static scale: load the model with FusedFP8Config"
    cls = ConvertedExperts if isinstance(module, FP8Experts) else FusedFP8Linear
    try:
        layout = Layout(_recipe(module))
    except ValueError as error:
        return str(error)
    for name in cls._weight_names:
        data, scale = getattr(module, name), getattr(module, _scale_name(module, name))
        if is_sharded(data) or (data.is_meta and has_accelerate_hook(module)):
            return "its FP8 weight is sharded or offloaded: load the model with FusedFP8Config"
        if data.dtype != FP8 or scale.shape != layout.scale_shape(data.shape):
            return f"its {name} is {data.dtype} with scales {list(scale.shape)}, which do not fit its blocks"
    return cls


def _scale_name(module: nn.Module, name: str) -> str:
    return name + (COMPRESSED_SUFFIX if _is_compressed(module) else SCALE_SUFFIX)


def _recipe(module: Any) -> Recipe:
    if _is_compressed(module):
        scheme = read_group("its scheme", module.quantization_scheme.model_dump(), {})
        if scheme.activations or scheme.grid != Grid.of(scheme.recipe):
            raise ValueError("its scheme is neither FP8_BLOCK nor FP8_DYNAMIC: load the model with FusedFP8Config")
        return scheme.recipe
    scale = getattr(module, ("down_proj" if isinstance(module, FP8Experts) else "weight") + SCALE_SUFFIX)
    return Recipe(block_k=module.block_size[1], power_of_two=scale.dtype in (torch.float8_e8m0fnu, torch.uint8))


def take(module: Any, cls: type[Freezable], dtype: torch.dtype) -> Freezable:
    """The layer, frozen with the values and scales that it has. `dtype` is the model's."""
    recipe, parts = _recipe(module), {}
    for name in cls._weight_names:
        scale = module._parameters.pop(_scale_name(module, name)).detach()
        parts[name] = getattr(module, name).detach(), widen(scale)
    if _is_compressed(module):  # by these, compressed-tensors would decompress it before the next forward pass
        for attribute in ("quantization_scheme", "quantization_status", "quantization_enabled"):
            vars(module).pop(attribute, None)
        if not has_accelerate_hook(module):
            vars(module).pop("forward", None)
    layer = adopt(module, cls, recipe)
    layer._keep(parts, dtype)
    return layer
