"""Which nodes of a graph a pass may move, or take into a GEMM."""

import itertools
from collections.abc import Iterable

import torch
from torch import fx

from .._lowering.aten import name_of
from . import nodes
from .nodes import Builder, value


class Limits:
    def __init__(self, builder: Builder, *phases: Iterable[fx.Node]) -> None:
        """Each phase lists nodes that will run together, in their order."""
        self.builder = builder
        # Nothing may move across a write to an input. Those come last in nearly every graph.
        self.pinned = {node for phase in phases for node in itertools.dropwhile(_leaves_order_free, phase)}
        self.reads_strides = any(name_of(node.target).startswith("as_strided") for node in builder.graph.nodes)

    def may_take(self, node: fx.Node) -> bool:
        if node in self.pinned or not nodes.is_tensor(node) or not self.builder.knows_shape_of(node):
            return False
        # A GEMM's result is contiguous, which only an op that addresses memory itself could notice.
        return not self.reads_strides or torch._prims_common.is_contiguous_or_false(value(node))

    def why_left(self, product: fx.Node) -> str:
        """Why nothing can be fused with the GEMM that makes it, if that is so."""
        if not self.builder.knows_shape_of(product):
            return "its token count depends on data"
        return "the graph changes one of its inputs before it" if product in self.pinned else ""


def _leaves_order_free(node: fx.Node) -> bool:
    return not (nodes.is_write(node) or "stream" in node.meta.get("custom", {}))
