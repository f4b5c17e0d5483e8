"""The public functions."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch

from .._base.blocks import FP8
from .._base.call import Groups, LinearCall
from .._base.chain import NO_OPS, Chain, flatten
from .._base.contract import BoundOp
from .._base.fp8_tensor import FP8Tensor
from .._base.recipe import DEFAULT, Recipe, check_recipe, key_of
from ..epilogues import bias as add_bias
from . import autograd, library
from .checks import check_gradient_buffer

Ops = BoundOp | Sequence[BoundOp]


def quantize(x: torch.Tensor, recipe: Recipe | None = None) -> FP8Tensor:
    """Cast activations `[..., K]` to FP8, by default with a scale for each 1x128 block. No gradient flows through."""
    require_tensor("x", x)
    recipe = recipe_for(recipe)
    data, scale = library.quantize(x.detach(), key_of(recipe))
    return FP8Tensor(data, scale, recipe)


def quantize_weight(w: torch.Tensor, recipe: Recipe | None = None) -> FP8Tensor:
    """Cast a weight `[N, K]`, or a stack `[E, N, K]`, to FP8, by default with a scale for each 128x128 block."""
    require_tensor("w", w)
    recipe = recipe_for(recipe)
    data, scale = library.quantize_weight(w.detach(), key_of(recipe))
    return FP8Tensor(data, scale, recipe)


def linear(
    x: torch.Tensor | FP8Tensor,
    weight: torch.Tensor | FP8Tensor,
    bias: torch.Tensor | None = None,
    *,
    prologue: Ops = (),
    epilogue: Ops = (),
    recipe: Recipe | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate_into: torch.Tensor | None = None,
    weight_grad_into: torch.Tensor | None = None,
) -> torch.Tensor | FP8Tensor:
    """`epilogue(prologue(x) @ weight.T + bias)` in FP8, in one launch. It is differentiable.

    Args:
        x: `[..., K]` in BF16, FP16 or FP32, which the kernel casts; or an `FP8Tensor` from `quantize`.
        weight: `[N, K]` in a float dtype, which the kernel casts; or an `FP8Tensor` from `quantize_weight`.
        bias: `[N]`.
        prologue: ops on `x`, applied in FP32 before its cast.
        epilogue: ops on the product, applied in FP32 after the bias.
        recipe: by default that of an `FP8Tensor` among the operands, the weight first; or else `Recipe()`.
        out_dtype: by default autocast's, else `x`'s, and BF16 for an `FP8Tensor`. `torch.float8_e4m3fn` gives an
            `FP8Tensor` that the next `linear` takes.
        accumulate_into: an FP32 tensor of the output's shape. The result is added to it, and it is returned.
        weight_grad_into: an FP32 tensor of the weight's shape. The backward pass adds the weight's gradient to it,
            and not to `weight.grad`.
    """
    arguments = *parts("weight", weight), bias, prologue, epilogue, out_dtype, accumulate_into
    return linear_of_parts(x, *arguments, None, recipe_for(recipe, weight, x), weight_grad_into)


def linear_of_parts(
    tokens: torch.Tensor | FP8Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    prologue: Ops = (),
    epilogue: Ops = (),
    out_dtype: torch.dtype | None = None,
    into: torch.Tensor | None = None,
    groups: Groups | None = None,
    recipe: Recipe = DEFAULT,
    weight_grad_into: torch.Tensor | None = None,
    name: str = "x",
) -> torch.Tensor | FP8Tensor:
    """`linear` for the modules, which hold a weight and its scale apart and should not pay to wrap them each time."""
    if isinstance(tokens, torch.Tensor):
        x, x_scale, anchor = tokens, None, None
    else:
        (x, x_scale), anchor = parts(name, tokens), tokens._anchor
    if bias is not None:
        require_tensor("bias", bias)
    if prologue == () and epilogue == ():  # the usual call, spared a tenth of its host time
        chain = NO_OPS if bias is None else Chain(autograd.BIAS_ALONE, [bias], [])
    else:
        first = [] if bias is None else [BoundOp(add_bias, [bias])]
        chain = flatten(as_list("prologue", prologue), [*first, *as_list("epilogue", epilogue)])
    if into is not None:
        require_tensor("accumulate_into", into)
        if out_dtype not in (None, torch.float32):
            raise TypeError(f"out_dtype must be FP32 or None with accumulate_into, not {out_dtype}")
    if out_dtype is None:
        out_dtype = default_out_dtype(x)
    elif not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype, not {type(out_dtype).__name__}")

    if weight_grad_into is not None:
        check_gradient_buffer(weight_grad_into, weight)

    call = LinearCall(x, x_scale, weight, weight_scale, chain, out_dtype, into, groups, recipe)
    if hasattr(weight, "device_mesh") or hasattr(x, "device_mesh"):
        return _on_shards(call, weight_grad_into)
    target = call.target if groups else into
    if not needs_gradient((x, x_scale, anchor, weight, weight_scale, target, *chain.tensors)):
        result: Sequence[torch.Tensor] = library.linear(call)
    elif target is None:
        result = autograd.linear(call, anchor, weight_grad_into)
    else:
        name = "out" if into is None else "accumulate_into"
        raise RuntimeError(f"{name} has no gradient: detach the inputs, or use torch.no_grad()")
    if target is not None or out_dtype != FP8:
        return result[0]
    out = FP8Tensor(result[0], result[1], recipe)
    out._anchor = result[2] if len(result) > 2 else None
    return out


def _on_shards(call: LinearCall, weight_grad_into: torch.Tensor | None) -> torch.Tensor:
    from . import sharded  # DTensor takes a while to import

    extras = call.x_scale, call.accumulate_into, call.groups, weight_grad_into
    if not autograd.is_plain(call) or any([each is not None for each in extras]):
        raise ValueError("with DTensors, only x, weight, bias, recipe and a float out_dtype are supported")

    def run(x: torch.Tensor, w: torch.Tensor, scale: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
        return cast(torch.Tensor, linear_of_parts(x, w, scale, bias, out_dtype=call.out_dtype, recipe=call.recipe))

    bias = call.chain.tensors[0] if call.chain.tensors else None
    return sharded.linear(run, call.x, call.weight, call.weight_scale, bias, call.recipe)


def recipe_for(recipe: Recipe | None, *operands: object) -> Recipe:
    check_recipe(recipe)
    if recipe is not None:
        return recipe
    for operand in operands:
        if isinstance(operand, FP8Tensor):
            return operand.recipe
    return DEFAULT


def needs_gradient(tensors: Iterable[torch.Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def default_out_dtype(x: torch.Tensor) -> torch.dtype:
    device = "cuda" if x.is_cuda else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return torch.bfloat16 if x.dtype == FP8 else x.dtype


def parts(name: str, value: torch.Tensor | FP8Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    if isinstance(value, torch.Tensor):
        return value, None
    if isinstance(value, FP8Tensor):
        return value.data, value.scale
    raise TypeError(f"{name} must be a tensor or an FP8Tensor, not {type(value).__name__}")


def as_list(name: str, ops: Ops) -> Sequence[BoundOp]:
    if isinstance(ops, (list, tuple)):
        return ops
    if isinstance(ops, BoundOp):
        return [ops]
    raise TypeError(f"{name} must be a list of ops, as in [silu()], not {type(ops).__name__}")


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
