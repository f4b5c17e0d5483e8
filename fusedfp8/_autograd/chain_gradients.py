"""Autograd on the ops' PyTorch meaning: for their operands, and wherever a GEMM cannot run the derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops.chain import Chain
from .._reference.linear import apply_steps


def dtype_between_ops(x: Tensor) -> torch.dtype:
    """FP16 has too little range for what lies between the ops."""
    return torch.float32 if x.dtype in (torch.float16, torch.float32) else torch.bfloat16


def apply_chain(chain: Chain, x: Tensor) -> Tensor:
    """In FP32, with its row factor applied."""
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        values, factor = apply_steps(chain.steps(), x.float())
    return values if factor is None else values * factor


def differentiate(
    function: Callable[..., Tensor], inputs: Sequence[Any], needs: Sequence[bool], dy: Tensor
) -> list[Tensor | None]:
    """A gradient, or None, for each of the function's inputs. PyTorch's sums have a fixed order."""
    leaves: list[Any] = [
        each if each is None else each.detach().requires_grad_(need) for each, need in zip(inputs, needs)
    ]
    wanted = [leaf for leaf, need in zip(leaves, needs) if need]
    if not wanted:
        return [None] * len(needs)
    with torch.enable_grad():
        y = function(*leaves)
    if not y.requires_grad:
        return [None] * len(needs)
    with torch.autocast("cuda" if y.is_cuda else "cpu", enabled=False):
        found = iter(torch.autograd.grad(y, wanted, dy.reshape(y.shape).to(y.dtype), allow_unused=True))
    return [next(found) if need else None for need in needs]
