"""The backward pass of a dense call with ops: two GEMMs, however many weights it has.

    dy --[epilogue's derivative]--> d_sums --[@ weights]--> --[prologue's derivative]--> dx
                                      '--transposed--[@ x]--> the weights' and the biases' gradients

Where they can, the derivatives are the input gradient's own prologue and epilogue.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._base.blocks import BLOCK, FP8, round_up
from .._base.call import LinearCall, Weight
from .._base.chain import Chain, Step, chain_of_steps, is_gated
from .._base.derivatives import derivative_of
from .._base.recipe import has_whole_rows, key_of
from .._reference.linear import apply_steps
from ..epilogues import bias, residual, row_scale
from . import library
from .chain_gradients import apply_chain, differentiate, dtype_between_ops
from .gradients import Buffer, Transposed, input_gradient, weight_gradient

ROW_FACTOR = row_scale.as_prologue()


class Needs(NamedTuple):
    """Which of a call's tensors need a gradient."""

    x: bool
    weights: list[bool]
    biases: list[bool]
    prologue: list[bool]
    epilogue: list[bool]

    @classmethod
    def of(cls, call: LinearCall, flags: Sequence[bool]) -> "Needs":
        rest, count = iter(flags[1:]), len(call.weights)
        sizes = count, count, len(call.chain.only("prologue").tensors), len(flags)
        return cls(flags[0], *(list(itertools.islice(rest, size)) for size in sizes))

    def flatten(self) -> list[bool]:
        return [self.x, *self.weights, *self.biases, *self.prologue, *self.epilogue]

    @property
    def input_gradient(self) -> bool:
        return self.x or any(self.prologue)


def reads_sums(call: LinearCall, needs: Needs) -> bool:
    steps = call.chain.steps("epilogue")
    derivative = derivative_of(steps)
    owners = [op for op, operands in steps for operand in operands if isinstance(operand, Tensor)]
    trains_an_op = any(need and op not in (bias, residual) for op, need in zip(owners, needs.epilogue))
    return derivative is None or derivative.reads_input or trains_an_op


def zeros_for_sums(call: LinearCall) -> Tensor:
    """For an epilogue whose gradients do not depend on them."""
    return call.x.new_empty((), dtype=torch.bfloat16).zero_().expand(call.rows, sum(call.heights))


def _trailing_residuals(steps: Sequence[Step]) -> int:
    return len(list(itertools.takewhile(lambda step: step.op == residual, reversed(steps))))


def without_unread_operands(call: LinearCall, needs: Needs, has_copy: bool) -> LinearCall:
    """What the backward pass will not read is replaced by a tensor of its shape and dtype, which has no memory."""

    def stand_in(tensor: Tensor) -> Tensor:
        return tensor.new_empty(()).expand(tensor.shape)

    if call.groups:
        return call
    tensors, read = call.chain.tensors, len(call.chain.tensors) - _trailing_residuals(call.chain.steps())
    call = call._replace(chain=call.chain._replace(tensors=[*tensors[:read], *map(stand_in, tensors[read:])]))
    reads_x = (any(needs.weights) and not has_copy) or (needs.input_gradient and bool(call.chain.steps("prologue")))
    return call if reads_x else call._replace(x=stand_in(call.x), x_scale=None)


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)


def _padded(values: Tensor, dim: int) -> Tensor:
    """With zeros, to whole blocks."""
    shape = list(values.shape)
    shape[dim] = -shape[dim] % BLOCK
    return torch.cat([values, values.new_zeros(shape)], dim) if shape[dim] else values


class FusedBackward:
    """Several weights count as one: their rows are stacked, and their sums and biases lie side by side."""

    def __init__(
        self,
        call: LinearCall,
        needs: Needs,
        sums: Tensor | None,
        x_copy: Transposed | None,
        into: Buffer,
        weight_dtype: torch.dtype,
    ) -> None:
        self.call, self.needs, self.x_copy, self.into, self.weight_dtype = call, needs, x_copy, into, weight_dtype
        self.x = call.x.reshape(call.rows, call.x.shape[-1])
        self.sums = zeros_for_sums(call) if sums is None else sums
        self.prologue, self.epilogue = call.chain.only("prologue"), call.chain.only("epilogue")

    def run(self, dys: Sequence[Tensor | None]) -> list[Tensor | None]:
        """For the call's `differentiable_inputs`. A weight whose product has no gradient takes no part."""
        call, needs = self.call, self.needs
        used = [index for index in range(len(call.weights)) if dys[index % len(dys)] is not None]
        weights = [call.weights[index] for index in used]
        if len(used) < len(call.weights):
            parts = self.sums.split(call.heights, 1)
            self.sums = _side_by_side([parts[index] for index in used])
        dy = _side_by_side([each.reshape(call.rows, each.shape[-1]) for each in dys if each is not None])

        steps, step_needs = self.epilogue.steps(), needs.epilogue
        biases = [each for _, _, each in weights if each is not None]
        if biases:
            joined = [biases[0].new_zeros(len(data)) if each is None else each for data, _, each in weights]
            steps = [Step(bias, (_side_by_side(joined),)), *steps]
            step_needs = [any(needs.biases[index] for index in used), *step_needs]
        wants_weights = any(needs.weights[index] for index in used)
        dx, d_prologue, d_weights, d_steps = self._run_stacked(dy, weights, wants_weights, steps, step_needs)

        of_weights: list[Tensor | None] = [None] * len(call.weights)
        of_biases = list(of_weights)
        d_bias, heights = d_steps.pop(0) if biases else None, [len(data) for data, _, _ in weights]
        for place, index in enumerate(used):
            if needs.weights[index] and d_weights:
                of_weights[index] = d_weights[place]
            if needs.biases[index] and d_bias is not None:
                of_biases[index] = d_bias.split(heights)[place]
        return [dx if dx is None else dx.reshape(call.x.shape), *of_weights, *of_biases, *d_prologue, *d_steps]

    def _run_stacked(
        self, dy: Tensor, weights: list[Weight], wants_weights: bool, steps: list[Step], needs: list[bool]
    ) -> tuple[Tensor | None, list[Tensor | None], list[Tensor], list[Tensor | None]]:
        """The gradients of x, of the prologue's tensors, of the weights, and of the tensors of `steps`."""
        # A last residual's gradient is dy, and a first bias's comes with the weight's.
        kept = len(steps) - _trailing_residuals(steps)
        chain = chain_of_steps(steps[:kept])
        residuals = zip(chain_of_steps(steps[kept:]).tensors, needs[len(chain.tensors) :])
        d_residuals = [dy.reshape(each.shape).to(each.dtype) if need else None for each, need in residuals]
        needs = needs[: len(chain.tensors)]
        bias_dtype = chain.tensors[0].dtype if wants_weights and kept and steps[0].op == bias and needs[0] else None
        if bias_dtype:
            needs = [False, *needs[1:]]

        heights = [len(data) for data, _, _ in weights]
        dy, derivative, d_steps = self._through_epilogue(dy, chain, needs, heights)
        # No block of the stack may hold two weights' rows.
        spans = [*(round_up(height, BLOCK) for height in heights[:-1]), heights[-1]]
        if spans != heights:
            *earlier, last = dy.split(heights, 1)
            dy = torch.cat([*(_padded(each, 1) for each in earlier), last], 1)
            weights = [*(each._replace(data=_padded(each.data, 0)) for each in weights[:-1]), weights[-1]]

        dx, d_prologue, dy_copy = self._to_input(dy, derivative, weights, wants_weights, bias_dtype)
        d_weights = []
        if wants_weights:
            operands = dy_copy or Transposed(dy.T), self.x_copy or self._cast_x()
            d_stack, d_bias = weight_gradient(*operands, self.weight_dtype, self.call.recipe, bias_dtype, self.into)
            if d_stack is not None:
                d_weights = [each[:height] for each, height in zip(d_stack.split(spans), heights)]
            if d_bias is not None:
                d_steps[0] = _side_by_side([each[:height] for each, height in zip(d_bias.split(spans), heights)])
        return dx, d_prologue, d_weights, [*d_steps, *d_residuals]

    def _through_epilogue(
        self, dy: Tensor, chain: Chain, needs: list[bool], heights: list[int]
    ) -> tuple[Tensor, list[Step], list[Tensor | None]]:
        """The sums' gradient, as a tensor and the prologue that finishes it; and the operands' gradients."""
        steps = chain.steps()
        derivative = derivative_of(steps)
        widths = [dy.shape[1]] if is_gated(steps) else heights[:-1]
        can_fuse = self.needs.input_gradient and all(width % BLOCK == 0 for width in widths)
        if is_gated(steps) and has_whole_rows(self.call.recipe):  # no prologue can follow that derivative
            can_fuse = False
        by_autograd = derivative is None or not (derivative.is_identity or can_fuse)

        def epilogue(sums: Tensor, *operands: Tensor) -> Tensor:
            return apply_chain(chain._replace(tensors=list(operands)), sums)

        inputs = [self.sums.to(dtype_between_ops(self.x)) if by_autograd else self.sums, *chain.tensors]
        d_sums, *d_operands = differentiate(epilogue, inputs, [by_autograd, *needs], dy)
        if derivative is None or by_autograd:
            return torch.zeros_like(self.sums) if d_sums is None else d_sums, [], d_operands
        return dy, [] if derivative.is_identity else [derivative.as_step("prologue", self.sums, steps)], d_operands

    def _to_input(
        self, dy: Tensor, before: list[Step], weights: list[Weight], for_weights: bool, bias_dtype: torch.dtype | None
    ) -> tuple[Tensor | None, list[Tensor | None], Transposed | None]:
        """The gradients of x and of the prologue's tensors, and the transposed copy of the sums' gradient."""
        x, needs, steps = self.x, self.needs, self.prologue.steps()
        nothing: list[Tensor | None] = [None] * len(needs.prologue)
        if not needs.input_gradient:
            return None, nothing, None
        derivative = None if is_gated(steps) or any(needs.prologue) else derivative_of(steps)
        after = [] if derivative is None or derivative.is_identity else [derivative.as_step("epilogue", x, steps)]
        dtype = dtype_between_ops(x) if derivative is None or x.dtype == FP8 else x.dtype
        chain = chain_of_steps([*before, *after])
        product, copy = input_gradient(
            dy, weights, dtype, self.call.recipe, for_weights=for_weights, bias_dtype=bias_dtype, chain=chain
        )
        if derivative is not None:
            return product, nothing, copy

        def prologue(x: Tensor, *operands: Tensor) -> Tensor:
            return apply_chain(self.prologue._replace(tensors=list(operands)), x)

        dx, *d_operands = differentiate(prologue, [x, *self.prologue.tensors], [needs.x, *needs.prologue], product)
        return dx, d_operands, copy

    def _cast_x(self) -> Transposed:
        steps, scale = self.prologue.steps(), self.call.x_scale
        if steps and steps[-1].op.term:
            factor = apply_steps(steps, self.x.float())[1]
            steps.append(Step(ROW_FACTOR, (cast(Tensor, factor),)))
        scale = None if scale is None else scale.reshape(self.x.shape[0], scale.shape[-1])
        return Transposed(*library.cast_columns(self.x, scale, *chain_of_steps(steps), key_of(self.call.recipe)))
