"""Fusion without torch.compile: an MLP's forward as two launches, with FP8 between them."""

import functools
import weakref
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from .._base.blocks import FLOAT_DTYPES, FP8
from .._base.call import LinearCall, Weight
from .._base.chain import NO_OPS, Chain
from .._base.recipe import has_plain_blocks
from .._torch import library
from .._torch.autograd import BIAS_ALONE
from .._torch.functional import default_out_dtype, needs_gradient
from .mlp_tracing import MLP, Path, Trace, trace_mlp

_PLAIN_TYPES = torch.Tensor, nn.Parameter
# Kept apart from the modules, so that a copy or a pickle of one is traced afresh.
_traces: weakref.WeakKeyDictionary[nn.Module, Trace] = weakref.WeakKeyDictionary()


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
        if not torch.compiler.is_compiling() and len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor:
            trace = _traces.get(self)
            if trace is None or not trace.still_holds(self):
                trace = _traces[self] = trace_mlp(self, cls)
            if trace.mlp and not trace.obstacle and (out := _run(self, trace.mlp, args[0])) is not None:
                return out
        return cls.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_fused_mlp, (cls,), self.__getstate__()

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls.__name__, (cls,), {**names, "forward": forward, "__reduce_ex__": reduce, "_unfused_class": cls})


def _layer_at(module: Any, path: Path) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def mismatch(first: list[Any], weights: list[Weight]) -> str:
    """Why a gate and an up projection cannot share a launch."""
    if len(first) == 1:
        return ""
    gate, up = weights[:2]
    if first[0].recipe is not first[1].recipe and first[0].recipe != first[1].recipe:
        return "its layers' recipes differ"
    if gate.data.dtype != up.data.dtype or gate.data.shape != up.data.shape:
        return "its first two weights differ in shape or dtype"
    if gate.bias is not None and up.bias is not None and gate.bias.dtype != up.bias.dtype:
        return "its biases differ in dtype"
    return ""


def layers_and_weights(module: nn.Module, mlp: MLP) -> tuple[list[Any], list[Weight]]:
    layers = [_layer_at(module, path) for path in (*mlp.first, mlp.down)]
    return layers, [Weight._make((*layer._weight_parts("weight"), layer._parameter("bias"))) for layer in layers]


def _run(module: nn.Module, mlp: MLP, x: torch.Tensor) -> torch.Tensor | None:
    """None if this call is not for fusing."""
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks or x.dtype not in FLOAT_DTYPES:
        return None
    layers, weights = layers_and_weights(module, mlp)
    if any(type(weight.data) not in _PLAIN_TYPES for weight in weights) or mismatch(layers[:-1], weights):
        return None
    # Unfused, the backward pass is faster too: it need not multiply again.
    if torch.is_grad_enabled() and needs_gradient([x, *(tensor for weight in weights for tensor in weight)]):
        return None
    return launch_mlp(mlp, layers, weights, x, default_out_dtype(x))


def launch_mlp(
    mlp: MLP, layers: list[Any], weights: list[Weight], x: torch.Tensor, out_dtype: torch.dtype
) -> torch.Tensor:
    """It builds its calls itself, as at one token the host sets the pace."""
    recipe, down_recipe = layers[0].recipe, layers[-1].recipe
    gives_fp8 = has_plain_blocks(recipe) and (recipe is down_recipe or recipe == down_recipe)
    first, chain = (weights[:2], mlp.activation) if len(weights) == 3 else _alone(weights[0], mlp.activation)
    inner_dtype = FP8 if gives_fp8 else out_dtype
    inner = library.linear(LinearCall(x, None, first, chain, inner_dtype, recipe, may_cast_apart=True))
    down, chain = _alone(weights[-1], NO_OPS)
    return library.linear(LinearCall(inner.products[0], inner.scale, down, chain, out_dtype, down_recipe)).products[0]


def _alone(weight: Weight, chain: Chain) -> tuple[list[Weight], Chain]:
    """A lone weight's bias is its first epilogue."""
    if weight.bias is None:
        return [weight], chain
    return [weight._replace(bias=None)], Chain(BIAS_ALONE + chain.text, [weight.bias], [])
