"""Our hooks in SGLang's loader. They are installed only once a model asks for fusedfp8."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.arg_groups import model_override_base as overrides
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_platform

from ..._checkpoints.names import KEPT_SCALES, KEPT_UNPADDED_SCALES
from ..._checkpoints.scheme import stated
from ..._formats.blocks import FP8
from ..serving.storage import is_router

LOADER = "sglang.srt.model_loader."
# Most models build their routers, and some their head, with no regard to the quantization. These got a method.
WITH_A_METHOD: set[str | None] = set()


@functools.cache
def install_hooks() -> None:
    HookRegistry.register(LOADER + "loader.DefaultModelLoader._get_weights_iterator", _tensors_to_load)
    HookRegistry.register(LOADER + "utils.get_model_architecture", _architecture_as_under_fp8, HookType.AROUND)
    HookRegistry.apply_hooks()
    overrides.register_model_override_predicate(lambda architecture: True)(_no_runner_for_fp4)


def role_of(layer: str) -> str | None:
    leaf = layer.rpartition(".")[2]
    return leaf if leaf == "lm_head" or is_router(layer) else None


def _tensors_to_load(tensors: Iterable[tuple[str, torch.Tensor]], *arguments: Any, **options: Any) -> Iterator[Any]:
    for key, tensor in tensors:
        role = role_of(key.removesuffix(".weight"))
        if role and tensor.dtype == FP8 and role not in WITH_A_METHOD:
            raise ValueError(
                f"{key} is stored in FP8, but SGLang's model holds it as floats, and would drop its scales: convert "
                "the checkpoint without that layer"
            )
        # These are for `load_pretrained`, and SGLang's models fail on a name that they do not know.
        if not key.startswith((KEPT_SCALES, KEPT_UNPADDED_SCALES)):
            yield key, tensor


def _no_runner_for_fp4(server_args: Any, hf_config: Any) -> dict[str, str]:
    """SGLang picks a runner of its own for MXFP4 experts, and we would take that for the user's choice."""
    given, model = overrides.resolving_view(server_args), overrides.model_config_of(server_args)
    in_fp4 = model.is_fp4_experts or (stated(hf_config) or {}).get("quant_method") == "mxfp4"
    has_lora = given.enable_lora or given.lora_paths
    are_left = given.moe_a2a_backend not in (None, "none") or has_lora or model.nvfp4_moe_meta
    are_ours = given.quantization == "fusedfp8" and in_fp4 and not are_left and get_platform().is_sm90
    return {"moe_runner_backend": "auto"} if are_ours and given.moe_runner_backend == "auto" else {}


def _architecture_as_under_fp8(choose: Callable[[Any], Any], model_config: Any) -> Any:
    """Under a method that it does not know, SGLang swaps Mixtral for a class that runs every expert on every token."""
    asked = model_config.quantization
    model_config.quantization = "fp8" if asked == "fusedfp8" else asked
    try:
        return choose(model_config)
    finally:
        model_config.quantization = asked
