"""The backward pass of any `LinearCall`: two GEMMs, however many weights it has.

    dy --[epilogue's derivative]--> d_sums --[@ weights]--> --[prologue's derivative]--> dx
                                      '--transposed--[@ x]--> the weights' and the biases' gradients

Where they can, the derivatives are the input gradient's own prologue and epilogue. Otherwise they run in PyTorch, as
they always do on experts' sorted rows.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._calls.call import LinearCall, Weight
from .._formats.blocks import BLOCK, FP8, round_up
from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import has_whole_rows, key_of
from .._ops.chain import BIAS_ALONE, NO_OPS, Chain, Step, chain_of_steps, is_gated
from .._ops.derivatives import derivative_of
from .._reference.linear import apply_steps
from .._torch_ops import expert_ops, library
from ..epilogues import bias, residual, row_scale
from .chain_gradients import apply_chain, differentiate, dtype_between_ops
from .gradients import NO_BUFFER, Buffer, Transposed, input_gradient, weight_gradient
from .other_recipes import decoded
from .sorted_rows import SortedRows, gradient_of_columns

ROW_FACTOR = row_scale.as_prologue()
RESIDUAL = f" {residual.key}:t"
Gradients = list[Tensor | None]


class Needs(NamedTuple):
    """Which of a call's tensors need a gradient."""

    x: bool
    weights: list[bool]
    biases: list[bool]
    prologue: list[bool]
    epilogue: list[bool]

    @classmethod
    def of(cls, call: LinearCall, flags: list[bool]) -> "Needs":
        """`flags` are in the order of `differentiable_inputs`."""
        biases = 1 + len(call.weights)
        prologue = biases + len(call.weights)
        epilogue = prologue + call.chain.prologue_tensors
        return cls(flags[0], flags[1:biases], flags[biases:prologue], flags[prologue:epilogue], flags[epilogue:])

    @property
    def input_gradient(self) -> bool:
        return self.x or any(self.prologue)

    @property
    def anything(self) -> bool:
        return self.x or any([*self.weights, *self.biases, *self.prologue, *self.epilogue])


def reads_sums(call: LinearCall, needs: Needs) -> bool:
    if call.is_plain:
        return False
    steps = call.chain.steps("epilogue")
    derivative = derivative_of(steps)
    owners = [op for op, operands in steps for operand in operands if isinstance(operand, Tensor)]
    trains_an_op = any(need and op not in (bias, residual) for op, need in zip(owners, needs.epilogue))
    return derivative is None or derivative.reads_input or trains_an_op


def read_operands(call: LinearCall) -> int:
    """How many of the chain's first tensors the backward pass reads."""
    if call.is_plain:
        return 0
    return call.chain.tensor_count if call.groups else _without_last_residuals(call.chain).tensor_count


def _without_last_residuals(chain: Chain) -> Chain:
    while chain.text.endswith(RESIDUAL):
        chain = Chain(chain.text.removesuffix(RESIDUAL), chain.tensors[:-1], chain.numbers)
    return chain


def _as_matrix(rows: Tensor) -> Tensor:
    return rows if rows.ndim == 2 else rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)


def _apart(stack: Tensor, spans: list[int], heights: list[int]) -> list[Tensor]:
    return [stack] if len(spans) == 1 else [each[:height] for each, height in zip(stack.split(spans), heights)]


def _padded(values: Tensor, dim: int) -> Tensor:
    """With zeros, to whole blocks."""
    shape = list(values.shape)
    shape[dim] = -shape[dim] % BLOCK
    return torch.cat([values, values.new_zeros(shape)], dim) if shape[dim] else values


class Backward:
    """Several weights count as one: their rows are stacked, and their sums and biases lie side by side.

    The call has an `Unread` in the place of each tensor that no wanted gradient depends on.
    """

    def __init__(
        self,
        call: LinearCall,
        needs: Needs,
        sums: Tensor | None = None,
        x_copy: Transposed | None = None,
        into: Buffer = NO_BUFFER,
        weight_dtype: torch.dtype = torch.float32,  # of their gradient
    ) -> None:
        self.call, self.needs, self.sums, self.x_copy = call, needs, sums, x_copy
        self.into, self.weight_dtype, self.is_plain = into, weight_dtype, call.is_plain and call.x.dtype != FP8
        self.prologue, self.epilogue = call.chain.only("prologue"), call.chain.only("epilogue")

    def run(self, dys: Sequence[Tensor | None]) -> Gradients:
        """For the call's `differentiable_inputs`."""
        call, needs = self.call, self.needs
        if len(call.weights) > 1 or call.weights[0].bias is not None:
            return self._run_several(dys)
        dy = _as_matrix(cast(Tensor, dys[0]))
        dx, d_prologue, d_weights, d_epilogue = self._run_stacked(
            dy, call.weights, needs.weights[0], self.epilogue, needs.epilogue
        )
        return [self._like_x(dx), d_weights[0] if d_weights else None, None, *d_prologue, *d_epilogue]

    def _like_x(self, dx: Tensor | None) -> Tensor | None:
        return dx if dx is None or len(self.call.x.shape) == 2 else dx.reshape(self.call.x.shape)

    def _run_several(self, dys: Sequence[Tensor | None]) -> Gradients:
        """Their biases join the epilogue as one. A weight whose product has no gradient takes no part."""
        call, needs = self.call, self.needs
        used = [index for index in range(len(call.weights)) if dys[index % len(dys)] is not None]
        weights = [call.weights[index] for index in used]
        if self.sums is not None and len(used) < len(call.weights):
            parts = self.sums.split(call.heights, 1)
            self.sums = _side_by_side([parts[index] for index in used])
        dy = _side_by_side([_as_matrix(each) for each in dys if each is not None])

        chain, chain_needs, heights = self.epilogue, needs.epilogue, [data.shape[-2] for data, _, _ in weights]
        biases = [each for _, _, each in weights if each is not None]
        if biases:
            joined = [
                biases[0].new_zeros(rows) if each is None else each for rows, (_, _, each) in zip(heights, weights)
            ]
            chain = Chain(BIAS_ALONE + chain.text, [_side_by_side(joined), *chain.tensors], chain.numbers)
            chain_needs = [any(needs.biases[index] for index in used), *chain_needs]
        wants_weights = any(needs.weights[index] for index in used)
        dx, d_prologue, d_weights, d_chain = self._run_stacked(dy, weights, wants_weights, chain, chain_needs)

        of_weights: Gradients = [None] * len(call.weights)
        of_biases, d_bias = list(of_weights), d_chain.pop(0) if biases else None
        for place, index in enumerate(used):
            if needs.weights[index] and d_weights:
                of_weights[index] = d_weights[place]
            if needs.biases[index] and d_bias is not None:
                of_biases[index] = d_bias.split(heights)[place]
        return [self._like_x(dx), *of_weights, *of_biases, *d_prologue, *d_chain]

    def _run_stacked(
        self, dy: Tensor, weights: Sequence[Weight], wants_weights: bool, whole: Chain, needs: list[bool]
    ) -> tuple[Tensor | None, Gradients, list[Tensor], Gradients]:
        """The gradients of x, of the prologue's tensors, of the weights, and of the `whole` epilogue's tensors."""
        # In a dense call, a last residual's gradient is dy, and a first bias's comes with the weight's.
        is_dense = self.call.groups is None
        chain = _without_last_residuals(whole) if is_dense else whole
        count = len(chain.tensors)
        d_residuals: Gradients = []
        if chain is not whole:
            residuals = zip(whole.tensors[count:], needs[count:])
            d_residuals = [dy.reshape(each.shape).to(each.dtype) if need else None for each, need in residuals]
        needs, bias_dtype = needs[:count], None
        if is_dense and wants_weights and chain.text.startswith(BIAS_ALONE) and needs[0]:
            needs, bias_dtype = [False, *needs[1:]], chain.tensors[0].dtype

        heights = [data.shape[-2] for data, _, _ in weights]
        dy, derivative, d_chain = self._through_epilogue(dy, chain, needs, heights)
        # No block of the stack may hold two weights' rows.
        spans = [round_up(height, BLOCK) for height in heights[:-1]] + heights[-1:]
        if spans != heights:
            *earlier, last = dy.split(heights, 1)
            dy = torch.cat([*(_padded(each, 1) for each in earlier), last], 1)
        dx, d_prologue, dy_copy = self._to_input(dy, derivative, weights, wants_weights, bias_dtype)

        d_stack, d_bias = self._to_weights(dy, dy_copy, bias_dtype) if wants_weights else (None, None)
        if d_bias is not None:
            d_chain[0] = _side_by_side(_apart(d_bias, spans, heights))
        return dx, d_prologue, [] if d_stack is None else _apart(d_stack, spans, heights), [*d_chain, *d_residuals]

    def _through_epilogue(
        self, dy: Tensor, chain: Chain, needs: list[bool], heights: list[int]
    ) -> tuple[Tensor, list[Step], Gradients]:
        """The sums' gradient, as a tensor and the prologue that finishes it; and the operands' gradients."""
        groups = self.call.groups
        if self.is_plain:
            return dy, [], [self._of_bias(dy, each) if need else None for each, need in zip(chain.tensors, needs)]
        steps = chain.steps()
        derivative = None if groups else derivative_of(steps)
        widths = [dy.shape[1]] if is_gated(steps) else heights[:-1]
        can_fuse = self.needs.input_gradient and all(width % BLOCK == 0 for width in widths)
        if is_gated(steps) and has_whole_rows(self.call.recipe):  # no prologue can follow that derivative
            can_fuse = False
        by_autograd = derivative is None or not (derivative.is_identity or can_fuse)

        sums = self.sums
        if sums is None:  # no gradient depends on them
            sums = dy.new_zeros((), dtype=torch.bfloat16).expand(self.call.rows, sum(heights))
        inputs = [sums.to(dtype_between_ops(self.call.x)) if by_autograd else sums, *chain.tensors]
        d_sums, *d_operands = differentiate(functools.partial(self._apply, chain), inputs, [by_autograd, *needs], dy)
        if derivative is None or by_autograd:
            return torch.zeros_like(sums) if d_sums is None else d_sums, [], d_operands
        return dy, [] if derivative.is_identity else [derivative.as_step("prologue", sums, steps)], d_operands

    def _of_bias(self, dy: Tensor, like: Tensor) -> Tensor:
        if groups := self.call.groups:
            return gradient_of_columns(dy, groups.bounds, len(like.shape)).to(like.dtype)
        return dy.sum(0, dtype=torch.float32).to(like.dtype)

    def _to_input(
        self,
        dy: Tensor,
        before: list[Step],
        weights: Sequence[Weight],
        for_weights: bool,
        bias_dtype: torch.dtype | None,
    ) -> tuple[Tensor | None, Gradients, Transposed | None]:
        """The gradients of x and of the prologue's tensors, and the transposed copy of the sums' gradient."""
        call, needs, steps = self.call, self.needs, self.prologue.steps()
        nothing: Gradients = [None] * len(needs.prologue)
        if not needs.input_gradient:
            return None, nothing, None
        after: list[Step] = []
        by_autograd = bool(steps) and (call.groups is not None or is_gated(steps) or any(needs.prologue))
        if steps and not by_autograd:
            derivative = derivative_of(steps)
            by_autograd = derivative is None
            after = [derivative.as_step("epilogue", self.x, steps)] if derivative and not derivative.is_identity else []

        dtype = dtype_between_ops(call.x) if by_autograd or call.x.dtype == FP8 else call.x.dtype
        chain = chain_of_steps([*before, *after]) if before or after else NO_OPS
        if len(weights) > 1:
            weights = [each._replace(data=_padded(each.data, 0)) for each in map(decoded, weights[:-1])] + [weights[-1]]
        copies = for_weights and call.groups is None
        product, copy = input_gradient(
            dy, weights, dtype, call.recipe, chain=chain, groups=call.groups, copies=copies, bias_dtype=bias_dtype
        )
        if not by_autograd:
            return product, nothing, copy
        prologue, inputs = functools.partial(self._apply, self.prologue), [self.x, *self.prologue.tensors]
        dx, *d_operands = differentiate(prologue, inputs, [needs.x, *needs.prologue], product)
        return dx, d_operands, copy

    def _to_weights(
        self, dy: Tensor, dy_copy: Transposed | None, bias_dtype: torch.dtype | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The stack's gradient, and a first bias's."""
        call = self.call
        if call.groups is None:
            operands = dy_copy or Transposed(dy.T), self.x_copy or self._cast_x()
            return weight_gradient(*operands, self.weight_dtype, call.recipe, bias_dtype, self.into)
        x = call.x if call.x_scale is None else FP8Tensor(call.x, call.x_scale, call.recipe).dequantize().bfloat16()
        if not self.is_plain:
            x = self._apply(self.prologue, x, *self.prologue.tensors).to(dtype_between_ops(x))
        arguments = dy, None, x, None, call.groups.bounds, self.weight_dtype, key_of(call.recipe)
        return expert_ops.weight_gradient(*arguments), None

    @functools.cached_property
    def x(self) -> Tensor:
        return self.call.x.reshape(self.call.rows, self.call.x.shape[-1])

    @functools.cached_property
    def sorted_rows(self) -> SortedRows | None:
        return self.call.groups and SortedRows(self.call.groups.bounds, self.call.rows)

    def _apply(self, chain: Chain, x: Tensor, *operands: Tensor) -> Tensor:
        chain, rows = chain._replace(tensors=list(operands)), self.sorted_rows
        return apply_chain(chain, x) if rows is None else rows.masked(apply_chain(rows.chain(chain), rows.masked(x)))

    def _cast_x(self) -> Transposed:
        steps, scale = self.prologue.steps(), self.call.x_scale
        if steps and steps[-1].op.term:
            steps.append(Step(ROW_FACTOR, (cast(Tensor, apply_steps(steps, self.x.float())[1]),)))
        scale = None if scale is None else scale.reshape(self.x.shape[0], scale.shape[-1])
        return Transposed(*library.cast_columns(self.x, scale, *chain_of_steps(steps), key_of(self.call.recipe)))
