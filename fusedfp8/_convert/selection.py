"""Which layers `convert` takes, and why it leaves the others."""

import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from .._calls.checks import MAX_WIDTH
from .._formats.blocks import FLOAT_DTYPES
from .._formats.recipe import Recipe, check_recipe
from .._modules.adapters import BASE_LAYER, TRAINED_COPIES
from .._modules.adopt import has_accelerate_hook, is_own_forward
from .._modules.freezable import Freezable
from .._modules.linear import FusedFP8Linear

Patterns = str | Iterable[str]
HEADS = ("lm_head", "embed_out")
TOP_LEVEL_HEADS = ("output", "head", "classifier", "score")
ROUTERS = ("gate", "shared_expert_gate")  # beside experts; elsewhere `gate` is an MLP's
# They read their children's weights, and may never call them.
BYPASSERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)

# The fewest inputs and outputs with which a layer gains. docs/performance.md has the measurements.
FEATURES_TO_SERVE, FEATURES_TO_TRAIN = 256, 1024


class Layer(NamedTuple):
    module: nn.Module
    names: list[str]  # one module may be in several places
    verdict: type[Freezable] | str  # the class that it takes, or the reason to leave it


class Rules(NamedTuple):
    """The caller's part in the choice."""

    skip: list[str]
    include: list[str]
    min_features: int | None

    def includes(self, name: str) -> bool:
        return any(matches(name, pattern) for pattern in self.include)

    def why_skipped(self, name: str) -> str | None:
        return next((f"matches the skip pattern {each!r}" for each in self.skip if matches(name, each)), None)

    def warn_of_unmet(self, left: Mapping[str, str]) -> None:
        """Of the layers that `include` names themselves, and that cannot be taken."""
        for name, reason in left.items():
            if any(fnmatchcase(f".{name}", f"*.{each}") for each in self.include) and not self.why_skipped(name):
                warnings.warn(f"include cannot take {name}: {reason}", stacklevel=3)


def checked_options(skip: Patterns, include: Patterns, recipe: Recipe | None, min_features: int | None) -> Rules:
    if min_features is not None and (not isinstance(min_features, int) or min_features < 0):
        raise ValueError(f"min_features must be an int of 0 or more, or None, not {min_features!r}")
    check_recipe(recipe)
    return Rules(_as_list("skip", skip), _as_list("include", include), min_features)


def _as_list(argument: str, given: Patterns) -> list[str]:
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{argument} must be a string or a list of strings, not {given!r}")
    return patterns


def matches(name: str, pattern: str) -> bool:
    """A pattern matches whole parts of a name, so `gate` takes `mlp.gate` but not `mlp.gate_proj`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def transformers_models(model: nn.Module) -> dict[str, Any]:
    """The outermost ones, by the prefix of their layers' names. torch.compile, DDP and peft wrap a model."""
    if "transformers" not in sys.modules:
        return {}
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, sys.modules["transformers"].PreTrainedModel) and not name.startswith(tuple(found)):
            found[name + "." if name else ""] = module
    return found


def select(model: nn.Module, freeze: bool, rules: Rules) -> list[Layer]:
    places: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        places[module].append(name)
    layers, roots = [], {"": model} | transformers_models(model)
    for module, names in places.items():
        verdict = replacement(names[0], module)
        if isinstance(verdict, type) and not (isinstance(module, Freezable) and module.frozen):
            reasons = [rules.why_skipped(name) for name in names]
            if not is_prequantized(module):  # its publisher chose
                reasons += [_why_not_here(roots, name, rules.includes(name)) for name in names]
                if freeze and matches(names[0], TRAINED_COPIES):
                    reasons.append("peft trains it")
                reasons.append(_why_not_these_weights(module, verdict, freeze))
            verdict = next(filter(None, reasons), verdict)
        if verdict:
            layers.append(Layer(module, names, verdict))
    for argument, patterns in (("skip", rules.skip), ("include", rules.include)):
        for pattern in patterns:
            if not any(matches(name, pattern) for names in places.values() for name in names):
                warnings.warn(f"the {argument} pattern {pattern!r} matches no module", stacklevel=3)
    if rules.min_features is None:
        sized = _without_small_ones(layers, FEATURES_TO_SERVE if freeze else FEATURES_TO_TRAIN, model)
    else:
        sized = _without_small_ones(layers, rules.min_features)
    included = {layer.module for layer in layers if any(map(rules.includes, layer.names))}
    layers = [layer if layer.module in included else judged for layer, judged in zip(layers, sized)]
    untied = {module for module in included if all(can_untie(model, name) for name in places[module])}
    return _keeping_ties(layers, places, untied) if freeze else layers


def can_untie(model: nn.Module, name: str) -> bool:
    """A transformers config has one flag for all of a model's ties, and T5's kin also scale their logits by it."""
    for prefix, root in transformers_models(model).items():
        ties, weight = root.get_expanded_tied_weights_keys(all_submodels=True), f"{name.removeprefix(prefix)}.weight"
        if name.startswith(prefix) and weight in (*ties, *ties.values()):
            return list(ties) == [weight] and not getattr(root.config, "is_encoder_decoder", False)
    return True


def is_prequantized(module: nn.Module) -> bool:
    if "transformers" not in sys.modules:
        return False
    from .._checkpoints import prequantized

    return prequantized.is_prequantized(module)


def replacement(name: str, module: nn.Module) -> type[Freezable] | str | None:
    """The class; or the reason why this layer has none; or None if it is no layer."""
    if isinstance(module, Freezable):
        return type(module)
    if is_prequantized(module):
        from .._checkpoints import prequantized

        return prequantized.replacement(module)
    if type(module) is nn.Linear:
        return FusedFP8Linear
    if "transformers" in sys.modules:  # else the model holds none of its layers
        from .._transformers_layers import layers

        if verdict := layers.replacement(name, module):
            return verdict
    return f"{type(module).__name__} is a subclass of nn.Linear" if isinstance(module, nn.Linear) else None


def _why_not_here(roots: dict[str, nn.Module], name: str, is_included: bool) -> str | None:
    places = [(root, name.removeprefix(prefix)) for prefix, root in roots.items() if name.startswith(prefix)]
    checks = (_obstacle,) if is_included else (_obstacle, _role)
    return next(filter(None, (check(*place) for place in places for check in checks)), None)


def _obstacle(model: nn.Module, name: str) -> str | None:
    if matches(name, "lora_[AB]"):
        return "a LoRA adapter"
    if isinstance(parent := model.get_submodule(name.rpartition(".")[0]), BYPASSERS):
        return f"{type(parent).__name__} reads its weight without calling it"
    return None


def _role(model: nn.Module, name: str) -> str | None:
    """One that keeps a layer out of FP8, unless it is included."""
    parent_name, _, leaf = name.rpartition(".")
    parent = model.get_submodule(parent_name)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if leaf in HEADS or name.removeprefix("_orig_mod.") in TOP_LEVEL_HEADS or model.get_submodule(name) is head:
        return "the output head"
    if matches(name, "router") or "Router" in type(parent).__name__ or (leaf in ROUTERS and hasattr(parent, "experts")):
        return "a router"
    if any(matches(name, pattern) for pattern in getattr(model, "_keep_in_fp32_modules", None) or ()):
        return "the model keeps it in high precision"
    return None


def _why_not_these_weights(module: nn.Module, cls: type[Freezable], freeze: bool) -> str | None:
    weights = [getattr(module, name) for name in cls._weight_names]
    for weight in weights:
        if type(weight) is not nn.Parameter:
            return f"its weight is a {type(weight).__name__}, not a plain Parameter"
        if weight.dtype not in FLOAT_DTYPES:
            return f"its weight is {weight.dtype}, not BF16, FP16 or FP32"
        if max(weight.shape) > MAX_WIDTH:
            return f"it has more than {MAX_WIDTH} features"
    if "forward" in vars(module) and not (has_accelerate_hook(module) or is_own_forward(module)):
        return "its forward has been replaced"
    if freeze and has_accelerate_hook(module) and weights[0].is_meta:
        return "its weight is offloaded"
    return None


def _without_small_ones(layers: list[Layer], least: int, model: nn.Module | None = None) -> list[Layer]:
    """Given the `model`, a small layer goes with a large one that shares its input, as K and V go with Q.

    They then share a launch, and the norm before them. Without running the model, the best sign is a parent that holds
    both, and does not chain them, and inputs of one width.
    """

    def inputs_of(layer: Layer) -> set[tuple[nn.Module, int]]:
        width = getattr(layer.module, "in_features", None) or getattr(layer.module, "nx", None)
        if model is None or width is None:
            return set()
        parents = (model.get_submodule(name.removesuffix(f".{BASE_LAYER}").rpartition(".")[0]) for name in layer.names)
        return {(parent, width) for parent in parents if not isinstance(parent, nn.Sequential | nn.ModuleList)}

    taken = [layer for layer in layers if isinstance(layer.verdict, type)]
    small = {layer.module: features for layer in taken if (features := _features(layer)) < least}
    shared = set().union(*(inputs_of(layer) for layer in taken if layer.module not in small))
    return [
        layer._replace(verdict=f"{small[layer.module]} features are under min_features={least}")
        if layer.module in small and not inputs_of(layer) & shared
        else layer
        for layer in layers
    ]


def _features(layer: Layer) -> float:
    """Its inputs or its outputs, whichever are fewer. A layer that is FP8 already is never too small."""
    if getattr(layer.module, "frozen", False) is True or is_prequantized(layer.module):
        return math.inf
    assert isinstance(layer.verdict, type)
    return min(getattr(layer.module, layer.verdict._weight_names[0]).shape[-2:])  # type: ignore[no-any-return]


def _keeping_ties(layers: list[Layer], places: dict[nn.Module, list[str]], untied: set[nn.Module]) -> list[Layer]:
    """Freezing replaces a weight, so it must do so for all the modules that share it, or for none. The `untied`
    get an FP8 copy of their own."""
    taken = {layer.module for layer in layers if isinstance(layer.verdict, type)}
    floats = {id(p): names[0] for each, names in places.items() if each not in taken for p in each.parameters(False)}
    kept = []
    for layer in layers:
        names = layer.verdict._weight_names if isinstance(layer.verdict, type) and layer.module not in untied else ()
        ties = [floats[key] for name in names if (key := id(getattr(layer.module, name))) in floats]
        kept.append(layer._replace(verdict=f"its weight is tied to {ties[0]}'s, which stays float") if ties else layer)
    return kept
