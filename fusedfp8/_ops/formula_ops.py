"""Ops that fusion makes up. Each key spells out its formula, as a cached graph runs in processes that never fused it.

The variables are `x`, or `gate` and `up`, and operands named by their kind and position, as in `column0`.
"""

import functools
import re

import torch

from .._lowering.formula import Formula, evaluate, from_text, to_cuda, to_text, variables_of
from .contract import ROW_PASS, Cuda, Kind, Op, Parameter, with_named_sums

PREFIXES = {
    Kind.Scalar: "scalar",
    Kind.PerRow: "row",
    Kind.PerColumn: "column",
    Kind.PerElement: "element",
    Kind.PerBatch: "batch",
}


def operand_name(kind: Kind, position: int) -> str:
    return f"{PREFIXES[kind]}{position}"


def op_of_formulas(stage: str, *formulas: Formula) -> Op:
    """They are the body, and for a prologue that sums along a row, its term and its factor."""
    return op_of_key(stage + "=" + "|".join(map(to_text, formulas)))


def prologue_with_sums(formula: Formula) -> Op:
    """A prologue that may read sums along the row. Its key lists their terms after its body."""
    formulas = with_named_sums(formula)
    return op_of_formulas(ROW_PASS if len(formulas) > 1 else "prologue", *formulas)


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
    sum_names = [f"sum{index}" for index in range(len(formulas) - 1)] if stage == ROW_PASS else ["sum"]
    found = [re.fullmatch(r"([a-z]+)(\d+)", name) for name in names - {*inputs, *sum_names, "width"}]
    operands = sorted((int(each[2]), each[0], kinds[each[1]]) for each in found if each and each[1] in kinds)
    is_whole = len(formulas) > 1 if stage == ROW_PASS else stage in ("prologue", "epilogue") and len(formulas) in (1, 3)
    if len(operands) != len(found) or not is_whole:
        raise ValueError(f"{key!r} is not an op's key")
    parameters = tuple(Parameter(name, kind, None) for _, name, kind in operands)

    def meaning(*values: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        x = values[0]
        known: dict[str, torch.Tensor | float] = dict(zip([*inputs, *(each.name for each in parameters)], values))
        known["width"] = x.shape[-1]
        for name, term in zip(sum_names, formulas[1:]):
            known[name] = evaluate(term, known, x).expand_as(x).sum(-1, keepdim=True)
        body = evaluate(formulas[0], known, x)
        if seconds:
            return torch.cat([each.expand_as(x) for each in (body, evaluate(seconds[0], known, x))], -1)
        return body if stage == ROW_PASS or len(formulas) == 1 else (body, evaluate(formulas[2], known, x))

    body, *rest = (Cuda(to_cuda(formula), "fused", 1) for formula in formulas)
    if stage == ROW_PASS:
        return Op("fused", "prologue", False, parameters, body, None, None, meaning, key, sums=tuple(rest))
    term, factor = rest or (None, None)
    second = Cuda(to_cuda(seconds[0]), "fused", 1) if seconds else None
    return Op("fused", stage, len(inputs) == 2, parameters, body, term, factor, meaning, key, second)
