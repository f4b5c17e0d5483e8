"""What is fixed when a GEMM is compiled. The token count is not."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from .._base.blocks import BLOCK, FP8, ceil_div
from .._base.call import LinearCall
from .._base.contract import Op


class TypedOp(NamedTuple):
    op: Op
    dtypes: tuple[torch.dtype | None, ...]  # of its operands; None for a number


@dataclass(frozen=True)
class Problem:
    n: int
    k: int
    x_dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype = FP8
    out_dtype: torch.dtype = torch.bfloat16
    ops: tuple[TypedOp, ...] = ()  # prologues first
    accumulates: bool = False
    experts: int = 0  # none for a dense GEMM
    masked: bool = False
    gathered: bool = False

    @classmethod
    def of(cls, call: LinearCall) -> "Problem":
        ops = tuple(
            TypedOp(op, tuple(operand.dtype if isinstance(operand, torch.Tensor) else None for operand in operands))
            for op, operands in call.chain.steps()
        )
        n, k = call.weight.shape[-2:]
        dense = cls(n, k, call.x.dtype, call.weight.dtype, call.out_dtype, ops, call.accumulate_into is not None)
        if call.groups is None:
            return dense
        gathered = call.groups.sources is not None
        return replace(dense, experts=len(call.weight), masked=call.groups.masked, gathered=gathered)

    @cached_property
    def k_blocks(self) -> int:
        return ceil_div(self.k, BLOCK)

    @cached_property
    def gated(self) -> bool:
        return any(op.gated and op.stage == "epilogue" for op, _ in self.ops)

    @cached_property
    def has_prologue(self) -> bool:
        return any(op.stage == "prologue" for op, _ in self.ops)

    @cached_property
    def gated_input(self) -> bool:
        return any(op.gated and op.stage == "prologue" for op, _ in self.ops)

    @cached_property
    def sums_rows(self) -> bool:
        return any(op.term for op, _ in self.ops)

    @cached_property
    def out_width(self) -> int:
        return self.n // (1 + self.gated)
