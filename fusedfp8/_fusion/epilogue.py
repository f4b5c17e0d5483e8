"""Takes the pointwise ops after a GEMM, or after a gate and an up projection, into its epilogue."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .._lowering.aten import lower, name_of
from .._lowering.formula import CannotLower, Formula, parts_of, variable, variables_of
from .._ops.contract import Kind, Op
from .._ops.formula_ops import operand_name
from . import nodes
from .nodes import Builder, real_constant, same, uniform_value, value, width
from .ops import GATE, MAX_OPERANDS, UP, X, built_in_epilogue, check_needs_no_rounding, epilogue_for

MAX_PARTS = 48  # the tensor cores idle while an epilogue runs


class Operand(NamedTuple):
    node: fx.Node
    kind: Kind
    reader: fx.Node  # against whose shape it broadcasts


class Region(NamedTuple):
    """Pointwise nodes, of which only the last is read from outside."""

    last: fx.Node
    formula: Formula
    operands: list[Operand]


class Growth:
    """Follows the readers of a product in the graph's order, until one of them cannot be taken."""

    def __init__(self, starts: Sequence[fx.Node], may_take: Callable[[fx.Node], bool]) -> None:
        inputs = [X] if len(starts) == 1 else [GATE, UP]
        self.product, self.formulas = starts[0], dict(zip(starts, inputs))
        self.operands: list[Operand] = []
        self.region: Region | None = None
        self.obstacle = ""  # why ops that look fusable were left
        waiting = {user for start in starts for user in start.users}
        while waiting and may_take(node := min(waiting)) and self._take(node):
            waiting = waiting - {node} | set(node.users)
            if nodes.is_copy(node) or not nodes.is_float(node):
                continue
            is_only_exit = all(waiting.isdisjoint(each.users) for each in self.formulas if each is not node)
            if is_only_exit and set(inputs) <= set(parts_of(self.formulas[node])):
                self.region = Region(node, self.formulas[node], list(self.operands))
            if nodes.is_cast(node) and value(node).dtype != value(self.product).dtype:
                break  # a rounding that the model asked for
        ends_in_norm = any(name_of(each.target) in ("mean", "sum", "var_mean") for each in waiting)
        readers = [reader for start in starts for reader in nodes.readers(start)]
        if (
            not (self.region or self.obstacle or ends_in_norm)
            and len(readers) > 1
            and any(map(nodes.is_pointwise, readers))
        ):
            self.obstacle = "its result has another reader"

    def _take(self, node: fx.Node) -> bool:
        if nodes.keeps_rows(node):
            self.formulas[node] = self.formulas[nodes.source(node)]
            return True
        if not all(nodes.same_matrix(node, each) for each in node.all_input_nodes if each in self.formulas):
            return False
        if value(node).device != value(self.product).device or value(node).dtype == torch.float64:
            return False
        try:
            formula = lower(node.target, node.args, node.kwargs, value(node).dtype, lambda each: self._read(each, node))
            if len(parts_of(formula)) > MAX_PARTS or len(self.operands) > MAX_OPERANDS:
                raise CannotLower(f"more than {MAX_PARTS} steps or {MAX_OPERANDS} operands")
            check_needs_no_rounding(formula)
        except CannotLower as obstacle:
            if nodes.is_pointwise(node):
                self.obstacle = f"an epilogue cannot hold {obstacle}"
            return False
        self.formulas[node] = formula
        return True

    def _read(self, argument: Any, reader: fx.Node) -> Formula:
        if not isinstance(argument, fx.Node):
            return real_constant(argument)
        if argument in self.formulas:
            return self.formulas[argument]
        if (filled := uniform_value(argument)) is not None:
            return filled
        node = nodes.original(argument, nodes.is_exact_cast)
        if not (nodes.is_float(node) or (nodes.is_tensor(node) and value(node).ndim == 0)):
            raise CannotLower("an operand that is not a float tensor")
        # A size of one that is only this batch's must not decide what is fused, or bits would depend on the batch.
        if value(node).ndim == 0:
            kind = Kind.Scalar
        elif same(width(node), width(reader)):
            kind = _kind_of_wide(node, reader)
        elif same(width(node), 1):
            kind = Kind.PerRow
        else:
            raise CannotLower("an operand whose width changes")
        for position, known in enumerate(self.operands):
            if known.node is node and nodes.same_shape(value(known.reader).shape, value(reader).shape):
                return variable(operand_name(kind, position))
        self.operands.append(Operand(node, kind, reader))
        return variable(operand_name(kind, len(self.operands) - 1))


def _kind_of_wide(node: fx.Node, reader: fx.Node) -> Kind:
    """Of an operand with its reader's width. Any of these kinds gives the same bits."""
    if value(node).ndim == 1:
        return Kind.PerColumn
    is_per_sample = not nodes.same_matrix(node, reader) and nodes.spreads_evenly(node, reader)
    return Kind.PerBatch if is_per_sample else Kind.PerElement


def operands_of(region: Region, builder: Builder) -> list[tuple[fx.Node, Kind]]:
    """Those that its formula reads, each in the shape that an epilogue takes."""
    used = set(variables_of(region.formula))
    operands = [each for index, each in enumerate(region.operands) if operand_name(each.kind, index) in used]
    return [(_prepared(operand, builder), operand.kind) for operand in operands]


def op_for(region: Region) -> tuple[Op | None, str]:
    """With its name in a summary."""
    if region.formula is X:
        return None, "a change of dtype"
    op = epilogue_for(region.formula)
    return op, op.name if built_in_epilogue(region.formula) else op.key


def _prepared(operand: Operand, builder: Builder) -> fx.Node:
    result = value(operand.reader)
    if operand.kind is Kind.Scalar:
        return builder.scalar_on(result.device, operand.node)
    if operand.kind is Kind.PerColumn:
        return operand.node
    if operand.kind is Kind.PerBatch:
        return builder.reshape(operand.node, [nodes.rows(operand.node), 1, width(operand.node)])
    return builder.expand(operand.node, [*result.shape[:-1], width(operand.node)])
