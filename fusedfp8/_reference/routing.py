"""The two ends of an expert layer."""

import torch

from .._calls.moe_call import Routing


def sort_by_expert(ids: torch.Tensor, experts: int) -> Routing:
    real = (ids >= 0) & (ids < experts)
    keys, order = ids.where(real, experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts, device=ids.device), right=True)
    positions = order.argsort().view(ids.shape).where(real, -1)
    return Routing(offsets.int(), (order // ids.shape[-1]).int(), positions.int())


def run_ends(offsets: torch.Tensor, rows: int) -> torch.Tensor:
    """Offsets as the kernels clamp them: in order, and inside the matrix."""
    return offsets.long().clamp(0, rows).cummax(0).values


def combine(rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    total = rows.new_zeros((*positions.shape[:-1], rows.shape[-1]), dtype=torch.float32)
    for position, weight in zip(positions.unbind(-1), weights.unbind(-1)):
        total += (weight.float()[..., None] * rows[position]).where(position[..., None] >= 0, 0)
    return total.to(rows.dtype)
