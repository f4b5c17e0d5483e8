"""What is fixed when a GEMM is compiled. The token count is not."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from .._base.blocks import BLOCK, FP8, ceil_div
from .._base.call import LinearCall
from .._base.contract import Op
from .._base.recipe import DEFAULT, Recipe, has_plain_blocks, scales_along, weight_scale_rows
from ..epilogues import bias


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
    recipe: Recipe = DEFAULT
    gradient: str = ""  # see `Training`
    bias_dtype: torch.dtype | None = None  # of the bias gradient that a weight gradient also makes
    fixed_rows: int = 0  # a weight gradient's. Its K is the token count, so it is compiled with a `k` of 0

    @classmethod
    def of(cls, call: LinearCall) -> "Problem":
        ops = tuple(
            TypedOp(op, tuple(operand.dtype if isinstance(operand, torch.Tensor) else None for operand in operands))
            for op, operands in call.chain.steps()
        )
        n, k = call.weight.shape[-2:]
        dense = cls(n, k, call.x.dtype, call.weight.dtype, call.out_dtype, ops, call.accumulate_into is not None)
        dense = replace(dense, recipe=call.recipe, gradient=call.training.gradient)
        if dense.is_weight_gradient:
            return replace(dense, bias_dtype=call.training.bias_dtype, fixed_rows=call.rows)
        if call.groups is None:
            return dense
        gathered = call.groups.sources is not None
        return replace(dense, experts=len(call.weight), masked=call.groups.masked, gathered=gathered)

    def with_tokens(self, count: int) -> tuple["Problem", int]:
        """The problem, and its rows."""
        return (replace(self, k=count), self.fixed_rows) if self.is_weight_gradient else (self, count)

    @cached_property
    def as_compiled(self) -> "Problem":
        return replace(self, k=0) if self.is_weight_gradient else self

    @cached_property
    def may_keep_columns(self) -> bool:
        """Whether it does is decided at launch, so training and inference share kernels, and bits."""
        if self.gradient or self.experts or not has_plain_blocks(self.recipe):
            return self.transposes_weight
        floats = FP8 not in (self.x_dtype, self.weight_dtype, self.out_dtype)
        return floats and not self.accumulates and [op for op, _ in self.ops] in ([], [bias])

    @property
    def is_weight_gradient(self) -> bool:
        return self.gradient == "weight"

    @property
    def transposes_tokens(self) -> bool:
        return self.is_weight_gradient and self.x_dtype != FP8

    @property
    def transposes_weight(self) -> bool:
        return self.gradient == "input"

    @cached_property
    def k_sums(self) -> int:
        """The products that the tensor cores add up by themselves."""
        return ceil_div(self.k, self.recipe.block_k)

    @cached_property
    def k_blocks(self) -> int:
        return self.k_sums * self.recipe.block_k // BLOCK

    @cached_property
    def k_scales(self) -> int:
        return scales_along(self.recipe, self.k)

    @cached_property
    def weight_scale_rows(self) -> int:
        return 1 if self.is_weight_gradient else weight_scale_rows(self.recipe)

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
        return any(op.term for op, _ in self.ops) or self.bias_dtype is not None

    @cached_property
    def out_width(self) -> int:
        return self.n // (1 + self.gated)
