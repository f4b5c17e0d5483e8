"""Whether a later version of an engine still has what the plug-in calls and overrides.

The constructors are listed too: a new setting of a layer would be ignored by our kernels, in silence.
"""

import ast
import functools
import hashlib
import inspect
import pkgutil
import textwrap
from typing import Any

from torch import nn

VLLM, SGLANG = "vllm.model_executor.layers.", "sglang.srt."
# Each with the `digest_of` it in the version that was tested.
HOOKS = {
    "vllm": {
        VLLM + "quantization.base_config:QuantizationConfig.get_quant_method": "dd628c2e",
        VLLM + "linear:LinearMethodBase.create_weights": "d97f6ebe",
        VLLM + "linear:LinearMethodBase.apply": "fafc5b77",
        VLLM + "linear:MergedColumnParallelLinear.weight_loader": "aaa6653e",
        VLLM + "linear:QKVParallelLinear": "d88cb547",
        VLLM + "linear:RowParallelLinear": "ce600462",
        VLLM + "fused_moe:FusedMoEMethodBase.apply": "6bc57b24",
        VLLM + "fused_moe:FusedMoEConfig": "35106947",
        VLLM + "fused_moe:RoutedExperts": "0d851b45",
        VLLM + "fused_moe:RoutedExperts.weight_loader": "5453468e",
    },
    "sglang": {
        SGLANG + "layers.quantization.base_config:QuantizationConfig.get_quant_method": "dd628c2e",
        SGLANG + "layers.quantization.base_config:LinearMethodBase.create_weights": "d97f6ebe",
        SGLANG + "layers.quantization.base_config:LinearMethodBase.apply": "fafc5b77",
        SGLANG + "layers.quantization.base_config:FusedMoEMethodBase.apply": "aa573e40",
        SGLANG + "layers.linear:MergedColumnParallelLinear.weight_loader": "aaa6653e",
        SGLANG + "layers.linear:QKVParallelLinear": "a36a5c8e",
        SGLANG + "layers.linear:RowParallelLinear": "54aa5df3",
        SGLANG + "layers.moe:MoeRunnerConfig": "fac5c926",
        SGLANG + "layers.moe.fused_moe_triton:FusedMoE": "026a9754",
        SGLANG + "layers.moe.fused_moe_triton:FusedMoE.weight_loader": "f243db1a",
        SGLANG + "model_loader.loader:DefaultModelLoader._get_weights_iterator": "9ef96498",
        SGLANG + "model_loader.utils:get_model_architecture": "5ddc2f60",
        SGLANG + "arg_groups.model_override_base:register_model_override_predicate": "23761c9a",
    },
}

# The bodies of MLPs' `forward` that have been read. Each hands `gate_up_proj`'s product to `act_fn` alone, and that
# one's to `down_proj` alone, and changes no tensor meanwhile. Many models have the same body, so each names only one.
FORWARDS = {
    "83cf9132": "vLLM's DeepseekV2MLP, and SGLang's GemmaMLP",
    "372cd99c": "vLLM's MistralMLP",
    "ad9fe6bb": "vLLM's LlamaMLP",
    "69b5f1fb": "vLLM's Qwen3MoeMLP",
    "8678ee8b": "SGLang's LlamaMLP",
    "9b3dbfb7": "SGLang's Qwen2MLP",
    "152eb997": "SGLang's Qwen2MoeMLP",
    "802c158b": "SGLang's DeepseekV2MLP",
    "0d41a784": "SGLang's Glm4MoeMLP",
    "a5aa5caa": "SGLang's KimiK3MLP",
}


def digest_of(hook: str) -> str | None:
    """Of its parameters' names. None if it is gone."""
    try:
        found = pkgutil.resolve_name(hook)
    except (ImportError, AttributeError):
        return None
    names = inspect.signature(found.__init__ if isinstance(found, type) else found).parameters  # type: ignore[misc]
    return _digest(" ".join(names))


def changed_hooks(engine: str) -> list[str]:
    return [hook for hook, digest in HOOKS[engine].items() if digest_of(hook) != digest]


@functools.cache
def is_a_known_forward(forward: Any) -> bool:
    try:
        source = inspect.getsource(forward.__code__)  # of a decorator's wrapper, if it has one
        function: Any = ast.parse(textwrap.dedent(source)).body[0]
    except (OSError, AttributeError, SyntaxError):  # a line at the margin keeps a method from being dedented
        return False
    return _digest("\n".join(map(ast.unparse, getattr(function, "body", ())))) in FORWARDS


def functions_of(kind: type) -> list[tuple[type, str]]:
    """Each that a call of this layer or method may run, by its class and its name."""
    names = ((base, name) for base in kind.__mro__ if base is not nn.Module for name in vars(base))
    return [(base, name) for base, name in names if name.startswith(("forward", "apply", "__call__"))]


def is_unpatched(kind: type) -> bool:
    """Whether each of those was written in its class."""
    for base, name in functions_of(kind):
        code = getattr(getattr(base, name), "__code__", None)  # a wrapper copies the names, but not this
        if code is None or code.co_qualname != f"{base.__qualname__}.{name}":
            return False
    return True


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
