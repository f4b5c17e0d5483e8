"""Finds the activations that have fast functions, however they were written out.

Models and PyTorch's decompositions spell each in many ways, so they are known by their values. That is sound for
formulas made of smooth functions alone: those have no corner that could hide between the probes, or beyond them.
"""

import functools
import math
import operator
from collections.abc import Callable

from .formula import Formula, apply, parts_of, substitute

PROBES = (-300.0, -20.0, -6.0, -3.1, -2.0, -1.3, -0.6, -0.1, 0.0, 0.02, 0.4, 1.0, 1.7, 2.6, 4.2, 9.0, 70.0, 1e4)
TOLERANCE = 2e-7  # constants such as sqrt(2 / pi) are often written to FP32's precision
MAX_PARTS = 100  # the search takes the cube of this


def _exp(x: float) -> float:
    return math.exp(min(x, 700))


def _sigmoid(x: float) -> float:
    return 1 / (1 + _exp(-x))


ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
SMOOTH: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda a, b: a / b if b else math.nan,
    "neg": operator.neg,
    "exp": _exp,
    "erf": math.erf,
    "tanh": math.tanh,
    "sigmoid": _sigmoid,
}


@functools.cache
def with_fast_activations(formula: Formula) -> Formula:
    if len(parts_of(formula)) > MAX_PARTS:
        return formula
    # Outermost first, or the sigmoid inside a SiLU would be taken alone.
    for outer in reversed(parts_of(formula)):
        if outer.function in SMOOTH:
            for inner in parts_of(outer)[:-1]:
                name = _activation_between(inner, outer)
                # `1 - sigmoid(x)` is a sigmoid too, but a derivative has the first one already.
                if name and apply(name, inner) is not outer and (name, outer.function) != ("sigmoid", "sub"):
                    return with_fast_activations(substitute(formula, {outer: apply(name, inner)}))
    return formula


def _activation_between(inner: Formula, outer: Formula) -> str | None:
    if inner.number is not None:
        return None
    names = list(ACTIVATIONS)
    for probe in PROBES:
        value = _value_of(outer, {inner: probe})
        # Far to the left each is nearly zero, which gives away an added epsilon.
        tolerance = 1e-40 if probe == PROBES[0] else TOLERANCE * max(1, probe)
        names = [name for name in names if abs(value - ACTIVATIONS[name](probe)) <= tolerance]
        if not names:
            return None
    return names[0]


def _value_of(formula: Formula, known: dict[Formula, float]) -> float:
    """NaN unless it is a smooth function of what is known."""
    if formula not in known:
        if formula.function in SMOOTH:
            known[formula] = SMOOTH[formula.function](*(_value_of(each, known) for each in formula.arguments))
        else:
            known[formula] = math.nan if formula.number is None else formula.number
    return known[formula]
