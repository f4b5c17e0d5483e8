"""A row pass under autograd. Its FP8 takes its gradient through an anchor, as a GEMM's FP8 product does."""

from typing import Any

import torch
from torch import Tensor

from .._calls.outputs import Outputs
from .._calls.row_call import RowCall
from .._ops.chain import Chain
from .._torch_ops import library, schemas
from .chain_gradients import apply_chain, differentiate
from .product import with_anchor
from .refusal import refuse_second_derivatives
from .saved import save, saved


class _RowPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: RowCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        values, scale = library.row_pass(call)
        ctx.mark_non_differentiable(values, scale)
        ctx.set_materialize_grads(False)
        ctx.text, ctx.numbers = call.prologue.text, call.prologue.numbers
        save(ctx, *tensors)
        return tuple(with_anchor(Outputs([values], scale)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        if gradients[-1] is None:
            return (None,) * len(ctx.needs_input_grad)

        def prologue(x: Tensor, *operands: Tensor) -> Tensor:
            return apply_chain(Chain(ctx.text, list(operands), ctx.numbers), torch.atleast_2d(x).flatten(0, -2))

        return None, *differentiate(prologue, saved(ctx), ctx.needs_input_grad[1:], gradients[-1])


def _open(call: RowCall) -> list[Tensor]:
    return list(_RowPass.apply(call, call.x, *call.prologue.tensors))


# Dynamo cannot trace a backward pass that calls autograd. It takes this op whole, and AOTAutograd then opens it.
_traced = library.define_composite(
    f"differentiable_row_pass({schemas.ROW_PASS}) -> Tensor[]", lambda *arguments: _open(schemas.row_call(*arguments))
)


def differentiable_row_pass(call: RowCall) -> list[Tensor]:
    """The values, their scales and their anchor."""
    return _traced(*schemas.row_arguments(call)) if torch.compiler.is_compiling() else _open(call)
