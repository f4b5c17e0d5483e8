"""`FusedFP8Config`, and the quantizer that transformers makes from it."""

import copy
import dataclasses
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._checkpoints.files import MODELOPT_FILE, Checkpoint, read_json
from ..._checkpoints.formats import Scheme, read_scheme
from ..._checkpoints.grid import PER_TENSOR
from ..._checkpoints.load import Cast, ClaimedWeights, Loader
from ..._checkpoints.names import KEPT_SCALES, KEPT_UNPADDED_SCALES, Names
from ..._checkpoints.scheme import forget, frozen_layers, record
from ..._checkpoints.stored import UNUSED_SCALES, Contents
from ..._convert.convert import sharers
from ..._convert.report import Report, report_on
from ..._convert.selection import Layer, checked_options, matches, replacement, select
from ..._formats.recipe import DEFAULT, Recipe
from ..._modules.adopt import adopt
from ..._modules.freezable import Freezable, check_flags
from ..._modules.fuse import set_fusion
from .patches import METHOD


@register_quantization_config(METHOD)
class FusedFP8Config(QuantizationConfigMixin):  # type: ignore[misc]
    """transformers' `quantization_config`. A float checkpoint is cast as it loads, and an FP8 one is taken as stored.

    The layers are frozen, with transparent weights. The arguments are `convert`'s.
    """

    # What the checkpoint's own config says, and where weights go when there is no `device_map`.
    _scheme: Scheme | None = None
    _device: torch.device | None = None

    def __init__(
        self,
        recipe: Recipe | None = None,
        skip: str | Iterable[str] = (),
        min_features: int | None = None,
        fuse: bool = True,
    ) -> None:
        self.quant_method = METHOD
        self.skip = checked_options(skip, recipe, min_features)
        check_flags(fuse=fuse)
        self.recipe, self.min_features, self.fuse = recipe, min_features, fuse

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FusedFP8Config) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        settings = {key: copy.copy(value) for key, value in vars(self).items() if not key.startswith("_")}
        return settings | {"recipe": self.recipe and dataclasses.asdict(self.recipe)}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        settings = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if isinstance(settings.get("recipe"), dict):
            settings["recipe"] = Recipe(**settings["recipe"])
        return super().from_dict(settings, return_unused_kwargs, **kwargs)


FusedFP8Config.__module__ = "fusedfp8"  # for pickles


@register_quantizer(METHOD)
class FusedFP8Quantizer(HfQuantizer):  # type: ignore[misc]
    """After loading, `report` says what was converted."""

    quantization_config: FusedFP8Config
    report: Report
    # Gradients pass through frozen layers to adapters. Without any, `Trainer` refuses the model.
    is_trainable = is_compileable = True
    is_qat_trainable = False

    def __init__(self, quantization_config: FusedFP8Config, **options: Any) -> None:
        # Whatever the checkpoint: transformers then reads a tensor only when its turn comes, and ours never.
        super().__init__(quantization_config, pre_quantized=False)
        self.loader: Loader | None = None
        self.skeleton: Any = None

    def is_serializable(self, **options: Any) -> bool:
        return True

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        """It is called again once transformers has worked out a map such as "auto"."""
        self.device_map = device_map or {"": self.quantization_config._device or "cpu"}
        if self.loader:
            self.loader.device_map = self.device_map

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        self.skeleton, self.checkpoint = model, Checkpoint(checkpoint_files or ())
        self.scheme = self.quantization_config._scheme
        if self.scheme is None and (older := vars(model.config).get("compression_config")):
            self.scheme = read_scheme(older)
        if self.scheme is None and self.checkpoint.has_fp8 and (unknown := self._unknown_to_transformers(model.config)):
            self.scheme = read_scheme(unknown)
        recipe = self.quantization_config.recipe
        if self.scheme and self.scheme.grid == PER_TENSOR and recipe and not recipe.power_of_two:
            self.scheme = self.scheme._replace(recipe=recipe)  # one scale fits any blocks

    def _unknown_to_transformers(self, config: Any) -> Any:
        """It has put our config in the place of one whose method it does not know, and never reads ModelOpt's file."""
        folder = self.checkpoint.files[0].parent
        settings = read_json(folder, "config.json") or {}
        return (
            settings.get("quantization_config")
            or (settings.get("text_config") or {}).get("quantization_config")
            or read_json(folder, MODELOPT_FILE)
            or read_json(config.name_or_path, MODELOPT_FILE, revision=getattr(config, "_commit_hash", None))
        )

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """The first hook that knows the checkpoint's names, and the last before the model is sharded."""
        if (model := self.skeleton) is None:  # an adapter is being loaded
            return weight_conversions
        distributed = getattr(model.config, "distributed_config", None)
        if (getattr(distributed, "fsdp_size", None) or 1) > 1:
            raise ValueError("distributed_config.fsdp_size must be 1: load the model, then call fully_shard on it")
        classes = {path: replacement(path, module) for path, module in model.named_modules(remove_duplicate=False)}
        possible = {path: cls for path, cls in classes.items() if isinstance(cls, type)}
        weights = {f"{path}.{leaf}" for path, cls in possible.items() for leaf in cls._weight_names}
        contents = Contents(self.checkpoint, Names(model, weight_conversions), self.scheme, weights)
        if self.scheme and _saved_by_this_class(model):
            contents.check_plain_shapes()

        verdicts = self._stored_in_fp8(model, contents, classes) if self.scheme else self._chosen(model, contents)
        self.left = {path: verdict for path, verdict in verdicts.items() if isinstance(verdict, str)}
        recipe = self.scheme.recipe if self.scheme else self.quantization_config.recipe or DEFAULT
        layers = {
            path: adopt(model.get_submodule(path), verdict, recipe)
            for path, verdict in verdicts.items()
            if isinstance(verdict, type)
        }
        # transformers would list them as unexpected.
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            KEPT_SCALES,
            KEPT_UNPADDED_SCALES,
            *([UNUSED_SCALES] if contents.unused else ()),
        }
        self.loader = Loader(contents, layers, distributed is not None)
        self.loader.device_map = self.device_map
        return [ClaimedWeights(self.loader), *weight_conversions]

    def _chosen(self, model: Any, contents: Contents) -> dict[str, type[Freezable] | str]:
        """Of a float checkpoint's layers."""
        config = self.quantization_config
        layers: list[Layer] = select(model, True, config.skip, config.min_features)
        verdicts = {name: layer.verdict for layer in layers for name in layer.names}
        for group in _tied_weights(model):
            paths = [name.rpartition(".")[0] for name in group]
            if stays := next((path for path in paths if not isinstance(verdicts.get(path), type)), None):
                for path in paths:
                    if isinstance(verdicts.get(path), type):
                        verdicts[path] = f"its weight is tied to {stays}'s, which stays float"
        # A layer that the checkpoint lacks is a new one, to be trained.
        present = {name.rpartition(".")[0] for name in contents.present}
        present |= {name.rpartition(".")[0] for group in _tied_weights(model) for name in group}
        for layer in layers if contents.present else ():
            if isinstance(layer.verdict, type) and present.isdisjoint(layer.names):
                verdicts |= dict.fromkeys(layer.names, "it is not in the checkpoint")
        return verdicts

    def _stored_in_fp8(self, model: Any, contents: Contents, classes: dict[str, Any]) -> dict[str, Any]:
        config = self.quantization_config
        assert self.scheme
        if config.recipe not in (None, self.scheme.recipe):
            raise ValueError(f"recipe must be None or the checkpoint's own, {self.scheme.recipe}, not {config.recipe}")
        names = {name for name, weight in contents.weights.items() if weight.is_fp8} | contents.kept_scales.keys()
        if not names:
            raise ValueError(
                "the checkpoint has a quantization_config but no FP8 weight: its files may be from two saves"
            )
        for group in _tied_weights(model):
            for name in group - contents.present if group & names else ():
                if not isinstance(classes[name.rpartition(".")[0]], type):
                    raise ValueError(f"the checkpoint lacks {name}, which cannot share the FP8 {min(group & names)}")
                names.add(name)
        paths = {name.rpartition(".")[0] for name in names}
        in_fp8 = {model.get_submodule(path) for path in paths & classes.keys()}
        verdicts = {}
        for path, cls in classes.items():
            is_fp8 = model.get_submodule(path) in in_fp8
            if is_fp8 and (pattern := next((each for each in config.skip if matches(path, each)), None)):
                raise ValueError(f"skip cannot leave {path}, which matches {pattern!r}: it is stored in FP8")
            if cls:
                verdicts[path] = cls if is_fp8 or isinstance(cls, str) else "it is stored as floats"
        return verdicts

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return self.loader is not None and param_name in self.loader.weights

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> int:
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> Cast:
        assert self.loader
        return Cast(self.loader)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        loader = self.loader
        assert loader
        self.loader = self.skeleton = None
        del self.checkpoint
        self._check_missing(model, loader)
        modules = dict(model.named_modules(remove_duplicate=False))  # a pipeline stage has only some
        loader.layers = {path: layer for path, layer in loader.layers.items() if modules.get(path) is layer}
        loader.finish()
        forget(model.config)
        record(model)
        set_fusion(loader.layers.values(), self.quantization_config.fuse)
        notes = self.scheme.notes() if self.scheme else []
        if self.scheme and self.scheme.has_cache_scales:
            notes.append("The KV cache holds floats, where the checkpoint has scales for an FP8 one.")
        self.report = dataclasses.replace(report_on(model, list(loader.layers), self.left), notes=notes)
        if not loader.layers:
            warnings.warn(f"FusedFP8Config converted nothing. {self.report}", stacklevel=2)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """The layers still multiply in FP8, as after `convert(model)`."""
        for first, *others in sharers(list(dict.fromkeys(frozen_layers(model).values()))):
            first.unfreeze().to(dtype)
            for other in others:
                other.unfreeze()._parameters.update({name: first._parameters[name] for name in first._weight_names})
        return model

    def _check_missing(self, model: Any, loader: Loader) -> None:
        """transformers only warns, and leaves random numbers. That is right for a new head."""
        tied = set().union(*_tied_weights(model))
        base = "" if model.base_model is model or _saved_by_this_class(model) else model.base_model_prefix + "."
        optional = model._keys_to_ignore_on_load_missing or ()
        for name in sorted(loader.missing_keys):
            if any(re.search(pattern, name) for pattern in optional):
                continue
            if name in tied or name in loader.weights or (self.scheme and name.startswith(base)):
                raise ValueError(f"the checkpoint lacks {name}")


def _saved_by_this_class(model: nn.Module) -> bool:
    return type(model).__name__ in (getattr(model.config, "architectures", None) or ())


def _tied_weights(model: Any) -> list[set[str]]:
    """They are tied only after loading."""
    groups: dict[str, set[str]] = defaultdict(set)
    for follower, leader in model.all_tied_weights_keys.items():
        groups[leader] |= {follower, leader}
    return list(groups.values())
