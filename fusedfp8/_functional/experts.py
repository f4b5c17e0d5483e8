"""The public functions for mixtures of experts."""

import torch

from .._autograd import differentiable
from .._calls.call import Groups
from .._calls.moe_call import MoECall
from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import Recipe
from .._ops.chain import flatten
from .._torch_ops import library
from ..epilogues import bias as add_bias
from ..epilogues import swiglu
from .dense import (
    AnyWeight,
    Ops,
    as_list,
    default_out_dtype,
    linear_of_parts,
    needs_gradient,
    ops_after,
    parts,
    recipe_for,
    require_tensor,
    weight_parts,
)

SWIGLU = swiglu()


def grouped_linear(
    x: torch.Tensor | FP8Tensor,
    weight: AnyWeight,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    prologue: Ops = (),
    epilogue: Ops = (),
    recipe: Recipe | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate_into: torch.Tensor | None = None,
) -> torch.Tensor | FP8Tensor:
    """`linear` on each expert's rows, in one launch and with no host sync. It is differentiable.

    Args:
        x: `[M, K]`, sorted by expert and not padded.
        weight: `[E, N, K]`.
        offsets: `[E]`, int32 or int64, on x's device: where each expert's rows end. Rows past the last give zeros.
        bias: `[E, N]` or `[N]`. An op's `PerColumn` operand may have a row for each expert too.
    """
    require_tensor("offsets", offsets)
    epilogue = ops_after(weight, "epilogue", epilogue)
    arguments = *weight_parts("weight", weight), bias, prologue, epilogue, out_dtype, accumulate_into
    return linear_of_parts(x, *arguments, Groups(offsets), recipe_for(recipe, weight, x))


def masked_linear(
    x: torch.Tensor | FP8Tensor,
    weight: AnyWeight,
    counts: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    prologue: Ops = (),
    epilogue: Ops = (),
    recipe: Recipe | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate_into: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    expected_m: int | None = None,
) -> torch.Tensor | FP8Tensor:
    """`linear` on the first `counts[e]` rows of each `x[e]`. The other rows affect nothing, and give zeros.

    Args:
        x: `[E, max_m, K]`.
        weight: `[E, N, K]`.
        counts: `[E]`, int32 or int64, on x's device.
        bias: `[E, N]` or `[N]`. An op's `PerColumn` operand may have a row for each expert too.
        out: a float tensor of the output's shape, to write into and return. Its other rows are never written.
        expected_m: a typical count, by default `max_m`. It guides the choice of kernel; any counts stay right.
    """
    require_tensor("counts", counts)
    if expected_m is not None and (not isinstance(expected_m, (int, torch.SymInt)) or expected_m < 1):
        raise ValueError(f"expected_m must be a positive int or None, not {expected_m!r}")
    groups = Groups(counts, True, expected_m or 0)
    epilogue = ops_after(weight, "epilogue", epilogue)
    arguments = *weight_parts("weight", weight), bias, prologue, epilogue, out_dtype, accumulate_into
    return linear_of_parts(x, *arguments, groups, recipe_for(recipe, weight, x), out=out)


def moe(
    x: torch.Tensor | FP8Tensor,
    gate_up: AnyWeight,
    down: AnyWeight,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    *,
    activation: Ops = SWIGLU,
    recipe: Recipe | None = None,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each token's weighted sum of its experts' MLPs, with no host sync. It is differentiable.

    Args:
        x: `[..., H]`, in BF16, FP16 or FP32; or an `FP8Tensor`. The output has its shape, and autocast's dtype, or
            else x's, or BF16 for an `FP8Tensor`.
        gate_up: `[E, 2I, H]`, gate rows first unless it is an interleaved `FP4Tensor`; or `[E, I, H]` if the activation
            has no gate.
        down: `[E, H, I]`.
        expert_ids: `[..., top_k]`, int32 or int64. An id outside 0..E-1 adds zero.
        expert_weights: `[..., top_k]`, in any float dtype.
        activation: an epilogue, or a list of them.
        recipe: by default that of an `FP8Tensor` among the operands, the weights first; or else `Recipe()`.
        gate_up_bias, down_bias: with a row for each expert, or one for them all.
    """
    weights = *weight_parts("gate_up", gate_up), *weight_parts("down", down)
    activation, recipe = ops_after(gate_up, "activation", activation), recipe_for(recipe, gate_up, down, x)
    return moe_of_parts(x, *weights, expert_ids, expert_weights, activation, recipe, gate_up_bias, down_bias)


def moe_of_parts(
    tokens: torch.Tensor | FP8Tensor,
    gate_up: torch.Tensor,
    gate_up_scale: torch.Tensor | None,
    down: torch.Tensor,
    down_scale: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    activation: Ops,
    recipe: Recipe,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
) -> torch.Tensor:
    x, x_scale = parts("x", tokens)
    require_tensor("expert_ids", ids)
    require_tensor("expert_weights", weights)
    ops = as_list("activation", activation)
    if gate_up_bias is not None:
        require_tensor("gate_up_bias", gate_up_bias)
        ops = [add_bias(gate_up_bias), *ops]
    if down_bias is not None:
        require_tensor("down_bias", down_bias)
    layer = gate_up, gate_up_scale, down, down_scale, ids, weights, flatten((), ops)
    call = MoECall(x, *layer, default_out_dtype(x), recipe, x_scale, down_bias)
    anchor = tokens._anchor_for_use() if isinstance(tokens, FP8Tensor) else None
    return differentiable.moe(call, anchor) if needs_gradient([*call.inputs(), anchor]) else library.moe(call)
