"""A checkpoint's `quantization_config`: the ones we read, and the one we write."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .._base.blocks import BLOCK
from .._modules.freezable import SCALE_SUFFIX, Freezable
from .experts import ConvertedExperts
from .layers import replacement

# For each key, the values that we compute as the publisher meant. None stands for a missing key.
Rules = Mapping[str, tuple[object, ...]]
DEEPSEEK: Rules = {
    "weight_block_size": ([BLOCK, BLOCK],),
    "activation_scheme": ("dynamic", None),
    "fmt": ("e4m3", None),
    "scale_fmt": ("float", None),
    "expert_dtype": ("fp8", None),
}
COMPRESSED: Rules = {"kv_cache_scheme": (None,), "sparsity_config": (None, {}), "transform_config": (None, {})}
_E4M3: Rules = {"type": ("float",), "num_bits": (8,), "symmetric": (True, None)}
COMPRESSED_GROUP: Mapping[str, Rules] = {
    "weights": {**_E4M3, "strategy": ("block",), "block_structure": ([BLOCK, BLOCK],)},
    "input_activations": {**_E4M3, "strategy": ("group",), "group_size": (BLOCK,), "dynamic": (True,)},
}


def _require(path: str, settings: object, rules: Rules) -> None:
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must be an object, not {settings!r}")
    for key, allowed in rules.items():
        if settings.get(key) not in allowed:
            raise ValueError(f"{path}.{key} must be {allowed[0]!r}; {settings.get(key)!r} is not supported")


def scale_suffix(scheme: Any) -> str:
    """What follows a weight's name in its scale's. A scheme that we would not compute faithfully is refused."""
    path = "quantization_config"
    _require(path, scheme, {"quant_method": ("fp8", "compressed-tensors")})
    if scheme["quant_method"] == "fp8":
        _require(path, scheme, DEEPSEEK)
        return SCALE_SUFFIX
    _require(path, scheme, COMPRESSED)
    for name, group in scheme.get("config_groups", {}).items():
        _require(f"{path}.config_groups.{name}", group, {"output_activations": (None,)})
        for part, rules in COMPRESSED_GROUP.items():
            _require(f"{path}.config_groups.{name}.{part}", group.get(part), rules)
    return "_scale"


def describe(model: nn.Module) -> dict[str, Any]:
    """The config of a model's frozen layers, as DeepSeek-V3 has it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    frozen = [name for name, module in modules.items() if isinstance(module, Freezable) and module.frozen]
    layers = [name for name, each in modules.items() if isinstance(each, (nn.Linear, Freezable)) or replacement(each)]
    # Some versions of transformers match these as regular expressions from the start of a name, so that `mlp.gate`
    # would also skip `mlp.gate_proj`. Other readers want plain names, so only such a one is anchored.
    floats = [name + "$" * any(other.startswith(name) for other in frozen) for name in layers if name not in frozen]
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": floats,
    }


def record(model: Any) -> None:
    """Keeps the model's own `save_pretrained`, which `Trainer` calls, from parting FP8 values from their scales."""
    model.config.quantization_config = describe(model)
    if any(isinstance(module, ConvertedExperts) and module.frozen for module in model.modules()):
        model._weight_conversions = []  # they would unstack the values alone
