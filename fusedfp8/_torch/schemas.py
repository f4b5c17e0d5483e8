"""A torch op takes no object, so a call is flattened on its way in and put together again inside.

Exported programs hold these schemas. A parameter can be added only at the end, and with a default.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._base.call import ColumnsCall, Gradient, Groups, LinearCall, Training, Weight
from .._base.chain import Chain
from .._base.moe_call import MoECall
from .._base.recipe import key_of, recipe_of


class Schema(NamedTuple):
    name: str
    parameters: str
    write: Callable[[LinearCall], tuple[Any, ...]]
    read: Callable[..., LinearCall]


CHAIN = "str chain, Tensor[] tensors, float[] numbers"

# ---- One weight. Its inputs come first, then what says where the product goes, then the options.

INPUTS = (
    f"Tensor x, Tensor? x_scale, Tensor weight, Tensor? weight_scale, {CHAIN}, "
    "Tensor? bounds, bool masked, SymInt expected_rows, str recipe, "
    "str gradient, bool keeps_columns, ScalarType? bias_dtype"
)
OPTIONS = "Tensor? sources=None, bool tail_is_read=True, bool may_cast_apart=False, bool keeps_sums=False"
INPUT_COUNT, OPTION_COUNT = INPUTS.count(",") + 1, OPTIONS.count(",") + 1


def inputs_of(call: LinearCall) -> tuple[Any, ...]:
    groups, training = call.groups, call.training
    grouping = (None, False, 0) if groups is None else (groups.bounds, groups.masked, groups.expected_rows)
    step = training.gradient.value, training.copies_transposed, training.bias_dtype
    return call.x, call.x_scale, call.weight, call.weight_scale, *call.chain, *grouping, key_of(call.recipe), *step


def options_of(call: LinearCall) -> tuple[Any, ...]:
    grouping = (None, True) if call.groups is None else (call.groups.sources, call.groups.tail_is_read)
    return *grouping, call.may_cast_apart, call.training.keeps_sums


def call_of(
    inputs: Sequence[Any],
    out_dtype: Any,
    sources: Tensor | None = None,
    tail_is_read: bool = True,
    may_cast_apart: bool = False,
    keeps_sums: bool = False,
) -> LinearCall:
    x, x_scale, weight, weight_scale, text, tensors, numbers, bounds, masked, expected_rows, recipe, *step = inputs
    return LinearCall(
        x,
        x_scale,
        [Weight(weight, weight_scale)],
        Chain(text, tensors, numbers),
        out_dtype,
        recipe_of(recipe),
        groups=None if bounds is None else Groups(bounds, masked, expected_rows, sources, tail_is_read),
        training=Training(Gradient(step[0]), step[1], step[2], keeps_sums),
        may_cast_apart=may_cast_apart,
    )


def _read_linear_into(*arguments: Any) -> LinearCall:
    target, adds, *options = arguments[INPUT_COUNT:]
    return call_of(arguments[:INPUT_COUNT], target.dtype, *options)._replace(targets=[target], accumulates=adds)


LINEAR = Schema(
    "linear",
    f"{INPUTS}, ScalarType out_dtype, {OPTIONS}",
    lambda call: (*inputs_of(call), call.out_dtype, *options_of(call)),
    lambda *arguments: call_of(arguments[:INPUT_COUNT], *arguments[INPUT_COUNT:]),
)
LINEAR_INTO = Schema(
    "linear_into",
    f"{INPUTS}, Tensor(a!) into, bool adds, {OPTIONS}",
    lambda call: (*inputs_of(call), call.targets[0], call.accumulates, *options_of(call)),
    _read_linear_into,
)

# ---- Several weights. Inductor takes no list with gaps, so `biased` names the weights that have the `biases`.

JOINT = (
    "Tensor x, Tensor? x_scale, Tensor[] weights, Tensor[] weight_scales, Tensor[] biases, int[] biased, "
    f"{CHAIN}, str recipe, bool may_cast_apart, ScalarType out_dtype"
)
JOINT_COUNT = JOINT.count(",") + 1


def write_joint(call: LinearCall) -> tuple[Any, ...]:
    data = [weight.data for weight in call.weights]
    scales = [weight.scale for weight in call.weights if weight.scale is not None]
    biased = [index for index, weight in enumerate(call.weights) if weight.bias is not None]
    biases = [call.weights[index].bias for index in biased]
    rest = *call.chain, key_of(call.recipe), call.may_cast_apart, call.out_dtype
    return call.x, call.x_scale, data, scales, biases, biased, *rest


def read_joint(*arguments: Any) -> LinearCall:
    x, x_scale, data, scales, biases, biased, text, tensors, numbers, recipe, may_cast_apart, out_dtype = arguments
    bias_of = dict(zip(biased, biases))
    weights = [Weight(each, scales[index] if scales else None, bias_of.get(index)) for index, each in enumerate(data)]
    chain = Chain(text, tensors, numbers)
    return LinearCall(x, x_scale, weights, chain, out_dtype, recipe_of(recipe), may_cast_apart=may_cast_apart)


def _read_joint_step(*arguments: Any) -> LinearCall:
    gradient, *step = arguments[JOINT_COUNT:] or [""]
    return read_joint(*arguments[:JOINT_COUNT])._replace(training=Training(Gradient(gradient), *step))


JOINT_LINEAR = Schema(
    "joint_linear",
    f'{JOINT}, str gradient="", bool keeps_columns=False, ScalarType? bias_dtype=None, bool keeps_sums=False',
    lambda call: (*write_joint(call), call.training.gradient.value, *call.training[1:]),
    _read_joint_step,
)
JOINT_LINEAR_INTO = Schema(
    "joint_linear_into",
    f"{JOINT}, Tensor(a!)[] into, bool adds",
    lambda call: (*write_joint(call), list(call.targets), call.accumulates),
    lambda *arguments: read_joint(*arguments[:-2])._replace(targets=arguments[-2], accumulates=arguments[-1]),
)

# ---- A transposed copy by itself


def columns_call(
    x: Tensor, x_scale: Tensor | None, text: str, tensors: list[Tensor], numbers: list[float], recipe: str
) -> ColumnsCall:
    return ColumnsCall(x, x_scale, Chain(text, tensors, numbers), recipe_of(recipe))


# ---- An expert layer

MOE = (
    "Tensor x, Tensor gate_up, Tensor? gate_up_scale, Tensor down, Tensor? down_scale, Tensor ids, Tensor weights, "
    f"{CHAIN}, ScalarType out_dtype, str recipe, Tensor? x_scale=None, Tensor? down_bias=None"
)
MOE_COUNT = MOE.count(",") + 1


def moe_arguments(call: MoECall) -> tuple[Any, ...]:
    return *call[:7], *call.activation, call.out_dtype, key_of(call.recipe), call.x_scale, call.down_bias


def moe_call(*arguments: Any) -> MoECall:
    """The dispatcher leaves out last arguments that have their defaults."""
    text, tensors, numbers, out_dtype, recipe, *rest = arguments[7:MOE_COUNT]
    fields: list[Any] = [*arguments[:7], Chain(text, tensors, numbers), out_dtype, recipe_of(recipe), *rest]
    return MoECall(*fields)
