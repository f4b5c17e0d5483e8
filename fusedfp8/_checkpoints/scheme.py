"""A checkpoint's `quantization_config`: the ones we read, and the one we write."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .._formats.blocks import BLOCK
from .._formats.recipe import Recipe, has_whole_rows
from .._frozen.layout import FINER_BLOCKS
from .._modules.freezable import Freezable
from .._transformers_layers.experts import are_experts, holds_stacks

CONFIG_KEYS = ("quantization_config", "compression_config")  # early versions of llm-compressor wrote the second
# The recipe's block, where `weight_block_size` is one of `FINER_BLOCKS`.
OWN_BLOCK = "fusedfp8_block_size"

# For each key, the values that we compute as the publisher meant. None stands for a missing key.
Rules = Mapping[str, tuple[object, ...]]
_SCALE_FORMAT: Rules = {"scale_fmt": ("float", "ue8m0", None)}
DEEPSEEK: Rules = {
    "weight_block_size": ([BLOCK, BLOCK], [BLOCK, 2 * BLOCK]),
    "activation_scheme": ("dynamic", None),
    "fmt": ("e4m3", "float8_e4m3fn", None),
    "expert_dtype": ("fp8", None),
    **_SCALE_FORMAT,
}
COMPRESSED: Rules = {
    "kv_cache_scheme": (None,),
    "transform_config": (None, {}),
    # These two are ours, for the recipes that the format has no word for.
    "block_k": (BLOCK, 2 * BLOCK, None),
    **_SCALE_FORMAT,
}
_E4M3: Rules = {"type": ("float",), "num_bits": (8,), "symmetric": (True, None)}
# FP8_BLOCK and FP8_DYNAMIC, by their weights' strategy.
COMPRESSED_GROUPS: Mapping[str, Mapping[str, Rules]] = {
    "block": {
        "weights": {**_E4M3, "strategy": ("block",), "block_structure": ([BLOCK, BLOCK],)},
        "input_activations": {**_E4M3, "strategy": ("group",), "group_size": (BLOCK,), "dynamic": (True,)},
    },
    "channel": {
        "weights": {**_E4M3, "strategy": ("channel",)},
        "input_activations": {**_E4M3, "strategy": ("token",), "dynamic": (True,)},
    },
}
KINDS = {"block": ("block", "block"), "channel": ("token", "channel")}  # a `Recipe`'s, by strategy


class Scheme(NamedTuple):
    recipe: Recipe
    finer_block: tuple[int, ...] | None = None  # that each stored scale is for, if it is not the recipe's


def _require(path: str, settings: object, rules: Rules) -> None:
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must be an object, not {settings!r}")
    for key, allowed in rules.items():
        if settings.get(key) not in allowed:
            wanted = " or ".join(repr(each) for each in allowed if each is not None) or "None"
            raise ValueError(f"{path}.{key} must be {wanted}; {settings.get(key)!r} is not supported")


def read_scheme(config: Any) -> Scheme:
    """A scheme that we would not compute faithfully is refused."""
    path = "quantization_config"
    _require(path, config, {"quant_method": ("fp8", "compressed-tensors")})
    power_of_two = config.get("scale_fmt") == "ue8m0"
    if config["quant_method"] == "fp8":
        stored = config.get("weight_block_size")
        if OWN_BLOCK in config:
            _require(path, config, {"weight_block_size": tuple(map(list, FINER_BLOCKS))})
            config = config | {"weight_block_size": config[OWN_BLOCK]}
        _require(path, config, DEEPSEEK)
        recipe = Recipe(block_k=config["weight_block_size"][1], power_of_two=power_of_two)
        return Scheme(recipe, tuple(stored) if OWN_BLOCK in config else None)
    _require(path, config, COMPRESSED)
    _require(f"{path}.sparsity_config", config.get("sparsity_config") or {}, {"format": ("dense", None)})
    if not config.get("config_groups"):
        raise ValueError(f"{path} must have config_groups")
    strategies = tuple(COMPRESSED_GROUPS)
    for name, group in config["config_groups"].items():  # a model has one recipe
        strategies = (strategy_of(f"{path}.config_groups.{name}", group, strategies),)
    return Scheme(Recipe(*KINDS[strategies[0]], config.get("block_k") or BLOCK, power_of_two))


def strategy_of(path: str, group: Any, allowed: tuple[str, ...] = tuple(COMPRESSED_GROUPS)) -> str:
    """Of one of compressed-tensors' groups."""
    _require(path, group, {"output_activations": (None,)})
    _require(f"{path}.weights", group.get("weights"), {"strategy": allowed})
    strategy: str = group["weights"]["strategy"]
    for part, rules in COMPRESSED_GROUPS[strategy].items():
        _require(f"{path}.{part}", group.get(part), rules)
    return strategy


def frozen_layers(model: nn.Module) -> dict[str, Freezable]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, Freezable) and module.frozen}


def frozen_recipes(model: nn.Module) -> list[Recipe]:
    return list(dict.fromkeys(each.recipe for each in frozen_layers(model).values()))


def describe(recipe: Recipe | None, left: list[str], block: tuple[int, int] | None = None) -> dict[str, Any]:
    """DeepSeek-V3's config for blocks, and compressed-tensors' for channels.

    Args:
        recipe: None for a mixture, which nothing should load.
        left: the layers that are stored as floats.
        block: that each stored scale is for, if it is smaller than the recipe's.
    """
    extras: dict[str, Any] = {"scale_fmt": "ue8m0"} if recipe and recipe.power_of_two else {}
    if recipe and has_whole_rows(recipe):
        group = {
            part: {key: allowed[0] for key, allowed in rules.items()}
            for part, rules in COMPRESSED_GROUPS["channel"].items()
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], **group}},
            "ignore": left,
            **extras,
            **({} if recipe.block_k == BLOCK else {"block_k": recipe.block_k}),
        }
    size = None if recipe is None else [BLOCK, recipe.block_k]
    if block and list(block) != size:
        size, extras[OWN_BLOCK] = list(block), size
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": size,
        "modules_to_not_convert": left,
        **extras,
    }


def float_layers(model: nn.Module, in_fp8: Collection[str]) -> list[str]:
    """Those that a reader would expect in FP8, unless it is told otherwise."""
    return [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if name not in in_fp8
        and (isinstance(module, (nn.Linear, Conv1D, Freezable)) or are_experts(module) or holds_stacks(name, module))
    ]


def anchored(name: str, in_fp8: Collection[str]) -> str:
    """transformers also skips a layer whose name only starts or ends with a listed one, as `mlp.gate_proj` starts
    with `mlp.gate`. Other readers want plain names, so only such a one becomes a regular expression."""
    return name + "$" if any(other.startswith(name) or other.endswith(name) for other in in_fp8) else name


def give_own_config(model: Any) -> None:
    """Other models may have been built from the same object."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        configs = {name: each for name, each in vars(module).items() if isinstance(each, PreTrainedConfig)}
        vars(module).update({name: copies.get(id(each), each) for name, each in configs.items()})


def record(model: Any) -> None:
    """Says in the config that the model is quantized, as transformers' own quantizers do. Its models branch on that."""
    if not (recipes := frozen_recipes(model)):
        return
    frozen, recipe = frozen_layers(model), recipes[0] if len(recipes) == 1 else None
    left = float_layers(model, frozen)
    if not (recipe and has_whole_rows(recipe)):
        left = [anchored(name, frozen) for name in left]
    forget(model.config)
    model.config.quantization_config = describe(recipe, left)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._is_quantized = True


def forget(config: Any) -> None:
    for each in (config, config.get_text_config()):
        for key in CONFIG_KEYS:
            vars(each).pop(key, None)


def stated(config: Any) -> Any:
    """What a model's config says of its quantization, if anything."""
    found = (vars(each).get(key) for key in CONFIG_KEYS for each in (config, config.get_text_config()))
    return next((each for each in found if each is not None), None)
