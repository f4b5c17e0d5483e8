"""Experts in MXFP4: stacked as in gpt-oss, or apart as in DeepSeek-V4. Their bytes are only moved."""

import torch
from torch import Tensor

from .._formats.blocks import FP4_GROUP
from .._frozen.fp4_layout import SCALE_DTYPES, VALUE_DTYPES, as_bytes, check_published
from .._frozen.layout import Parts
from .._transformers_layers.fp4_experts import FP4Experts
from .stored import Contents


def check_fp4(contents: Contents, name: str, layer: FP4Experts) -> None:
    layout, tensors = layer._fp4_layout(name.rpartition(".")[2]), contents.checkpoint.tensors
    if layer.hidden % FP4_GROUP or layer.intermediate % FP4_GROUP:
        raise ValueError(f"{name} is stored in MXFP4, so its sizes must be multiples of {FP4_GROUP}")
    shapes = layout.published_shapes(layout.frozen_shape(contents.check_entries(name)))
    for entry in contents.weights[name].entries:
        check_published(entry.key, tensors[entry.key], shapes[0], VALUE_DTYPES)
        if entry.scale_key is None:
            raise ValueError(f"{entry.key} is MXFP4, but the checkpoint lacks its scales")
        check_published(entry.scale_key, tensors[entry.scale_key], shapes[1], SCALE_DTYPES)


def read_fp4(contents: Contents, name: str, layer: FP4Experts, device: torch.device) -> Parts:
    stored, read = contents.weights[name], contents.checkpoint.read
    if not stored.is_apart:
        ((key, scale_key, *_),) = stored.entries
        return as_bytes(read(key)).to(device), as_bytes(read(str(scale_key))).to(device)
    parts = layer._empty_parts(name.rpartition(".")[2], device)
    for key, scale_key, expert, half in stored.entries:
        for part, matrix in zip(parts, (read(key), read(str(scale_key)))):
            part[expert].split(len(matrix))[half].copy_(matrix.view(torch.uint8))
    return parts


def apart(keys: dict[str, Tensor], values: Tensor, scales: Tensor) -> dict[str, Tensor]:
    """DeepSeek-V4's tensors. `keys` has each matrix's place in the stack."""
    matrices = [each.flatten(0, 1).chunk(len(keys)) for each in (values, scales)]
    tensors = {key: matrices[0][int(place)] for key, place in keys.items()}
    return tensors | {key.removesuffix("weight") + "scale": matrices[1][int(place)] for key, place in keys.items()}
