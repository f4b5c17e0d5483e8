"""Lets FSDP2 shard a transparent weight's FP8.

FSDP2 makes a shard's memory with `weight.new_zeros`, which must give floats to anyone else. A hook beside
`fsdp_pre_all_gather`, by which a tensor makes its own shard, would replace this patch.
"""

import functools
from typing import Any

import torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from .._frozen.forms import local
from .._frozen.shards import WeightShard, Whole
from .._frozen.transparent import TransparentWeight, wrap

STOCK_INIT = FSDPParam._init_sharded_param


@functools.wraps(STOCK_INIT)
def _init_sharded_param(self: Any, param: Any, *arguments: Any, **options: Any) -> Any:
    weight = local(param)
    if not (isinstance(weight, TransparentWeight) and weight.fp8_layout.is_plain):
        return STOCK_INIT(self, param, *arguments, **options)
    vars(weight)["new_zeros"] = functools.partial(_empty_shard, weight)
    try:
        return STOCK_INIT(self, param, *arguments, **options)
    finally:
        del vars(weight)["new_zeros"]


def _empty_shard(weight: TransparentWeight, size: torch.Size) -> torch.Tensor:
    if size[1:] != weight.shape[1:]:  # not sharded by rows, so it is sharded as floats
        return torch.Tensor.new_zeros(weight, size)
    whole = Whole(weight.parts()[1], weight.fp8_layout, weight.shape, wrap)
    return WeightShard(weight.fp8_data.new_zeros(size), whole, weight.dtype)


FSDPParam._init_sharded_param = _init_sharded_param  # type: ignore[method-assign]
