"""The CUDA that format 2 derived, wherever today's differs. It never runs: exported keys hold its digest."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._lowering import aten
from .._lowering.activations import with_fast_activations
from .._lowering.formula import Formula, apply
from .._lowering.tracing import trace_as_written

PROBES = (-300.0, -20.0, -6.0, -3.1, -2.0, -1.3, -0.6, -0.1, 0.0, 0.02, 0.4, 1.0, 1.7, 2.6, 4.2, 9.0, 70.0, 1e4)


def trace(function: Callable[..., Any], shapes: Mapping[str, tuple[int, ...]]) -> list[Formula]:
    return [with_fast_activations(each, _by_probes) for each in trace_as_written(function, shapes, _lower)]


def _lower(op: object, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype, read: Any) -> Formula:
    name = aten.name_of(op)
    if name == "lerp":
        return aten.apply_rule(lambda a, b, weight: a + (b - a) * weight, args, kwargs, read)
    if name == "floor_divide" or kwargs.get("rounding_mode") == "floor":
        a, b = map(read, args)
        return aten.where(b, apply("round", (a - aten.ARITHMETIC["remainder"](a, b)) / b), a / b)
    return aten.apply_rule(aten.rule_for(op, kwargs, dtype), args, kwargs, read)


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(min(-x, 700)))


ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
FUNCTIONS: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": lambda a, b: a / b if b else math.nan,
    "exp": lambda x: math.exp(min(x, 700)),
    "erf": math.erf,
    "tanh": math.tanh,
    "sigmoid": _sigmoid,
}


def _by_probes(inner: Formula, outer: Formula) -> str | None:
    def agrees(activation: Callable[[float], float], probe: float) -> bool:
        tolerance = 1e-40 if probe == PROBES[0] else 2e-7 * max(1, probe)
        return abs(_value_of(outer, {inner: probe}) - activation(probe)) <= tolerance

    return next((name for name, each in ACTIVATIONS.items() if all(agrees(each, probe) for probe in PROBES)), None)


def _value_of(formula: Formula, known: dict[Formula, float]) -> float:
    if formula not in known:
        if formula.function in FUNCTIONS:
            known[formula] = FUNCTIONS[formula.function](*(_value_of(each, known) for each in formula.arguments))
        else:
            known[formula] = math.nan if formula.number is None else formula.number
    return known[formula]
