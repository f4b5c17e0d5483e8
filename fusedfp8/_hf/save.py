"""Saving a frozen model in a published layout."""

import copy
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from .._modules.freezable import SCALE_SUFFIX, Freezable
from .pieces import stored_pieces
from .scheme import describe, frozen_recipes, read_scheme

WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")


def save(model: Any, folder: Path, max_shard_size: int | str) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model must be a transformers model, not {type(model).__name__}; save its state_dict instead")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"folder must be a folder, but {folder} is a file")
    modules = model.named_modules(remove_duplicate=False)
    frozen = {path: module for path, module in modules if isinstance(module, Freezable) and module.frozen}
    if not frozen:
        raise ValueError("model must have a frozen layer: call convert(model, freeze=True) first")
    if len(recipes := frozen_recipes(model)) > 1:
        raise ValueError(f"model's frozen layers must have one recipe, not {recipes[0]} and {recipes[1]}")

    model = copy.copy(model)
    model.config = copy.deepcopy(model.config)
    model.config.quantization_config = describe(model)
    recipe, suffix = read_scheme(model.config.quantization_config)
    model._weight_conversions = None  # use the architecture's names, not only those that its last load met

    floats, stored = model.state_dict(), {}
    for path, module in frozen.items():
        for name in module._weight_names:
            key = f"{path}.{name}"
            data, scale = floats.pop(key), floats.pop(key + SCALE_SUFFIX)
            pieces = stored_pieces(model, key, module._float_shape(name), recipe)
            if not pieces:
                raise ValueError(f"{key} cannot be saved: this model's checkpoints cut or move its blocks")
            for stored_key, piece in pieces.items():
                stored[stored_key] = _own_copy(data[piece.values])
                stored[stored_key + suffix] = _own_copy(scale[piece.scales])
    for follower, leader in model.all_tied_weights_keys.items():
        if follower in floats and leader in floats and floats[follower].data_ptr() == floats[leader].data_ptr():
            del floats[follower]

    tensors = revert_weight_conversion(model, floats) | stored
    folder.mkdir(parents=True, exist_ok=True)
    # A failure must not leave a new config beside old weights.
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        model.save_pretrained(draft, state_dict=tensors, save_original_format=False, max_shard_size=max_shard_size)
        written = [file.replace(folder / file.name) for file in sorted(Path(draft).iterdir())]
    # Readers prefer an old single file to new shards. Only rank 0 writes, so only it knows which files are old.
    for file in folder.iterdir() if written else ():
        if WEIGHT_FILE.fullmatch(file.name) and file not in written:
            file.unlink()


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors takes no views. The copy is on the host, as the GPU may have no room for a second model."""
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
