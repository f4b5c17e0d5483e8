"""Loading an FP8 checkpoint. transformers loads the float tensors, and the FP8 ones never pass through it."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from .._base.blocks import FP8
from .._base.fp8_tensor import SCALE_DTYPES
from .._base.recipe import Recipe
from .._modules.adopt import adopt
from .._modules.freezable import SCALE_SUFFIX, Freezable, Parts
from .._modules.linear import FusedFP8Linear
from .._reference.cast import quantize_weight
from .files import Source, fetch, read_blueprint, read_tensors
from .layers import replacement
from .pieces import Piece, padded_shape, stored_pieces
from .scheme import Scheme, record

Tensors = dict[str, torch.Tensor]


class Stored(NamedTuple):
    """One frozen weight, still in the checkpoint's pieces."""

    shape: torch.Size
    scale_shape: tuple[int, ...]
    parts: list[tuple[Piece, Parts]]

    def joined(self, device: torch.device, recipe: Recipe) -> Parts:
        data = torch.zeros(self.shape, dtype=FP8, device=device)
        of_padding = quantize_weight(torch.zeros(1, 1, device="cpu"), recipe)[1].item()
        scale = data.new_full(self.scale_shape, of_padding, dtype=torch.float32)
        for piece, (values, scales) in self.parts:
            data[piece.values], scale[piece.scales] = values, scales.float()
        return data, scale


def load(source: Source, device: torch.device, dtype: torch.dtype | None) -> Any:
    blueprint = read_blueprint(source)
    if (scheme := blueprint.scheme) is None:
        raise ValueError(f"{source} has no quantization_config: load it with transformers, then call convert")
    folder = fetch(source, ["generation_config.json", "model*.safetensors", "model.safetensors.index.json"])
    tensors, dtype = read_tensors(folder), dtype or blueprint.config.dtype or torch.bfloat16
    if any(key.endswith(SCALE_SUFFIX) for key in tensors):  # as a model's own `save_pretrained` names them
        scheme = scheme._replace(scale_suffix=SCALE_SUFFIX)
    _check_pairs(tensors, scheme.scale_suffix)

    skeleton = blueprint.on_meta(dtype)
    layers: dict[str, tuple[type[Freezable], dict[str, Stored]]] = {}
    for path, module in skeleton.named_modules(remove_duplicate=False):
        cls = FusedFP8Linear if type(module) is nn.Linear else replacement(module)
        if isinstance(cls, type) and (weights := _take_layer(skeleton, path, cls, tensors, scheme)):
            layers[path] = cls, weights
            for name in weights:  # a stand-in of one element, so that transformers neither allocates nor initializes
                tensors[f"{path}.{name}"] = torch.zeros((), dtype=dtype).expand(getattr(module, name).shape)

    model, found = blueprint.model_class.from_pretrained(
        None,
        config=blueprint.config,
        state_dict=tensors,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    _check_floats(found)
    if not layers:
        raise ValueError(f"{source} has a quantization_config but no FP8 weight: its files may be from two saves")
    for path, (cls, weights) in layers.items():
        layer = adopt(model.get_submodule(path), cls, scheme.recipe)
        for name, stored in weights.items():
            layer._keep(name, *stored.joined(device, scheme.recipe))
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = str(source)
    record(model)
    return model.to(device)


def _check_pairs(tensors: Tensors, suffix: str) -> None:
    for key, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.element_size() == 1 and not key.endswith(suffix):
            if tensor.dtype != FP8:
                raise ValueError(f"{key} must be {FP8}, not {tensor.dtype}")
            if key + suffix not in tensors:
                raise ValueError(f"{key} is FP8, but the checkpoint lacks {key + suffix}")


def _take_layer(
    model: nn.Module, path: str, cls: type[Freezable], tensors: Tensors, scheme: Scheme
) -> dict[str, Stored]:
    """Moves a layer's FP8 weights out of `tensors`. A layer that was stored as floats has none."""
    shapes = {name: getattr(model.get_submodule(path), name).shape for name in cls._weight_names}
    pieces = {}
    for name, shape in shapes.items():
        key = f"{path}.{name}"
        pieces[name] = {key: Piece()} if key in tensors else stored_pieces(model, key, shape, scheme.recipe)
    if not all(pieces.values()) or not any(
        key + scheme.scale_suffix in tensors for each in pieces.values() for key in each
    ):
        return {}
    weights = {}
    for name, shape in shapes.items():
        whole = torch.empty(padded_shape(name, shape), device="meta")
        parts = [
            (piece, _take(tensors, key, whole[piece.values].shape, cls, scheme)) for key, piece in pieces[name].items()
        ]
        weights[name] = Stored(whole.shape, cls._scale_shape(whole.shape, scheme.recipe), parts)
    return weights


def _take(tensors: Tensors, key: str, shape: torch.Size, cls: type[Freezable], scheme: Scheme) -> Parts:
    scale_key, scale_shape = key + scheme.scale_suffix, cls._scale_shape(shape, scheme.recipe)
    for each, wanted, dtypes in ((key, shape, (FP8,)), (scale_key, scale_shape, SCALE_DTYPES)):
        if each not in tensors:
            raise ValueError(f"the checkpoint lacks {each}")
        if tensors[each].shape != wanted:
            raise ValueError(f"{each} must be {list(wanted)}, not {list(tensors[each].shape)}")
        if tensors[each].dtype not in dtypes:
            raise ValueError(f"{each} must be {' or '.join(map(str, dtypes))}, not {tensors[each].dtype}")
    return tensors.pop(key), tensors.pop(scale_key)


def _check_floats(found: dict[str, Any]) -> None:
    """transformers only warns of these, and leaves random or unscaled weights."""
    for key in sorted(found["unexpected_keys"]):
        if "scale" in key.rpartition(".")[2]:
            raise ValueError(f"{key} scales a tensor that fusedfp8 cannot run in FP8")
    for key, stored, wanted in sorted(found["mismatched_keys"]):
        raise ValueError(f"{key} must be {list(wanted)}, not {list(stored)}")
    for key in sorted(found["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {key}")
