"""Finds the activations that have fast functions, however they were written out.

A formula is multiplied out into a polynomial, whose variables are its input and smooth functions of
other such polynomials. Two that come out alike are the same function. Nothing is cancelled on the way, as rounding
would not cancel it.
"""

import functools
import math
from collections.abc import Callable, Hashable

from .formula import ONE, Formula, apply, parts_of, substitute, variable

MAX_PARTS = 100  # the search takes the cube of this
MAX_TERMS = 4
TOLERANCE = 2e-7  # constants such as sqrt(2 / pi) are often written to FP32's precision
ROOT_HALF, ROOT_2_OVER_PI, CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715
COEFFICIENTS = (0.5, 1.0, ROOT_HALF, 2 * ROOT_2_OVER_PI, 2 * ROOT_2_OVER_PI * CUBIC)  # that the activations have
SMOOTH = ("add", "sub", "mul", "div", "neg", "exp", "erf", "tanh", "sigmoid")

# A coefficient for each product of variables, which is the set of those with their powers.
Polynomial = dict[frozenset[tuple[Hashable, int]], float]
CONSTANT: frozenset[tuple[Hashable, int]] = frozenset()


class _Unknown(Exception):
    """It is no polynomial that an activation could have."""


def _activation_between(inner: Formula, outer: Formula) -> str | None:
    try:
        return _ACTIVATIONS.get(_as_key(_expand(outer, inner)))
    except _Unknown:
        return None


@functools.cache
def with_fast_activations(
    formula: Formula, between: Callable[[Formula, Formula], str | None] = _activation_between
) -> Formula:
    """`between(inner, outer)` names the activation that gives the one from the other."""
    if len(parts_of(formula)) > MAX_PARTS:
        return formula
    # Outermost first, or the sigmoid inside a SiLU would be taken alone.
    for outer in reversed(parts_of(formula)):
        if outer.function in SMOOTH:
            for inner in parts_of(outer)[:-1]:
                name = between(inner, outer) if inner.number is None else None
                # `1 - sigmoid(x)` is a sigmoid too, but a derivative has the first one already.
                if name and apply(name, inner) is not outer and (name, outer.function) != ("sigmoid", "sub"):
                    return with_fast_activations(substitute(formula, {outer: apply(name, inner)}), between)
    return formula


@functools.lru_cache(4096)
def _expand(formula: Formula, inner: Formula) -> Polynomial:
    if formula is inner:
        return _power_of("input")
    if formula.number is not None:
        return _scaled({CONSTANT: 1.0}, formula.number)
    if formula.function not in SMOOTH:
        raise _Unknown
    first, *rest = (_expand(each, inner) for each in formula.arguments)
    match formula.function:
        case "add" | "sub":
            return _sum(first, _scaled(rest[0], 1 if formula.function == "add" else -1))
        case "mul":
            return _product(first, rest[0])
        case "div":
            return _product(first, _reciprocal(rest[0]))
        case "neg":
            return _scaled(first, -1)
        case "exp":  # only `1 + exp(-x)` is of use, so it keeps the sigmoid's argument
            return _power_of(("exp", _as_key(_scaled(first, -1))))
        case "tanh":  # doubled, its argument has the coefficients of the same activation's sigmoid
            return _power_of(("tanh", _as_key(_scaled(first, 2))))
    return _power_of((formula.function, _as_key(first)))


def _power_of(variable: Hashable) -> Polynomial:
    return {frozenset([(variable, 1)]): 1.0}


def _scaled(polynomial: Polynomial, factor: float) -> Polynomial:
    if not all(1e-4 < abs(factor * each) < 1e4 for each in polynomial.values()):  # FP32 might overflow on the way
        raise _Unknown
    return {term: factor * each for term, each in polynomial.items()}


def _sum(first: Polynomial, second: Polynomial) -> Polynomial:
    if first.keys() & second.keys() or len(first) + len(second) > MAX_TERMS:
        raise _Unknown
    return first | second


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for term, coefficient in first.items():
        for other, factor in _scaled(second, coefficient).items():
            powers = dict(term) | {name: power + dict(term).get(name, 0) for name, power in other}
            total = _sum(total, {frozenset(powers.items()): factor})
    return total


def _reciprocal(polynomial: Polynomial) -> Polynomial:
    match [(list(term), coefficient) for term, coefficient in polynomial.items() if term]:
        case []:
            return {CONSTANT: 1 / polynomial[CONSTANT]}
        case [([(("exp", argument), 1)], 1.0)] if polynomial.get(CONSTANT) == 1:
            return _power_of(("sigmoid", argument))
    raise _Unknown


def _as_key(polynomial: Polynomial) -> Hashable:
    def snapped(value: float) -> float:
        near = (each for each in COEFFICIENTS if math.isclose(abs(value), each, rel_tol=TOLERANCE))
        return math.copysign(next(near, value), value)

    return frozenset((term, snapped(coefficient)) for term, coefficient in polynomial.items())


def _spellings(x: Formula) -> list[tuple[str, Formula]]:
    cubic = (x + x * x * x * CUBIC) * ROOT_2_OVER_PI
    sigmoids = apply("sigmoid", x), (ONE + apply("tanh", x * 0.5)) * 0.5
    return [
        *(("sigmoid", each) for each in sigmoids),
        *(("silu", x * each) for each in sigmoids),
        ("gelu", x * 0.5 * (ONE + apply("erf", x * ROOT_HALF))),
        ("gelu_tanh", x * 0.5 * (ONE + apply("tanh", cubic))),
        ("gelu_tanh", x * apply("sigmoid", cubic * 2)),
    ]


_ACTIVATIONS = {_as_key(_expand(formula, variable("x"))): name for name, formula in _spellings(variable("x"))}
