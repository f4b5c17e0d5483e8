"""A torch op takes no object, so a call is flattened on its way in and put together again inside.

A GEMM's tensors are one list, with a word in `roles` for each, and its settings are words in `options`. So a new
feature adds a word, and no schema changes. Exported programs hold these words: each must keep its meaning.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._calls.call import Backprop, ColumnsCall, Gradient, Groups, LinearCall, Training, Weight
from .._calls.chain_call import Earlier
from .._calls.moe_call import MoECall
from .._calls.row_call import KeptRows, RowCall
from .._formats.blocks import FP8
from .._formats.recipe import Recipe, key_of, recipe_of
from .._ops.chain import Chain

CHAIN = "str chain, Tensor[] tensors, float[] numbers"
GEMM = (
    "Tensor[] tensors, str roles, str chain, float[] numbers, ScalarType out_dtype, str options, SymInt expected_rows"
)

ROLES = {"x", "x_scale", "weight", "scale", "bias", "operand", "bounds", "sources"}
ROLES |= {"anchor", "weight_grad_into", "master", "transposed_master"}
FLAGS = {"accumulates", "masked", "tail_is_unread", "may_cast_apart", "copies_transposed", "keeps_sums", "recompute"}
DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
ABSENT = -1


def gemm_arguments(call: LinearCall, backprop: Backprop | None = None) -> tuple[Any, ...]:
    """Without the call's targets. Dynamo traces this, and the graph passes give it nodes for tensors."""
    groups, training = call.groups, call.training
    named: list[tuple[str, Tensor | None]] = [("x", call.x), ("x_scale", call.x_scale)]
    for data, scale, bias in call.weights:
        named += [("weight", data), ("scale", scale), ("bias", bias)]
    named += [("operand", each) for each in call.chain.tensors]
    flags = [("accumulates", call.accumulates), ("may_cast_apart", call.may_cast_apart)]
    flags += [("copies_transposed", training.copies_transposed), ("keeps_sums", training.keeps_sums)]
    if groups is not None:
        named += [("bounds", groups.bounds), ("sources", groups.sources)]
        flags += [("masked", groups.masked), ("tail_is_unread", not groups.tail_is_read)]
    if backprop is not None:
        named += [("anchor", backprop.anchor), ("weight_grad_into", backprop.weight_grad_into)]
        named += [*[("master", each) for each in backprop.masters], ("transposed_master", backprop.transposed_master)]
        flags += [("recompute", backprop.recompute)]

    options = ["recipe=" + key_of(call.recipe), *[flag for flag, is_set in flags if is_set]]
    if training.gradient.value:
        options.append("gradient=" + training.gradient.value)
    if training.bias_dtype is not None:
        options.append("bias_dtype=" + DTYPES[training.bias_dtype])
    tensors = [tensor for _, tensor in named if tensor is not None]
    roles = " ".join([role for role, tensor in named if tensor is not None])
    rest = call.out_dtype, ";".join(options), 0 if groups is None else groups.expected_rows
    return tensors, roles, call.chain.text, call.chain.numbers, *rest


class _Form(NamedTuple):
    """What the words say. A compiled model reads them at every call."""

    places: dict[str, list[int]]  # of each role's tensors
    weights: list[list[int]]  # the places of each one's data, scale and bias
    flags: set[str]
    recipe: Recipe
    training: Training

    def one(self, role: str, tensors: Sequence[Any]) -> Any:
        return tensors[self.places[role][0]] if self.places[role] else None

    def every(self, role: str, tensors: Sequence[Any]) -> list[Any]:
        return [tensors[place] for place in self.places[role]]


@functools.cache
def _form(roles: str, options: str) -> _Form:
    settings = {name: value for name, _, value in (word.partition("=") for word in options.split(";"))}
    if unknown := (set(roles.split()) - ROLES) | (settings.keys() - FLAGS - {"recipe", "gradient", "bias_dtype"}):
        raise ValueError(f"this fusedfp8 does not know the GEMM's {min(unknown)!r}: a later one may have exported it")
    places: dict[str, list[int]] = {role: [] for role in ROLES}
    weights: list[list[int]] = []
    for place, role in enumerate(roles.split()):
        places[role].append(place)
        if role == "weight":
            weights.append([place, ABSENT, ABSENT])
        elif role in ("scale", "bias"):
            weights[-1][Weight._fields.index(role)] = place
    bias_dtype = next((dtype for dtype, name in DTYPES.items() if name == settings.get("bias_dtype")), None)
    gradient, flags = Gradient(settings.get("gradient", "")), settings.keys() & FLAGS
    training = Training(gradient, "copies_transposed" in flags, bias_dtype, "keeps_sums" in flags)
    return _Form(places, weights, flags, recipe_of(settings["recipe"]), training)


def gemm_call(
    tensors: Sequence[Any],
    roles: str,
    chain: str,
    numbers: list[float],
    out_dtype: torch.dtype,
    options: str,
    expected_rows: int,
    targets: Sequence[Any] = (),
) -> LinearCall:
    form, or_none = _form(roles, options), [*tensors, None]
    groups = None
    if (bounds := form.one("bounds", tensors)) is not None:
        sources, tail_is_read = form.one("sources", tensors), "tail_is_unread" not in form.flags
        groups = Groups(bounds, "masked" in form.flags, expected_rows, sources, tail_is_read)
    return LinearCall(
        tensors[0],
        form.one("x_scale", tensors),
        [Weight(tensors[data], or_none[scale], or_none[bias]) for data, scale, bias in form.weights],
        Chain(chain, form.every("operand", tensors), numbers),
        out_dtype,
        form.recipe,
        targets,
        "accumulates" in form.flags,
        groups,
        form.training,
        "may_cast_apart" in form.flags,
    )


def gemm_backprop(
    tensors: Sequence[Tensor], roles: str, chain: str, numbers: Any, out_dtype: Any, options: str, expected_rows: int
) -> Backprop:
    form = _form(roles, options)
    return Backprop(
        form.one("anchor", tensors),
        form.one("weight_grad_into", tensors),
        "recompute" in form.flags,
        form.every("master", tensors),
        form.one("transposed_master", tensors),
    )


# ---- A chain of GEMMs

GEMM_CHAIN = "Tensor[] tensors, str steps, float[] numbers"
# No op's key holds a space.
BETWEEN_STEPS, BETWEEN_FIELDS = " || ", " | "
GIVEN = "-"
OUT_DTYPES = DTYPES | {FP8: "float8_e4m3fn"}


def chain_arguments(steps: Sequence[LinearCall]) -> tuple[Any, ...]:
    """Each step has a GEMM's words, and says of each tensor whether it is given, or which step's product it is."""
    given, texts, all_numbers = [], [], []
    for step in steps:
        tensors, roles, chain, numbers, out_dtype, options, _ = gemm_arguments(step)
        origins = " ".join([str(each.step) if isinstance(each, Earlier) else GIVEN for each in tensors])
        texts.append(BETWEEN_FIELDS.join([origins, roles, chain, str(len(numbers)), OUT_DTYPES[out_dtype], options]))
        given += [each for each in tensors if not isinstance(each, Earlier)]
        all_numbers += numbers
    return given, BETWEEN_STEPS.join(texts), all_numbers


@functools.cache
def _step_forms(text: str) -> list[tuple[Any, ...]]:
    dtypes, forms = {name: dtype for dtype, name in OUT_DTYPES.items()}, []
    for step in text.split(BETWEEN_STEPS):
        origins, roles, chain, count, out_dtype, options = step.split(BETWEEN_FIELDS)
        earlier = [None if word == GIVEN else Earlier(int(word)) for word in origins.split()]
        forms.append((earlier, roles, chain, int(count), dtypes[out_dtype], options))
    return forms


def chain_steps(tensors: Sequence[Any], text: str, numbers: list[float]) -> list[LinearCall]:
    given, steps = iter(tensors), []
    for earlier, roles, chain, count, out_dtype, options in _step_forms(text):
        own = [next(given) if each is None else each for each in earlier]
        steps.append(gemm_call(own, roles, chain, numbers[:count], out_dtype, options, 0))
        numbers = numbers[count:]
    return steps


# ---- A row pass

ROW_PASS = f"Tensor x, {CHAIN}, str recipe, str kept"


def row_arguments(call: RowCall) -> tuple[Any, ...]:
    return (
        call.x,
        *call.prologue,
        key_of(call.recipe),
        " ".join([f"{after}:{DTYPES[each]}" for after, each in call.kept]),
    )


def row_call(x: Tensor, text: str, tensors: list[Tensor], numbers: list[float], recipe: str, kept: str) -> RowCall:
    return RowCall(x, Chain(text, tensors, numbers), recipe_of(recipe), _kept_rows(kept))


@functools.cache
def _kept_rows(text: str) -> tuple[KeptRows, ...]:
    dtypes = {name: dtype for dtype, name in DTYPES.items()}
    return tuple(KeptRows(int(after), dtypes[name]) for after, name in (word.split(":") for word in text.split()))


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
