"""The graph pass. Inductor runs it on functional ATen graphs, after autograd has been traced.

So gradients need no care here: a value that the backward pass keeps is an output of the forward graph, which is one
more reader. The pass is registered as a pattern on the marker, not through Inductor's config. A user's own passes
stay in place, it holds on every thread, and it never sees a graph that has no fused layer.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern

from .._base.call import MAX_WEIGHTS
from .._base.contract import Op
from .._base.recipe import has_plain_blocks
from .._lowering.formula import CannotLower
from . import epilogue, nodes
from .halves import halves_of
from .launch import Launch, launch_of, read_launch, write_launch
from .limits import Limits
from .marker import MARKER
from .nodes import Builder, source, value
from .norm import find_norm
from .ops import built_in_when_swapped


@register_graph_pattern(CallFunctionVarArgs(MARKER), pass_dict=pass_patterns[0])
def _on_first_marker(match: Match, *args: object, **kwargs: object) -> None:
    fuse(match.graph)


def fuse(graph: fx.Graph) -> None:
    if markers := graph.find_nodes(op="call_function", target=MARKER):
        with value(markers[0]).fake_mode, torch.no_grad():  # type: ignore[attr-defined]
            _Pass(graph).run(markers)


class _Pass:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.builder = graph, Builder(graph)
        self.limits = Limits(self.builder, graph.nodes)

    def run(self, markers: Sequence[fx.Node]) -> None:
        groups: dict[Hashable, list[Launch]] = defaultdict(list)
        for marker in markers:
            product = source(marker)
            marker.replace_all_uses_with(product)
            self.graph.erase_node(marker)
            if launch := read_launch(product, self.limits):
                groups[nodes.identity(launch["x"])].append(launch)
        for group in groups.values():
            self._pair_gates(group)
        # Of two GEMMs that meet in one op, the later takes it: the other's result is ready by then.
        siblings = {launch: group for group in groups.values() for launch in group}
        for launch in reversed(self._launches()):
            if launch.epilogue is None:
                self._take_epilogue(launch, siblings[launch])
        for group in groups.values():
            self._join([launch for launch in group if launch.epilogue is None])
        self._take_norms()
        for launch in self._launches():
            self._hand_on_fp8(launch)

        launches, fp8_values = self._launches(), dict[fx.Node, Sequence[fx.Node]]()
        for launch in launches:
            write_launch(launch, self.builder, fp8_values)
        nodes.erase_unread(output for launch in launches for output in launch.outputs)

    def _launches(self) -> list[Launch]:
        return [launch for node in self.graph.nodes if (launch := launch_of(node))]

    def _pair_gates(self, group: list[Launch]) -> None:
        for gate, up in itertools.combinations(list(group), 2):
            if gate.epilogue or up.epilogue or gate not in group or up not in group:
                continue
            if not (gate.can_join(up) and nodes.same_matrix(gate.outputs[0], up.outputs[0])):
                continue
            if region := epilogue.Growth([*gate.outputs, *up.outputs], self.limits.may_take).region:
                if swapped := built_in_when_swapped(region.formula):
                    gate, up, region = up, gate, region._replace(formula=swapped)
                gate.add_weights_of(up)
                epilogue.take_epilogue(gate, region, self.builder)
                group.remove(up)

    def _take_epilogue(self, launch: Launch, siblings: list[Launch]) -> None:
        growth = epilogue.Growth(halves_of(launch.outputs[0]) or launch.outputs, self.limits.may_take)
        region, obstacle = growth.region, growth.obstacle
        has_partner = any(each is not launch and each.epilogue is None and launch.can_join(each) for each in siblings)
        # Joined layers have no epilogues of their own. Only the first layer of an MLP gains more by keeping its.
        if region and has_partner and not all(map(launch_of, nodes.readers(region.last))):
            region, obstacle = None, "it shares a launch with other layers instead"
        if region:
            epilogue.take_epilogue(launch, region, self.builder)
        if obstacle:
            launch.summary.left.append(f"the ops after it: {obstacle}")

    def _join(self, launches: list[Launch]) -> None:
        leaders: list[Launch] = []
        for launch in sorted(launches, key=lambda each: each.node):
            needs = [each for name in ("weights", "scales", "biases") for each in launch[name] if each is not None]
            with_room = [each for each in leaders if len(each.outputs) < MAX_WEIGHTS]
            leader = next((each for each in with_room if each.can_join(launch) and nodes.hoist(needs, each.node)), None)
            if leader is None:
                if with_room:
                    launch.summary.left.append("a layer with the same input: their recipes or dtypes differ")
                leaders.append(launch)
            else:
                leader.add_weights_of(launch)
                leader.take_over(launch.outputs[0])
                leader.summary.left += [each for each in launch.summary.left if each not in leader.summary.left]
                nodes.erase_unread(launch.outputs)

    def _take_norms(self) -> None:
        """A norm that something else reads runs anyway, so a GEMM would gain nothing by repeating it."""
        takers: dict[fx.Node, list[Launch]] = defaultdict(list)
        for launch in self._launches():
            takers[nodes.original(launch["x"], nodes.keeps_matrix)].append(launch)
        for result, launches in takers.items():
            try:
                norm = find_norm(result)
                obstacle = (
                    "" if _only_cast_by(launches, result, nodes.keeps_matrix) else "its result has another reader"
                )
            except CannotLower as error:
                norm, obstacle = None, f"a prologue cannot hold {error}"
            else:
                if norm is None or not self.builder.knows_shape_of(norm.x):
                    continue
            for launch in launches:
                if norm is None or obstacle:
                    launch.summary.left.append(f"the norm before it: {obstacle}")
                else:
                    self._take_norm(launch, norm.x, *norm.chosen)

    def _take_norm(self, launch: Launch, x: fx.Node, op: Op, operands: Sequence[Any]) -> None:
        normed = launch["x"]
        with self.graph.inserting_before(launch.node):
            launch["prologue"] = [
                self.builder.scalar_on(value(x).device, each)
                if nodes.is_tensor(each) and not value(each).ndim
                else each
                for each in operands
            ]
        launch["x"], launch.prologue = x, op
        launch.summary.fused.insert(0, "norm")
        nodes.erase_unread([normed])

    def _hand_on_fp8(self, launch: Launch) -> None:
        output, *others = launch.outputs
        takers = [each for reader in nodes.readers(output) if (each := launch_of(reader))]
        takers = [each for each in takers if each.prologue is None and nodes.original(each["x"]) is output]
        if others or not takers:
            return
        if not _only_cast_by(takers, output, nodes.is_copy):
            launch.summary.left.append("FP8 output: its result has another reader")
        elif not has_plain_blocks(launch.recipe) or any(each.recipe != launch.recipe for each in takers):
            launch.summary.left.append("FP8 output: it needs 1x128 blocks, and one recipe for both layers")
        else:
            launch.gives_fp8 = True
            launch.summary.fused.append("FP8 output")
            for taker in takers:
                copy, taker["x"] = taker["x"], output
                taker.summary.fused.insert(0, "FP8 input")
                nodes.erase_unread([copy])


def _only_cast_by(launches: Sequence[Launch], node: fx.Node, through: Callable[[fx.Node], bool]) -> bool:
    """Whether it is their x, and neither their operand nor anything else's."""
    for reader in nodes.readers(node, through):
        launch = launch_of(reader)
        if launch is None or launch not in launches:
            return False
        operands = [*launch["weights"], *launch["biases"], *launch["prologue"], *launch["epilogue"]]
        if any(isinstance(each, fx.Node) and nodes.original(each, through) is node for each in operands):
            return False
    return True
