"""Fusion without torch.compile: an MLP's forward as two launches, with FP8 between them."""

import functools
import weakref
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from .._base.blocks import FLOAT_DTYPES
from .._torch.functional import default_out_dtype, needs_gradient
from .._torch.mlp import MLPOperands, Shortcut
from .mlp_tracing import MLP, Trace, trace_mlp

_PLAIN_TYPES = torch.Tensor, nn.Parameter, type(None)
# Kept apart from the modules, so that a copy or a pickle of one is traced afresh.
_traces: weakref.WeakKeyDictionary[nn.Module, tuple[Trace, Shortcut]] = weakref.WeakKeyDictionary()


def unfused_class(module: nn.Module) -> type[nn.Module]:
    return getattr(module, "_unfused_class", type(module))


def fuse_mlp(module: nn.Module) -> None:
    """Only the class changes, to a subclass of the same name."""
    if not hasattr(module, "_unfused_class"):
        module.__class__ = _fused_class(cast(Any, type(module)))


def new_fused_mlp(cls: Any) -> nn.Module:
    """Pickles name this function, so it must stay where it is."""
    return object.__new__(_fused_class(cls))


@functools.cache
def _fused_class(cls: type[nn.Module]) -> type[nn.Module]:
    @functools.wraps(cls.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The graph pass does all of this and more, so it gets the module's own code.
        may_fuse = not torch.compiler.is_compiling() and len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor
        if may_fuse and (out := _run(self, cls, args[0])) is not None:
            return out
        return cls.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_fused_mlp, (cls,), self.__getstate__()

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls.__name__, (cls,), {**names, "forward": forward, "__reduce_ex__": reduce, "_unfused_class": cls})


def mlp_of(module: nn.Module, found: MLP) -> MLPOperands:
    tensors: list[torch.Tensor | None] = []
    recipes = []
    for path in found.layers:
        layer: Any = module
        for name in path:
            layer = layer._modules[name]
        tensors += *layer._weight_parts("weight"), layer._parameter("bias")
        recipes.append(layer.recipe)
    return MLPOperands(tensors, recipes, found.activation)


def _run(module: nn.Module, cls: type[nn.Module], x: torch.Tensor) -> torch.Tensor | None:
    """None if this call is not for fusing."""
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks or x.dtype not in FLOAT_DTYPES:
        return None
    known = _traces.get(module)
    if known is None or not known[0].still_holds(module):
        known = _traces[module] = trace_mlp(module, cls), Shortcut()
    trace, shortcut = known
    if trace.mlp is None or trace.obstacle:
        return None
    mlp = mlp_of(module, trace.mlp)
    if (out := shortcut.run(mlp, x)) is not None:
        return out
    # Unfused, the backward pass is faster too: it need not multiply again.
    if needs_gradient((x, *mlp.tensors)):
        return None
    if mlp.obstacle or any(type(each) not in _PLAIN_TYPES for each in mlp.tensors):
        return None
    return mlp.run(x, default_out_dtype(x))
