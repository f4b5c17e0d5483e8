"""How a checkpoint stores a layer's weight, and whether we take the layer."""

import functools
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..._checkpoints.formats import STATIC, Scheme, float_list, normalized, read_group, read_scheme
from ..._checkpoints.grid import MX, PER_TENSOR, Grid
from ..._checkpoints.scheme import FP8_DYNAMIC
from ..._convert.selection import ROUTERS
from ..._formats.blocks import BLOCK
from ..._formats.recipe import DEFAULT, Recipe
from ..._frozen.fp4_layout import DEEPSEEK, GPT_OSS, Published
from ..._frozen.layout import COMPRESSED_SUFFIX, SCALE_SUFFIX
from ..._torch_ops.dispatch import HOPPER

IN_A_BLOCK, OF_ANOTHER_MODALITY = re.compile(r"\.\d+\."), re.compile("vision|visual|audio|projector")


class Unsupported(Exception):
    """Why a layer stays on the engine's kernel."""


class Storage(NamedTuple):
    recipe: Recipe
    scale_suffix: str  # what follows a weight's name in its scale's
    in_floats: bool = False
    scheme: Scheme | None = None  # of a quantized checkpoint
    fp4: Published | None = None  # of experts that are in MXFP4

    @property
    def grid(self) -> Grid:
        return self.scheme.grid if self.scheme else Grid.of(self.recipe)

    @property
    def is_cast(self) -> bool:
        """As it loads."""
        return self.in_floats or self.grid == MX

    def dtype_to_cast(self, model_dtype: torch.dtype) -> torch.dtype:
        return model_dtype if self.in_floats else torch.bfloat16

    @property
    def is_static(self) -> bool:
        return self.scheme is not None and self.scheme.activations == STATIC


FLOATS = Storage(DEFAULT, SCALE_SUFFIX, in_floats=True)


def checked_config(stated: Any) -> dict[str, Any]:
    """A checkpoint's `quantization_config`. Of the engines' own two methods, layers that we cannot read stay theirs."""
    try:
        config = normalized(stated)
        if config["quant_method"] not in ("fp8", "compressed-tensors"):
            read_scheme(config)
    except ValueError as error:
        raise ValueError(f"--quantization fusedfp8 serves float, FP8 and MXFP4 checkpoints: {error}") from error
    return config


def config_for(stated: dict[str, Any], classes: Mapping[str, Any]) -> Any:
    """An engine's config. `classes` has one for each `quant_method`."""
    own_name, stated = str(stated.get("quant_method")), checked_config(stated)
    given, method, left = dict(stated), stated["quant_method"], float_list(stated) or []
    if method == "fbgemm_fp8":  # SGLang has no method for it, and its tensors are FP8_DYNAMIC's
        method = "compressed-tensors"
        given |= {"format": "float-quantized", "config_groups": {"group_0": FP8_DYNAMIC}, "ignore": left}
    elif method == "modelopt":
        given |= {"ignore": left}
    elif method != "compressed-tensors":
        given |= {"ignored_layers": left, "activation_scheme": stated.get("activation_scheme") or "dynamic"}
    config = classes[own_name if own_name in classes else method].from_config(given | {"quant_method": method})
    config.stated = stated
    return config


def stated_storage(config: Mapping[str, Any]) -> Storage:
    """For a checkpoint that has one scheme for all its FP8 layers."""
    try:
        scheme = read_scheme({**config, "expert_dtype": None, "moe_quant_algo": None})  # those are about experts
    except ValueError as error:
        raise Unsupported(str(error)) from error
    is_inverse = config["quant_method"] in ("fp8", "mxfp8") and scheme.grid != PER_TENSOR
    return Storage(scheme.recipe, SCALE_SUFFIX if is_inverse else COMPRESSED_SUFFIX, scheme=scheme)


def fp8_storage(config: Mapping[str, Any]) -> Storage:
    """The same, for a layer that is to run on our kernels."""
    stored = stated_storage(config)
    if stored.recipe.block_k != BLOCK:
        raise Unsupported(f"its blocks are {[BLOCK, stored.recipe.block_k]}, not {[BLOCK, BLOCK]}")
    return stored


def fp4_storage(config: Mapping[str, Any], scale_suffix: str) -> Storage:
    """For routed experts. What they call the scales is the engine's affair."""
    if algorithm := config.get("moe_quant_algo"):
        raise Unsupported(f"it is stored in {algorithm}")
    form = GPT_OSS if config["quant_method"] == "mxfp4" else DEEPSEEK
    stored = fp8_storage(config)
    if stored.grid != Grid.of(DEFAULT):
        raise Unsupported("it is stored in MXFP4, beside layers that are not in 128x128 blocks")
    return stored._replace(scale_suffix=scale_suffix, fp4=form)


def compressed_storage(config: Mapping[str, Any], group: Mapping[str, Any] | None) -> Storage | None:
    """`group` has the `QuantizationArgs` that the engine has matched to the layer. None if it is stored in floats."""
    if not group or group.get("weights") is None:
        return None
    if config["quant_method"] != "compressed-tensors":
        return fp8_storage(config)
    parts = ("weights", "input_activations", "output_activations")
    settings = {name: group[name].model_dump() for name in parts if group.get(name)}
    try:
        scheme = read_group("its scheme", settings, {**config, "block_k": None})
    except ValueError as error:
        raise Unsupported(str(error)) from error
    return Storage(scheme.recipe, COMPRESSED_SUFFIX, scheme=scheme)


def is_router(name: str) -> bool:
    parts = name.split(".")
    return parts[-1] in ROUTERS or "router" in parts


def float_storage(layer: Any, name: str) -> Storage | None:
    """Of a dense layer in a float checkpoint. A router's near ties decide which experts run, so it is not cast."""
    if is_router(name):
        return None
    if min(layer.input_size, layer.output_size) < BLOCK:
        raise Unsupported("it is narrower than a block, so FP8 would only cost accuracy")
    if not IN_A_BLOCK.search(name) or OF_ANOTHER_MODALITY.search(name):
        raise Unsupported("it is outside the language model's blocks, where models cast inputs to a weight's dtype")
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


def report(logger: logging.Logger, line: str) -> None:
    """One line for a layer and its like in the other blocks."""
    _report_once(logger, re.sub(r"(?<=\.)\d+(?=[. ])", "*", line))


@functools.cache
def _report_once(logger: logging.Logger, line: str) -> None:
    logger.warning("%s", line)
