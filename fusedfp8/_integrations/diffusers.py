"""Lets diffusers save and load frozen weights, and offload them to disk.

Loading takes diffusers' own extension point, a quantizer. A hook for a module's stored tensors, in `save_pretrained`
and in `ModuleGroup`, would replace both patches.
"""

import copy
import dataclasses
import enum
import functools
from typing import Any

import diffusers
import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.hooks.group_offloading import ModuleGroup
from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from .._convert.selection import replacement
from .._formats.blocks import FLOAT_DTYPES, FP8
from .._formats.recipe import Recipe
from .._formats.stored_values import unguarded
from .._frozen.layout import SCALE_SUFFIX
from .._frozen.transparent import TransparentWeight
from .._modules.adapters import BASE_LAYER
from .._modules.adopt import adopt
from .._modules.freezable import Freezable
from .._modules.frozen_layers import frozen_layers, frozen_recipes
from .._modules.mlp import FusedFP8MLP

STOCK_SAVE = ModelMixin.save_pretrained
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


class Method(enum.StrEnum):
    FUSEDFP8 = "fusedfp8"


class StoredLayers(QuantizationConfigMixin):  # type: ignore[misc]
    """A checkpoint's `quantization_config`. Each of `layers` is stored as a frozen layer's state dict has it."""

    def __init__(self, layers: Any = None, recipe: Any = None, dtype: Any = None, **others: Any) -> None:
        if not isinstance(layers, list) or not all(isinstance(name, str) for name in layers):
            raise ValueError(f"quantization_config.layers must be a list of names, not {layers!r}")
        if not isinstance(recipe, dict) or recipe.keys() != dataclasses.asdict(Recipe()).keys():
            raise ValueError(f"quantization_config.recipe must have a Recipe's fields, not {recipe!r}")
        if dtype not in list(DTYPES):
            raise ValueError(f"quantization_config.dtype must be {' or '.join(DTYPES)}, not {dtype!r}")
        self.quant_method, self.layers, self.recipe, self.dtype = Method.FUSEDFP8, layers, recipe, dtype

    def to_diff_dict(self) -> Any:
        return self.to_dict()


class Quantizer(DiffusersQuantizer):  # type: ignore[misc]
    """The layers are frozen while they are still empty, so their floats never exist."""

    use_keep_in_fp32_modules = is_serializable = is_trainable = is_compileable = True
    supports_parallel_loading = False  # a weight and its scales may be in two shards

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        if not self.pre_quantized:
            raise ValueError(
                "a float checkpoint takes no quantization_config of fusedfp8's: load it, then call convert"
            )
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("device_map cannot put FP8 layers on disk: call enable_group_offload after loading")

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        return torch_dtype or DTYPES[self.quantization_config.dtype]

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        modules, recipe = dict(model.named_modules(remove_duplicate=False)), Recipe(**self.quantization_config.recipe)
        self.awaited: dict[str, torch.Tensor] = {}
        # A layer that was added later, as by `fuse_qkv_projections`, is passed over like any unexpected key.
        for path in filter(modules.__contains__, self.quantization_config.layers):
            if not isinstance(cls := replacement(path, modules[path]), type):
                raise ValueError(f"quantization_config.layers names {path}, which fusedfp8 cannot run in FP8")
            layer = adopt(modules[path], cls, recipe).freeze(transparent=False)
            self.awaited |= {
                key: each for key, each in layer.state_dict(prefix=path + ".").items() if key in _keys(path, layer)
            }

    def check_if_quantized_param(self, model: Any, value: Any, name: str, state_dict: Any, **options: Any) -> bool:
        if name not in self.awaited and state_dict[name].dtype == FP8:
            raise ValueError(f"{name} is FP8, but quantization_config.layers does not name its layer")
        return name in self.awaited

    def check_quantized_param_shape(self, name: str, wanted: torch.Tensor, found: torch.Tensor) -> None:
        raise ValueError(f"{name} must be {list(wanted.shape)}, not {list(found.shape)}")

    def create_quantized_param(
        self, model: Any, value: Any, name: str, device: Any, state_dict: Any, *arguments: Any, **options: Any
    ) -> None:
        """`value` has been rounded to the model's dtype, so the state dict's is taken."""
        tensor, wanted = state_dict[name], self.awaited.pop(name).dtype
        if tensor.dtype != wanted:
            raise ValueError(f"{name} must be {wanted}, not {tensor.dtype}")
        path, _, leaf = name.rpartition(".")
        layer = model.get_submodule(path)
        tensor = layer._layout(leaf.removesuffix(SCALE_SUFFIX)).for_kernels(tensor.to(device))
        setattr(layer, leaf, tensor if leaf.endswith(SCALE_SUFFIX) else torch.nn.Parameter(tensor, False))
        if self.awaited.keys().isdisjoint(_keys(path, layer)):
            layer.freeze()

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        for name in missing_keys:  # diffusers would only warn
            raise ValueError(f"the checkpoint lacks {name}")
        return missing_keys

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        """It is then like a model that `convert` froze, which may change its dtype or be unfrozen."""
        for name in self.awaited:
            raise ValueError(f"the checkpoint lacks {name}, though its index has it")
        model.is_quantized = False
        model._internal_dict = FrozenDict({k: v for k, v in model.config.items() if k != "quantization_config"})
        return model


auto.AUTO_QUANTIZER_MAPPING[Method.FUSEDFP8] = Quantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.FUSEDFP8] = StoredLayers


def _keys(path: str, layer: Freezable) -> list[str]:
    return [f"{path}.{name}{suffix}" for name in layer._weight_names for suffix in ("", SCALE_SUFFIX)]


def class_named(name: object) -> Any:
    cls = getattr(diffusers, str(name), None)
    if not (isinstance(cls, type) and issubclass(cls, (ModelMixin, diffusers.DiffusionPipeline))):
        raise ValueError(f"the config's _class_name must name a model or a pipeline that diffusers has, not {name!r}")
    return cls


@functools.wraps(STOCK_SAVE)
def save_pretrained(self: Any, *arguments: Any, **options: Any) -> Any:
    """Without a `quantization_config`, diffusers would load FP8 values as floats, and drop their scales."""
    if not (frozen := frozen_layers(self)):
        return STOCK_SAVE(self, *arguments, **options)
    if options.get("use_flashpack"):
        raise ValueError("use_flashpack would round FP8's scales: leave it out, or unfreeze() the layers")
    if len(recipes := frozen_recipes(self)) > 1:
        raise ValueError(f"the model's frozen layers must have one recipe, not {recipes[0]} and {recipes[1]}")
    for path, layer in frozen.items():
        if path.endswith(f".{BASE_LAYER}") or isinstance(layer, FusedFP8MLP):
            raise ValueError(
                f"no reader would build {path} from the config: fuse and unload any adapter, or save the state_dict"
            )
        if layer._unpaired:
            raise ValueError(f"{path} is half reloaded: load its {', '.join(layer._unpaired)} first")
    dtype = str(next(iter(frozen.values()))._dtype_of_floats()).removeprefix("torch.")
    stored = StoredLayers(list(frozen), dataclasses.asdict(recipes[0]), dtype)
    state, twin = {key: unguarded(each) for key, each in self.state_dict().items()}, copy.copy(self)
    twin.state_dict = lambda: state
    twin._internal_dict = FrozenDict({**self.config, "quantization_config": stored.to_dict()})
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
