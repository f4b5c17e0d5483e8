"""A reader for each publisher's `quantization_config`. All give a `Scheme`, and refuse what we would misread."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from .._formats.blocks import BLOCK
from .._formats.recipe import DEFAULT, Recipe, block_in_words
from .._frozen.layout import FINER_BLOCKS
from .grid import MX, PER_ROW, PER_TENSOR, Grid

PATH = "quantization_config"
# Ours: the recipe's block, where `weight_block_size` is one of `FINER_BLOCKS`.
OWN_BLOCK = "fusedfp8_block_size"
# Ours: layers that `fusedfp8 convert` took, but had to store as floats.
CAST_ON_LOAD = "fusedfp8_cast_on_load"
STATIC = "static scales"
FP4 = ("fp4", "mxfp4")  # as an `expert_dtype`
CHANNELS = Recipe("token", "channel")
POWERS_OF_TWO = Recipe(power_of_two=True)

# For each key, the values that we can read. None stands for a missing key.
Rules = Mapping[str, tuple[object, ...]]
_SCALE_FORMAT: Rules = {"scale_fmt": ("float", "ue8m0", None)}
_E4M3: Rules = {"type": ("float",), "num_bits": (8,), "symmetric": (True, None)}
# compressed-tensors' strategies for weights, and the inputs that the recipe of each has.
_WEIGHTS: Mapping[str, tuple[Grid, Rules]] = {
    "block": (Grid(BLOCK, BLOCK), {"block_structure": ([BLOCK, BLOCK],)}),
    "channel": (PER_ROW, {}),
    "tensor": (PER_TENSOR, {}),
    "group": (MX, {"group_size": (MX.columns,), "actorder": (None, False, "weight", "static")}),
}


class Scheme(NamedTuple):
    recipe: Recipe  # that the layers run in
    grid: Grid  # of the stored scales
    activations: str | None = None  # what the publisher gives them, unless it is the recipe's scales
    has_cache_scales: bool = False  # for an FP8 KV cache
    cast_on_load: tuple[str, ...] = ()
    has_fp4_experts: bool = False  # the routed ones are MXFP4, and `grid` is the other layers'

    def notes(self) -> list[str]:
        """How the layers differ from the publisher's."""
        notes = []
        if self.activations:
            ours = block_in_words(self.recipe, 1)
            notes.append(f"Activations get dynamic {ours} scales, where the checkpoint has {self.activations}.")
        if self.grid == MX:
            notes.append("MXFP8 weights move to 128x128 power-of-two blocks, which changes only what underflows.")
        return notes


def _require(path: str, settings: object, rules: Rules) -> None:
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must be an object, not {settings!r}")
    for key, allowed in rules.items():
        if settings.get(key) not in allowed:
            wanted = " or ".join(repr(each) for each in allowed if each is not None) or "None"
            raise ValueError(f"{path}.{key} must be {wanted}; {settings.get(key)!r} is not supported")


def _refuse_four_bits(path: str, name: str) -> NoReturn:
    raise ValueError(f"{path} is not supported: it is {name}, and of 4-bit formats fusedfp8 reads only MXFP4 experts")


def _fp8(config: dict[str, Any]) -> Scheme:
    """DeepSeek-V3's blocks, or with no block a scale for each tensor."""
    formats = {"fmt": ("e4m3", "float8_e4m3fn", None), "expert_dtype": ("fp8", *FP4, None), "moe_quant_algo": (None,)}
    _require(PATH, config, {"activation_scheme": ("dynamic", "static", None), **formats, **_SCALE_FORMAT})
    static = STATIC if config.get("activation_scheme") == "static" else None
    blocks = [BLOCK, BLOCK], [BLOCK, 2 * BLOCK]
    if OWN_BLOCK in config:
        _require(PATH, config, {"weight_block_size": tuple(map(list, FINER_BLOCKS)), OWN_BLOCK: blocks})
    else:
        _require(PATH, config, {"weight_block_size": (*blocks, None)})
    if (stored := config.get("weight_block_size")) is None:
        return Scheme(DEFAULT, PER_TENSOR, static or "a dynamic scale for each tensor")
    recipe = Recipe(block_k=config.get(OWN_BLOCK, stored)[1], power_of_two=config.get("scale_fmt") == "ue8m0")
    return Scheme(recipe, Grid(*stored), static)


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    _require(f"{PATH}.sparsity_config", config.get("sparsity_config") or {}, {"format": ("dense", None)})
    if not isinstance(groups := config.get("config_groups"), dict) or not groups:
        raise ValueError(f"{PATH} must have config_groups")
    schemes = {name: read_group(f"{PATH}.config_groups.{name}", group, config) for name, group in groups.items()}
    (first, scheme), *others = schemes.items()
    for name, other in others:  # a model has one recipe
        if other.grid != scheme.grid:
            raise ValueError(f"{PATH}.config_groups.{name}.weights.strategy must be the same as {first}'s")
        scheme = scheme._replace(activations=scheme.activations or other.activations)
    return scheme


def read_group(path: str, group: Any, config: Mapping[str, Any]) -> Scheme:
    """One of compressed-tensors' groups. `block_k` and `scale_fmt` are ours, for recipes that it has no word for."""
    _require(PATH, config, {"transform_config": (None, {}), "block_k": (BLOCK, 2 * BLOCK, None), **_SCALE_FORMAT})
    _require(path, group, {"output_activations": (None,)})
    _require(f"{path}.weights", weights := group.get("weights"), {})
    if weights.get("num_bits") == 4 and (weights.get("type") == "int" or weights.get("group_size") == 16):
        _refuse_four_bits(f"{path}.weights", "INT4" if weights.get("type") == "int" else "NVFP4")
    _require(f"{path}.weights", weights, {**_E4M3, "strategy": tuple(_WEIGHTS)})
    grid, rules = _WEIGHTS[group["weights"]["strategy"]]
    _require(f"{path}.weights", group["weights"], rules)
    power_of_two = grid == MX or config.get("scale_fmt") == "ue8m0"
    if grid == PER_ROW:
        recipe = Recipe("token", "channel", config.get("block_k") or BLOCK, power_of_two)
    else:
        recipe = Recipe(power_of_two=power_of_two)

    if (inputs := group.get("input_activations")) is None:
        return Scheme(recipe, grid, "floats")
    _require(f"{path}.input_activations", inputs, {**_E4M3, "strategy": ("tensor", "token", "group")})
    if not inputs.get("dynamic"):
        return Scheme(recipe, grid, STATIC)
    shared_by = f"1x{inputs.get('group_size')}" if inputs["strategy"] == "group" else inputs["strategy"]
    is_ours = shared_by == ("token" if grid == PER_ROW else f"1x{BLOCK}")
    return Scheme(recipe, grid, None if is_ours else f"a dynamic scale for each {shared_by}")


def _modelopt(config: dict[str, Any]) -> Scheme:
    _require(PATH, config, {"quant_algo": ("FP8",)})
    return Scheme(DEFAULT, PER_TENSOR, STATIC)


def _fbgemm(config: dict[str, Any]) -> Scheme:
    return Scheme(CHANNELS, PER_ROW, "scales that activation_scale_ub caps")


def _mxfp8(config: dict[str, Any]) -> Scheme:
    experts = {"moe_quant_algo": (None,), "expert_dtype": ("fp8", None)}
    _require(PATH, config, {"weight_block_size": (list(MX), None), **experts})
    return Scheme(POWERS_OF_TWO, MX, "a dynamic scale for each 1x32")


def _mxfp4(config: dict[str, Any]) -> Scheme:
    """gpt-oss's. All but its experts is floats."""
    return Scheme(DEFAULT, Grid.of(DEFAULT), "floats", has_fp4_experts=True)


READERS: Mapping[str, Callable[[dict[str, Any]], Scheme]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fbgemm_fp8": _fbgemm,
    "mxfp8": _mxfp8,
    "mxfp4": _mxfp4,
}
# SGLang and vLLM write names of their own into a model's config.
ALIASES = {"modelopt_fp8": "modelopt", "gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8"}


def normalized(config: Any) -> dict[str, Any]:
    """With a `quant_method` of `READERS`. ModelOpt's own file has none, and nests its settings."""
    _require(PATH, config, {})
    if isinstance(config.get("quantization"), dict):
        config = {"quant_method": "modelopt"} | config | config["quantization"]
    method = str(config.get("quant_method"))
    if method in ALIASES:
        config = config | {"quant_method": ALIASES[method]}
    if method not in READERS and config.get("bits") == 4:
        _refuse_four_bits(f"{PATH}.quant_method {method!r}", "INT4")
    _require(PATH, config, {"quant_method": tuple(READERS)})
    return config  # type: ignore[no-any-return]


def read_scheme(config: Any) -> Scheme:
    config = normalized(config)
    layers = config.get(CAST_ON_LOAD, [])
    if not isinstance(layers, list) or not all(isinstance(name, str) for name in layers):
        raise ValueError(f"{PATH}.{CAST_ON_LOAD} must be a list of names, not {layers!r}")
    has_cache_scales = bool(config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo"))
    scheme = READERS[config["quant_method"]](config)
    return with_experts(scheme, config)._replace(has_cache_scales=has_cache_scales, cast_on_load=tuple(layers))


def with_experts(scheme: Scheme, settings: Mapping[str, Any]) -> Scheme:
    """DeepSeek-V4 has its `expert_dtype` beside its `quantization_config`, or in it."""
    return scheme._replace(has_fp4_experts=True) if settings.get("expert_dtype") in FP4 else scheme


def float_list(config: Mapping[str, Any]) -> list[str] | None:
    """The layers that it says are stored as floats, if it has such a list."""
    keys = "ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules"
    lists = [config[key] for key in keys if config.get(key) is not None]
    # `anchored` adds the `$`, which only transformers reads.
    return [name.removesuffix("$") for each in lists for name in each] if lists else None
