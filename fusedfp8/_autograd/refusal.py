"""A derivative that the kernels cannot give is an error, and is never silently cut."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from .._formats.blocks import FP8
from .._torch_ops import expert_ops, library


def _refuse(gradient: torch.Tensor, size: list[int], dtype: torch.dtype, what: str) -> NoReturn:
    raise NotImplementedError(f"fusedfp8 has no backward pass for {what}: detach the inputs, or use torch.no_grad()")


# An op, because torch.compile traces the backward pass while it compiles the forward one.
_refuse_gradient = library.define(
    "refuse_gradient(Tensor gradient, SymInt[] size, ScalarType dtype, str what) -> Tensor",
    _refuse,
    lambda gradient, size, dtype, what: gradient.new_empty(size, dtype=dtype),
)


def refuse_second_derivatives() -> None:
    """For a backward pass. `once_differentiable` would do so only if dy needs a gradient, and else give zeros."""
    if torch.is_grad_enabled():
        raise NotImplementedError("fusedfp8 has no second derivatives, so create_graph must be False")


class WithoutBackward(torch.autograd.Function):
    """`run` uses `tensors`. Autograd follows its last result, or all of them if there is no FP8 among them."""

    @staticmethod
    def forward(
        ctx: Any, what: str, run: Callable[[], Sequence[torch.Tensor]], *tensors: torch.Tensor | None
    ) -> tuple[torch.Tensor, ...]:
        ctx.what, ctx.inputs = what, [None if each is None else (each.shape, each.dtype) for each in tensors]
        result = tuple(run())
        if result[0].dtype == FP8:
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


def _tensors(arguments: Sequence[Any]) -> list[torch.Tensor]:
    flat = (each for argument in arguments for each in (argument if isinstance(argument, list) else [argument]))
    return [each for each in flat if isinstance(each, torch.Tensor)]


def _guard(op: Any, keys: Any, *arguments: Any) -> Any:
    """An op's autograd kernel. A call from an exported graph, or with tangents, has not met `differentiable.py`."""
    run = functools.partial(library.below_autograd, op, keys, *arguments)
    if library.in_forward_mode() and any(
        forward_ad.unpack_dual(each).tangent is not None for each in _tensors(arguments)
    ):
        raise NotImplementedError("fusedfp8 has no forward-mode derivatives: detach the inputs")
    if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
        return run()
    what, tensors = "a graph that was traced without gradients", _tensors(arguments)
    if op in (library.gemm, library.gemm_chain, library.row_pass_op, expert_ops.moe_keeping):
        return list(WithoutBackward.apply(what, run, *tensors))
    if op is torch.ops.fusedfp8.moe.default:
        return WithoutBackward.apply(what, lambda: [run()], *tensors)[0]
    raise RuntimeError("accumulate_into and out have no gradient: detach the inputs, or use torch.no_grad()")


for _op in (
    *library.GEMMS,
    library.gemm_chain,
    library.row_pass_op,
    torch.ops.fusedfp8.moe.default,
    expert_ops.moe_keeping,
):
    library.define_autograd(_op, functools.partial(_guard, _op))
