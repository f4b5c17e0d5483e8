"""`linear` on DTensors: each rank runs its own shards through the kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._formats.recipe import Recipe, has_whole_rows, weight_scale_rows

LocalLinear = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]
Layout = tuple[Placement, Placement, Placement]  # of x, of the weight, and of the output


def _layout(x: Placement, weight: Placement, last: int) -> Layout:
    """On one dimension of the mesh. A sharded weight stays where it is."""
    if weight == Shard(0):
        return Replicate(), weight, Shard(last)
    if weight == Shard(1):
        return Shard(last), weight, Partial()
    return (x, Replicate(), x) if type(x) is Shard and x.dim < last else (Replicate(), Replicate(), Replicate())


def _local(tensor: DTensor, placements: list[Placement], out: list[Placement]) -> Tensor:
    """Where ranks use one copy for different parts of the work, each has a part of its gradient."""
    gradient = [Partial() if own.is_replicate() and not of.is_replicate() else own for own, of in zip(placements, out)]
    return tensor.redistribute(placements=placements).to_local(grad_placements=gradient)


def local_scale(scale: Tensor, weight: DTensor, placements: list[Placement], recipe: Recipe) -> Tensor:
    """Tensor parallelism shards parameters and leaves buffers whole."""
    mesh = weight.device_mesh
    for dim, block in enumerate((weight_scale_rows(recipe), 1 if has_whole_rows(recipe) else recipe.block_k)):
        ranks = 1
        for index, placement in enumerate(placements):
            ranks *= mesh.size(index) if placement == Shard(dim) else 1
        if ranks > 1 and weight.shape[dim] % (ranks * block):
            raise ValueError(
                f"weight is FP8, so its shards must be whole blocks: {list(weight.shape)} over {ranks} ranks"
            )
    whole = scale if isinstance(scale, DTensor) else DTensor.from_local(scale, mesh, [Replicate()] * mesh.ndim)
    wanted = [Replicate() if has_whole_rows(recipe) and each == Shard(1) else each for each in placements]
    return whole.redistribute(placements=wanted).to_local()


def linear(
    run: LocalLinear, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, recipe: Recipe
) -> Tensor:
    if not (isinstance(x, DTensor) and isinstance(weight, DTensor) and isinstance(bias, (DTensor, type(None)))):
        raise TypeError("x, weight and bias must all be DTensors if one of them is")
    if x.device_mesh != weight.device_mesh:
        raise ValueError(f"weight must be on x's mesh, {x.device_mesh}, not on {weight.device_mesh}")
    if x.ndim < 1 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"x must be [..., K] and weight [N, K], not {list(x.shape)} and {list(weight.shape)}")
    layouts = [_layout(*each, x.ndim - 1) for each in zip(x.placements, weight.placements)]
    of_x, of_weight, of_out = ([layout[index] for layout in layouts] for index in range(3))

    # Added by each rank, a bias would be counted once for each part of a sum.
    summed, local_bias = any(each.is_partial() for each in of_out), None
    if bias is not None and not summed:
        local_bias = _local(bias, of_weight, of_out)
    own_scale = None if scale is None else local_scale(scale, weight, of_weight, recipe)
    local = run(_local(x, of_x, of_out), _local(weight, of_weight, of_out), own_scale, local_bias)

    shape = torch.Size((*x.shape[:-1], weight.shape[0]))
    stride = torch.empty(shape, device="meta").stride()
    out = DTensor.from_local(local, x.device_mesh, of_out, shape=shape, stride=stride)
    return out + bias.to(out.dtype) if bias is not None and summed else out
