"""Keeps a call that has no backward pass in the autograd graph, so that one fails and is never silently cut."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from . import library


def _refuse(gradient: torch.Tensor, size: list[int], dtype: torch.dtype, what: str) -> NoReturn:
    raise NotImplementedError(f"fusedfp8 has no backward pass for {what}: detach the inputs, or use torch.no_grad()")


# An op, because torch.compile traces the backward pass while it compiles the forward one.
_refuse_gradient = library.define(
    "refuse_gradient(Tensor gradient, SymInt[] size, ScalarType dtype, str what) -> Tensor",
    _refuse,
    lambda gradient, size, dtype, what: gradient.new_empty(size, dtype=dtype),
)


class WithoutBackward(torch.autograd.Function):
    """`run` uses `tensors`. Its last result is the one that autograd follows."""

    @staticmethod
    def forward(
        ctx: Any, what: str, run: Callable[[], Sequence[torch.Tensor]], *tensors: torch.Tensor | None
    ) -> tuple[torch.Tensor, ...]:
        ctx.what, ctx.inputs = what, [None if each is None else (each.shape, each.dtype) for each in tensors]
        result = tuple(run())
        ctx.mark_non_differentiable(*result[:-1])
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = zip(ctx.inputs, ctx.needs_input_grad[2:])
        return (
            None,
            None,
            *(_refuse_gradient(gradients[-1], *each, ctx.what) if need else None for each, need in inputs),
        )
