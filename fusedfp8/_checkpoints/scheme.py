"""A `quantization_config`: where it lies in a model's config, and the one that we write."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .._formats.blocks import BLOCK
from .._formats.recipe import Recipe, has_whole_rows
from .._frozen.fp4_layout import DEEPSEEK, GPT_OSS, Published
from .._modules.freezable import Freezable
from .._modules.frozen_layers import frozen_layers, frozen_recipes
from .._transformers_layers.experts import are_experts, holds_stacks
from .._transformers_layers.fp4_experts import holds_fp4
from .formats import OWN_BLOCK

CONFIG_KEYS = ("quantization_config", "compression_config")  # early versions of llm-compressor wrote the second
_E4M3 = {"type": "float", "num_bits": 8, "symmetric": True}
FP8_DYNAMIC = {
    "targets": ["Linear"],
    "weights": {**_E4M3, "strategy": "channel"},
    "input_activations": {**_E4M3, "strategy": "token", "dynamic": True},
}


def describe(
    recipe: Recipe | None, left: list[str], block: tuple[int, int] | None = None, fp4: Published | None = None
) -> dict[str, Any]:
    """DeepSeek-V3's config for blocks, compressed-tensors' for channels, and their publisher's for MXFP4 experts.

    Args:
        recipe: None for a mixture, which nothing should load.
        left: the layers that are stored as floats.
        block: that each stored scale is for, if it is smaller than the recipe's.
    """
    if fp4 is GPT_OSS:
        return {"quant_method": "mxfp4", "modules_to_not_convert": left}
    extras: dict[str, Any] = {"scale_fmt": "ue8m0"} if recipe and recipe.power_of_two else {}
    if fp4 is DEEPSEEK:
        extras["expert_dtype"] = "fp4"
    if recipe and has_whole_rows(recipe):
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": copy.deepcopy(FP8_DYNAMIC)},
            "ignore": left,
            **extras,
            **({} if recipe.block_k == BLOCK else {"block_k": recipe.block_k}),
        }
    size = "mixed" if recipe is None else [BLOCK, recipe.block_k]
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


def fp4_form(frozen: Mapping[str, Freezable]) -> Published | None:
    return next((layer._fp4_layout("down_proj").published for layer in frozen.values() if holds_fp4(layer)), None)


def float_layers(model: nn.Module, in_fp8: Collection[str]) -> list[str]:
    """Those that a reader would expect in FP8, unless it is told otherwise."""
    return [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if name not in in_fp8 and (_is_dense(module) or are_experts(module) or holds_stacks(name, module))
    ]


def _is_dense(module: nn.Module) -> bool:
    """transformers has a class for each model's router, where the engines have a linear layer."""
    has_a_matrix = getattr(module._parameters.get("weight"), "ndim", 0) == 2
    return isinstance(module, (nn.Linear, Freezable)) or (has_a_matrix and not isinstance(module, nn.Embedding))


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
    _record_untying(model, frozen)
    forget(model.config)
    model.config.quantization_config = describe(recipe, left, fp4=fp4_form(frozen))
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._is_quantized = True


def _record_untying(model: Any, frozen: Collection[str]) -> None:
    """A frozen head has parted from the float embedding. Else transformers would tie them again, and save only one."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    if [[name.removesuffix(".weight") in frozen for name in tie] for tie in ties.items()] == [[True, False]]:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def forget(config: Any) -> None:
    for each in (config, config.get_text_config()):
        for key in CONFIG_KEYS:
            vars(each).pop(key, None)


def stated(config: Any) -> Any:
    """What a model's config says of its quantization, if anything."""
    found = (vars(each).get(key) for key in CONFIG_KEYS for each in (config, config.get_text_config()))
    return next((each for each in found if each is not None), None)
