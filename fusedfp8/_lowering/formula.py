"""`Formula`: a pointwise expression, and its forms as CUDA, as PyTorch and as text."""

import functools
import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from .functions import FUNCTIONS

VARIABLE, CONSTANT = "variable", "constant"


class CannotLower(Exception):
    """Its message is the name of the obstacle."""


@dataclass(frozen=True, eq=False)
class Formula:
    """Make one with `variable`, `constant` or `apply`. Equal formulas are then the same object."""

    function: str
    arguments: tuple["Formula", ...] = ()
    text: str = ""  # of a variable or a constant

    def __add__(self, other: "Value") -> "Formula":
        return apply("add", self, other)

    def __sub__(self, other: "Value") -> "Formula":
        return apply("sub", self, other)

    def __mul__(self, other: "Value") -> "Formula":
        return self if other is ONE else apply("mul", self, other)

    def __truediv__(self, other: "Value") -> "Formula":
        return apply("div", self, other)

    def __neg__(self) -> "Formula":
        return apply("neg", self)

    @property
    def number(self) -> float | None:
        return float(self.text) if self.function == CONSTANT else None


Value = Formula | float


@functools.cache
def _interned(function: str, arguments: tuple[Formula, ...], text: str) -> Formula:
    return Formula(function, arguments, text)


def variable(name: str) -> Formula:
    return _interned(VARIABLE, (), name)


def constant(number: float) -> Formula:
    return _interned(CONSTANT, (), f"{float(number):+}")


def apply(function: str, *arguments: Value) -> Formula:
    return _interned(function, tuple(each if isinstance(each, Formula) else constant(each) for each in arguments), "")


ZERO, ONE = constant(0), constant(1)


def parts_of(formula: Formula) -> list[Formula]:
    """Each once, after its arguments."""
    found: dict[Formula, None] = {}
    pending = [formula]
    while pending:
        if (argument := next((each for each in pending[-1].arguments if each not in found), None)) is None:
            found[pending.pop()] = None
        else:
            pending.append(argument)
    return list(found)


def variables_of(formula: Formula) -> list[str]:
    return [part.text for part in parts_of(formula) if part.function == VARIABLE]


def substitute(formula: Formula, replacements: Mapping[Formula, Formula]) -> Formula:
    new = dict(replacements)
    for part in parts_of(formula):
        if part not in new:
            new[part] = apply(part.function, *(new[each] for each in part.arguments)) if part.arguments else part
    return new[formula]


def _literal(number: float) -> str:
    rounded = torch.finfo(torch.float32).max * (1 + 2**-25)
    if math.isnan(number):
        return "__uint_as_float(0x7fc00000)"
    if abs(number) > rounded:
        return "__uint_as_float(0x7f800000)" if number > 0 else "__uint_as_float(0xff800000)"
    return f"{struct.unpack('f', struct.pack('f', number))[0]:#.9g}f"


def to_cuda(formula: Formula) -> str:
    """The body of a device function."""
    names, lines = {}, list[str]()
    for part in parts_of(formula):
        if part.arguments:
            names[part] = f"value_{len(lines)}_"
            value = FUNCTIONS[part.function].cuda.format(*(names[each] for each in part.arguments))
            lines.append(f"const float {names[part]} = {value};")
        else:
            names[part] = part.text if part.number is None else _literal(part.number)
    return " ".join([*lines, f"return {names[formula]};"])


def evaluate(formula: Formula, inputs: Mapping[str, torch.Tensor | float], like: torch.Tensor) -> torch.Tensor:
    values: dict[Formula, torch.Tensor] = {}
    for part in parts_of(formula):
        if part.arguments:
            values[part] = FUNCTIONS[part.function].meaning(*(values[each] for each in part.arguments))
        else:
            value = inputs[part.text] if part.number is None else part.number
            values[part] = value if isinstance(value, torch.Tensor) else like.new_full((), value)
    return values[formula]


def to_text(formula: Formula) -> str:
    """As in `silu(gate);mul(#0,up)`, where `#0` is the value of the first step."""
    names, steps = {}, list[str]()
    for part in parts_of(formula):
        names[part] = f"#{len(steps)}" if part.arguments else part.text
        if part.arguments:
            steps.append(f"{part.function}({','.join(names[each] for each in part.arguments)})")
    return ";".join(steps) or formula.text


def from_text(text: str) -> Formula:
    """Text may come from a file, so nothing but known functions, numbers and plain names gets through."""
    steps: list[Formula] = []

    def argument(word: str) -> Formula:
        if word.startswith("#") and int(word[1:]) in range(len(steps)):
            return steps[int(word[1:])]
        return variable(word) if re.fullmatch("[a-z][a-z0-9]*", word) else constant(float(word))

    if "(" not in text:
        return argument(text)
    for step in text.split(";"):
        function, _, arguments = step.removesuffix(")").partition("(")
        if function not in FUNCTIONS:
            raise ValueError(f"{function!r} is not a function that a formula may hold")
        steps.append(apply(function, *map(argument, arguments.split(","))))
    return steps[-1]
