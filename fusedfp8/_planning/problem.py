"""What is fixed when a GEMM is compiled. The token count is not."""

import enum
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from .._calls.call import Gradient, LinearCall
from .._formats.blocks import BLOCK, FP8, ceil_div
from .._formats.operand_format import Format
from .._formats.recipe import DEFAULT, Recipe, has_plain_blocks, scales_along, weight_scale_rows
from .._ops.chain import Chain
from .._ops.contract import Kind, Op
from ..epilogues import bias


class TypedOp(NamedTuple):
    op: Op
    dtypes: tuple[torch.dtype | None, ...]  # of its operands; None for a number


def typed_ops(chain: Chain) -> tuple[TypedOp, ...]:
    return tuple(
        TypedOp(op, tuple(operand.dtype if isinstance(operand, torch.Tensor) else None for operand in operands))
        for op, operands in chain.steps()
    )


class Grouping(enum.Enum):
    """Which dimension is cut into groups whose sizes are known only at run time. `Grouping` in `traits.cuh`."""

    NONE = enum.auto()
    M = enum.auto()  # each expert has a run of rows
    K = enum.auto()  # a weight gradient sums over a run of tokens, or each expert's over its own


@dataclass(frozen=True)
class Problem:
    n: int  # of all weights together
    k: int
    x_dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype = FP8  # read it as `weight_format`
    out_dtype: torch.dtype = torch.bfloat16
    ops: tuple[TypedOp, ...] = ()  # prologues first
    accumulates: bool = False
    experts: int = 0  # none for a dense GEMM
    masked: bool = False
    gathered: bool = False
    recipe: Recipe = DEFAULT
    x_transposed: bool = False  # it is stored as K x M
    weight_transposed: bool = False  # it is stored as K x N
    fixed_m: int = 0  # if the tokens lie along K. Such a problem is compiled with a `k` of 0
    bias_gradient_dtype: torch.dtype | None = None  # if the sums of x's rows are an output too
    joint_heights: tuple[int, ...] = ()  # of several weights
    joint_biases: tuple[torch.dtype | None, ...] = ()  # their biases' dtypes
    keeps_sums: bool = False  # it also stores them, as they are before the epilogue
    copies_transposed: bool = False  # x is cast along its tokens too
    shares_tokens: bool = False  # its first GEMM for a few tokens: every chosen expert multiplies them all
    combines: bool = False  # and its second, which ends with each token's weighted sum

    @classmethod
    def of(cls, call: LinearCall) -> "Problem":
        problem = cls._of_product(call)
        if call.training.copies_transposed:
            problem = replace(problem, copies_transposed=True)
        return replace(problem, keeps_sums=True) if call.training.keeps_sums else problem

    @classmethod
    def _of_product(cls, call: LinearCall) -> "Problem":
        heights, k = tuple(call.heights), call.k
        dtypes = call.x.dtype, call.weight.dtype, call.out_dtype
        dense = cls(sum(heights), k, *dtypes, typed_ops(call.chain), call.accumulates, recipe=call.recipe)
        if call.training.gradient == Gradient.INPUT:
            # Its prologue is cast both ways even with no copy to make, so that the bits do not depend on one.
            as_if_copied = call.casts_both_ways and not call.transposes_weights
            dense = replace(dense, weight_transposed=call.transposes_weights, copies_transposed=as_if_copied)
        if call.training.gradient == Gradient.WEIGHT:
            bias_dtype, x_transposed = call.training.bias_dtype, call.x_scale is None
            return replace(dense, x_transposed=x_transposed, fixed_m=call.rows, bias_gradient_dtype=bias_dtype)
        if call.groups:
            gathered = call.groups.sources is not None
            return replace(dense, experts=len(call.weight), masked=call.groups.masked, gathered=gathered)
        if len(heights) > 1:
            biases = tuple(None if weight.bias is None else weight.bias.dtype for weight in call.weights)
            return replace(dense, joint_heights=heights, joint_biases=biases)
        return dense

    @cached_property
    def grouping(self) -> Grouping:
        if self.fixed_m:
            return Grouping.K
        return Grouping.M if self.experts else Grouping.NONE

    def with_tokens(self, count: int) -> tuple["Problem", int]:
        """The problem, and its M."""
        return (replace(self, k=count), self.fixed_m) if self.grouping is Grouping.K else (self, count)

    @cached_property
    def as_compiled(self) -> "Problem":
        return replace(self, k=0) if self.grouping is Grouping.K else self

    @cached_property
    def may_copy_transposed(self) -> bool:
        """Whether it does is decided at launch, so a plain layer's training can use its inference kernels."""
        if self.copies_transposed:
            return True
        if self.weight_transposed:
            return not self.experts
        if self.grouping is not Grouping.NONE or self.joint_heights or not has_plain_blocks(self.recipe):
            return False
        floats = FP8 not in (self.x_dtype, self.out_dtype) and not self.weight_format.is_cast
        return floats and not self.accumulates and [op for op, _ in self.ops] in ([], [bias])

    @cached_property
    def casts_both_ways(self) -> bool:
        return self.has_prologue and self.may_copy_transposed

    @cached_property
    def prologue_width(self) -> int:
        return self.k // 2 if any(op.second for op, _ in self.ops) else self.k

    @cached_property
    def weight_scales_by_tma(self) -> bool:
        """A transposed copy has a scale for each row and block, and they lie as the tokens' do."""
        return self.grouping is Grouping.K

    @cached_property
    def heights(self) -> tuple[int, ...]:
        """Of each weight; for a stack, of one expert's."""
        return self.joint_heights or (self.n,)

    @cached_property
    def product_widths(self) -> tuple[int, ...]:
        return (self.out_width,) if self.gated else self.heights

    @cached_property
    def operand_count(self) -> int:
        """The ops' operands are followed by the joint weights' biases."""
        return sum(len(dtypes) for _, dtypes in self.ops) + len(self.joint_biases)

    def _narrow_matrices(self, stage: str) -> list[int]:
        """The indices of a stage's operands that have 16 bits for each element."""
        operands = [(op, *each) for op, dtypes in self.ops for each in zip(op.parameters, dtypes)]
        return [
            index
            for index, (op, parameter, dtype) in enumerate(operands)
            if op.stage == stage and parameter.kind is Kind.PerElement and dtype and dtype.itemsize == 2
        ]

    @cached_property
    def stageable_operand(self) -> int | None:
        """The first epilogue operand that lies as the output does."""
        if self.gated or self.out_dtype.itemsize != 2:
            return None
        return next(iter(self._narrow_matrices("epilogue")), None)

    @cached_property
    def held_operands(self) -> list[int]:
        """Those of a prologue that a cast both ways has the registers to load ahead."""
        return self._narrow_matrices("prologue")[:2] if self.casts_both_ways and not self.gated_input else []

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
    def weight_format(self) -> Format:
        return Format(self.weight_dtype, 1 if self.weight_scales_by_tma else weight_scale_rows(self.recipe))

    @cached_property
    def gated(self) -> bool:
        return any(op.gated and op.stage == "epilogue" for op, _ in self.ops)

    @cached_property
    def interleaved(self) -> bool:
        return any(op.interleaved for op, _ in self.ops)

    @cached_property
    def has_prologue(self) -> bool:
        return any(op.stage == "prologue" for op, _ in self.ops)

    @cached_property
    def gated_input(self) -> bool:
        return any(op.gated and op.stage == "prologue" for op, _ in self.ops)

    @cached_property
    def sums_rows(self) -> bool:
        return any(op.term for op, _ in self.ops) or self.bias_gradient_dtype is not None

    @cached_property
    def out_width(self) -> int:
        return self.n // 2 if self.gated else self.n

    @cached_property
    def token_scale_blocks(self) -> int:
        """For each token. The scales are followed by a sum over each block of K, if any is wanted."""
        return self.k_scales + self.k_blocks if self.sums_rows else self.k_scales
