"""Questions about the nodes of an ATen graph, and small edits. None adds a guard on a size."""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .._formats.blocks import FLOAT_DTYPES
from .._lowering.aten import name_of
from .._lowering.formula import CannotLower, Formula, constant

RESHAPES = ("reshape", "view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "alias")
CASTS = ("convert_element_type", "_to_copy")
LIBRARY_KERNELS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")


def value(node: fx.Node) -> torch.Tensor:
    return node.meta["val"]  # type: ignore[no-any-return]


def source(node: fx.Node) -> fx.Node:
    return node.args[0]  # type: ignore[return-value]


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def is_float(node: object) -> bool:
    return isinstance(node, fx.Node) and is_tensor(node) and value(node).dtype in FLOAT_DTYPES


def same(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def width(node: fx.Node) -> int:
    return value(node).shape[-1] if value(node).ndim else 1


def rows(node: fx.Node) -> int:
    return math.prod(value(node).shape[:-1])


def same_matrix(a: fx.Node, b: fx.Node) -> bool:
    return same(width(a), width(b)) and same(rows(a), rows(b))


def spreads_evenly(node: fx.Node, reader: fx.Node) -> bool:
    """Whether, as it is broadcast, each of its rows serves one run of the reader's: as `[B, 1]` does `[B, T]`."""
    theirs = value(reader).shape[:-1]
    ours = [*[1] * (value(reader).ndim - value(node).ndim), *value(node).shape][: len(theirs)]
    return all(same(size, 1) for size, _ in itertools.dropwhile(lambda pair: same(*pair), zip(ours, theirs)))


def is_reshape(node: fx.Node) -> bool:
    """It keeps the elements in their order."""
    return name_of(node.target) in RESHAPES and node.target is not torch.ops.aten.view.dtype


def keeps_rows(node: fx.Node) -> bool:
    return is_reshape(node) and same(width(node), width(source(node)))


def is_cast(node: fx.Node) -> bool:
    if name_of(node.target) not in CASTS or not (is_float(node) and is_float(source(node))):
        return False
    return value(node).device == value(source(node)).device


def is_exact_cast(node: fx.Node) -> bool:
    return is_cast(node) and value(node).dtype in (torch.float32, value(source(node)).dtype)


def is_copy(node: fx.Node) -> bool:
    """It holds the same matrix as its source."""
    return keeps_rows(node) or is_exact_cast(node)


def keeps_matrix(node: fx.Node) -> bool:
    """But for rounding."""
    return keeps_rows(node) or is_cast(node)


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_write(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(source(node))
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def is_in_memory(node: fx.Node) -> bool:
    """Whoever reads it: it is an input, or the result of a kernel that Inductor does not write."""
    base = original(node, lambda each: is_view(each) or each.target is operator.getitem)
    name = name_of(base.target)
    return not name or name in LIBRARY_KERNELS or name.startswith("_scaled_")


def is_matrix(node: fx.Node) -> bool:
    """Whether its rows are dense and evenly spaced, as a kernel can read them without a copy."""
    *outer, last = [*zip(value(node).shape, value(node).stride())] or [(1, 1)]
    outer = [(size, stride) for size, stride in outer if not same(size, 1)]
    is_even = all(same(above, size * stride) for (_, above), (size, stride) in itertools.pairwise(outer))
    return is_even and (same(last[0], 1) or same(last[1], 1)) and not any(same(stride, 0) for _, stride in outer)


def identity(x: fx.Node) -> Hashable:
    """Equal for inputs with equal rows, though each layer has made a view or a cast of its own."""
    x = original(x)
    return (value(x).dtype, identity(source(x))) if is_cast(x) else x


def real_constant(number: object) -> Formula:
    if not isinstance(number, (int, float)):
        raise CannotLower(f"the number {number}")
    return constant(number)


def uniform_value(node: fx.Node) -> Formula | None:
    """Of a tensor that is filled with a number."""
    number = node.args[-1] if name_of(node.target) in ("full", "scalar_tensor") else None
    if not isinstance(number, (int, float)) or not value(node).is_floating_point():
        return None
    return constant(number)


def original(node: fx.Node, through: Callable[[fx.Node], bool] = is_copy) -> fx.Node:
    while through(node):
        node = source(node)
    return node


def readers(node: fx.Node, through: Callable[[fx.Node], bool] = is_copy) -> list[fx.Node]:
    return [each for user in node.users for each in (readers(user, through) if through(user) else [user])]


def erase_unread(nodes: Iterable[fx.Node]) -> None:
    """And whatever only they read."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not (node.users or node._erased or node.is_impure()):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def needed_after(nodes: Iterable[fx.Node], anchor: fx.Node) -> set[fx.Node]:
    """Of these nodes and all that they read, those from `anchor` on."""
    pending, later = list(nodes), set()
    while pending:
        node = pending.pop()
        if node >= anchor and node not in later:
            later.add(node)
            pending += node.all_input_nodes
    return later


def hoist(nodes: Iterable[fx.Node], anchor: fx.Node) -> bool:
    """Moves them, and what they read, ahead of `anchor`. If they need `anchor` itself, it moves nothing."""
    later = needed_after(nodes, anchor)
    if anchor in later:
        return False
    for node in sorted(later):
        anchor.prepend(node)
    return True


class Builder:
    """Adds nodes at the graph's insertion point, with the fake values that Inductor expects of them."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        sizes = [(node, node.meta.get("val")) for node in graph.find_nodes(op="placeholder")]
        self.symbols = {size.node.expr: node for node, size in sizes if isinstance(size, torch.SymInt)}

    def knows_shape_of(self, node: fx.Node) -> bool:
        """A size that depends on data cannot be written in terms of the graph's inputs."""
        sizes: list[Any] = [size for size in value(node).shape if isinstance(size, torch.SymInt)]
        return not free_unbacked_symbols(sizes) and all(
            symbol in self.symbols for size in sizes for symbol in size.node.expr.free_symbols
        )

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(target, args, kwargs)
        _fill_in(node)
        return node

    def reshape(self, node: fx.Node, shape: Sequence[int], op: Any = torch.ops.aten.reshape.default) -> fx.Node:
        return node if same_shape(value(node).shape, shape) else self.call(op, node, [*map(self._size, shape)])

    def view(self, node: fx.Node, shape: Sequence[int]) -> fx.Node:
        return self.reshape(node, shape, torch.ops.aten.view.default)

    def matrix(self, node: fx.Node) -> fx.Node:
        return self.reshape(node, [rows(node), width(node)])

    def expand(self, node: fx.Node, shape: Sequence[int]) -> fx.Node:
        return self.reshape(node, shape, torch.ops.aten.expand.default)

    def scalar_on(self, device: torch.device, node: fx.Node) -> fx.Node:
        """With dynamic shapes, a Python float such as a norm's epsilon arrives as a tensor on the CPU."""
        if value(node).device == device and is_float(node):
            return node
        zero = self.call(torch.ops.aten.full.default, [], 0.0, dtype=torch.float32, device=device)
        as_float = self.call(torch.ops.prims.convert_element_type.default, node, torch.float32)
        return self.call(torch.ops.aten.add.Tensor, zero, as_float)

    def trace(self, function: Callable[[Any], Any], argument: Any) -> list[fx.Node]:
        """Adds what `function` does, given `argument` with tensors for its nodes. Returns its results."""
        inputs: dict[fx.Node, None] = {}
        fx.map_arg(argument, inputs.setdefault)

        def run(*tensors: torch.Tensor) -> Any:
            return function(fx.map_arg(argument, dict(zip(inputs, tensors)).__getitem__))

        traced = make_fx(run)(*(value(node).detach() for node in inputs)).graph
        copies = dict(zip(traced.find_nodes(op="placeholder"), inputs))
        return self.graph.graph_copy(traced, copies)  # type: ignore[return-value]

    def _size(self, size: int | torch.SymInt) -> Any:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        tracer = fx.proxy.GraphAppendingTracer(self.graph)
        proxies = {symbol: fx.Proxy(node, tracer) for symbol, node in self.symbols.items()}
        node = sympy_interp(PythonReferenceAnalysis, proxies, size.node.expr).node
        _fill_in(node)
        return node


def _fill_in(node: fx.Node) -> Any:
    if "val" not in node.meta:
        args, kwargs = fx.map_arg((node.args, node.kwargs), _fill_in)
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    return node.meta["val"]
