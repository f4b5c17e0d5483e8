"""How a checkpoint stores a layer's weight, and whether we take the layer."""

import functools
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..._checkpoints.scheme import COMPRESSED, KINDS, read_scheme, strategy_of
from ..._convert.selection import ROUTERS
from ..._formats.blocks import BLOCK
from ..._formats.recipe import DEFAULT, Recipe
from ..._frozen.layout import COMPRESSED_SUFFIX, SCALE_SUFFIX
from ..._torch_ops.dispatch import HOPPER

QUANT_METHODS = ("fp8", "compressed-tensors")


class Unsupported(Exception):
    """Why a layer stays on the engine's kernel."""


class Storage(NamedTuple):
    recipe: Recipe
    scale_suffix: str  # what follows a weight's name in its scale's
    in_floats: bool = False  # so it is cast as it loads


FLOATS = Storage(DEFAULT, SCALE_SUFFIX, in_floats=True)


def check_quant_method(config: Mapping[str, Any]) -> None:
    if (method := config.get("quant_method")) not in QUANT_METHODS:
        raise ValueError(
            f"--quantization fusedfp8 serves float, fp8 and compressed-tensors checkpoints, but this one is {method!r}"
        )


def config_for(stated: dict[str, Any], fp8_class: Any, compressed_class: Any) -> Any:
    """An engine's config for a checkpoint's `quantization_config`."""
    check_quant_method(stated)
    config = (fp8_class if stated["quant_method"] == "fp8" else compressed_class).from_config(stated)
    config.stated = stated
    return config


def fp8_storage(config: Mapping[str, Any]) -> Storage:
    """For `quant_method: fp8`."""
    try:
        scheme = read_scheme({**config, "expert_dtype": None})  # the engines look into that
    except ValueError as error:
        raise Unsupported(str(error)) from error
    if scheme.finer_block or scheme.recipe.block_k != BLOCK:
        raise Unsupported(f"its blocks are {config['weight_block_size']}, not {[BLOCK, BLOCK]}")
    return Storage(scheme.recipe, SCALE_SUFFIX)


def compressed_storage(config: Mapping[str, Any], group: Mapping[str, Any] | None) -> Storage | None:
    """`group` has the `QuantizationArgs` that the engine has matched to the layer. None if it is stored in floats."""
    if not group or group.get("weights") is None:
        return None
    if config.get("transform_config") not in COMPRESSED["transform_config"]:
        raise Unsupported("the checkpoint has a transform_config")
    parts = ("weights", "input_activations", "output_activations")
    try:
        strategy = strategy_of("its scheme", {name: group[name].model_dump() for name in parts if group.get(name)})
    except ValueError as error:
        raise Unsupported(str(error)) from error
    return Storage(Recipe(*KINDS[strategy], power_of_two=config.get("scale_fmt") == "ue8m0"), COMPRESSED_SUFFIX)


def is_router(name: str) -> bool:
    parts = name.split(".")
    return parts[-1] in ROUTERS or "router" in parts


def float_storage(layer: Any, name: str) -> Storage | None:
    """Of a dense layer in a float checkpoint. A router's near ties decide which experts run, so it is not cast."""
    if is_router(name):
        return None
    if min(layer.input_size, layer.output_size) < BLOCK:
        raise Unsupported("it is narrower than a block, so FP8 would only cost accuracy")
    if layer.params_dtype == torch.float32:
        raise Unsupported("the model keeps it in FP32")
    return FLOATS


def refuse_any(obstacles: Mapping[str, object]) -> None:
    """Each reason is given with whether it applies."""
    for reason, applies in obstacles.items():
        if applies:
            raise Unsupported(reason)


def check_device(device_type: str) -> None:
    """On a CPU the reference runs, which is how the plug-ins are tested."""
    is_hopper = device_type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability() == HOPPER
    if not is_hopper and device_type != "cpu":
        raise Unsupported("fusedfp8's kernels need a Hopper GPU")


def report_left(logger: logging.Logger, name: str, reason: Unsupported) -> None:
    """One line for a layer and its like in the other blocks."""
    _report_once(logger, re.sub(r"(?<![^.])\d+(?![^.])", "*", name), str(reason))


@functools.cache
def _report_once(logger: logging.Logger, name: str, reason: str) -> None:
    logger.warning("fusedfp8 leaves %s on the engine's kernel: %s", name, reason)
