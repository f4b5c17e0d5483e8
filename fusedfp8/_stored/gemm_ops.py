"""The GEMM ops that programs of formats 1 and 2 name. Each hands its call to today's op."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._autograd import differentiable
from .._calls.call import Backprop, Gradient, Groups, LinearCall, Training, Weight
from .._formats.recipe import recipe_of
from .._ops.chain import Chain
from .._torch_ops import library, schemas
from .gradients import Format1Product

ONE_WEIGHT = (
    f"Tensor x, Tensor? x_scale, Tensor weight, Tensor? weight_scale, {schemas.CHAIN}, Tensor? bounds, bool masked, "
    "SymInt expected_rows, str recipe, str gradient, bool keeps_columns, ScalarType? bias_dtype"
)
OPTIONS = "Tensor? sources=None, bool tail_is_read=True, bool may_cast_apart=False, bool keeps_sums=False"
JOINT = (
    "Tensor x, Tensor? x_scale, Tensor[] weights, Tensor[] weight_scales, Tensor[] biases, int[] biased, "
    f"{schemas.CHAIN}, str recipe, bool may_cast_apart, ScalarType out_dtype"
)
JOINT_TRAINING = 'str gradient="", bool keeps_columns=False, ScalarType? bias_dtype=None, bool keeps_sums=False'
MASTERS = "bool? recompute=None, Tensor[]? masters=None"
# For the arguments that a schema lacks.
DEFAULTS = dict(bounds=None, gradient="", keeps_columns=False, bias_dtype=None, keeps_sums=False, into=None)
DEFAULTS |= dict(out_dtype=None, transposed=None)


def _call(given: Any) -> LinearCall:
    if hasattr(given, "weight"):
        weights = [Weight(given.weight, given.weight_scale)]
    else:
        scales, biases = dict(enumerate(given.weight_scales)), dict(zip(given.biased, given.biases))
        weights = [Weight(data, scales.get(index), biases.get(index)) for index, data in enumerate(given.weights)]
    groups = None
    if given.bounds is not None:
        groups = Groups(given.bounds, given.masked, given.expected_rows, given.sources, given.tail_is_read)
    return LinearCall(
        given.x,
        given.x_scale,
        weights,
        Chain(given.chain, given.tensors, given.numbers),
        given.out_dtype,
        recipe_of(given.recipe),
        groups=groups,
        training=Training(Gradient(given.gradient), given.keeps_columns, given.bias_dtype, given.keeps_sums),
        may_cast_apart=given.may_cast_apart,
    )


def _returning(given: Any) -> list[Tensor]:
    return library.gemm(*schemas.gemm_arguments(_call(given)))  # type: ignore[no-any-return]


def _into(given: Any) -> Tensor:
    targets = [given.into] if isinstance(given.into, Tensor) else given.into
    call = _call(given)._replace(out_dtype=targets[0].dtype, accumulates=given.adds)
    return library.gemm_into(*schemas.gemm_arguments(call), targets)  # type: ignore[no-any-return]


def _differentiable(given: Any) -> list[Tensor]:
    call = _call(given)
    if given.recompute is None and not (call.is_plain or call.groups):
        x = call.x if call.x_scale is None else given.anchor
        return list(Format1Product.apply(call, given.into, x, call.weight, *call.chain.tensors))
    backprop = Backprop(given.anchor, given.into, bool(given.recompute), given.masters or (), given.transposed)
    return differentiable.differentiable_gemm(*schemas.gemm_arguments(call, backprop))  # type: ignore[no-any-return]


def _define(schema: str, run: Callable[[Any], Any]) -> None:
    parameters = torch._C.parse_schema(schema).arguments

    def with_names(*arguments: Any) -> Any:
        """The dispatcher leaves out last arguments that have their defaults."""
        values = [*arguments, *(each.default_value for each in parameters[len(arguments) :])]
        return run(SimpleNamespace(**DEFAULTS | {each.name: value for each, value in zip(parameters, values)}))

    library.define_composite(schema, with_names)


_define(f"linear({ONE_WEIGHT}, ScalarType out_dtype, {OPTIONS}) -> Tensor[]", _returning)
_define(f"linear_into({ONE_WEIGHT}, Tensor(a!) into, bool adds, {OPTIONS}) -> Tensor", _into)
_define(f"joint_linear({JOINT}, {JOINT_TRAINING}) -> Tensor[]", _returning)
_define(f"joint_linear_into({JOINT}, Tensor(a!)[] into, bool adds) -> Tensor", _into)
_define(f"differentiable_joint_linear({JOINT}, Tensor? anchor, {MASTERS}) -> Tensor[]", _differentiable)
_define(
    f"differentiable_linear({ONE_WEIGHT}, ScalarType out_dtype, Tensor? anchor, Tensor? into, {OPTIONS}, {MASTERS}, "
    "Tensor? transposed=None) -> Tensor[]",
    _differentiable,
)
