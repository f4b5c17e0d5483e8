"""`Product`: any `LinearCall` under autograd. Its forward pass declares what is saved, and `Backward` reads that."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._calls.call import Gradient, Groups, LinearCall, Training, Weight
from .._calls.outputs import Outputs
from .._formats.blocks import FP8
from .._formats.recipe import Recipe
from .._ops.chain import Chain
from .._torch_ops import library
from .backward import Backward, Needs, read_operands, reads_sums
from .gradients import Buffer, Transposed, transposed_copy_in
from .refusal import refuse_second_derivatives
from .saved import savable_scale, save, saved, unread


class Settings(NamedTuple):
    """All that the backward pass needs but tensors."""

    needs: Needs
    text: str  # of the chain
    numbers: list[float]
    out_dtype: torch.dtype
    recipe: Recipe
    weight_dtype: torch.dtype  # of its gradient
    # Other layers, and other steps, change it before this backward pass runs. So it is not a saved tensor.
    into: Buffer
    again: Training | None  # with which the forward launch runs again, for what it did not keep


class Kept(NamedTuple):
    """The tensors that are saved after the call's own."""

    offsets: Tensor | None
    sums: Tensor | None
    x_copy: Tensor | None  # transposed, in FP8
    x_copy_scale: Tensor | None
    weight_copy: Tensor | None  # transposed, if the weight was cast ahead


def differentiable_inputs(call: LinearCall, x: Tensor | None, weights: Sequence[Tensor]) -> list[Tensor | None]:
    """`x` is its anchor if it is FP8, and the `weights` are their masters if they were cast ahead."""
    return [x, *weights, *[each.bias for each in call.weights], *call.chain.tensors]


def with_anchor(outputs: Outputs) -> list[Tensor]:
    """The products. An FP8 one is followed by its scales, and by its `FP8Tensor._anchor`."""
    first = outputs.products[0]
    if outputs.scale is None:
        return list(outputs.products)
    return [first, outputs.scale, first.new_empty((), dtype=torch.bfloat16).expand(first.shape)]


class Product(torch.autograd.Function):
    """It saves x as its transposed copy in FP8 where it can, and each weight as it is: a cast copy would undo FSDP's
    sharding. `how` is the call, the weight's `Buffer`, `recompute`, and any transposed copy of the weight.
    """

    @staticmethod
    def forward(ctx: Any, how: tuple[LinearCall, Buffer, bool, Tensor | None], *inputs: Any) -> tuple[Tensor, ...]:
        call, into, recompute, weight_copy = how
        needs = Needs.of(call, list(ctx.needs_input_grad[1:]))
        # After a prologue, x itself is saved for the ops' sake. Sorted rows' copy would be padded for every expert.
        copies = any(needs.weights) and call.x_scale is None and call.groups is None and not call.has_prologue
        training = Training(Gradient.NONE, copies, None, reads_sums(call, needs))
        again = training if recompute and training.keeps_sums else None
        outputs = library.linear(call if again else call._replace(training=training))
        tensors = with_anchor(outputs)
        if call.out_dtype == FP8:
            ctx.mark_non_differentiable(*tensors[:-1])
        ctx.set_materialize_grads(False)

        read = _tensors_of(call) if again else _as_they_are_read(call, needs, copies)
        offsets = None if call.groups is None else call.groups.bounds
        kept = Kept(offsets, outputs.kept_sums, outputs.transposed_values, outputs.transposed_scale, weight_copy)
        save(ctx, *read, *kept)
        described = needs, call.chain.text, call.chain.numbers, call.out_dtype, call.recipe
        ctx.settings = Settings(*described, inputs[1].dtype, into, again)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        settings: Settings = ctx.settings
        call, kept = _restored(settings, saved(ctx))
        needs, dys = settings.needs, gradients[-1:] if call.out_dtype == FP8 else gradients
        if not settings.into.is_wanted():
            needs = needs._replace(weights=[False, *needs.weights[1:]])
        if not needs.anything or all([dy is None for dy in dys]):
            return (None,) * len(ctx.needs_input_grad)

        sums, x_copy = kept.sums, None if kept.x_copy is None else Transposed(kept.x_copy, kept.x_copy_scale)
        if settings.again:
            outputs = library.linear(call._replace(training=settings.again))
            sums, x_copy = outputs.kept_sums, transposed_copy_in(outputs)
        if kept.weight_copy is not None:
            call = call._replace(weights=[call.weights[0]._replace(data=kept.weight_copy.T)])
        backward = Backward(call, needs, sums, x_copy, settings.into, settings.weight_dtype)
        return None, *backward.run(dys)


def _tensors_of(call: LinearCall) -> list[Any]:
    return [call.x, savable_scale(call.x_scale), *itertools.chain(*call.weights), *call.chain.tensors]


def _as_they_are_read(call: LinearCall, needs: Needs, has_copy: bool) -> list[Any]:
    """`_tensors_of` the call, with an `Unread` for each that no wanted gradient depends on."""
    reads_weights = needs.input_gradient
    reads_x = (any(needs.weights) and not has_copy) or (reads_weights and call.has_prologue)
    values = [call.x, savable_scale(call.x_scale)] if reads_x else [unread(call.x), None]
    for data, scale, bias in call.weights:
        values += [data, scale, bias] if reads_weights else [unread(data), None, bias]
    tensors, count = call.chain.tensors, read_operands(call)
    return [*values, *tensors[:count], *map(unread, tensors[count:])]


def _restored(settings: Settings, values: list[Any]) -> tuple[LinearCall, Kept]:
    first_operand, first_kept = 2 + 3 * len(settings.needs.weights), -len(Kept._fields)
    weights = [Weight(*values[start : start + 3]) for start in range(2, first_operand, 3)]
    chain, kept = Chain(settings.text, values[first_operand:first_kept], settings.numbers), Kept(*values[first_kept:])
    groups = None if kept.offsets is None else Groups(kept.offsets)
    return LinearCall(values[0], values[1], weights, chain, settings.out_dtype, settings.recipe, groups=groups), kept
