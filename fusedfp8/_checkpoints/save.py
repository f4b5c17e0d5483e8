"""Saving a frozen model in a published layout."""

import contextlib
import copy
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations.accelerate import load_offloaded_parameter

from .._formats.blocks import FP8
from .._frozen.forms import is_sharded
from .._frozen.layout import SCALE_SUFFIX
from .._modules.adapters import BASE_LAYER, TRAINED_COPIES
from .._modules.freezable import Freezable
from .._modules.frozen_layers import frozen_layers, frozen_recipes
from .._modules.linear import FusedFP8Linear
from .._modules.naming import abbreviate, by_reason
from .._transformers_layers.conv1d import FusedFP8Conv1D
from .._transformers_layers.experts import ConvertedExperts
from .._transformers_layers.fp4_experts import holds_fp4
from .._transformers_layers.grouped import GroupedLinear
from .._transformers_layers.other_experts import OtherExperts
from .export import Export
from .files import read_index
from .names import STORED_KEYS
from .scheme import forget

STOCK_SAVE = PreTrainedModel.save_pretrained
DRAFT = "unfinished_save_"
# Only these stand for a layer that a reader builds from the config.
READABLE_LAYERS = (FusedFP8Linear, FusedFP8Conv1D, GroupedLinear, ConvertedExperts, OtherExperts)


def save(
    model: Any, folder: Path, portable: bool = True, state_dict: dict[str, torch.Tensor] | None = None, **options: Any
) -> None:
    """`options` are for transformers' `save_pretrained`."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, not {type(model).__name__}; save its state_dict instead")
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"folder must be a folder, but {folder} is a file")
    _check_layers(model)
    if not (frozen := frozen_layers(model)):
        raise ValueError("model must have a frozen layer: call convert(model, freeze=True) first")
    if len(recipes := frozen_recipes(model)) > 1:
        raise ValueError(f"model's frozen layers must have one recipe, not {recipes[0]} and {recipes[1]}")

    twin = unquantized_twin(model)
    twin._weight_conversions = None  # use the architecture's names, not only those that its last load met
    vars(twin).pop("hf_device_map", None)
    export = Export(_as_readers_build_it(twin), _whole_state(model, state_dict, frozen), frozen, recipes[0], portable)
    setattr(twin.config, export.config_key, export.config)
    tensors = export.tensors()
    if stored := getattr(model, STORED_KEYS, None):
        tensors = export.names.as_stored(tensors, stored)
    options |= {"state_dict": tensors, "save_original_format": False}
    if options.get("push_to_hub"):
        options.setdefault("repo_id", folder.name)

    write_checkpoint(folder, lambda draft: STOCK_SAVE(twin, draft, **options), options.get("variant"))
    if export.in_floats:
        warnings.warn(_what_stayed_float(export), stacklevel=3)


def write_checkpoint(folder: Path, write: Callable[[Path], object], variant: str | None = None) -> None:
    """`write` fills a draft, which then takes the place of any checkpoint in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=DRAFT, dir=folder))
    try:
        write(draft)
    except BaseException:
        shutil.rmtree(draft)
        raise
    _replace_checkpoint(folder, draft, variant)
    draft.rmdir()


def _what_stayed_float(export: Export) -> str:
    def size(paths: Iterable[str]) -> int:
        return sum(
            export.state[f"{path}.{leaf}"].numel() for path in paths for leaf in export.frozen[path]._weight_names
        )

    in_fp4 = sum(each.experts * 3 * each.hidden * each.intermediate for each in export.in_fp4.values())
    lines = [
        f"{size(export.in_floats) / (size(export.frozen) + in_fp4):.1%} of the frozen weights are stored as floats:"
    ]
    lines += [f"  {abbreviate(paths)}: {reason}" for reason, paths in by_reason(export.in_floats).items()]
    return "\n".join([*lines, export.advice("fusedfp8.save_pretrained(..., portable=False)")])


def _check_layers(model: Any) -> None:
    for name, module in model.named_modules():
        if name.endswith((f".{BASE_LAYER}", f".{TRAINED_COPIES}")):
            raise ValueError(
                f"{name.rpartition('.')[0]} has a peft adapter, which no reader would build from the config: "
                "merge or unload it first, or save the adapter alone"
            )
        if isinstance(module, Freezable) and not isinstance(module, READABLE_LAYERS):
            raise ValueError(
                f"{name} is a {type(module).__name__}, which no reader would build from the config: "
                "save the model's state_dict instead"
            )
        if holds_fp4(module) and not all(map(module._holds_fp4, module._weight_names)):
            raise ValueError(f"{name} has only one of its weights in MXFP4: call unfreeze() on it first")
        if isinstance(module, Freezable) and module._unpaired:
            raise ValueError(f"{name} is half reloaded: load its {', '.join(module._unpaired)} first")


def unquantized_twin(model: Any) -> Any:
    twin = copy.copy(model)
    twin.config, twin.hf_quantizer = copy.deepcopy(model.config), None
    twin._weight_conversions = getattr(model, "_weight_conversions", None) or None
    forget(twin.config)
    return twin


def _as_readers_build_it(twin: Any) -> Any:
    """A publisher's own `model_type` has tensor names of its own, but a saved config has its class's."""
    if vars(twin.config).pop("model_type", twin.config.model_type) == twin.config.model_type:
        return twin
    with torch.device("meta"):
        return type(twin)._from_config(copy.deepcopy(twin.config))


def _whole_state(model: Any, given: dict[str, torch.Tensor] | None, frozen: dict[str, Freezable]) -> dict[str, Any]:
    state = dict(model.state_dict() if given is None else given)
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    for key, tensor in state.items():
        if is_sharded(tensor):
            raise ValueError(f"{key} is sharded: save a model that is whole, or pass its gathered state_dict")
        if tensor.is_meta:
            state[key] = load_offloaded_parameter(model, key)
    for path, layer in frozen.items():
        for leaf in layer._weight_names:
            key = f"{path}.{leaf}"
            if holds_fp4(layer):
                if lacking := {key + suffix for suffix in layer._fp4_layout(leaf).published.suffixes} - state.keys():
                    raise ValueError(f"state_dict must have {min(lacking)}, as the model's own does")
            elif key not in state or (state[key].dtype == FP8) != (key + SCALE_SUFFIX in state):
                raise ValueError(f"state_dict must have {key} as floats, or as FP8 with {key + SCALE_SUFFIX}")
    return state


def _replace_checkpoint(folder: Path, draft: Path, variant: str | None) -> None:
    """A reader starts from the single file or the index. The old ones go first and the new one comes last, so an
    interruption leaves nothing that loads, and never a mixture. The draft then still has the rest."""
    written = sorted(file.name for file in draft.iterdir())
    if not written:  # only rank 0 writes
        return
    infix = f".{variant}" if variant else ""
    starts = f"model.safetensors.index{infix}.json", f"model{infix}.safetensors"
    shard = re.compile(re.escape(f"model{infix}") + r"-\d{5}-of-\d{5}\.safetensors")
    old_shards = {file.name for file in folder.iterdir() if shard.fullmatch(file.name)}
    if not variant:
        with contextlib.suppress(ValueError):  # a damaged index names none
            old_shards |= {name for name in read_index(folder).values() if name.endswith(".safetensors")}

    for name in (*starts, *old_shards):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(written, key=lambda name: name in starts):
        (draft / name).replace(folder / name)
