"""An expert layer's backward pass.

It saves the tokens once and each choice's sums before the activation. No expert's output is needed: a routing weight's
gradient, `dy . (down @ inner)`, is also `(dy @ down) . inner`, and the input gradient needs `dy @ down` anyway.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._calls.call import Groups, Weight
from .._calls.moe_call import Kept, MoECall
from .._formats.blocks import BLOCK
from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import Recipe, has_whole_rows, key_of
from .._ops.chain import Chain, flatten
from .._reference.experts import of_choices, weights_of_rows
from .._reference.linear import apply_steps
from .._torch_ops import expert_ops, library, schemas
from ..epilogues import swiglu
from .gradients import input_gradient
from .other_recipes import recipe_of_gradients
from .refusal import refuse_second_derivatives
from .saved import savable_scale, save, saved
from .sorted_rows import SortedRows, gradient_of_columns

SWIGLU_ALONE = flatten((), [swiglu()]).text
BETWEEN = torch.bfloat16  # FP16 has too little range for gradients


def differentiable_inputs(call: MoECall, anchor: Tensor | None) -> list[Tensor | None]:
    x = call.x if call.x_scale is None else anchor
    return [x, call.gate_up, call.down, call.weights, call.down_bias, *call.activation.tensors]


class Experts(torch.autograd.Function):
    """It takes the call's `differentiable_inputs`."""

    @staticmethod
    def forward(ctx: Any, call: MoECall, *inputs: Tensor | None) -> Tensor:
        wants_x, wants_gate_up = ctx.needs_input_grad[1:3]
        out, *kept = expert_ops.moe_keeping(*schemas.moe_arguments(call))
        x = (call.x, savable_scale(call.x_scale)) if wants_gate_up else (None, None)
        gate_up = (call.gate_up, call.gate_up_scale) if wants_x else (None, None)
        ids = None if call.down_bias is None else call.ids
        rest = call.down, call.down_scale, call.weights, call.down_bias, ids, *call.activation.tensors
        save(ctx, *kept, *x, *gate_up, *rest)
        ctx.recipe, ctx.text, ctx.numbers = call.recipe, call.activation.text, call.activation.numbers
        ctx.dtypes = [None if each is None else each.dtype for each in inputs]
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        with torch.autocast("cuda" if dy.is_cuda else "cpu", enabled=False):
            gradients = _gradients(ctx, dy)
        needs = zip(gradients, ctx.dtypes, ctx.needs_input_grad[1:])
        return None, *(each.to(dtype) if need and each is not None else None for each, dtype, need in needs)


def _gradients(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    tensors = saved(ctx)
    kept = Kept(*tensors[:4])
    x, x_scale, gate_up, gate_up_scale, down, down_scale, weights, down_bias, ids, *operands = tensors[4:]
    wants_x, wants_gate_up, wants_down, wants_weights, wants_down_bias, *wants_operands = ctx.needs_input_grad[1:]
    recipe, key, x_shape = ctx.recipe, key_of(recipe_of_gradients(ctx.recipe)), dy.shape
    dy = _as_rows(dy)
    dx = d_gate_up = d_down = d_down_bias = None

    d_inner = _through_down(dy, Weight(down, down_scale), kept, recipe)
    activation = Chain(ctx.text, operands, ctx.numbers)
    d_operands, cast = [], []
    if activation.text == SWIGLU_ALONE:
        # That spares the last GEMM its cast.
        casts = wants_x and d_inner.shape[1] % BLOCK == 0 and not has_whole_rows(recipe)
        d_sums, weighted_inner, d_weights, *cast = expert_ops.swiglu_gradient(
            kept.sums, d_inner, kept.positions, weights, key if casts else None
        )
    else:
        d_sums, weighted_inner, d_weights, *d_operands = _through(activation, wants_operands, kept, d_inner, weights)
    del d_inner

    if wants_down:
        d_down = expert_ops.weight_gradient(dy, kept.sources, weighted_inner, None, kept.offsets, down.dtype, key)
    del weighted_inner
    if wants_gate_up:
        x = _as_rows(x if x_scale is None else FP8Tensor(x, x_scale, recipe).dequantize().to(BETWEEN))
        d_gate_up = expert_ops.weight_gradient(d_sums, None, x, kept.sources, kept.offsets, ctx.dtypes[1], key)
    if wants_x:
        in_place = Groups(kept.offsets, tail_is_read=False)
        d_sums, d_sums_scale = cast or (d_sums, None)
        stack = [Weight(gate_up, gate_up_scale)]
        rows, _ = input_gradient(d_sums, stack, BETWEEN, recipe, dy_scale=d_sums_scale, groups=in_place)
        dx = expert_ops.combine(rows, kept.positions, rows.new_ones(kept.positions.shape)).view(x_shape)

    if down_bias is not None and wants_weights:
        through_biases = dy.float() @ down_bias.float().expand(down.shape[0], -1).T
        chosen = through_biases.gather(1, _as_rows(ids).clamp(0, down.shape[0] - 1).long()).view(ids.shape)
        d_weights = d_weights + chosen.where(kept.positions >= 0, 0)
    if wants_down_bias:
        weighted_dy = _sorted(dy, kept) * weights_of_rows(kept.positions, weights)
        d_down_bias = gradient_of_columns(weighted_dy, kept.offsets, down_bias.ndim)
    return [dx, d_gate_up, d_down, d_weights, d_down_bias, *d_operands]


def _through_down(dy: Tensor, down: Weight, kept: Kept, recipe: Recipe) -> Tensor:
    groups = Groups(kept.offsets, tail_is_read=False)
    if has_whole_rows(recipe):  # each expert's channels scale dy before its cast, so a token's choices cannot share one
        return input_gradient(_sorted(dy, kept), [down], BETWEEN, recipe, groups=groups)[0]
    values, scale = library.quantize(dy, key_of(recipe_of_gradients(recipe)))
    return input_gradient(
        values, [down], BETWEEN, recipe, dy_scale=scale, groups=groups._replace(sources=kept.sources)
    )[0]


def _sorted(dy: Tensor, kept: Kept) -> Tensor:
    return dy[SortedRows(kept.offsets, kept.sources.shape[0]).masked(kept.sources[:, None])[:, 0]]


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def _through(activation: Chain, wanted: Sequence[bool], kept: Kept, d_inner: Tensor, weights: Tensor) -> Sequence[Any]:
    """The gradient of the sums; the activation times each row's weight; the gradients of the weights and operands."""
    rows, row_weights = SortedRows(kept.offsets, d_inner.shape[0]), weights_of_rows(kept.positions, weights)
    sums, d_inner = rows.masked(kept.sums).float().requires_grad_(), rows.masked(d_inner).float()
    operands = [each.detach().requires_grad_(need) for each, need in zip(activation.tensors, wanted)]
    with torch.enable_grad():
        inner, _ = apply_steps(rows.chain(activation._replace(tensors=operands)).steps(), sums)
        inner = inner + 0 * sums[:, :1] if not inner.requires_grad else inner  # as for a step function
    leaves = [sums, *(each for each in operands if each.requires_grad)]
    found = iter(torch.autograd.grad(inner, leaves, d_inner * row_weights, materialize_grads=True))
    d_sums, inner = next(found).to(BETWEEN), inner.detach()
    d_weights = of_choices((d_inner * inner).sum(1), kept.positions)
    return d_sums, (inner * row_weights).to(BETWEEN), d_weights, *(next(found) if need else None for need in wanted)
