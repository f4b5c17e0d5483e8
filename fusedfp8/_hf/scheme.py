"""A checkpoint's `quantization_config`: the ones we read, and the one we write."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from .._base.blocks import BLOCK
from .._base.recipe import Recipe, has_whole_rows
from .._modules.freezable import SCALE_SUFFIX, Freezable
from .experts import ConvertedExperts
from .layers import replacement

COMPRESSED_SUFFIX = "_scale"

# For each key, the values that we compute as the publisher meant. None stands for a missing key.
Rules = Mapping[str, tuple[object, ...]]
_SCALE_FORMAT: Rules = {"scale_fmt": ("float", "ue8m0", None)}
DEEPSEEK: Rules = {
    "weight_block_size": ([BLOCK, BLOCK], [BLOCK, 2 * BLOCK]),
    "activation_scheme": ("dynamic", None),
    "fmt": ("e4m3", None),
    "expert_dtype": ("fp8", None),
    **_SCALE_FORMAT,
}
COMPRESSED: Rules = {
    "kv_cache_scheme": (None,),
    "sparsity_config": (None, {}),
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


class Scheme(NamedTuple):
    recipe: Recipe
    scale_suffix: str  # what follows a weight's name in its scale's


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
        _require(path, config, DEEPSEEK)
        return Scheme(Recipe(block_k=config["weight_block_size"][1], power_of_two=power_of_two), SCALE_SUFFIX)
    _require(path, config, COMPRESSED)
    strategies = tuple(COMPRESSED_GROUPS)
    for name, group in config.get("config_groups", {}).items():
        _require(f"{path}.config_groups.{name}", group, {"output_activations": (None,)})
        _require(f"{path}.config_groups.{name}.weights", group.get("weights"), {"strategy": strategies})
        strategies = (group["weights"]["strategy"],)  # a model has one recipe
        for part, rules in COMPRESSED_GROUPS[strategies[0]].items():
            _require(f"{path}.config_groups.{name}.{part}", group.get(part), rules)
    kinds = ("token", "channel") if strategies == ("channel",) else ("block", "block")
    return Scheme(Recipe(*kinds, config.get("block_k") or BLOCK, power_of_two), COMPRESSED_SUFFIX)


def frozen_recipes(model: nn.Module) -> list[Recipe]:
    return list(dict.fromkeys(each.recipe for each in model.modules() if isinstance(each, Freezable) and each.frozen))


def describe(model: nn.Module) -> dict[str, Any]:
    """The config of a model's frozen layers: DeepSeek-V3's for blocks, and compressed-tensors' for channels."""
    recipe, *others = frozen_recipes(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    frozen = [name for name, module in modules.items() if isinstance(module, Freezable) and module.frozen]
    layers = [name for name, each in modules.items() if isinstance(each, (nn.Linear, Freezable)) or replacement(each)]
    floats = [name for name in layers if name not in frozen]
    scale_format = {"scale_fmt": "ue8m0"} if recipe.power_of_two else {}
    if has_whole_rows(recipe) and not others:
        group = {
            part: {key: allowed[0] for key, allowed in rules.items()}
            for part, rules in COMPRESSED_GROUPS["channel"].items()
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], **group}},
            "ignore": floats,
            **scale_format,
            **({} if recipe.block_k == BLOCK else {"block_k": recipe.block_k}),
        }
    # Some versions of transformers match these as regular expressions from the start of a name, so that `mlp.gate`
    # would also skip `mlp.gate_proj`. Other readers want plain names, so only such a one is anchored.
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": None if others else [BLOCK, recipe.block_k],  # so that nothing loads a mixture wrongly
        "modules_to_not_convert": [name + "$" * any(other.startswith(name) for other in frozen) for name in floats],
        **scale_format,
    }


def record(model: Any) -> None:
    """Keeps the model's own `save_pretrained`, which `Trainer` calls, from parting FP8 values from their scales."""
    if frozen_recipes(model):
        model.config.quantization_config = describe(model)
    if any(isinstance(module, ConvertedExperts) and module.frozen for module in model.modules()):
        model._weight_conversions = []  # they would unstack the values alone
