"""The public functions."""

from collections.abc import Iterable, Sequence

import torch

from .._base.blocks import FP8
from .._base.call import Groups, LinearCall
from .._base.chain import Chain, flatten
from .._base.contract import BoundOp
from .._base.fp8_tensor import FP8Tensor
from ..epilogues import bias as add_bias
from . import autograd, library

Ops = BoundOp | Sequence[BoundOp]

_NO_OPS = flatten((), ())
_BIAS_ALONE = flatten((), [add_bias(torch.empty(0, device="meta"))]).text


def quantize(x: torch.Tensor) -> FP8Tensor:
    """Cast activations `[..., K]` to FP8, with a scale for each 1x128 block. No gradient flows through it."""
    require_tensor("x", x)
    return FP8Tensor(*library.quantize(x.detach()))


def quantize_weight(w: torch.Tensor) -> FP8Tensor:
    """Cast a weight `[N, K]`, or a stack `[E, N, K]`, to FP8, with a scale for each 128x128 block."""
    require_tensor("w", w)
    return FP8Tensor(*library.quantize_weight(w.detach()))


def linear(
    x: torch.Tensor | FP8Tensor,
    weight: torch.Tensor | FP8Tensor,
    bias: torch.Tensor | None = None,
    *,
    prologue: Ops = (),
    epilogue: Ops = (),
    out_dtype: torch.dtype | None = None,
    accumulate_into: torch.Tensor | None = None,
) -> torch.Tensor | FP8Tensor:
    """`epilogue(prologue(x) @ weight.T + bias)` in FP8, in one launch.

    Args:
        x: `[..., K]` in BF16, FP16 or FP32, which the kernel casts; or an `FP8Tensor` with 1x128 blocks.
        weight: `[N, K]` in a float dtype, which the kernel casts; or an `FP8Tensor` with 128x128 blocks.
        bias: `[N]`.
        prologue: ops on `x`, applied in FP32 before its cast.
        epilogue: ops on the product, applied in FP32 after the bias.
        out_dtype: by default autocast's, else `x`'s, and BF16 for an `FP8Tensor`. `torch.float8_e4m3fn` gives an
            `FP8Tensor` that the next `linear` takes.
        accumulate_into: an FP32 tensor of the output's shape. The result is added to it, and it is returned.
    """
    return linear_of_parts(
        *parts("x", x), *parts("weight", weight), bias, prologue, epilogue, out_dtype, accumulate_into
    )


def linear_of_parts(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: torch.Tensor,
    weight_scale: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    prologue: Ops = (),
    epilogue: Ops = (),
    out_dtype: torch.dtype | None = None,
    into: torch.Tensor | None = None,
    groups: Groups | None = None,
) -> torch.Tensor | FP8Tensor:
    """`linear` for the modules, which hold values and scales apart and should not pay to wrap them on each call."""
    if bias is not None:
        require_tensor("bias", bias)
    if prologue == () and epilogue == ():  # the usual call, spared a tenth of its host time
        chain = _NO_OPS if bias is None else Chain(_BIAS_ALONE, [bias], [])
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

    call = LinearCall(x, x_scale, weight, weight_scale, chain, out_dtype, into, groups)
    tensors, target = (x, x_scale, weight, weight_scale, *chain.tensors), call.target
    if target is not None:
        if needs_gradient((*tensors, target)):
            name = "out" if into is None else "accumulate_into"
            raise RuntimeError(f"{name} has no gradient: detach the inputs, or use torch.no_grad()")
        library.linear_into(*library.inputs_of(call), target, into is not None)
        return target
    if needs_gradient(tensors):
        result = autograd.Linear.apply(chain.text, chain.numbers, out_dtype, *library.grouping_of(call), *tensors)
    else:
        result = library.linear(call)
    return FP8Tensor(*result) if out_dtype == FP8 else result[0]


def needs_gradient(tensors: Iterable[torch.Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors])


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
