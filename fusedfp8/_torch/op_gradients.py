"""A call with ops, several weights or FP8 activations: what its forward pass saves, and who makes its gradients."""

from typing import Any, cast

import torch
from torch import Tensor

from .._base.blocks import FP8
from .._base.call import Groups, LinearCall, Training, Weight
from .._base.chain import Chain
from .._base.outputs import Outputs
from . import library
from .fused_backward import FusedBackward, Needs, reads_sums, without_unread_operands, zeros_for_sums
from .gradients import Buffer, Transposed, save, saved, transposed_copy_in
from .refusal import refuse_second_derivatives
from .unfused_backward import unfused_gradients

# Scales are padded to four tokens. If Inductor saved or read them, it would compile again for other token counts.
_contiguous_copy = library.define(
    "contiguous_copy(Tensor x) -> Tensor",
    lambda x: x.clone(memory_format=torch.contiguous_format),
    lambda x: x.new_empty(x.shape),
)


def savable_scale(scale: Tensor | None) -> Tensor | None:
    return _contiguous_copy(scale) if scale is not None and isinstance(scale.stride(-1), torch.SymInt) else scale


def with_anchor(outputs: Outputs) -> list[Tensor]:
    """The products. An FP8 one is followed by its scales, and by its `FP8Tensor._anchor`."""
    first = outputs.products[0]
    if outputs.scale is None:
        return list(outputs.products)
    return [first, outputs.scale, first.new_empty((), dtype=torch.bfloat16).expand(first.shape)]


def differentiable_inputs(call: LinearCall) -> list[Tensor | None]:
    """x, the weights, their biases, and the ops' tensors."""
    weights = call.weights
    return [call.x, *(each.data for each in weights), *(each.bias for each in weights), *call.chain.tensors]


def _training(call: LinearCall, needs: Needs) -> Training:
    """After a prologue, x itself is saved for the ops' sake, so its transposed copy can wait."""
    has_plain_floats = call.x_scale is None and call.groups is None and not call.chain.steps("prologue")
    return Training(copies_transposed=any(needs.weights) and has_plain_floats, keeps_sums=reads_sums(call, needs))


class Chained(torch.autograd.Function):
    """It takes the call's `differentiable_inputs`, with an FP8 x's anchor in the place of x, and masters in
    that of weights which were cast ahead. `how` is `recompute`, and any transposed copy of such a weight.

    With `recompute`, the sums are not kept. The backward pass then runs the same launch again to get them.
    It is None in a program that version 0.1 exported.
    """

    @staticmethod
    def forward(
        ctx: Any, call: LinearCall, into: Buffer, how: tuple[bool | None, Tensor | None], *inputs: Any
    ) -> tuple[Tensor, ...]:
        recompute, weight_copy = how
        needs = Needs.of(call, ctx.needs_input_grad[3:])
        training = _training(call, needs)
        recomputes = recompute is None or (recompute and training.keeps_sums)
        outputs = library.linear(call if recomputes else call._replace(training=training))
        tensors = with_anchor(outputs)
        if call.out_dtype == FP8:
            ctx.mark_non_differentiable(*tensors[:-1])
        ctx.set_materialize_grads(False)

        if not recomputes:
            call = without_unread_operands(call, needs, training.copies_transposed)
        copy = transposed_copy_in(outputs) or (None, None)
        offsets = None if call.groups is None else call.groups.bounds
        scales = savable_scale(call.x_scale), *(weight.scale for weight in call.weights)
        save(ctx, outputs.kept_sums, weight_copy, *copy, offsets, *scales, *differentiable_inputs(call))
        ctx.weight_dtype, ctx.is_released = inputs[1].dtype, recompute is None
        ctx.into, ctx.training_again = into, training if recomputes and recompute else None
        ctx.rest = len(call.weights), call.chain.text, call.chain.numbers, call.out_dtype, call.recipe
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        count, text, numbers, out_dtype, recipe = ctx.rest
        sums, weight_copy, copy_values, copy_scale, offsets, x_scale, *rest = saved(ctx)
        scales, (x, *rest) = rest[:count], rest[count:]
        weights = [Weight(*each) for each in zip(rest, scales, rest[count:])]
        chain, groups = Chain(text, rest[2 * count :], numbers), None if offsets is None else Groups(offsets)
        call = LinearCall(x, x_scale, weights, chain, out_dtype, recipe, groups=groups)

        flags = list(ctx.needs_input_grad[3:])
        flags[1] &= ctx.into.is_wanted()
        dys = gradients[-len(call.product_widths) :]
        if not any(flags) or all(dy is None for dy in dys):
            return (None,) * len(ctx.needs_input_grad)
        copy = None if copy_values is None else Transposed(copy_values, copy_scale)
        if ctx.training_again:
            outputs = library.linear(call._replace(training=ctx.training_again))
            sums, copy = outputs.kept_sums, transposed_copy_in(outputs)
        if weight_copy is not None:
            call = call._replace(weights=[weights[0]._replace(data=weight_copy.T)])

        needs = Needs.of(call, flags)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            if groups or ctx.is_released:
                sums = zeros_for_sums(call) if sums is None and not ctx.is_released else sums
                return None, None, None, *unfused_gradients(call, needs, sums, cast(Tensor, dys[0]), ctx.into.tensor)
            return None, None, None, *FusedBackward(call, needs, sums, copy, ctx.into, ctx.weight_dtype).run(dys)
