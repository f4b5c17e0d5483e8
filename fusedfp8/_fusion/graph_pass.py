"""The graph pass. Inductor runs it on functional ATen graphs, after autograd has been traced.

So gradients need no care here: a value that the backward pass keeps is an output of the forward graph, which is one
more reader. The pass is registered as a pattern on the marker, not through Inductor's config. A user's own passes
stay in place, it holds on every thread, and it never sees a graph that has no fused layer.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern

from .._calls.call import MAX_WEIGHTS, LinearCall
from .._formats.blocks import FP8
from .._formats.recipe import has_plain_blocks
from .._lowering.formula import CannotLower
from .._ops.chain import NO_OPS
from . import epilogue, nodes
from .chains import link_chains
from .gemm import Gemm, call_of, dtype_of, read_gemm, with_matching_rows, with_op, write_gemm
from .halves import halves_of
from .limits import Limits
from .marker import MARKER
from .nodes import Builder, source, value
from .norm import Norm, find_norm
from .ops import built_in_when_swapped
from .row_pass import RowPass, find_row_pass, write_row_pass
from .summary import SUMMARY, Summary


@register_graph_pattern(CallFunctionVarArgs(MARKER), pass_dict=pass_patterns[0])
def _on_first_marker(match: Match, *args: object, **kwargs: object) -> None:
    fuse(match.graph)


def fuse(graph: fx.Graph, adds_row_passes: bool = True) -> None:
    if markers := graph.find_nodes(op="call_function", target=MARKER):
        with value(markers[0]).fake_mode, torch.no_grad():  # type: ignore[attr-defined]
            _Pass(graph, adds_row_passes).run(markers)


class _Pass:
    """A `Gemm` goes stale when another is rewritten, so this keeps their nodes, and reads each when its turn comes."""

    def __init__(self, graph: fx.Graph, adds_row_passes: bool) -> None:
        self.graph, self.builder, self.adds_row_passes = graph, Builder(graph), adds_row_passes
        self.limits = Limits(self.builder, graph.nodes)
        self.inputs: dict[fx.Node, Hashable] = {}  # of the GEMMs that it may change. Siblings have the same

    def run(self, markers: Sequence[fx.Node]) -> None:
        for marker in markers:
            product = source(marker)
            marker.replace_all_uses_with(product)
            self.graph.erase_node(marker)
            self._adopt(product)
        for group in self._groups():
            self._pair_gates(group)
        # Of two GEMMs that meet in one op, the later takes it: the other's result is ready by then.
        for node in sorted(self.inputs, reverse=True):
            if call_of(node).is_plain:
                self._take_epilogue(self._read(node))
        for group in self._groups():
            self._join(group)
        self._take_norms()
        for summary in [node.meta[SUMMARY] for node in sorted(self.inputs)]:
            self._hand_on_fp8(self._read(next(node for node in self.inputs if node.meta[SUMMARY] is summary)))
        link_chains(self.inputs, self.builder)

    def _read(self, node: fx.Node) -> Gemm:
        return read_gemm(node, self.builder)

    def _groups(self) -> list[list[fx.Node]]:
        """Of the GEMMs that have taken nothing yet, those with one input."""
        groups = defaultdict(list)
        for node in sorted(self.inputs):
            if call_of(node).is_plain:
                groups[self.inputs[node]].append(node)
        return list(groups.values())

    def _adopt(self, product: fx.Node) -> None:
        node = source(product) if product.target is operator.getitem else product
        call = call_of(node)
        if not call or not product.users or SUMMARY in node.meta:
            return  # `training_pass` has dealt with one that has a summary
        if not call.is_plain:
            reason = "its input is FP8 already"
        elif call.training.copies_transposed:
            reason = "its weight needs a gradient, in a graph with no backward pass"
        else:
            reason = self.limits.why_left(product)
        node.meta[SUMMARY] = Summary(left=[f"everything: {reason}"] if reason else [])
        if not reason:
            self.inputs[node] = nodes.identity(call.x)
            self._replace([self._read(node)], call._replace(may_cast_apart=True), [product], node)

    def _write(self, old: Sequence[Gemm], call: LinearCall, before: fx.Node) -> Gemm:
        """In the place of `old`, with the first one's summary."""
        with self.graph.inserting_before(before):
            new = write_gemm(with_matching_rows(call, self.builder), self.builder)
        new.node.meta[SUMMARY], self.inputs[new.node] = old[0].summary, self.inputs[old[0].node]
        for gemm in old:
            del self.inputs[gemm.node]
        return new

    def _replace(self, old: Sequence[Gemm], call: LinearCall, results: Sequence[fx.Node], before: fx.Node) -> Gemm:
        """The new GEMM's products get the readers of `results`."""
        new = self._write(old, call, before)
        with self.graph.inserting_before(before):
            for result, product in zip(results, new.outputs.products, strict=True):
                result.replace_all_uses_with(self.builder.reshape(product, value(result).shape))
        nodes.erase_unread(results)
        return new

    def _pair_gates(self, group: list[fx.Node]) -> None:
        for pair in itertools.combinations(group, 2):
            if not all(node in self.inputs for node in pair):
                continue
            gate, up = map(self._read, pair)
            if not (_can_join(gate, up) and nodes.same_matrix(gate.product, up.product)):
                continue
            if region := epilogue.Growth([gate.product, up.product], self.limits.may_take).region:
                if swapped := built_in_when_swapped(region.formula):
                    gate, up, region = up, gate, region._replace(formula=swapped)
                weights = [*gate.joinable_weights, *up.joinable_weights]
                self._end_with(region, [gate, up], gate.call._replace(weights=weights, chain=NO_OPS))

    def _take_epilogue(self, gemm: Gemm) -> None:
        growth = epilogue.Growth(halves_of(gemm.product) or [gemm.product], self.limits.may_take)
        region, obstacle = growth.region, growth.obstacle
        siblings = [node for node, x in self.inputs.items() if x == self.inputs[gemm.node] and node is not gemm.node]
        has_partner = any(call_of(node).is_plain and _can_join(gemm, self._read(node)) for node in siblings)
        # Joined layers have no epilogues of their own. Only the first layer of an MLP gains more by keeping its.
        if region and has_partner and not all(each in self.inputs for each in nodes.readers(region.last)):
            region, obstacle = None, "it shares a launch with other layers instead"
        if obstacle:
            gemm.summary.left.append(f"the ops after it: {obstacle}")
        if region:
            self._end_with(region, [gemm], gemm.call)

    def _end_with(self, region: epilogue.Region, old: Sequence[Gemm], call: LinearCall) -> None:
        """The GEMM moves to where the region ends, as all of its operands are ready there."""
        op, words = epilogue.op_for(region)
        with self.graph.inserting_before(region.last):
            operands = [node for node, _ in epilogue.operands_of(region, self.builder)]
        chain = with_op(call.chain, op, operands) if op else call.chain
        call = call._replace(chain=chain, out_dtype=dtype_of(region.last))
        self._replace(old, call, [region.last], region.last).summary.fused.append(words)

    def _join(self, group: list[fx.Node]) -> None:
        teams: list[list[Gemm]] = []
        for gemm in map(self._read, group):
            needs: list[Any] = [each for each in gemm.joinable_weights[0] if each is not None]
            with_room = [team for team in teams if len(team) < MAX_WEIGHTS]
            fitting = (team for team in with_room if _can_join(*team, gemm) and nodes.hoist(needs, team[0].node))
            if team := next(fitting, None):
                team.append(gemm)
                team[0].summary.left += [each for each in gemm.summary.left if each not in team[0].summary.left]
            else:
                if with_room:
                    gemm.summary.left.append("a layer with the same input: their recipes or dtypes differ")
                teams.append([gemm])
        for members in (team for team in teams if len(team) > 1):
            team = [self._read(each.node) for each in members]
            # Their order is part of the kernel, and must not depend on how Inductor happened to order this graph.
            ordered = sorted(team, key=lambda each: (-nodes.width(each.product), not each.call.chain.tensors))
            call = team[0].call._replace(weights=[each.joinable_weights[0] for each in ordered], chain=NO_OPS)
            self._replace(team, call, [each.product for each in ordered], team[0].node)

    def _take_norms(self) -> None:
        takers: dict[Hashable, list[fx.Node]] = defaultdict(list)
        for node in sorted(self.inputs):
            takers[nodes.original(call_of(node).x, nodes.keeps_matrix)].append(node)
        for group in takers.values():
            norm, obstacle = self._norm_before(group)
            alike = [node for node in group if call_of(node).recipe == call_of(group[0]).recipe]
            try:
                rows = find_row_pass(alike, self.limits) if self.adds_row_passes else None
            except CannotLower as error:
                rows, obstacle = None, obstacle or f"a pass over the row cannot hold {error}"
            # A lone RMSNorm needs no launch of its own. After another norm, there is one anyway.
            if rows and (norm is None or rows.sums > 1):
                self._take_row_pass(alike, rows)
                continue
            for node in group:
                if norm:
                    self._take_norm(self._read(node), norm)
                elif obstacle:
                    node.meta[SUMMARY].left.append(f"the norm before it: {obstacle}")

    def _norm_before(self, group: list[fx.Node]) -> tuple[Norm | None, str]:
        """That can be their prologue; or else why not. One that something else reads would run twice."""
        result = nodes.original(call_of(group[0]).x, nodes.keeps_matrix)
        try:
            norm = find_norm(result)
        except CannotLower as error:
            return None, f"a prologue cannot hold {error}"
        if norm is None or not self.builder.knows_shape_of(norm.x):
            return None, ""
        return (
            (norm, "") if _only_cast_by(group, result, nodes.keeps_matrix) else (None, "its result has another reader")
        )

    def _take_row_pass(self, group: list[fx.Node], rows: RowPass) -> None:
        values, scale = write_row_pass(rows, call_of(group[0]).recipe, self.builder)
        for gemm in map(self._read, group):
            call = gemm.call._replace(x=values, x_scale=scale)
            self._replace([gemm], call, gemm.outputs.products, gemm.node).summary.fused.insert(0, "row pass")
        nodes.erase_unread(rows.kept)

    def _take_norm(self, gemm: Gemm, norm: Norm) -> None:
        with self.graph.inserting_before(gemm.node):
            operands = [
                self.builder.scalar_on(value(norm.x).device, each)
                if nodes.is_tensor(each) and not value(each).ndim
                else each
                for each in norm.chosen.operands
            ]
        call = gemm.call._replace(x=norm.x, chain=with_op(gemm.call.chain, norm.chosen.op, operands))
        self._replace([gemm], call, gemm.outputs.products, gemm.node).summary.fused.insert(0, "norm")

    def _hand_on_fp8(self, gemm: Gemm) -> None:
        output, *others = gemm.outputs.products
        takers = [each for each in dict.fromkeys(nodes.readers(output)) if each in self.inputs]
        takers = [
            each for each in takers if not call_of(each).has_prologue and nodes.original(call_of(each).x) is output
        ]
        if others or not takers:
            return
        recipe = gemm.call.recipe
        if not _only_cast_by(takers, output, nodes.is_copy):
            gemm.summary.left.append("FP8 output: its result has another reader")
        elif not has_plain_blocks(recipe) or any(call_of(each).recipe != recipe for each in takers):
            gemm.summary.left.append("FP8 output: it needs 1x128 blocks, and one recipe for both layers")
        else:
            giver = self._write([gemm], gemm.call._replace(out_dtype=FP8), gemm.node)
            giver.summary.fused.append("FP8 output")
            for taker in map(self._read, takers):
                call = taker.call._replace(x=giver.product, x_scale=giver.outputs.scale)
                self._replace([taker], call, taker.outputs.products, taker.node).summary.fused.insert(0, "FP8 input")


def _can_join(*gemms: Gemm) -> bool:
    weights: list[Any] = [weight for each in gemms for weight in each.joinable_weights]
    kinds = {(each.call.recipe, each.call.out_dtype, dtype_of(each.call.weight)) for each in gemms}
    return len(kinds) == 1 and len({dtype_of(each.bias) for each in weights if each.bias is not None}) <= 1


def _only_cast_by(gemms: Sequence[fx.Node], node: fx.Node, through: Callable[[fx.Node], bool]) -> bool:
    """Whether it is their x, and neither their operand nor anything else's."""
    for reader in nodes.readers(node, through):
        if reader not in gemms:
            return False
        if any(each is not None and nodes.original(each, through) is node for each in call_of(reader).inputs()[1:]):
            return False
    return True
