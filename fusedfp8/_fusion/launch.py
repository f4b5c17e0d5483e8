"""`Launch`: a GEMM while the pass works on it. It is read from a layer's node, and written back as a fused call."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._base.blocks import FP8
from .._base.contract import BoundOp, Kind, Op
from .._base.fp8_tensor import FP8Tensor
from .._base.recipe import Recipe
from .._torch import library
from .._torch.autograd import is_plain
from .._torch.functional import linear_in_model
from .limits import Limits
from .nodes import Builder, erase_unread, source, value
from .summary import SUMMARY, Summary


def planned_launch(**inputs: Any) -> None:
    """The target of a launch's node. With its inputs in the graph, the graph knows every reader of every value."""
    raise AssertionError("the pass writes every launch back")


class Launch:
    def __init__(self, graph: fx.Graph, recipe: Recipe, **inputs: Any) -> None:
        self.node = graph.call_function(planned_launch, (), {**inputs, "prologue": [], "epilogue": []})
        self.node.meta["launch"] = self
        self.recipe, self.summary = recipe, Summary()
        self.outputs: list[fx.Node] = []
        self.prologue: Op | None = None
        self.epilogue: Op | None = None
        self.gives_fp8 = False

    def __getitem__(self, name: str) -> Any:
        """`x`, or a list: `weights`, `scales`, `biases`, or the operands of `prologue` or `epilogue`."""
        return self.node.kwargs[name]

    def __setitem__(self, name: str, nodes: Any) -> None:
        self.node.update_kwarg(name, nodes)

    def take_over(self, node: fx.Node) -> None:
        """Its next output has this node's rows, and gets its readers."""
        with self.node.graph.inserting_after(self.node):
            output = self.node.graph.call_function(operator.getitem, (self.node, len(self.outputs)))
        output.meta["val"] = value(node)
        node.replace_all_uses_with(output)
        self.outputs.append(output)

    def can_join(self, other: "Launch") -> bool:
        def dtypes(name: str) -> set[torch.dtype]:
            return {value(each).dtype for each in (*self[name], *other[name]) if each is not None}

        same_output = value(self.outputs[0]).dtype == value(other.outputs[0]).dtype
        same_operands = len(dtypes("weights")) == 1 and len(dtypes("biases")) <= 1
        return self.recipe == other.recipe and same_output and same_operands

    def add_weights_of(self, other: "Launch") -> None:
        for name in ("weights", "scales", "biases"):
            self[name] = [*self[name], *other[name]]


def launch_of(node: fx.Node) -> Launch | None:
    return node.meta.get("launch")


def read_launch(product: fx.Node, limits: Limits) -> Launch | None:
    """Replaces a layer's call by a launch, if it is one that can be fused."""
    gemm = source(product) if product.target is operator.getitem else product
    if gemm.target is not torch.ops.fusedfp8.linear.default or not product.users or SUMMARY in gemm.meta:
        return None  # `training_pass` has dealt with one that has a summary
    call = library.GEMMS[gemm.target](*gemm.args)
    if not is_plain(call):
        reason = "its input is FP8 already"
    elif call.training.copies_transposed:
        reason = "its weight needs a gradient, in a graph with no backward pass"
    else:
        reason = limits.why_left(product)
    if reason:
        gemm.meta[SUMMARY] = Summary(left=[f"everything: {reason}"])
        return None
    inputs = {"weights": [call.weight], "scales": [call.weight_scale], "biases": [next(iter(call.chain.tensors), None)]}
    with gemm.graph.inserting_before(gemm):
        launch = Launch(gemm.graph, call.recipe, x=call.x, **inputs)
    launch.take_over(product)
    erase_unread([product])
    return launch


def write_launch(launch: Launch, builder: Builder, fp8_values: dict[fx.Node, Sequence[fx.Node]]) -> None:
    """`fp8_values` has the data and the scales of each output that is handed on in FP8."""
    graph = launch.node.graph
    if len(launch.outputs) > 1:
        _sort_weights(launch)
    with graph.inserting_before(launch.node):
        x = fp8_values.get(launch["x"], [launch["x"]])
        tokens = value(x[0]).shape[:-1]
        operands = [
            [_with_tokens(builder, each, parameter.kind, tokens) for each, parameter in zip(values, op.parameters)]
            for op, values in ((launch.prologue, launch["prologue"]), (launch.epilogue, launch["epilogue"]))
            if op is not None
        ]
        results = _trace_into(builder, launch, [x, launch["weights"], launch["scales"], launch["biases"], operands])
        if launch.gives_fp8:
            fp8_values[launch.outputs[0]] = results
        else:
            for output, result in zip(launch.outputs, results):
                output.replace_all_uses_with(builder.reshape(result, value(output).shape))


def _sort_weights(launch: Launch) -> None:
    """Their order is part of the kernel, and must not depend on how Inductor happened to order this graph."""
    weights, biases = launch["weights"], launch["biases"]
    order = sorted(range(len(weights)), key=lambda index: (-len(value(weights[index])), biases[index] is None))
    launch.outputs = [launch.outputs[index] for index in order]
    for name in ("weights", "scales", "biases"):
        launch[name] = [launch[name][index] for index in order]


def _with_tokens(builder: Builder, operand: Any, kind: Kind, tokens: Sequence[int]) -> Any:
    if kind in (Kind.PerRow, Kind.PerElement):
        return builder.reshape(operand, [*tokens, value(operand).shape[-1]])
    return operand


def _trace_into(builder: Builder, launch: Launch, arguments: list[Any]) -> list[fx.Node]:
    recipe, out_dtype = launch.recipe, FP8 if launch.gives_fp8 else value(launch.outputs[0]).dtype

    def run(tensors: list[Any]) -> list[torch.Tensor]:
        x, weights, scales, biases, operands = tensors
        weights = [each if scale is None else FP8Tensor(each, scale, recipe) for each, scale in zip(weights, scales)]
        ops = [BoundOp(op, list(each)) for op, each in zip(filter(None, (launch.prologue, launch.epilogue)), operands)]
        result = linear_in_model(
            x[0] if len(x) == 1 else FP8Tensor(x[0], x[1], recipe),
            *((weights[0], biases[0]) if len(weights) == 1 else (weights, list(biases))),
            prologue=[each for each in ops if each.op.stage == "prologue"],
            epilogue=[each for each in ops if each.op.stage == "epilogue"],
            recipe=recipe,
            out_dtype=out_dtype,
        )
        if isinstance(result, FP8Tensor):
            return [result.data, result.scale]
        return list(result) if isinstance(result, tuple) else [result]

    results, added = builder.trace(run, arguments)
    for node in added:
        if node.target in library.GEMMS:
            node.meta[SUMMARY] = launch.summary
    return results
