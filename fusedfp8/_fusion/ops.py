"""Picks the op for a formula: a built-in one if there is one, as those are tuned and may be compiled already."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import epilogues, prologues
from .._lowering.activations import with_fast_activations
from .._lowering.formula import ZERO, CannotLower, Formula, apply, parts_of, substitute, variable
from .._lowering.tracing import WIDTH
from .._ops.contract import Op
from .._ops.formula_ops import op_of_formulas
from ..epilogues.geglu import geglu_exact, geglu_tanh
from ..epilogues.gelu import gelu_exact, gelu_tanh

MAX_OPERANDS = 4  # each takes registers
X, GATE, UP, SUM = map(variable, ("x", "gate", "up", "sum"))
COLUMN, ROW, ELEMENT = map(variable, ("column0", "row0", "element0"))


class Chosen(NamedTuple):
    op: Op
    operands: Sequence[Any]


def _either_way(function: str, a: Formula, b: Formula) -> tuple[Formula, Formula]:
    return apply(function, a, b), apply(function, b, a)


_EPILOGUES = {
    apply("silu", X): epilogues.silu,
    apply("gelu", X): gelu_exact,
    apply("gelu_tanh", X): gelu_tanh,
    apply("maximum", X, 0): epilogues.relu,
    **dict.fromkeys(_either_way("add", X, COLUMN), epilogues.bias),
    **dict.fromkeys(_either_way("add", X, ELEMENT), epilogues.residual),
    **dict.fromkeys(_either_way("mul", X, COLUMN), epilogues.column_scale),
    **dict.fromkeys(_either_way("mul", X, ROW), epilogues.row_scale),
    **dict.fromkeys(_either_way("mul", apply("silu", GATE), UP), epilogues.swiglu),
    **dict.fromkeys(_either_way("mul", apply("gelu", GATE), UP), geglu_exact),
    **dict.fromkeys(_either_way("mul", apply("gelu_tanh", GATE), UP), geglu_tanh),
}


def check_needs_no_rounding(*formulas: Formula) -> None:
    """Fused ops run in FP32 with no rounding between them, where a value that was exact in BF16 may never come up."""
    for part in (part for formula in formulas for part in parts_of(formula)):
        if math.isinf(part.number or 0):
            raise CannotLower("a test for overflow, which depends on the rounding before it")
        is_rounded = all(each.function in ("bfloat16", "lt", "le", "eq", "ne") for each in part.arguments)
        if part.function in ("eq", "ne") and not (is_rounded or ZERO in part.arguments or len({*part.arguments}) == 1):
            raise CannotLower("a test for equality, which depends on the rounding before it")


def built_in_epilogue(formula: Formula) -> Op | None:
    return _EPILOGUES.get(with_fast_activations(formula))


def built_in_when_swapped(formula: Formula) -> Formula | None:
    """With `gate` and `up` exchanged, if that gives a built-in op. A model may compute either first."""
    swapped = substitute(formula, {GATE: UP, UP: GATE})
    return swapped if built_in_epilogue(swapped) else None


def epilogue_for(formula: Formula) -> Op:
    return built_in_epilogue(formula) or op_of_formulas("epilogue", with_fast_activations(formula))


def norm_for(values: Formula, term: Formula, factor: Formula, operands: Sequence[Any]) -> Chosen:
    if values in _either_way("mul", X, COLUMN) and term is X * X and factor.function == "rsqrt":
        (total,) = factor.arguments
        for eps in total.arguments:
            is_scalar = eps.number is not None or eps is variable("scalar1")
            if is_scalar and total in _either_way("add", SUM / WIDTH, eps):
                return Chosen(prologues.rms_norm, operands if eps.number is None else [*operands, eps.number])
    return Chosen(op_of_formulas("prologue", values, term, factor), operands)
