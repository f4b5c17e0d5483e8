"""Ops that fusion makes up. Each key spells out its formula, as a cached graph runs in processes that never fused it.

The variables are `x`, or `gate` and `up`, and operands named by their kind and position, as in `column0`.
"""

import functools
import re

import torch

from .._lowering.formula import Formula, evaluate, from_text, to_cuda, to_text, variables_of
from .contract import Cuda, Kind, Op, Parameter

PREFIXES = {Kind.Scalar: "scalar", Kind.PerRow: "row", Kind.PerColumn: "column", Kind.PerElement: "element"}


def operand_name(kind: Kind, position: int) -> str:
    return f"{PREFIXES[kind]}{position}"


def op_of_formulas(stage: str, *formulas: Formula) -> Op:
    """They are the body, and for a prologue that sums along a row, its term and its factor."""
    return op_of_key(stage + "=" + "|".join(map(to_text, formulas)))


def doubling_prologue(first: Formula, second: Formula) -> Op:
    """Two results side by side, as a gate's derivative has. It serves a training GEMM, with x of whole blocks."""
    return op_of_key(f"prologue={to_text(first)}&{to_text(second)}")


@functools.cache
def op_of_key(key: str) -> Op:
    stage, _, text = key.partition("=")
    text, _, second_text = text.partition("&")
    formulas = [from_text(each) for each in text.split("|")]
    seconds = [from_text(second_text)] if second_text else []
    names = {name for formula in (*formulas, *seconds) for name in variables_of(formula)}
    inputs = ["gate", "up"] if "gate" in names else ["x"]
    kinds = {prefix: kind for kind, prefix in PREFIXES.items()}
    found = [re.fullmatch(r"([a-z]+)(\d+)", name) for name in names - {*inputs, "sum", "width"}]
    operands = sorted((int(each[2]), each[0], kinds[each[1]]) for each in found if each and each[1] in kinds)
    if len(operands) != len(found) or stage not in ("prologue", "epilogue") or len(formulas) not in (1, 3):
        raise ValueError(f"{key!r} is not an op's key")
    parameters = tuple(Parameter(name, kind, None) for _, name, kind in operands)

    def meaning(*values: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        x, known = values[0], dict(zip([*inputs, *(each.name for each in parameters)], values))
        body, *terms = (evaluate(formula, known, x) for formula in formulas[:2])
        if seconds:
            return torch.cat([each.expand_as(x) for each in (body, evaluate(seconds[0], known, x))], -1)
        if not terms:
            return body
        return body, evaluate(formulas[2], {**known, "sum": terms[0].sum(-1, keepdim=True), "width": x.shape[-1]}, x)

    body, *rest = (Cuda(to_cuda(formula), "fused", 1) for formula in formulas)
    term, factor = rest or (None, None)
    second = Cuda(to_cuda(seconds[0]), "fused", 1) if seconds else None
    return Op("fused", stage, len(inputs) == 2, parameters, body, term, factor, meaning, key, second)
