"""A transparent weight under FSDP2, which shards and gathers its FP8 values. The scales stay whole on every rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._formats.blocks import FP8
from .layout import Layout
from .no_memory import WithoutMemory, wrapper

aten = torch.ops.aten
# What FSDP does to a shard. None of it looks at the values.
REARRANGEMENTS = (aten.detach, aten.alias, aten.view, aten.slice, aten.new_zeros, aten._pin_memory)


@dataclass
class Whole:
    """The weight that a shard, and every view of it, is a part of."""

    scale: Tensor
    layout: Layout
    shape: torch.Size
    wrap: Callable[..., Tensor]  # makes a transparent weight
    first_row: int = 0  # the shard's


class WeightShard(WithoutMemory):
    """Some rows. It reports a float dtype, so that a mixed-precision policy has nothing to convert."""

    fp8_data: Tensor
    whole: Whole
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, data: Tensor, whole: Whole, dtype: torch.dtype) -> Any:
        return wrapper(cls, data.shape, data.stride(), None, dtype, data.device)

    def __init__(self, data: Tensor, whole: Whole, dtype: torch.dtype) -> None:
        self.fp8_data, self.whole = data, whole

    def like(self, data: Tensor, scale: Tensor, dtype: torch.dtype) -> "WeightShard":
        return WeightShard(data, replace(self.whole, scale=scale), dtype)

    @property
    def fp8_scale(self) -> Tensor:
        return self.whole.scale

    @fp8_scale.setter
    def fp8_scale(self, scale: Tensor) -> None:
        self.whole.scale = scale

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightShard(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def dequantize(self) -> Tensor:
        whole = self.whole
        if self.shape[1:] != whole.shape[1:]:
            raise RuntimeError("a frozen weight's shard can be read only in whole rows")
        first = whole.first_row + int(self.fp8_data.storage_offset()) // math.prod(whole.shape[1:])
        values = self.fp8_data.new_zeros(whole.shape)
        values[first : first + len(self)] = self.fp8_data
        return whole.layout.dequantize(values, whole.scale.to(self.device), self.dtype)[first : first + len(self)]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, shard = kwargs or {}, args[0]
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        is_a_move = func is aten._to_copy.default and kwargs.get("dtype") in (None, shard.dtype)
        if func.overloadpacket in REARRANGEMENTS or is_a_move:
            options = {key: value for key, value in kwargs.items() if key != "dtype"}
            data = func(shard.fp8_data, *args[1:], **options)
            with torch.inference_mode(shard.is_inference()):
                return WeightShard(data, shard.whole, shard.dtype)
        if func is aten.copy_.default and _have_one_scale(*args[:2]):
            return shard._take_rows(args[1])
        if func._schema.is_mutable and isinstance(shard, WeightShard):
            raise RuntimeError("a frozen weight that FSDP has sharded cannot be changed: use load_state_dict")
        args, kwargs = tree_map_only(WeightShard, WeightShard.dequantize, (args, kwargs))
        return func(*args, **kwargs)

    def _take_rows(self, source: Any) -> "WeightShard":
        if isinstance(source, WeightShard):
            self.fp8_data.copy_(source.fp8_data)
        else:  # a chunk of the transparent weight
            self.whole.first_row = first = source.storage_offset() // math.prod(self.shape[1:])
            self.fp8_data.copy_(source.fp8_data[first : first + len(self)])
        return self

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, strides: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], None]:
        rows, missing = self.fp8_data.view(torch.uint8), math.ceil(shape[0] / mesh.size()) - len(self)
        return (torch.cat([rows, rows.new_zeros(missing, *shape[1:])]) if missing else rows,), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        """After the first time, FSDP gathers into the same memory, which `out` wraps."""
        whole = self.whole
        scale = whole.scale.to(gathered[0].device)
        if out is not None:
            getattr(out, "_local_tensor", out).fp8_scale = scale
            return None
        data = gathered[0].view(FP8)[: whole.shape[0]]
        return whole.wrap(data, scale, whole.layout, dtype, writable=False), ()


def _have_one_scale(target: Tensor, source: Tensor) -> bool:
    scale = getattr(source, "fp8_scale", None)
    if not isinstance(target, WeightShard) or scale is None:
        return False
    return scale.untyped_storage() is target.fp8_scale.untyped_storage()
