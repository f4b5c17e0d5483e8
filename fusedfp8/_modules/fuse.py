"""What `convert` does for `fuse=True`."""

import inspect
from collections.abc import Iterable

from torch import nn

from .freezable import Freezable
from .fused_mlp import fuse_mlp, mlp_of, unfused_class
from .linear import FusedFP8Linear
from .mlp_tracing import trace_mlp


def fused_layers(model: nn.Module) -> dict[str, Freezable]:
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, Freezable) and getattr(each, "_fuses", False)}


def fuse_model(model: nn.Module, layers: Iterable[Freezable]) -> tuple[list[str], dict[str, str]]:
    """Makes the layers ask for the graph pass. Returns the MLPs that fuse without it, and why others do not."""
    for layer in layers:
        if hasattr(layer, "_fuses"):
            layer._fuses = True  # type: ignore[assignment]
    fused, unfused = [], {}
    for name, module in _candidates(model):
        if reason := _fuse(module):
            unfused[name] = reason
        else:
            fused.append(name)
    return fused, unfused


def _candidates(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The innermost modules that hold two or three layers, and whose forward takes one tensor."""
    found: dict[nn.Module, str] = {}
    for name, module in reversed(list(model.named_modules())):
        inside = list(module.modules())
        count = sum(isinstance(each, FusedFP8Linear) and each._fuses for each in inside)
        if count in (2, 3) and _takes_one_input(module) and found.keys().isdisjoint(inside):
            found[module] = name
    return [(name, module) for module, name in reversed(found.items())]


def _takes_one_input(module: nn.Module) -> bool:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return sum(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters) == 1


def _fuse(module: nn.Module) -> str:
    if "forward" in vars(module):
        return "its forward has been replaced"
    trace = trace_mlp(module, unfused_class(module))
    if trace.mlp is None:
        return trace.obstacle
    fuse_mlp(module)  # a hook or a dropout may be gone by the time it is called
    return trace.obstacle or mlp_of(module, trace.mlp).obstacle
