"""Between a transparent parameter and the raw one that holds the same bytes. Either may be a DTensor."""

from typing import Any

import torch
from torch import Tensor, nn

from .._formats.stored_values import stored_values
from .layout import Layout, Parts
from .masters import cast_again
from .shards import WeightShard
from .transparent import TransparentWeight, wrap


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, which takes a while to import."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_sharded(tensor) else tensor


def sharded_like(model: Any, part: Tensor, whole_shape: bool = False) -> Tensor:
    """This rank's `part`, as a DTensor with `model`'s placements if that is one."""
    if not is_sharded(model):
        return part
    sizes = {"shape": model.shape, "stride": model.stride()} if whole_shape or part.shape == local(model).shape else {}
    return type(model).from_local(part, model.device_mesh, model.placements, **sizes)  # type: ignore[no-any-return]


def shard_of(whole: Tensor, model: Any, placements: Any = None) -> Any:
    """Every rank has `whole`, and keeps the part that it has of the DTensor `model`."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, model.device_mesh, placements or model.placements, src_data_rank=None)


def transparent_part(parameter: Tensor | None) -> TransparentWeight | WeightShard | None:
    part = local(parameter)
    return part if type(part) in (TransparentWeight, WeightShard) else None


def raw_form(parameter: Tensor) -> Parts:
    """FSDP leaves scales whole. Under tensor parallelism each rank has its own."""
    part = local(parameter)
    scale = part.fp8_scale if isinstance(part, WeightShard) else sharded_like(parameter, part.fp8_scale)
    return nn.Parameter(sharded_like(parameter, part.fp8_data), requires_grad=False), scale


def with_parts(parameter: Tensor, data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Undoes `raw_form`, for parts that may have been moved or replaced since."""
    part = local(parameter)
    pairs = (local(data), part.fp8_data), (local(scale), part.fp8_scale)
    if dtype == parameter.dtype and all(now.untyped_storage() is then.untyped_storage() for now, then in pairs):
        return parameter
    new = part.like(local(data).detach(), local(scale), dtype)
    if not is_sharded(parameter) and torch._has_compatible_shallow_copy_type(part.fp8_data, new.fp8_data):
        parameter.data = new  # which keeps ties
        return parameter
    return nn.Parameter(sharded_like(parameter, new, whole_shape=True), parameter.requires_grad)


def guarded(values: Tensor) -> Tensor:
    """For a state dict."""
    return sharded_like(values, stored_values(local(values)), whole_shape=True)


def frozen_shard(weight: TransparentWeight, floats: Any) -> nn.Parameter:
    """Tensor parallelism has cut `weight` into the DTensor `floats`. This is the same cut of its FP8."""
    from .._functional.sharded import local_scale

    data, scale = weight.parts()
    layout = weight.fp8_layout
    scale = local_scale(scale, floats, floats.placements, layout.recipe).contiguous()
    part = wrap(local(shard_of(data, floats)).contiguous(), scale, layout, floats.dtype)
    if not weight.is_meta and not torch.equal(local(shard_of(weight.dequantize(), floats)), local(floats)):
        part.store(local(floats))  # they are another rank's
    return nn.Parameter(sharded_like(floats, part, whole_shape=True), requires_grad=False)


def quantize_for(parameter: Any, weight: Any, layout: Layout, own: Parts) -> Parts:
    """The raw form that floats would have in the place of this parameter, whose parts are `own`."""
    if is_sharded(parameter) and type(local(parameter)) is TransparentWeight:  # each rank has blocks of its own
        shard = (
            weight.redistribute(placements=parameter.placements) if is_sharded(weight) else shard_of(weight, parameter)
        )
        data, scale = layout.quantize(local(shard))
        return sharded_like(parameter, data), sharded_like(parameter, scale)
    whole = weight.full_tensor() if is_sharded(weight) else weight
    data, scale = cast_again(whole if parameter.is_meta else whole.to(parameter.device), layout, own[1])
    return shard_of(data, parameter) if is_sharded(parameter) else data, scale
