"""Finds out whether a module's forward is an MLP: one or two layers, pointwise ops, and one more layer.

The forward runs on a stand-in that notes everything it reads from the module. The result holds only while all of
that stays the same, which is cheap enough to check on every call.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from .._base.blocks import FLOAT_DTYPES
from .._base.chain import Chain, flatten
from .._base.fingerprint import fingerprint
from .._fusion.ops import built_in_when_swapped, epilogue_for
from .._lowering.formula import CannotLower, parts_of, variables_of
from .._lowering.tracing import COLUMNS, ROW_SUM, ROWS, trace
from .linear import FusedFP8Linear

Path = tuple[str, ...]
CONSTANTS = (NoneType, int, float, str, torch.dtype, BuiltinFunctionType)
ABSENT = object()


class NotAnMLP(Exception):
    """Its message says why."""


def has_hooks(state: dict[str, Any]) -> bool:
    """Given a module's `vars`. Backward hooks do not count, as a call that needs gradients is never fused."""
    return bool(state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state)


@dataclass(slots=True)
class Seen:
    """What a trace read from a module. It holds no module, so it keeps no weight alive."""

    cls: type[nn.Module]
    forward: Callable[..., Any]
    had_hooks: bool | None  # None for the MLP itself, whose hooks still fire
    attributes: dict[str, object] = field(default_factory=dict)
    children: dict[str, "Seen"] = field(default_factory=dict)
    child_count: int | None = None  # if they were listed

    def still_holds(self, module: nn.Module | None) -> bool:
        if type(module) is not self.cls or module is None or self.cls.forward is not self.forward:
            return False
        state = module.__dict__  # a module's attributes are slow to read one by one
        if self.had_hooks is not None and has_hooks(state) is not self.had_hooks:
            return False
        modules = state["_modules"]
        for name, value in self.attributes.items():
            if state.get(name, ABSENT) is not value:
                return False
        for name, child in self.children.items():
            if not child.still_holds(modules.get(name)):
                return False
        return self.child_count is None or self.child_count == len(modules)


class MLP(NamedTuple):
    layers: tuple[Path, ...]  # one layer, or a gate and an up projection; then the last
    activation: Chain


@dataclass
class Notes:
    """What a trace met outside the modules."""

    obstacles: list[str] = field(default_factory=list)
    # Globals, closures and classes' attributes: how to read each again, and what it was.
    reads: list[tuple[Callable[[], object], object]] = field(default_factory=list)

    def watch(self, reader: Callable[..., object], *arguments: object) -> None:
        read = functools.partial(reader, *arguments)
        value = read()
        is_new = not any(value is known for _, known in self.reads)
        if not isinstance(value, ModuleType):
            self.reads.append((read, value))
        if is_new and isinstance(value, FunctionType) and not (value.__module__ or "").startswith("torch."):
            self.watch_variables_of(value)

    def watch_variables_of(self, function: Any) -> None:
        for name in function.__globals__.keys() & set(function.__code__.co_names):
            self.watch(function.__globals__.get, name)
        for cell in function.__closure__ or ():
            self.watch(getattr, cell, "cell_contents")


class Trace(NamedTuple):
    seen: Seen
    reads: list[tuple[Callable[[], object], object]]
    mlp: MLP | None
    obstacle: str  # why it is no MLP, or why it cannot be fused for now

    def still_holds(self, module: nn.Module) -> bool:
        for read, value in self.reads:
            if read() is not value:
                return False
        return self.seen.still_holds(module)


def trace_mlp(module: nn.Module, cls: type[nn.Module]) -> Trace:
    """`cls` is the class whose forward counts."""
    graph, notes = fx.Graph(), Notes()
    seen, tracer = Seen(type(module), type(module).forward, None), fx.proxy.GraphAppendingTracer(graph)
    try:
        notes.watch(getattr, cls, "forward")
        result = _call(cls.forward, _StandIn(module, (), seen, notes), fx.Proxy(graph.placeholder("x"), tracer))
        graph.output(result.node)
        obstacles = notes.obstacles + _drop_dropouts(graph)
        return Trace(seen, notes.reads, _match(graph), next(iter(obstacles), ""))
    except NotAnMLP as error:
        return Trace(seen, notes.reads, None, str(error))
    except Exception as error:  # the forward is the user's code
        return Trace(seen, notes.reads, None, f"its forward cannot be traced ({type(error).__name__}: {error})")


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # A stand-in would fail a test of its type, and the answer to `torch.is_grad_enabled()` would not stay true.
    asks = [name for name in function.__code__.co_names if name.startswith(("isinstance", "is_", "hasattr"))]
    if asks or "type" in function.__code__.co_names:
        raise NotAnMLP(f"its forward asks {[*asks, 'type'][0]}")
    if fingerprint(function, "").mutable:
        raise NotAnMLP("its forward reads state outside the module")
    return function(*args, **kwargs)


def _is_constant(value: object) -> bool:
    if isinstance(value, functools.partial):
        return all(map(_is_constant, (value.func, *value.args, *value.keywords.values())))
    if isinstance(value, FunctionType):
        return not fingerprint(value, "").mutable
    return isinstance(value, CONSTANTS)


class _StandIn:
    def __init__(self, module: nn.Module, path: Path, seen: Seen, notes: Notes) -> None:
        vars(self)["_traced"] = module, path, seen, notes

    def __setattr__(self, name: str, value: object) -> None:
        raise NotAnMLP(f"its forward sets {name}")

    def __getattr__(self, name: str) -> Any:
        module, path, seen, notes = self._traced
        seen.attributes[name] = vars(module).get(name, ABSENT)
        if (child := module._modules.get(name)) is not None:
            new = Seen(type(child), type(child).forward, has_hooks(vars(child)))
            return _StandIn(child, (*path, name), seen.children.setdefault(name, new), notes)
        value = inspect.getattr_static(module, name, ABSENT)
        if name not in vars(module) and isinstance(value, (FunctionType, *CONSTANTS)):
            notes.watch(getattr, type(module), name, ABSENT)
            if isinstance(value, FunctionType):
                return lambda *args, **kwargs: _call(value, self, *args, **kwargs)
        elif isinstance(value, FunctionType):
            notes.watch_variables_of(value)
        if not _is_constant(value):
            seen.attributes.pop(name)
            raise NotAnMLP(f"its forward reads {'.'.join([*path, name])}")
        return value

    def __iter__(self) -> Iterator["_StandIn"]:
        module, _, seen, _ = self._traced
        if type(module).__iter__ not in (nn.Sequential.__iter__, nn.ModuleList.__iter__):
            raise TypeError(f"it iterates over a {type(module).__name__}")
        seen.child_count = len(module._modules)
        return (getattr(self, name) for name in module._modules)

    def __bool__(self) -> bool:
        return bool(self._traced[0])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, path, seen, notes = self._traced
        if seen.had_hooks:
            notes.obstacles.append(f"{'.'.join(path)} has a hook, which could not fire")
        if type(module) is not FusedFP8Linear:
            notes.watch_variables_of(type(module).forward)
            return _call(type(module).forward, self, *args, **kwargs)
        (x,) = *args, *kwargs.values()
        return x.tracer.create_proxy("call_function", _layer, (x, path), {})


def _layer(x: torch.Tensor, path: Path) -> None:
    """The target of a layer's node."""


def _drop_dropouts(graph: fx.Graph) -> list[str]:
    obstacles = []
    for node in graph.find_nodes(op="call_function", target=functional.dropout):
        if node.kwargs["training"] and node.kwargs["p"]:
            obstacles.append("its dropout is on")
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    return obstacles


def _match(graph: fx.Graph) -> MLP:
    x, *nodes, output = graph.nodes
    *first, down = graph.find_nodes(op="call_function", target=_layer) or [output]
    if len(first) not in (1, 2) or set(x.users) != set(first) or not (output.args[0] is down is nodes[-1]):
        raise NotAnMLP("its forward is not one or two layers, pointwise ops, and one more layer")
    halves = _halves(first[0]) if len(first) == 1 else []
    inputs, paths = halves or first, [node.args[1] for node in first]
    between = [node for node in nodes[:-1] if node not in (*first, *halves, *(each.args[0] for each in halves))]

    def activation(*tensors: torch.Tensor) -> torch.Tensor:
        interpreter = fx.Interpreter(nn.Module(), graph=graph)
        interpreter.env = dict(zip(inputs, tensors))
        for node in between:
            interpreter.env[node] = interpreter.run_node(node)
        return interpreter.env[down.args[0]]  # type: ignore[no-any-return]

    names = ["x"] if len(inputs) == 1 else ["gate", "up"]
    try:
        (formula,) = trace(activation, dict.fromkeys(names, (ROWS, COLUMNS)))
    except CannotLower as obstacle:
        raise NotAnMLP(f"an epilogue cannot hold {obstacle}") from None
    if sorted(variables_of(formula)) != names or any(part.function == ROW_SUM for part in parts_of(formula)):
        raise NotAnMLP("what lies between its layers is not a pointwise function of them")
    for dtype in FLOAT_DTYPES:
        if activation(*torch.ones(len(inputs), 1, 1, dtype=dtype, device="cpu")).dtype != dtype:
            raise NotAnMLP("its activation changes the dtype")
    if len(paths) == 2 and (swapped := built_in_when_swapped(formula)):
        formula, paths = swapped, paths[::-1]
    return MLP((*paths, down.args[1]), flatten((), [epilogue_for(formula)()]))


def _halves(layer: fx.Node) -> list[fx.Node]:
    """Of `layer(x).chunk(2, dim=-1)`."""
    chunk, *others = layer.users
    if others or chunk.target not in ("chunk", torch.chunk):
        return []
    if dict(zip(("chunks", "dim"), chunk.args[1:]), **chunk.kwargs) != {"chunks": 2, "dim": -1}:
        return []
    pieces = {each.args[1]: each for each in chunk.users if each.target is operator.getitem}
    return [pieces[0], pieces[1]] if pieces.keys() == {0, 1} and len(chunk.users) == 2 else []
