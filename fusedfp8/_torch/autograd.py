"""Keeps a call in the autograd graph, so that a backward pass through it fails and is never silently cut."""

from typing import Any, NoReturn

import torch

from .._base.blocks import FP8
from .._base.call import LinearCall
from .._base.chain import Chain
from . import library


def _refuse(gradient: torch.Tensor, size: list[int], dtype: torch.dtype) -> NoReturn:
    raise NotImplementedError("fusedfp8 has no backward pass yet: detach the inputs, or use torch.no_grad()")


# An op, because torch.compile traces the backward pass while it compiles the forward one.
_refuse_gradient = library.define(
    "refuse_gradient(Tensor gradient, SymInt[] size, ScalarType dtype) -> Tensor",
    _refuse,
    lambda gradient, size, dtype: gradient.new_empty(size, dtype=dtype),
)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, chain: str, numbers: list[float], out_dtype: torch.dtype, *tensors: Any
    ) -> tuple[torch.Tensor, ...]:
        ctx.inputs = [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]
        x, x_scale, weight, weight_scale, *operands = tensors
        call = LinearCall(x, x_scale, weight, weight_scale, Chain(chain, operands, numbers), out_dtype)
        result = library.linear(call)
        if out_dtype == FP8:
            ctx.mark_non_differentiable(result[0])
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        return (
            None,
            None,
            None,
            *(_refuse_gradient(gradients[-1], *each) if need else None for each, need in zip(ctx.inputs, needed)),
        )
