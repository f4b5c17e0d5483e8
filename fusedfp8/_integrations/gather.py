"""`gather_in_fp8`: under FSDP2, each rank casts its shard of a weight, and sends the FP8."""

import functools
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from .._autograd.cast_weights import GatheredWeight
from .._formats.blocks import FP8
from .._formats.recipe import key_of, weight_scale_rows
from .._frozen.forms import is_sharded, local
from .._functional.dense import quantize_weight
from .._modules.freezable import Freezable
from .._modules.linear import FusedFP8Linear
from .._modules.mlp import FusedFP8MLP


def gather_in_fp8(model: nn.Module, skip: Collection[str] = ()) -> list[str]:
    """Make FSDP2 gather the float weights of `FusedFP8Linear` and `FusedFP8MLP` in FP8, and return their names.

    No result changes by a bit. So weights whose shards are not whole blocks of rows, and those that are tied or
    tensor-parallel, are still gathered as floats.

    Args:
        model: the root, after `fully_shard` and before its first forward pass.
        skip: the names of layers whose weights other code reads, which must stay floats.
    """
    from torch.distributed.fsdp import FSDPModule  # which takes a while to import

    if not (isinstance(model, FSDPModule) and isinstance(model, nn.Module)):
        raise TypeError("model must have been through fully_shard")
    if model._get_fsdp_state()._is_root is not None:
        raise RuntimeError("gather_in_fp8 must come before the model's first forward pass")
    modules = dict(model.named_modules())
    if isinstance(skip, str) or not set(skip) <= modules.keys():
        raise ValueError(f"skip must list names of the model's modules, not {skip!r}")
    uses = Counter(id(each) for module in modules.values() for each in module._parameters.values())
    weights = {
        f"{prefix}.{name}".lstrip("."): (module, name)
        for prefix, module in modules.items()
        if isinstance(module, (FusedFP8Linear, FusedFP8MLP)) and not module.frozen and prefix not in skip
        for name in module._weight_names
        if _has_whole_blocks(module, name) and uses[id(module._parameters[name])] == 1
    }
    _extend_shards(weights)
    # Loading and `to_empty` replace the shards.
    model.register_forward_pre_hook(functools.partial(_extend_shards, weights), prepend=True)
    return list(weights)


def _has_whole_blocks(module: Freezable, name: str) -> bool:
    weight: Any = module._parameters.get(name)
    if not is_sharded(weight):
        return False
    *replicated, sharded = weight.placements
    if not (all(each.is_replicate() for each in replicated) and sharded.is_shard(0)):
        return False
    ranks = weight.device_mesh.size(len(replicated))
    return bool(ranks == 1 or len(weight) % (ranks * weight_scale_rows(module.recipe)) == 0)


@_disable_dynamo
def _extend_shards(weights: dict[str, tuple[Any, str]], *_: Any) -> None:
    """FSDP2 looks for these two on a shard. So it stays a plain tensor, for optimizers and state dicts."""
    for path, (module, name) in weights.items():
        weight = module._parameters[name]
        if is_sharded(weight) and not hasattr(shard := local(weight), "fsdp_pre_all_gather"):
            if shard.device.type not in (weight.device_mesh.device_type, "meta"):
                raise ValueError(f"{path} is offloaded to the CPU, which gather_in_fp8 does not support")
            shard.fsdp_post_all_gather = _wrap_gathered
            shard.fsdp_pre_all_gather = functools.partial(_cast_shard, name)


def _cast_shard(
    name: str, mesh: Any, shape: torch.Size, strides: Any, module: Freezable, policy: Any
) -> tuple[tuple[Tensor, Tensor], tuple[str, Tensor]]:
    shard = local(module._parameters[name])
    # The floats that FSDP2 would have sent.
    cast = quantize_weight(shard.to(policy.param_dtype or shard.dtype), module.recipe)
    scale = cast.scale.contiguous()
    return (cast.data.contiguous().view(torch.uint8), scale), (key_of(module.recipe), scale)


def _wrap_gathered(
    gathered: tuple[Tensor, ...], kept: tuple[str, Tensor], dtype: torch.dtype, *, out: GatheredWeight | None = None
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    """After the first time, FSDP2 gathers into the same memory, which `out` wraps."""
    recipe_key, own_scale = kept
    lacks_scale = len(gathered) == 1  # on a single rank, FSDP2 passes on only the first tensor
    if out is None:
        return GatheredWeight(gathered[0].view(FP8), own_scale if lacks_scale else gathered[1], recipe_key, dtype), ()
    if lacks_scale:
        out.fp8_scale.data.copy_(own_scale)
    return None
