"""`Gemm`: a GEMM's node in a graph that holds a forward pass and its backward pass."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .._base.call import LinearCall
from .._base.chain import Chain, flatten
from .._base.contract import BoundOp, Op
from .._base.outputs import DeclaredOutputs
from .._torch import library
from . import nodes
from .nodes import Builder, value
from .summary import SUMMARY, Summary

# The partitioner reads these, to place a node in one pass or the other. Activation checkpointing sets the first two.
CHECKPOINT_TAGS = ("recompute", "ac_graph_id")
_INHERITED = (*CHECKPOINT_TAGS, "partitioner_tag", "autograd_backward", "custom", "seq_nr", "stack_trace")


class Gemm(NamedTuple):
    node: fx.Node
    call: Any  # a `LinearCall`, with nodes for its tensors
    outputs: Any  # likewise its `Outputs`

    @property
    def product(self) -> fx.Node:
        return self.outputs.products[0]  # type: ignore[no-any-return]

    @property
    def transposed_copy(self) -> tuple[fx.Node, ...]:
        """Its values and its scales, if it makes one."""
        return tuple(each for each in (self.outputs.transposed_values, self.outputs.transposed_scale) if each)

    @property
    def summary(self) -> Summary:
        return self.node.meta.setdefault(SUMMARY, Summary())  # type: ignore[no-any-return]

    def erase(self) -> None:
        nodes.erase_unread(list(self.node.users))


def call_of(node: fx.Node) -> Any:
    """None unless it is a dense GEMM that returns its results."""
    if node.target not in library.GEMMS or nodes.is_write(node):
        return None
    call = library.GEMMS[node.target](*node.args)
    return None if call.groups else call


def read_gemm(node: fx.Node, builder: Builder) -> Gemm:
    """It gives each output a node, read or not."""
    call, items = call_of(node), {user.args[1]: user for user in node.users}
    with adding_like(node, node.next):
        tensors: list[Any] = [
            items.get(index) or builder.call(operator.getitem, node, index) for index in range(len(node.meta["val"]))
        ]
    return Gemm(node, call, DeclaredOutputs.of(fx.map_arg(call, value)).unflatten(tensors))


def write_gemm(call: LinearCall, builder: Builder) -> Gemm:
    """At the graph's insertion point."""
    added = builder.trace(lambda each: library.linear(each).flatten(), call)[1]
    return read_gemm(next(node for node in added if node.target in library.GEMMS), builder)


def rewrite(gemm: Gemm, call: LinearCall, builder: Builder) -> Gemm:
    """Writes a call that takes over this GEMM's transposed copy and summary. Its products are the caller's business."""
    new = write_gemm(call, builder)
    for old, part in zip(gemm.transposed_copy, new.transposed_copy, strict=True):
        old.replace_all_uses_with(part)
    if SUMMARY in gemm.node.meta:
        new.node.meta[SUMMARY] = gemm.summary
    return new


def hand_over(old: fx.Node, new: fx.Node, builder: Builder) -> None:
    """`new` holds the same matrix, and gets the readers."""
    old.replace_all_uses_with(builder.view(new, value(old).shape))


@contextlib.contextmanager
def adding_like(model: fx.Node, before: fx.Node | None = None) -> Iterator[None]:
    """New nodes go before `before`, or else before `model`. They run in the pass in which `model` does."""
    end = before or model
    node, tags = end.prev, {key: model.meta[key] for key in _INHERITED if key in model.meta}
    with end.graph.inserting_before(end):
        yield
    while (node := node.next) is not end:
        node.meta = {key: each for key, each in node.meta.items() if key not in _INHERITED} | tags


def checkpoint_of(node: fx.Node) -> tuple[object, ...]:
    return tuple(node.meta.get(key) for key in CHECKPOINT_TAGS)


def region_of(node: fx.Node) -> object:
    """Of activation checkpointing."""
    return node.meta.get("ac_graph_id")


def with_op(chain: Chain, op: Op, operands: Sequence[Any]) -> Chain:
    """A prologue goes first, and an epilogue last."""
    bound = [BoundOp(op, [value(each) for each in operands])]
    if op.stage == "prologue":
        return Chain(flatten(bound, []).text + chain.text, [*operands, *chain.tensors], chain.numbers)
    return Chain(chain.text + flatten([], bound).text, [*chain.tensors, *operands], chain.numbers)


def dtype_of(node: fx.Node) -> torch.dtype:
    return value(node).dtype
