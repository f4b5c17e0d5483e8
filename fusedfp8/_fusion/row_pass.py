"""Finds the row pass before GEMMs: pointwise ops and sums along the rows, such as LayerNorm and its modulation."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .._calls.row_call import MAX_ROW_PASS_WIDTH, KeptRows, RowCall
from .._formats.blocks import FLOAT_DTYPES
from .._formats.recipe import Recipe
from .._lowering.activations import with_fast_activations
from .._lowering.aten import lower, name_of, rule_for
from .._lowering.formula import CannotLower, Formula, parts_of, substitute, variable, variables_of
from .._lowering.tracing import STATISTICS, correction_of, row_statistic
from .._ops.chain import MAX_OPERANDS, NO_OPS
from .._ops.contract import Kind, Op
from .._ops.formula_ops import operand_name, prologue_with_sums
from .._torch_ops import library, schemas
from . import nodes
from .gemm import adding_like, call_of, dtype_of, with_op
from .limits import Limits
from .nodes import Builder, real_constant, same, source, uniform_value, value, width
from .ops import X, check_needs_no_rounding

MAX_NODES = 96


Path = tuple[fx.Node, ...]  # the readers that give a smaller tensor's rows a new shape, on its way to every token


class Operand(NamedTuple):
    node: fx.Node
    kind: Kind
    path: Path = ()  # if it must be spelled out for every token


class RowPass(NamedTuple):
    x: fx.Node
    steps: list[tuple[Op, list[Operand]]]
    kept: dict[fx.Node, int]  # for other readers, each with the number of steps before it
    place: fx.Node  # before which it runs
    sums: int  # how many the graph had


def find_row_pass(gemms: Sequence[fx.Node], limits: Limits) -> RowPass | None:
    """For GEMMs with one input. None if no sum along a row leads to it. `CannotLower` says why one was left."""
    if same(value(call_of(gemms[0]).x).numel(), 0):
        return None
    region = _Region(gemms, limits)
    sums = sum(map(_is_statistic, region.taken))
    if not sums and region.obstacle:
        raise CannotLower(region.obstacle)
    if not sums:
        return None
    if int(width(region.result)) > MAX_ROW_PASS_WIDTH:
        raise CannotLower(f"rows of more than {MAX_ROW_PASS_WIDTH} columns")

    reader, steps, kept = _Reader(region), [], {}
    for node in (*sorted(region.kept), region.result):
        formula, operands = reader.step_to(node)
        if formula is not X:
            check_needs_no_rounding(formula)
            steps.append((prologue_with_sums(with_fast_activations(formula)), operands))
        if node in region.kept:
            kept[node] = len(steps)
    if 0 in kept.values():
        raise CannotLower("a rounding of its input that other code reads")
    if sum(len(operands) for _, operands in steps) > MAX_OPERANDS:
        raise CannotLower(f"more than {MAX_OPERANDS} operands")
    assert reader.x is not None
    return RowPass(reader.x, steps, kept, min([*kept, *gemms]), sums)


def write_row_pass(found: RowPass, recipe: Recipe, builder: Builder) -> tuple[fx.Node, fx.Node]:
    """Returns its values and its scales. The kept nodes lose their readers to it."""
    nodes.hoist([found.x, *(each.node for _, operands in found.steps for each in operands)], found.place)
    with adding_like(found.place):
        chain, x = NO_OPS, builder.matrix(found.x)
        device = value(x).device
        for op, operands in reversed(found.steps):
            chain = with_op(chain, op, [_prepared(each, device, builder) for each in operands])
        kept = [KeptRows(after, dtype_of(node)) for node, after in found.kept.items()]
        call = builder.call(library.row_pass_op, *schemas.row_arguments(RowCall(x, chain, recipe, kept)))  # type: ignore[arg-type]
        values, scale, *stored = (builder.call(operator.getitem, call, index) for index in range(2 + len(kept)))
        for node, rows in zip(found.kept, stored):
            node.replace_all_uses_with(builder.reshape(rows, value(node).shape))
    return values, scale


def _prepared(operand: Operand, device: torch.device, builder: Builder) -> fx.Node:
    node = operand.node
    if operand.kind is Kind.Scalar:
        return builder.scalar_on(device, node)
    if operand.kind is Kind.PerBatch:
        return builder.reshape(node, [nodes.rows(node), 1, width(node)])
    for reader in operand.path:
        shape = [*value(reader).shape[:-1], width(node)]
        node = builder.reshape(node, shape) if nodes.keeps_rows(reader) else builder.expand(node, shape)
    return node if operand.kind is Kind.PerColumn else builder.matrix(node)


def _is_statistic(node: fx.Node) -> bool:
    return name_of(node.target) in (*STATISTICS, "var_mean")


class _Region:
    """Grows back from the GEMMs, latest node first. So all of a node's readers have been decided before it is."""

    def __init__(self, gemms: Sequence[fx.Node], limits: Limits) -> None:
        self.limits, self.result = limits, call_of(gemms[0]).x
        self.taken: set[fx.Node] = set()
        self.kept: set[fx.Node] = set()  # of those, what it must store for other readers
        self.obstacle = ""
        self.replaced = set(gemms)  # nodes that will no longer read what they do now
        self.operands = {each for gemm in gemms for each in call_of(gemm).inputs()[1:]}
        self.inputs: set[fx.Node] = set()
        waiting = {call_of(gemm).x for gemm in gemms}
        while waiting:
            waiting.remove(node := max(waiting))
            if len(self.taken) < MAX_NODES and self._take(node, waiting):
                self.taken.add(node)
                waiting.update(each for each in node.all_input_nodes if uniform_value(each) is None)
            else:
                self.inputs.add(node)

    def is_full(self, node: fx.Node) -> bool:
        """Whether it has a row for each token."""
        return value(node).ndim >= min(2, value(self.result).ndim) and same(nodes.rows(node), nodes.rows(self.result))

    def _take(self, node: fx.Node, waiting: Collection[fx.Node]) -> bool:
        is_shared = node in self.operands or not self.replaced.issuperset(node.users)
        if _is_statistic(node) or (node.target is operator.getitem and _is_statistic(source(node))):
            if not self._sums_whole_rows(source(node) if node.target is operator.getitem else node):
                return False
        elif not self._is_pointwise(node):
            return False
        elif is_shared and (nodes.is_copy(node) or name_of(node.target) == "expand" or not self.is_full(node)):
            return True  # its other readers keep it, and with it they read its source
        elif is_shared and self._can_store(node, waiting):
            self.kept.add(node)
            is_shared = False
        if not is_shared:
            self.replaced.add(node)
        elif self._comes_from_a_sum(node):
            self.obstacle = "a sum along the row that has another reader"
        return not is_shared

    def _sums_whole_rows(self, node: fx.Node) -> bool:
        rows = source(node)
        is_last = len(node.args) > 1 and node.args[1] in ([-1], [value(rows).ndim - 1])
        sums = node.meta["val"][0] if name_of(node.target) == "var_mean" else value(node)
        is_plain = nodes.is_float(rows) and sums.dtype in FLOAT_DTYPES and node not in self.limits.pinned
        return is_last and is_plain and sums.ndim == value(rows).ndim and nodes.same_matrix(rows, self.result)

    def _is_pointwise(self, node: fx.Node) -> bool:
        if not self.limits.may_take(node) or value(node).device != value(self.result).device or not value(node).ndim:
            return False
        if nodes.keeps_rows(node):
            return value(source(node)).ndim > 0
        try:
            rule_for(node.target, node.kwargs, dtype_of(node))
        except CannotLower as error:
            if nodes.is_pointwise(node) and self._comes_from_a_sum(node):
                self.obstacle = str(error)
            return False
        return all(
            nodes.is_tensor(each)
            and (nodes.is_float(each) or not value(each).ndim or self._is_comparison(each))
            and (value(each).device == value(node).device or not value(each).ndim)
            for each in node.all_input_nodes
        )

    @staticmethod
    def _is_comparison(node: fx.Node) -> bool:
        return dtype_of(node) == torch.bool and nodes.is_pointwise(node)

    def _can_store(self, node: fx.Node, waiting: Collection[fx.Node]) -> bool:
        """The pass then runs in its place, so all that the pass reads must be able to come before it."""
        moved = nodes.needed_after([*self.inputs, *waiting], node)
        is_free = node not in moved and not any(map(nodes.is_random, moved))
        return is_free and nodes.is_float(node) and same(width(node), width(self.result))

    def _comes_from_a_sum(self, node: fx.Node) -> bool:
        """Only to tell a norm that was left from ops that are none."""
        pending = [node]
        for each in pending:
            if _is_statistic(each):
                return self._sums_whole_rows(each)
            if len(pending) < 8 and (nodes.is_pointwise(each) or each.target is operator.getitem):
                pending += each.all_input_nodes
        return False


class _Reader:
    """Gives the formulas from one kept node to the next. Each step's `x` is the result of the step before."""

    def __init__(self, region: _Region) -> None:
        self.region = region
        self.x: fx.Node | None = None
        self.before: fx.Node | None = None
        self.operands: list[Operand] = []
        self.formulas: dict[tuple[fx.Node, Path], Formula] = {}

    def step_to(self, node: fx.Node) -> tuple[Formula, list[Operand]]:
        self.operands, self.formulas = [], {(self.before, ()): X} if self.before else {}
        formula, self.before = self._read(node, ()), node
        used = [self.operands[int(name[1:])] for name in variables_of(formula) if name.startswith("$")]
        names = {}
        if self.x is None:
            whole = (each for each in used if each.kind is Kind.PerElement and not each.path)
            if (first := next(whole, None)) is None:
                raise CannotLower("rows that are all made by broadcasting")
            used.remove(first)
            self.x, names[first] = first.node, X
        names |= {each: variable(operand_name(each.kind, position)) for position, each in enumerate(used)}
        if len(parts_of(formula)) > 2 * MAX_NODES:
            raise CannotLower(f"more than {2 * MAX_NODES} steps")
        return substitute(formula, {variable(f"${self.operands.index(each)}"): names[each] for each in names}), used

    def _read(self, node: Any, path: Path) -> Formula:
        """Ops on smaller tensors are taken however those are broadcast, or a row's bits would depend on its batch."""
        if not isinstance(node, fx.Node):
            return real_constant(node)
        if (filled := uniform_value(node)) is not None:
            return filled
        if node not in self.region.taken:
            return self._operand(node, path)
        if (node, path) not in self.formulas:
            self.formulas[node, path] = self._lower(node, path)
        return self.formulas[node, path]

    def _lower(self, node: fx.Node, path: Path) -> Formula:
        statistic, name = node, name_of(node.target)
        if node.target is operator.getitem:
            statistic, name = source(node), ("var", "mean")[node.args[1]]  # type: ignore[index]
        if _is_statistic(statistic):
            correction = correction_of(statistic.target, statistic.args, statistic.kwargs)
            return row_statistic(name, self._read(source(statistic), ()), correction)

        def read(argument: Any) -> Formula:
            if not nodes.is_tensor(argument) or self.region.is_full(argument):
                return self._read(argument, ())
            is_alike = nodes.same_shape(value(argument).shape[:-1], value(node).shape[:-1])
            return self._read(argument, path if is_alike else (node, *path))

        if nodes.keeps_rows(node):
            return read(source(node))
        return lower(node.target, node.args, node.kwargs, dtype_of(node), read)

    def _operand(self, node: fx.Node, path: Path) -> Formula:
        is_wide = same(width(node), width(self.region.result))
        steps = zip((node, *path), path)
        if not value(node).ndim:
            operand = Operand(node, Kind.Scalar)
        elif not nodes.is_float(node):
            raise CannotLower("an operand that is not a float tensor")
        elif path and is_wide and all(nodes.keeps_rows(to) or nodes.spreads_evenly(each, to) for each, to in steps):
            operand = Operand(node, Kind.PerColumn if value(node).ndim == 1 else Kind.PerBatch)
        else:
            operand = Operand(node, Kind.PerElement if is_wide else Kind.PerRow, path)
        if operand not in self.operands:
            self.operands.append(operand)
        return variable(f"${self.operands.index(operand)}")
