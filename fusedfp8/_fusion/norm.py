"""Finds the RMSNorm before a GEMM: a product of pointwise values and a function of each row's sum of squares."""

import functools
from typing import Any, NamedTuple

from torch import fx

from .._lowering.aten import lower, name_of
from .._lowering.formula import ONE, CannotLower, Formula, apply, substitute, variable, variables_of
from .._lowering.tracing import WIDTH
from .._ops.contract import Kind
from .._ops.formula_ops import operand_name
from . import nodes
from .nodes import real_constant, same, source, uniform_value, value, width
from .ops import MAX_OPERANDS, SUM, Chosen, X, norm_for

MAX_NODES = 64


class Norm(NamedTuple):
    x: fx.Node
    chosen: Chosen


def find_norm(result: fx.Node) -> Norm | None:
    """None if `result` is no norm's at all. `CannotLower` says why one cannot be a prologue."""
    reduction = _nearest_reduction(result)
    x = reduction and _squared(source(reduction))
    if reduction is None or x is None or not nodes.same_matrix(x, result) or not nodes.is_float(x):
        return None
    reader = _Reader(x, reduction)
    columns = int(width(x))
    means = dict.fromkeys((SUM / columns, SUM * (1 / columns)), SUM / WIDTH)
    values, factor = _split(substitute(reader.wide(result), means))
    # The operands are numbered afresh, columns first, so that equal norms are one op however they are written.
    used = dict.fromkeys(variables_of(values) + variables_of(factor))
    operands = sorted((reader.operands[name] for name in used if name in reader.operands), key=_is_scalar)
    if not all(_is_scalar(reader.operands[name]) for name in variables_of(factor) if name in reader.operands):
        raise CannotLower("a row factor that differs between columns")
    if len(operands) > MAX_OPERANDS:
        raise CannotLower(f"more than {MAX_OPERANDS} operands")
    names = {
        variable("$" + node.name): variable(operand_name(_kind(node), index)) for index, node in enumerate(operands)
    }
    return Norm(x, norm_for(substitute(values, names), X * X, substitute(factor, names), operands))


def _is_scalar(node: fx.Node) -> bool:
    return value(node).ndim == 0


def _kind(node: fx.Node) -> Kind:
    return Kind.Scalar if _is_scalar(node) else Kind.PerColumn


def _nearest_reduction(result: fx.Node) -> fx.Node | None:
    pending, found = [result], []
    for node in pending:
        name = name_of(node.target)
        if name in ("mean", "sum"):
            dimensions = node.args[1] if len(node.args) > 1 else None
            if dimensions in ([-1], [value(source(node)).ndim - 1]):
                found.append(node)
        elif len(pending) < MAX_NODES and name and nodes.is_tensor(node):
            is_product = name in ("mul", "div", "expand") or nodes.is_cast(node) or nodes.is_reshape(node)
            if is_product or not same(width(node), width(result)):
                pending += [each for each in node.all_input_nodes if nodes.is_tensor(each) and each not in pending]
    return max(found, default=None)


def _squared(node: fx.Node) -> fx.Node | None:
    node = nodes.original(node, lambda each: nodes.is_cast(each) or nodes.keeps_rows(each))
    name = name_of(node.target)
    if name not in ("pow", "mul") or not nodes.is_tensor(node.args[0]):
        return None
    x, other = nodes.original(source(node)), node.args[1]
    is_square = other == 2 if name == "pow" else isinstance(other, fx.Node) and nodes.original(other) is x
    if not is_square:
        return None
    return nodes.original(source(x)) if name_of(x.target) == "abs" else x


class _Reader:
    """Reads the nodes between x and the norm's result. Each is as wide as x, or has one value for each row."""

    def __init__(self, x: fx.Node, reduction: fx.Node) -> None:
        self.x, self.reduction = x, reduction
        self.operands: dict[str, fx.Node] = {}
        self.visits = 0

    def wide(self, node: Any) -> Formula:
        if not nodes.is_tensor(node) or not same(width(node), width(self.x)):
            return self.narrow(node)
        if node is self.x:
            return X
        if nodes.keeps_rows(node):
            return self.wide(source(node))
        try:
            return self._lower(node, self.wide)
        except CannotLower:
            if value(node).ndim != 1 or not nodes.is_float(node):
                raise
            return self._operand(node)

    def narrow(self, node: Any) -> Formula:
        if not isinstance(node, fx.Node):
            return real_constant(node)
        if not nodes.is_tensor(node):
            raise CannotLower("a size that changes")
        if node is self.reduction:
            return SUM if name_of(node.target) == "sum" else SUM / WIDTH
        if _is_scalar(node) and node.op != "call_function":
            return self._operand(node)
        if nodes.is_reshape(node):
            return self.narrow(source(node))
        try:
            return self._lower(node, self.narrow)
        except CannotLower:
            if not _is_scalar(node):
                raise
            return self._operand(node)

    def _lower(self, node: fx.Node, read: Any) -> Formula:
        self.visits += 1
        if (filled := uniform_value(node)) is not None:
            return filled
        if not name_of(node.target) or self.visits > MAX_NODES or value(node).device != value(self.x).device:
            raise CannotLower("a factor that is not one vector for all tokens")
        return lower(node.target, node.args, node.kwargs, value(node).dtype, read)

    def _operand(self, node: fx.Node) -> Formula:
        self.operands["$" + node.name] = node
        return variable("$" + node.name)


def _split(formula: Formula) -> tuple[Formula, Formula]:
    """Into the values that are cast, and the row's factor."""
    values, factors = [], []
    for part, divides in _factors(formula):
        names = variables_of(part)
        if "sum" not in names:
            values.append((part, divides))
        elif "x" in names:
            raise CannotLower("an op after its row factor that is not a multiplication")
        else:
            factors.append(
                (apply("rsqrt", *part.arguments), False) if divides and part.function == "sqrt" else (part, divides)
            )
    if not factors or not any("x" in variables_of(part) for part, _ in values):
        raise CannotLower("a row factor that multiplies something other than the row")
    values.sort(key=lambda each: each[0] is not X)
    return _product(values), _product(factors)


def _factors(formula: Formula, divides: bool = False) -> list[tuple[Formula, bool]]:
    if formula is ONE:
        return []
    if formula.function not in ("mul", "div"):
        return [(formula, divides)]
    left, right = formula.arguments
    return _factors(left, divides) + _factors(right, divides != (formula.function == "div"))


def _product(factors: list[tuple[Formula, bool]]) -> Formula:
    def multiply(total: Formula, each: tuple[Formula, bool]) -> Formula:
        part, divides = each
        if divides:
            return total / part
        return part if total is ONE else total * part

    return functools.reduce(multiply, factors, ONE)
