"""The torch ops that only the experts' training step needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._calls.checks import check_moe
from .._calls.moe_call import MoECall
from .._formats.recipe import recipe_of
from .._launch import routing as kernels
from .._reference import experts as reference
from .._reference import routing as reference_routing
from . import dispatch, library, schemas


def _keeping(call: MoECall) -> list[Tensor]:
    out, kept = dispatch.moe_keeping(call)
    return [out, *kept]


def _fake_keeping(call: MoECall) -> list[Tensor]:
    check_moe(call)
    return [call.x.new_empty(call.x.shape, dtype=call.out_dtype), *call.empty_kept()]


def _either(on_kernels: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        has_work = all(each.numel() for each in arguments if isinstance(each, Tensor))
        return (on_kernels if has_work and dispatch.is_hopper(arguments[0].device) else otherwise)(*arguments)

    return run


def _with_recipe(run: Callable[..., Any]) -> Callable[..., Any]:
    """The last argument is a recipe's key, or None."""
    return lambda *arguments: run(*arguments[:-1], arguments[-1] and recipe_of(arguments[-1]))


# The output, followed by what is `Kept`.
moe_keeping = library.define(
    f"moe_keeping({schemas.MOE}) -> Tensor[]",
    lambda *arguments: _keeping(schemas.moe_call(*arguments)),
    lambda *arguments: _fake_keeping(schemas.moe_call(*arguments)),
)
weight_gradient = library.define(
    "expert_weight_gradient(Tensor dy, Tensor? dy_sources, Tensor x, Tensor? x_sources, Tensor offsets, "
    "ScalarType dtype, str recipe) -> Tensor",
    _with_recipe(dispatch.expert_weight_gradient),
    lambda dy, _, x, __, offsets, dtype, ___: dy.new_empty((offsets.shape[0], dy.shape[1], x.shape[1]), dtype=dtype),
)
combine = library.define(
    "combine(Tensor rows, Tensor positions, Tensor weights) -> Tensor",
    _either(kernels.combine, reference_routing.combine),
    lambda rows, positions, _: rows.new_empty((*positions.shape[:-1], rows.shape[-1])),
)
swiglu_gradient = library.define(
    "swiglu_gradient(Tensor sums, Tensor d_inner, Tensor positions, Tensor weights, str? recipe) -> Tensor[]",
    _with_recipe(_either(kernels.swiglu_gradient, reference.swiglu_gradient)),
    _with_recipe(kernels.empty_swiglu_gradient),
)
# An op, or Inductor would be free to add by atomics.
sum_by_expert = library.define(
    "sum_by_expert(Tensor rows, Tensor offsets) -> Tensor",
    reference.sum_by_expert,
    lambda rows, offsets: rows.new_empty((offsets.shape[0], rows.shape[1]), dtype=torch.float32),
)
