"""Takes the pointwise ops before a training GEMM into its prologue, where that leaves Inductor one kernel fewer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .._calls.call import Gradient
from .._formats.blocks import BLOCK
from .._lowering.activations import with_fast_activations
from .._lowering.aten import lower, name_of
from .._lowering.formula import CannotLower, Formula, parts_of, substitute, variable, variables_of
from .._ops.contract import Kind, Op
from .._ops.formula_ops import doubling_prologue, op_of_formulas, operand_name
from . import nodes
from .epilogue import MAX_PARTS
from .gemm import Gemm, adding_like, dtype_of, hand_over, region_of, rewrite, with_op
from .limits import Limits
from .nodes import real_constant, same, source, uniform_value, value, width
from .ops import MAX_OPERANDS, X, check_needs_no_rounding
from .side_by_side import SIDE_BY_SIDE


class Prologue(NamedTuple):
    op: Op
    x: fx.Node
    operands: list[tuple[fx.Node, Kind]]


class NothingToGain(Exception):
    """Inductor would run a kernel all the same, and that one does the pointwise ops for nothing."""


def find_prologue(gemm: Gemm, limits: Limits, is_backward: Callable[[fx.Node], bool]) -> Prologue | None:
    """`CannotLower` says why pointwise ops that the GEMM would gain by cannot be its prologue."""
    x = nodes.original(gemm.call.x)
    halves = _halves(x) if gemm.call.training.gradient is Gradient.INPUT else None
    reader = _Reader(gemm, halves[0] if halves else x, limits, is_backward)
    try:
        formulas = [reader.read(each) for each in halves or [x]]
        reader.check_readers([x] if halves else [])
    except NothingToGain:
        return None
    leaves = {name: reader.leaves[name] for formula in formulas for name in variables_of(formula)}
    first = next((name for name, (_, kind) in leaves.items() if kind is Kind.PerElement), None)
    if first is None or not any(formula.arguments for formula in formulas):
        return None
    if reader.obstacle:
        raise CannotLower(reader.obstacle)

    x = leaves.pop(first)[0]
    names = {variable(name): variable(operand_name(leaves[name][1], index)) for index, name in enumerate(leaves)}
    formulas = [with_fast_activations(substitute(each, names | {variable(first): X})) for each in formulas]
    if len(leaves) > MAX_OPERANDS or any(len(parts_of(each)) > MAX_PARTS for each in formulas):
        raise CannotLower(f"more than {MAX_PARTS} steps or {MAX_OPERANDS} operands")
    check_needs_no_rounding(*formulas)
    op = doubling_prologue(*formulas) if halves else op_of_formulas("prologue", *formulas)
    return Prologue(op, x, list(leaves.values()))


def take_prologue(gemm: Gemm, prologue: Prologue, limits: Limits) -> Gemm:
    builder = limits.builder

    def prepared(node: fx.Node, kind: Kind) -> fx.Node:
        if kind is Kind.Scalar:
            return builder.scalar_on(value(prologue.x).device, node)
        return builder.view(node, [width(node)] if kind is Kind.PerColumn else [nodes.rows(node), width(node)])

    with adding_like(gemm.node):
        chain = with_op(gemm.call.chain, prologue.op, [prepared(*each) for each in prologue.operands])
        new = rewrite(gemm, gemm.call._replace(x=prepared(prologue.x, Kind.PerElement), chain=chain), builder)
        for old, product in zip(gemm.outputs.products, new.outputs.products):
            hand_over(old, product, builder)
    gemm.erase()
    return new


def _halves(node: fx.Node) -> Sequence[fx.Node] | None:
    """If it is two matrices side by side, each of whole blocks."""
    joins_columns = name_of(node.target) == "cat" and node.args[1:] in ((-1,), (value(node).ndim - 1,))
    if not (joins_columns or node.target is SIDE_BY_SIDE):
        return None
    pieces: Any = node.args[0]
    is_pair = len(pieces) == 2 and same(2 * width(pieces[0]), width(node)) and same(width(pieces[0]) % BLOCK, 0)
    return pieces if is_pair else None


class _Reader:
    """Follows pointwise ops back from a GEMM's x, to tensors that are in memory anyway."""

    def __init__(self, gemm: Gemm, result: fx.Node, limits: Limits, is_backward: Callable[[fx.Node], bool]) -> None:
        self.gemm, self.result, self.limits, self.is_backward = gemm, result, limits, is_backward
        self.formulas: dict[fx.Node, Formula] = {}  # of the ops that the prologue would do
        self.leaves: dict[str, tuple[fx.Node, Kind]] = {}
        self.obstacle = ""
        self.visits = 0

    def read(self, node: Any) -> Formula:
        if not isinstance(node, fx.Node):
            return real_constant(node)
        if node in self.formulas:
            return self.formulas[node]
        self.visits += 1
        if not nodes.is_tensor(node) or self.visits > 4 * MAX_PARTS:
            raise NothingToGain
        if (filled := uniform_value(node)) is not None:
            return filled
        if (kind := self._kind_of(node)) is not Kind.PerElement:
            return self._leaf(nodes.original(node, nodes.is_exact_cast), kind)
        if nodes.is_copy(node) and self._may_read_through(node):
            return self.read(source(node))
        if not (nodes.is_pointwise(node) or nodes.is_cast(node) or name_of(node.target) == "expand"):
            return self._leaf(node, kind)
        self.formulas[node] = self._lower(node)
        return self.formulas[node]

    def check_readers(self, others: Sequence[fx.Node]) -> None:
        """The backward pass may read what a forward prologue takes: the partitioner then computes it again."""
        taken = {*self.formulas, *others}
        if any(nodes.original(each) in taken for each in self.gemm.call.chain.tensors):
            raise NothingToGain
        in_backward = self.is_backward(self.gemm.node)
        for node in taken:
            readers = [each for each in nodes.readers(node) if each not in taken and each is not self.gemm.node]
            if self.is_backward(node) == in_backward and any(self._runs_with_gemm(each, node) for each in readers):
                raise NothingToGain

    def _runs_with_gemm(self, reader: fx.Node, node: fx.Node) -> bool:
        return reader.op == "output" or self.is_backward(reader) == self.is_backward(node)

    def _may_read_through(self, copy: fx.Node) -> bool:
        """A view may have rows at even distances where its source, of another shape, has none."""
        return not nodes.is_view(copy) or not nodes.is_in_memory(copy) or nodes.is_matrix(source(copy))

    def _kind_of(self, node: fx.Node) -> Kind:
        shape = value(node).shape
        if not shape:
            return Kind.Scalar
        if same(width(node), width(self.result)) and len(shape) == 1:
            return Kind.PerColumn
        if nodes.same_matrix(node, self.result):
            return Kind.PerElement
        if same(nodes.rows(node), 1) and same(width(node), width(self.result)):
            return Kind.PerColumn
        if same(nodes.rows(node), nodes.rows(self.result)) and same(width(node), 1):
            return Kind.PerRow
        raise NothingToGain

    def _lower(self, node: fx.Node) -> Formula:
        if node in self.limits.pinned or dtype_of(node) == torch.float64:
            raise NothingToGain
        in_backward, regions = self.is_backward(self.gemm.node), {region_of(node), region_of(self.gemm.node)}
        if value(node).device != value(self.result).device or (len(regions) > 1 and not in_backward):
            raise NothingToGain
        if nodes.is_cast(node) and dtype_of(node) not in (torch.float32, dtype_of(self.result)):
            self.obstacle = "a rounding that the model asked for"
        try:
            formula = lower(node.target, node.args, node.kwargs, dtype_of(node), self.read)
        except CannotLower as error:
            # Whether that is worth saying depends on what lies behind it.
            self.obstacle = str(error)
            return sum(map(self.read, node.all_input_nodes), real_constant(0))
        is_recomputed = in_backward and not self.is_backward(node)
        if is_recomputed and sum(self.leaves[name][1] is Kind.PerElement for name in variables_of(formula)) > 1:
            self.obstacle = "a value that takes less memory saved than computed again"
        return formula

    def _leaf(self, node: fx.Node, kind: Kind) -> Formula:
        if kind in (Kind.PerRow, Kind.PerElement) and not (nodes.is_in_memory(node) and nodes.is_matrix(node)):
            raise NothingToGain
        # By the time of the backward pass, it would have changed.
        if any(map(nodes.is_write, nodes.readers(nodes.original(node, nodes.is_view), nodes.is_view))):
            raise NothingToGain
        if not (nodes.is_float(node) or kind is Kind.Scalar):
            self.obstacle = "an operand that is not a float tensor"
        self.leaves["$" + node.name] = node, kind
        return variable("$" + node.name)
