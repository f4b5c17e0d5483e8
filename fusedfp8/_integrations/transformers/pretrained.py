"""The public functions that need transformers."""

import copy
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._convert.convert import sharers
from ..._formats.blocks import FLOAT_DTYPES
from ..._modules.freezable import Freezable, check_flags
from ..._modules.frozen_layers import frozen_layers
from ..._modules.fuse import set_fusion

SIZE = r"(?i)\s*(\d+\.?\d*|\.\d+)(e\d+)?\s*[KMGT]B\s*"
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    transparent: bool = True,
    fuse: bool = True,
    **options: Any,
) -> Any:
    """A model from an FP8 checkpoint, with the stored values and scales in frozen layers. It is transformers', or
    a diffusers model or pipeline that was saved with frozen layers.

    Args:
        name_or_folder: a hub name or a folder, in any of the formats that docs/models.md lists.
        device: where the whole model goes, unless `options` spread it over several.
        dtype: of the tensors that are not FP8; by default the config's.
        transparent: the frozen weights act as float ones to other code. Otherwise they are the raw FP8 values.
        fuse: as for `convert`. A `quantization_config` can turn it off too.
        options: for the model's `from_pretrained`. With a `FusedFP8Config`, a float checkpoint is taken too.
    """
    _check_path("name_or_folder", name_or_folder)
    check_flags(transparent=transparent, fuse=fuse)
    if dtype not in (None, *FLOAT_DTYPES):
        raise TypeError(f"dtype must be BF16, FP16 or FP32, not {dtype!r}")
    try:
        device = torch.device(device)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"device must name one device, such as 'cuda', not {device!r}") from error
    is_spread = any(options.get(key) is not None for key in ("device_map", "distributed_config", "tp_plan"))
    if is_spread and device.type != "cpu":
        raise ValueError("device cannot be given with device_map, distributed_config or tp_plan")
    from ..._checkpoints.files import locate, read_blueprint, read_index, read_json
    from .quantizer import FusedFP8Config

    source, given = locate(name_or_folder), options.pop("quantization_config", None)
    if not isinstance(given, (FusedFP8Config, type(None))):
        raise TypeError(f"quantization_config must be a FusedFP8Config, not {type(given).__name__}")
    hub_options = {key: options[key] for key in HUB_OPTIONS if key in options}
    settings = read_json(source, "config.json", **hub_options) or read_json(source, "model_index.json", **hub_options)
    if settings and "_class_name" in settings:
        if given:
            raise ValueError("quantization_config is for transformers' models: load this one, then call convert")
        model = _load_with_diffusers(settings["_class_name"], source, transparent, fuse, torch_dtype=dtype, **options)
        return model if is_spread else model.to(device)
    blueprint = read_blueprint(source, **hub_options)
    if blueprint.scheme is None and given is None:
        raise ValueError(
            f"{source} has no quantization_config. If its weights are floats, pass "
            "quantization_config=FusedFP8Config() to cast them"
        )
    read_index(Path(source, options.get("subfolder") or ""))  # transformers would open whatever it names
    quantization = copy.copy(given or FusedFP8Config())
    quantization._scheme, quantization._device = blueprint.scheme, device
    quantization.fuse = quantization.fuse and fuse

    # Given a config, transformers no longer takes settings for it as keywords.
    config = options.pop("config", blueprint.config)
    for key in [key for key in options if hasattr(config, key) and key != "distributed_config"]:
        setattr(config, key, options.pop(key))
    options = {"use_safetensors": True, "dtype": dtype or config.dtype or torch.bfloat16} | options
    result = blueprint.model_class.from_pretrained(source, config=config, quantization_config=quantization, **options)
    model = result[0] if options.get("output_loading_info") else result
    if not transparent:
        _make_raw(model)
    if not is_spread:
        model.to(device)
    return result


def _load_with_diffusers(class_name: object, source: str, transparent: bool, fuse: bool, **options: Any) -> Any:
    from ..diffusers import class_named

    if options.get("output_loading_info"):
        raise ValueError("output_loading_info is for transformers' models: here a missing tensor is an error")
    loaded = class_named(class_name).from_pretrained(source, **options)
    parts = [loaded] if isinstance(loaded, nn.Module) else loaded.components.values()
    for model in (each for each in parts if isinstance(each, nn.Module)):
        set_fusion(frozen_layers(model).values(), fuse)
        if not transparent:
            _make_raw(model)
    return loaded


def _make_raw(model: nn.Module) -> None:
    layers = [module for module in model.modules() if isinstance(module, Freezable) and module.frozen]
    for first, *others in sharers(layers):
        is_sharded = any(hasattr(each, "device_mesh") for each in first.parameters())
        if not is_sharded:
            first._set_transparent(False)
            for other in others:
                other._share_frozen_weights(first)


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, max_shard_size: int | str = "50GB", portable: bool = True
) -> None:
    """Save a transformers model that has frozen layers, in DeepSeek-V3's layout, or as FP8_DYNAMIC if its
    recipe has a scale for each channel.

    Args:
        portable: write only what stock transformers reads right. Otherwise every frozen layer is FP8 with the recipe's
            blocks, as publishers write them, though transformers misreads some.
    """
    _check_path("folder", folder)
    check_flags(portable=portable)
    if not isinstance(max_shard_size, (int, float)) and not re.fullmatch(SIZE, str(max_shard_size)):
        raise ValueError(f"max_shard_size must be a count of bytes, or a size such as '5GB', not {max_shard_size!r}")
    from ..._checkpoints.save import save

    save(model, Path(folder), portable, max_shard_size=max_shard_size)


def register_experts() -> None:
    """Let transformers run its experts, float or FP8, through `moe`, as `experts_implementation="fusedfp8"`."""
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    from ..._transformers_layers.experts import experts_forward, fp8_experts_forward

    ALL_EXPERTS_FUNCTIONS.register("fusedfp8", experts_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("fusedfp8", fp8_experts_forward)


def _check_path(name: str, value: object) -> None:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a string or a path, not {type(value).__name__}")
    if value == "":
        raise ValueError(f"{name} must not be empty")
