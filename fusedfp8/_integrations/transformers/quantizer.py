"""`FusedFP8Config`, and the quantizer that transformers makes from it."""

import copy
import dataclasses
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._checkpoints.files import MODELOPT_FILE, Checkpoint, read_json
from ..._checkpoints.formats import Scheme, read_scheme, with_experts
from ..._checkpoints.grid import PER_TENSOR
from ..._checkpoints.load import Cast, ClaimedWeights, Loader
from ..._checkpoints.names import KEPT_SCALES, KEPT_UNPADDED_SCALES, STORED_KEYS, Names
from ..._checkpoints.scheme import forget, record
from ..._checkpoints.stored import UNUSED_SCALES, Contents, tied_weights
from ..._convert.convert import sharers
from ..._convert.report import Report, report_on
from ..._convert.selection import Rules, checked_options, replacement
from ..._formats.recipe import DEFAULT, Recipe
from ..._frozen.forms import is_sharded
from ..._modules.adopt import adopt
from ..._modules.freezable import Freezable, check_flags
from ..._modules.frozen_layers import frozen_layers
from ..._modules.fuse import set_fusion
from ..._transformers_layers.fp4_experts import FP4Experts
from .choice import Choice
from .patches import METHOD


@register_quantization_config(METHOD)
class FusedFP8Config(QuantizationConfigMixin):  # type: ignore[misc]
    """transformers' `quantization_config`. A float checkpoint is cast as it loads, and an FP8 one is taken as stored.

    The layers are frozen, with transparent weights. The arguments are `convert`'s.
    """

    # What the checkpoint's own config says, and where weights go when there is no `device_map`.
    _scheme: Scheme | None = None
    _device: torch.device | None = None
    include: Sequence[str] = ()  # for an earlier release's pickle

    def __init__(
        self,
        recipe: Recipe | None = None,
        skip: str | Iterable[str] = (),
        min_features: int | None = None,
        fuse: bool = True,
        include: str | Iterable[str] = (),
    ) -> None:
        self.quant_method = METHOD
        self.skip, self.include, _ = checked_options(skip, include, recipe, min_features)
        check_flags(fuse=fuse)
        self.recipe, self.min_features, self.fuse = recipe, min_features, fuse

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FusedFP8Config) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        settings = {key: copy.copy(value) for key, value in vars(self).items() if not key.startswith("_")}
        return settings | {"include": list(self.include), "recipe": self.recipe and dataclasses.asdict(self.recipe)}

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
        self.scheme = self.scheme and with_experts(self.scheme, vars(model.config))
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

        config = self.quantization_config
        choice = Choice(model, contents, Rules(config.skip, list(config.include), config.min_features))
        if self.scheme and config.recipe not in (None, self.scheme.recipe):
            raise ValueError(f"recipe must be None or the checkpoint's own, {self.scheme.recipe}, not {config.recipe}")
        verdicts = choice.of_fp8(classes) if self.scheme else choice.of_floats()
        self.left = {path: verdict for path, verdict in verdicts.items() if isinstance(verdict, str)}
        self.rules, self.tied_heads = choice.rules, choice.tied_heads
        self.recipe = recipe = self.scheme.recipe if self.scheme else config.recipe or DEFAULT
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

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return self.loader is not None and param_name in self.loader.weights

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if self.loader is None or param_name not in self.loader.weights:
            return param.element_size()
        return 4.25 / 8 if isinstance(self.loader.layers[param_name.rpartition(".")[0]], FP4Experts) else 1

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
        loader.layers |= self._untied_heads(modules)
        self.rules.warn_of_unmet(self.left)
        forget(model.config)
        record(model)
        set_fusion(loader.layers.values(), self.quantization_config.fuse)
        notes = self.scheme.notes() if self.scheme else []
        if any(isinstance(layer, FP4Experts) for layer in loader.layers.values()):
            notes.append("The routed experts' weights stay in MXFP4, and become FP8 inside the kernels.")
            setattr(model, STORED_KEYS, {key: each.dtype for key, each in loader.contents.checkpoint.tensors.items()})
        if self.scheme and self.scheme.has_cache_scales:
            notes.append("The KV cache holds floats, where the checkpoint has scales for an FP8 one.")
        self.report = dataclasses.replace(report_on(model, list(loader.layers), self.left), notes=tuple(notes))
        if not loader.layers:
            warnings.warn(f"FusedFP8Config converted nothing. {self.report}", stacklevel=2)
        return model

    def _untied_heads(self, modules: dict[str, Any]) -> dict[str, Freezable]:
        """A head that is tied has its weight only now."""
        heads = {}
        for path, cls in self.tied_heads.items():
            weight = getattr(modules.get(path), "weight", None)
            if weight is None or weight.is_meta or is_sharded(weight):
                self.left[path] = "it is tied to an embedding that is offloaded or sharded"
            else:
                heads[path] = adopt(modules[path], cls, self.recipe).freeze()
                del self.left[path]
        return heads

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """The layers still multiply in FP8, as after `convert(model)`."""
        for first, *others in sharers(list(dict.fromkeys(frozen_layers(model).values()))):
            first.unfreeze().to(dtype)
            for other in others:
                other.unfreeze()._parameters.update({name: first._parameters[name] for name in first._weight_names})
        return model

    def _check_missing(self, model: Any, loader: Loader) -> None:
        """transformers only warns, and leaves random numbers. That is right for a new head."""
        tied = set().union(*tied_weights(model))
        base = "" if model.base_model is model or _saved_by_this_class(model) else model.base_model_prefix + "."
        optional = model._keys_to_ignore_on_load_missing or ()
        for name in sorted(loader.missing_keys):
            if any(re.search(pattern, name) for pattern in optional):
                continue
            if name in tied or name in loader.weights or (self.scheme and name.startswith(base)):
                raise ValueError(f"the checkpoint lacks {name}")


def _saved_by_this_class(model: nn.Module) -> bool:
    return type(model).__name__ in (getattr(model.config, "architectures", None) or ())
