"""Ops' gradients on rows that are sorted by expert."""

from typing import Any

import torch
from torch import Tensor

from .._ops.chain import Chain
from .._ops.contract import Kind
from .._reference.routing import run_ends
from .._torch_ops import expert_ops


def gradient_of_columns(rows: Tensor, offsets: Tensor, ndim: int) -> Tensor:
    """For an operand that has a row for each expert, or one for them all. Rows of no expert add nothing."""
    sums: Tensor = expert_ops.sum_by_expert(rows, offsets)
    return sums if ndim == 2 else sums.sum(0)


class SortedRows:
    """Lets ops' PyTorch meaning run on all experts' rows at once, and keeps rows of no expert out of any gradient."""

    def __init__(self, offsets: Tensor, rows: int) -> None:
        self.ends = run_ends(offsets, rows)
        self.indices = torch.arange(rows, device=offsets.device)
        self.are_real = (self.indices < self.ends[-1])[:, None]

    def masked(self, values: Tensor) -> Tensor:
        return values.where(self.are_real, 0)

    def chain(self, chain: Chain) -> Chain:
        def for_rows(kind: Kind, operand: Tensor) -> Tensor:
            if kind is Kind.PerColumn:
                experts = torch.searchsorted(self.ends[:-1], self.indices, right=True)
                return _OfEachRow.apply(operand.float(), experts, self.ends)  # type: ignore[no-any-return]
            if kind is Kind.Scalar:
                return operand
            return self.masked(operand if operand.ndim == 2 else operand[:, None])

        return chain.with_tensors(for_rows)


class _OfEachRow(torch.autograd.Function):
    """A `PerColumn` operand, with a row for each sorted row. Indexing's own gradient may add in any order."""

    @staticmethod
    def forward(ctx: Any, operand: Tensor, experts: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(offsets)
        ctx.ndim = operand.ndim
        return operand[experts] if operand.ndim == 2 else operand.expand(experts.shape[0], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient_of_columns(gradient, *ctx.saved_tensors, ctx.ndim), None, None  # type: ignore[call-arg]
