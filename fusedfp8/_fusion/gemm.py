"""`Gemm`: a GEMM's node, as both passes see it. They change one by writing another with a new call."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .._calls.call import LinearCall, Weight
from .._calls.outputs import DeclaredOutputs
from .._ops.chain import Chain, flatten
from .._ops.contract import BoundOp, Kind, Op
from .._torch_ops import library, schemas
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
    def joinable_weights(self) -> list[Weight]:
        """With their biases, for a call that has no other epilogue. A lone weight's bias is in its chain."""
        first, *others = self.call.weights
        return self.call.weights if others else [first._replace(bias=next(iter(self.call.chain.tensors), None))]

    @property
    def summary(self) -> Summary:
        return self.node.meta.setdefault(SUMMARY, Summary())  # type: ignore[no-any-return]

    def erase(self) -> None:
        nodes.erase_unread(list(self.node.users))


def call_of(node: fx.Node) -> Any:
    """None unless it is a dense GEMM that returns its results."""
    if node.target is not library.gemm:
        return None
    call = schemas.gemm_call(*node.args)  # type: ignore[arg-type]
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
    return read_gemm(builder.call(library.gemm, *schemas.gemm_arguments(call)), builder)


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


def with_op(chain: Chain, op: Op, operands: Sequence[fx.Node | float]) -> Chain:
    """A prologue goes first, and an epilogue last."""
    bound = [BoundOp(op, [value(each) if isinstance(each, fx.Node) else each for each in operands])]
    alone = flatten(bound, []) if op.stage == "prologue" else flatten([], bound)
    tensors: list[Any] = [each for each in operands if isinstance(each, fx.Node)]
    first, second = (alone._replace(tensors=tensors), chain)[:: 1 if op.stage == "prologue" else -1]
    return Chain(first.text + second.text, [*first.tensors, *second.tensors], [*first.numbers, *second.numbers])


def with_matching_rows(call: Any, builder: Builder) -> Any:
    """A graph's views may have given x and the operands different leading dimensions."""
    operands = (each for op, values in call.chain.steps() for each in zip(op.parameters, values))
    samples = [nodes.rows(operand) for parameter, operand in operands if parameter.kind is Kind.PerBatch]
    shape = value(call.x).shape
    if not all(nodes.same(count, 1) or (len(shape) == 3 and nodes.same(count, shape[0])) for count in samples):
        call = call._replace(x=builder.matrix(call.x), x_scale=call.x_scale and builder.matrix(call.x_scale))
    return call._replace(chain=with_row_shape(call.chain, value(call.x).shape[:-1], builder))


def with_row_shape(chain: Chain, row_shape: Sequence[int], builder: Builder) -> Chain:
    """Of its operands, the nodes that have a row for each token get these leading dimensions."""

    def reshaped(kind: Kind, operand: Any) -> Any:
        has_rows = kind in (Kind.PerRow, Kind.PerElement) and isinstance(operand, fx.Node)
        return builder.reshape(operand, [*row_shape, nodes.width(operand)]) if has_rows else operand

    return chain.with_tensors(reshaped)


def dtype_of(node: fx.Node) -> torch.dtype:
    return value(node).dtype
