"""The backward pass of a GEMM on rows that are sorted by expert."""

from typing import Any

import torch
from torch import Tensor

from .._base.call import Gradient, Groups, LinearCall, Training, Weight
from .._base.chain import Chain
from .._base.contract import Kind
from .._base.recipe import Recipe, key_of
from .._reference.routing import run_ends
from . import expert_ops, library
from .gradients import save, saved
from .other_recipes import in_plain_blocks
from .refusal import refuse_second_derivatives


def input_gradient(
    dy: Tensor, dy_scale: Tensor | None, weight: Weight, groups: Groups, dtype: torch.dtype, recipe: Recipe
) -> Tensor:
    (weight,), recipe, chain = in_plain_blocks([weight], recipe)
    transposed = Weight(weight.data.mT, None if weight.scale is None else weight.scale.mT)
    call = LinearCall(dy, dy_scale, [transposed], chain, dtype, recipe, groups=groups)
    return library.linear(call._replace(training=Training(Gradient.INPUT))).products[0]


def gradient_of_columns(rows: Tensor, offsets: Tensor, ndim: int) -> Tensor:
    """For an operand that has a row for each expert, or one for them all. Rows of no expert add nothing."""
    sums: Tensor = expert_ops.sum_by_expert(rows, offsets)
    return sums if ndim == 2 else sums.sum(0)


class GroupedProduct(torch.autograd.Function):
    """As `Product`, but it saves x as it is: a transposed copy would be padded for every expert."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: tuple[LinearCall, bool]) -> Tensor:
        call, multiplies = how
        wants_x, wants_weight, _, _ = ctx.needs_input_grad
        assert call.groups is not None
        of_weight = (call.weight, call.weight_scale) if wants_x else (None, None)
        save(ctx, call.groups.bounds, call.x if wants_weight else None, *of_weight)
        ctx.layer = call.recipe, x.dtype, weight.dtype, None if bias is None else (bias.ndim, bias.dtype)
        if multiplies:
            return library.linear(call).products[0]
        return x.new_empty((), dtype=call.out_dtype).expand(x.shape[0], weight.shape[1])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        offsets, x, weight, weight_scale = saved(ctx)
        recipe, x_dtype, weight_dtype, bias = ctx.layer
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        dx = d_weight = d_bias = None
        if wants_x:
            dx = input_gradient(dy, None, Weight(weight, weight_scale), Groups(offsets), x_dtype, recipe)
        if wants_weight:
            d_weight = expert_ops.weight_gradient(dy, None, x, None, offsets, weight_dtype, key_of(recipe))
        if wants_bias:
            d_bias = gradient_of_columns(dy, offsets, bias[0]).to(bias[1])
        return dx, d_weight, d_bias, None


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
