"""Keeps a call in the autograd graph, so that a backward pass through it fails and is never silently cut."""

from typing import Any, NoReturn

import torch

from .._base.blocks import FP8
from .._base.call import Groups, LinearCall, MoECall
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


def _remember(ctx: Any, tensors: tuple[torch.Tensor | None, ...]) -> None:
    ctx.inputs = [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]


def _refusals(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """For a function whose last arguments are the remembered tensors."""
    inputs = [None] * (len(ctx.needs_input_grad) - len(ctx.inputs)) + ctx.inputs
    return tuple(
        _refuse_gradient(gradient, *each) if need else None for each, need in zip(inputs, ctx.needs_input_grad)
    )


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        chain: str,
        numbers: list[float],
        out_dtype: torch.dtype,
        bounds: torch.Tensor | None,
        masked: bool,
        expected_rows: int,
        *tensors: Any,
    ) -> tuple[torch.Tensor, ...]:
        _remember(ctx, tensors)
        x, x_scale, weight, weight_scale, *operands = tensors
        groups = None if bounds is None else Groups(bounds, masked, expected_rows)
        call = LinearCall(x, x_scale, weight, weight_scale, Chain(chain, operands, numbers), out_dtype, None, groups)
        result = library.linear(call)
        if out_dtype == FP8:
            ctx.mark_non_differentiable(result[0])
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _refusals(ctx, gradients[-1])


class MoE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: str, numbers: list[float], out_dtype: torch.dtype, *tensors: Any) -> torch.Tensor:
        _remember(ctx, tensors)
        x, gate_up, gate_up_scale, down, down_scale, ids, weights, *operands = tensors
        activation = Chain(chain, operands, numbers)
        return library.moe(MoECall(x, gate_up, gate_up_scale, down, down_scale, ids, weights, activation, out_dtype))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _refusals(ctx, gradient)
