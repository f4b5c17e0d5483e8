"""What dense layers and experts do alike with a checkpoint's tensors."""

from collections.abc import Callable, Hashable

import torch
from torch import nn

from ..._checkpoints.grid import MX, PER_TENSOR
from ..._formats.blocks import FP8
from ..._formats.fp8_tensor import FP8Tensor
from ..._formats.recipe import weight_scale_shape
from ..._frozen.layout import COMPRESSED_SUFFIX, SCALE_SUFFIX
from ..._functional.dense import quantize_weight
from .storage import Storage

Loader = Callable[..., object]
STATIC_SCALES = ("input_scale", "activation_scale")


class Pairs:
    """An engine hands over values and scales apart, in any order. The first of them waits here, on the host."""

    def __init__(self, layer_name: str) -> None:
        self.layer_name = layer_name
        self.waiting: dict[Hashable, dict[str, torch.Tensor]] = {}

    def add(self, matrix: Hashable, part: str, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """`part` is "values" or "scales". Gives the two once both are here."""
        parts = self.waiting.pop(matrix, {}) | {part: tensor}
        if len(parts) == 2:
            return parts["values"], parts["scales"]
        self.waiting[matrix] = {part: tensor.to("cpu", copy=True)}  # senders reuse their buffers
        return None

    def check_complete(self) -> None:
        for (part,) in self.waiting.values():
            raise ValueError(f"{self.layer_name} got FP8 {part} alone: the checkpoint must have values and scales")


def add_inlet(layer: nn.Module, name: str, loader: Loader, size: int = 1) -> None:
    """A parameter that holds nothing, and gives a stored tensor's name a loader.

    vLLM drops a reload of a layer unless it sees an element being loaded, and counts no more than the parameter has.
    """
    add_parameter(layer, name, torch.zeros(size, dtype=torch.float32), loader)


def add_parameter(layer: nn.Module, name: str, tensor: torch.Tensor, loader: Loader, **attributes: object) -> None:
    parameter = nn.Parameter(tensor, requires_grad=False)
    vars(parameter).update(attributes, weight_loader=loader)
    layer.register_parameter(name, parameter)


def ignore_static_scales(layer: nn.Module, storage: Storage, prefix: str = "") -> None:
    def ignore(*arguments: object, **options: object) -> bool:
        return True

    for name in STATIC_SCALES if storage.is_static else ():
        add_inlet(layer, prefix + name, ignore, size=0)


def other_suffix(storage: Storage) -> str:
    return COMPRESSED_SUFFIX if storage.scale_suffix == SCALE_SUFFIX else SCALE_SUFFIX


def add_weight(
    layer: nn.Module,
    name: str,
    shape: tuple[int, ...],
    storage: Storage,
    loaders: tuple[Loader, Loader],
    **attributes: object,
) -> None:
    """The values and their scales, each with its loader. A scale is NaN until it is loaded."""
    scale = torch.full(weight_scale_shape(shape, storage.recipe), torch.nan, dtype=torch.float32)
    tensors = {name: torch.zeros(shape, dtype=FP8), name + storage.scale_suffix: scale}
    for (key, tensor), loader in zip(tensors.items(), loaders):
        add_parameter(layer, key, tensor, loader, **attributes)
    if storage.grid in (PER_TENSOR, MX):  # their scales go by either name
        add_inlet(layer, name + other_suffix(storage), loaders[1])
    ignore_static_scales(layer, storage, name.removesuffix("weight"))


def weight_of(layer: nn.Module, name: str, storage: Storage) -> FP8Tensor:
    """It is read from the layer at each call, and nothing is derived from it, so a reload in place is complete."""
    return FP8Tensor(getattr(layer, name), getattr(layer, name + storage.scale_suffix), storage.recipe)


def cast_whole(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype, storage: Storage) -> FP8Tensor:
    """A matrix is cast before it is sharded, so that its FP8 is the same on any number of ranks."""
    return quantize_weight(tensor.to(device, storage.dtype_to_cast(dtype)).contiguous(), storage.recipe)


def check_values(layer_name: str, tensor: torch.Tensor, storage: Storage) -> None:
    if storage.in_floats and tensor.dtype.itemsize == 1:
        raise ValueError(f"{layer_name} is stored in {tensor.dtype}, but the checkpoint has no quantization_config")
    # vLLM's sparse updates mark unchanged values so. Those were cast, and the floats that an update needs are gone.
    if storage.in_floats and not tensor.is_meta and tensor.isnan().any():
        raise ValueError(
            f"{layer_name} is cast to FP8 as it loads, so it takes no NaN and no sparse update: send the whole tensor"
        )
    if not storage.in_floats and tensor.dtype != FP8:
        raise ValueError(
            f"{layer_name} is stored in {tensor.dtype}, but the quantization_config does not list it among the layers "
            f"that are not in {FP8}"
        )


def check_loaded(layer_name: str, scales_are_nan: torch.Tensor) -> None:
    if scales_are_nan.any():
        raise ValueError(
            f"{layer_name} has scales that were not loaded: the checkpoint lacks a part of it, or the model loads it "
            "in a way that --quantization fusedfp8 does not support"
        )
