"""The pass for training. Inductor runs it on the joint graph, a forward pass and its backward pass together.

So it can change both sides of a saved value. Inductor's partitioner then chooses what to save, and `graph_pass` takes
out the markers and fuses the layers that do not train.
"""

import contextlib
from collections.abc import Iterable, Sequence

import torch
from torch import fx
from torch._inductor.fx_passes.joint_graph import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern

from .._calls.call import Gradient
from .._lowering.formula import CannotLower
from .._ops.contract import Kind
from . import epilogue, nodes, shared_input
from .gemm import Gemm, adding_like, call_of, checkpoint_of, read_gemm, rewrite, with_op
from .limits import Limits
from .marker import MARKER
from .nodes import Builder, source, value
from .norm import find_norm
from .prologue import find_prologue, take_prologue
from .summary import SUMMARY, Summary

_BACKWARD_TAGS = ("is_backward", "must_be_in_backward")
_SEEN = "fusedfp8_seen"  # in the `meta` of each marker, once the pass has run


@register_graph_pattern(CallFunctionVarArgs(MARKER), pass_dict=pass_patterns[-1])
def _on_marker(match: Match, *args: object, **kwargs: object) -> None:
    if _SEEN not in match.nodes[0].meta:
        fuse_step(match.graph)


def fuse_step(graph: fx.Graph) -> None:
    markers = graph.find_nodes(op="call_function", target=MARKER)
    if markers and _SEEN not in markers[0].meta:
        with value(markers[0]).fake_mode, torch.no_grad():  # type: ignore[attr-defined]
            _Pass(graph).run(markers)
        for marker in graph.find_nodes(op="call_function", target=MARKER):
            marker.meta[_SEEN] = True


class _Pass:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.builder = graph, Builder(graph)
        calls = [node for node in graph.nodes if node.op == "call_function"]
        # Nodes that Inductor's own patterns have added carry no tag, so the order decides.
        start = next((index for index, node in enumerate(calls) if _has_backward_tag(node)), len(calls))
        self.backward = set(calls[start:])
        self.limits = Limits(self.builder, calls[:start], calls[start:])

    def run(self, markers: Sequence[fx.Node]) -> None:
        if not self.backward:
            return
        layers = [layer for marker in markers if (layer := self._layer_behind(marker))]
        weights = {nodes.original(each.call.weight, nodes.is_view) for each in layers}
        forward = self._join_forward(layers)
        backward = self._join_gradients(self._input_gradients(weights))
        # Of two GEMMs that meet in one op, the later takes it: the other's result is ready by then.
        forward = [self._take_epilogue(read_gemm(node, self.builder)).node for node in reversed(forward)]
        for node in [*forward, *backward]:
            self._take_prologue(read_gemm(node, self.builder))

    def _is_backward(self, node: fx.Node) -> bool:
        return node in self.backward or _has_backward_tag(node)

    def _layer_behind(self, marker: fx.Node) -> Gemm | None:
        product = source(marker)
        call = product.args and isinstance(source(product), fx.Node) and call_of(source(product))
        if not call or not call.is_plain:
            return None
        layer = read_gemm(source(product), self.builder)
        if reason := self.limits.why_left(product):
            if layer.transposed_copy:
                layer.summary.left.append(f"everything: {reason}")
            return None
        return layer

    def _join_forward(self, layers: Sequence[Gemm]) -> list[fx.Node]:
        """Returns the GEMMs that train. The others are left for `graph_pass`, which can do more with them."""
        teams = [team for team in shared_input.forward_teams(layers) if any(each.transposed_copy for each in team)]
        inputs = [nodes.identity(team[0].call.x) for team in teams]
        found = list[fx.Node]()
        for team, x in zip(teams, inputs):
            joined = shared_input.join_forward(team, self.builder) if len(team) > 1 else None
            for gemm in [joined] if joined else [each for each in team if each.transposed_copy]:
                found.append(gemm.node)
                gemm.node.meta[SUMMARY] = Summary()
                if inputs.count(x) > 1:
                    gemm.summary.left.append("a layer with the same input: it does not fit this launch")
        return sorted(found)

    def _input_gradients(self, weights: set[fx.Node]) -> list[Gemm]:
        """Those of layers that ask for fusion."""
        found = []
        for node in list(self.graph.nodes):
            call = call_of(node)
            if call and call.training.gradient is Gradient.INPUT and call.is_plain and not call.chain.text:
                gemm = read_gemm(node, self.builder)
                is_asked = _summaries([gemm]) or nodes.original(call.weight, nodes.is_view) in weights
                if is_asked and not self.limits.why_left(gemm.product):
                    found.append(gemm)
        return found

    def _join_gradients(self, gemms: Sequence[Gemm]) -> list[fx.Node]:
        found = {each.node for each in gemms}
        for team in shared_input.gradient_teams(gemms, self.limits):
            summaries = _summaries(team)
            if obstacle := shared_input.why_apart([read_gemm(each.node, self.builder) for each in team]):
                for summary in summaries:
                    summary.left.append(f"one input gradient: {obstacle}")
            elif joined := shared_input.join_gradients(team, self.limits):
                found = found - {each.node for each in team} | {joined.node}
                for summary in summaries:
                    summary.fused.append("one input gradient")
        return sorted(found)

    def _take_epilogue(self, gemm: Gemm) -> Gemm:
        """A value that the backward pass reads ends it, so it is most often a residual."""
        if len(gemm.outputs.products) > 1:
            return gemm

        def may_take(node: fx.Node) -> bool:
            runs_with_it = not self._is_backward(node) and checkpoint_of(node) == checkpoint_of(gemm.node)
            return runs_with_it and self.limits.may_take(node)

        (marker,) = gemm.product.users
        region = epilogue.Growth([marker], may_take).region
        if region is None:
            return gemm
        op, words = epilogue.op_for(region)
        with adding_like(gemm.node, region.last):
            operands = [
                self.builder.matrix(node) if kind in (Kind.PerRow, Kind.PerElement) else node
                for node, kind in epilogue.operands_of(region, self.builder)
            ]
            chain = with_op(gemm.call.chain, op, operands) if op else gemm.call.chain
            x, dtype = self.builder.matrix(gemm.call.x), value(region.last).dtype  # a prologue takes only matrices
            new = rewrite(gemm, gemm.call._replace(x=x, chain=chain, out_dtype=dtype), self.builder)
            # At the end of a checkpointed region, the partitioner would not save a view, or one of several results.
            product = self.builder.view(new.product, value(region.last).shape)
            region.last.replace_all_uses_with(self.builder.call(MARKER, product, marker.args[1]))
        nodes.erase_unread([region.last])
        gemm.erase()
        new.summary.fused.insert(0, words)
        return new

    def _take_prologue(self, gemm: Gemm) -> None:
        in_backward = self._is_backward(gemm.node)
        summaries = _summaries([gemm]) if in_backward else [gemm.summary]
        what = "the derivative of the ops after it" if in_backward else "the ops before it"
        try:
            prologue = find_prologue(gemm, self.limits, self._is_backward)
        except CannotLower as error:
            for summary in summaries:
                summary.left.append(f"{what}: a prologue cannot hold {error}")
            return
        if prologue:
            take_prologue(gemm, prologue, self.limits)
            for summary in summaries:
                summary.fused.insert(len(summary.fused) if in_backward else 0, what)
        elif not in_backward and _is_norm(gemm.call.x):
            gemm.summary.left.append("the norm before it: its weight needs a gradient")


def _has_backward_tag(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in _BACKWARD_TAGS


def _is_norm(x: fx.Node) -> bool:
    with contextlib.suppress(CannotLower):
        return find_norm(nodes.original(x, nodes.keeps_matrix)) is not None
    return True


def _summaries(input_gradients: Iterable[Gemm]) -> list[Summary]:
    """Those of their layers' forward GEMMs, whose transposed copies meet their own in the weights' gradients."""
    found: dict[fx.Node, Summary] = {}
    for gemm in input_gradients:
        values = gemm.transposed_copy[:1]
        for reader in (each for part in values for each in nodes.readers(part, nodes.is_view)):
            makers = [maker for each in reader.all_input_nodes for maker in each.all_input_nodes]
            found |= {maker: maker.meta[SUMMARY] for maker in makers if SUMMARY in maker.meta}
    return list(found.values())
