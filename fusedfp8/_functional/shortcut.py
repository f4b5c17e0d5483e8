"""The shortest way from a layer's call to its launch. The general one takes twice `nn.Linear`'s host time."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd.backward import Backward, Needs
from .._autograd.refusal import refuse_second_derivatives
from .._autograd.saved import Unread, save, saved, unread
from .._calls import settings
from .._calls.call import LinearCall, Weight
from .._formats.recipe import DEFAULT, Recipe
from .._launch.launcher import Launcher
from .._launch.plain_layer import PlainLayer
from .._ops.chain import BIAS_ALONE, NO_OPS, Chain
from .._torch_ops import dispatch, library
from .guard import Guard, has_rows

MOST_LAYERS = 1 << 14


class _LastCall(NamedTuple):
    guard: Guard
    recipe: Recipe
    layer: PlainLayer
    described: LinearCall | None  # with no tensor, if x or the bias needs a gradient


_layers: dict[Hashable, PlainLayer | None] = {}
_last_calls: dict[int, _LastCall] = {}  # by the weight's id, which only suggests where to look


def linear(x: Any, weight: Tensor, scale: Tensor | None, bias: Any, recipe: Recipe) -> Tensor | None:
    """None for a call that must go the general way."""
    if torch.compiler.is_compiling():
        return None
    last = _last_calls.get(id(weight))
    if not (last and (last.recipe is recipe or last.recipe == recipe) and last.guard.holds(x, (weight, scale, bias))):
        if (last := _examine(x, weight, scale, bias, recipe)) is None:
            return None
        if len(_last_calls) >= MOST_LAYERS:
            _last_calls.clear()
        _last_calls[id(weight)] = last
    if last.described is None:
        return last.layer.run(x)
    return _WarmProduct.apply_directly((last, scale), x, weight, bias)  # type: ignore[no-any-return]


def _examine(x: Any, weight: Tensor, scale: Tensor | None, bias: Any, recipe: Recipe) -> _LastCall | None:
    records = torch.is_grad_enabled()
    if records and getattr(weight, "requires_grad", True):
        return None
    if not (library.nothing_is_watching((x, weight, scale, bias)) and x.is_cuda and has_rows(x)):
        return None
    if records and scale is not None and scale.requires_grad:
        return None
    needs_gradient = records and (x.requires_grad or (bias is not None and bias.requires_grad))

    # An address tells the device too.
    out_dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype
    key = (
        (settings.current, recipe is DEFAULT or recipe, out_dtype, x.shape[-1], x.dtype, x.get_device()),
        (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype),
        None if scale is None else (scale.data_ptr(), scale.shape, scale.stride(), scale.dtype),
        None if bias is None else (bias.data_ptr(), bias.shape, bias.stride(), bias.dtype),
    )
    try:
        layer = _layers[key]
    except KeyError:
        if len(_layers) >= MOST_LAYERS:  # weights that are gathered for each step keep moving
            _layers.clear()
        chain = NO_OPS if bias is None else Chain(BIAS_ALONE, [bias], [])
        layer = _layers[key] = _plain_layer(LinearCall(x, None, [Weight(weight, scale)], chain, out_dtype, recipe))
    if layer is None:
        return None
    described = None
    if needs_gradient:
        ops = NO_OPS if bias is None else Chain(BIAS_ALONE, [unread(bias)], [])
        described = LinearCall(unread(x), None, [Weight(unread(weight))], ops, out_dtype, recipe)
    return _LastCall(Guard(x, (weight, scale, bias)), recipe, layer, described)


def _plain_layer(call: LinearCall) -> PlainLayer | None:
    launcher = dispatch.launcher_of(call)
    if not isinstance(launcher, Launcher):
        return None
    layer = PlainLayer(launcher, call)
    return layer if layer.needs_no_copy else None


class _WarmProduct(torch.autograd.Function):
    """A warm call under autograd, for a weight that needs no gradient."""

    @classmethod
    def apply_directly(cls, *arguments: Any) -> Any:
        """`apply`, less its search for functorch's wrappers."""
        return super(torch.autograd.Function, cls).apply(*arguments)  # type: ignore[misc]

    @staticmethod
    def forward(ctx: Any, how: tuple[_LastCall, Tensor | None], x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        last, scale = how
        ctx.call, ctx.x_shape = last.described, x.shape
        if x.requires_grad:
            save(ctx, weight, scale)
        return last.layer.run(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        call, (_, wants_x, _, wants_bias) = ctx.call, ctx.needs_input_grad
        weights = [Weight(*saved(ctx))] if wants_x else call.weights
        call = LinearCall(Unread(ctx.x_shape, call.x.dtype), None, weights, *call[3:])  # type: ignore[arg-type]
        needs = Needs(wants_x, [False], [False], [], [wants_bias] * len(call.chain.tensors))
        dx, _, _, *d_bias = Backward(call, needs).run([dy])
        return None, dx, None, d_bias[0] if d_bias else None
