"""The backward pass of `grouped_linear` with ops. They run in PyTorch, around the experts' gradient GEMMs."""

from torch import Tensor

from .._base.call import LinearCall, Weight
from .._base.chain import NO_OPS
from .._base.fp8_tensor import Anchored, FP8Tensor
from .chain_gradients import apply_chain, differentiate, dtype_between_ops
from .fused_backward import Needs, zeros_for_sums
from .grouped_gradients import GroupedProduct, SortedRows


def grouped_gradients(call: LinearCall, needs: Needs, sums: Tensor | None, dy: Tensor | None) -> list[Tensor | None]:
    """For the call's `differentiable_inputs`."""
    assert call.groups is not None and dy is not None
    rows, between = SortedRows(call.groups.bounds, call.x.shape[0]), dtype_between_ops(call.x)
    kept = rows.masked(zeros_for_sums(call) if sums is None else sums).float()

    def layer(x: Tensor, weight: Tensor, no_bias: None, *operands: Tensor) -> Tensor:
        chain = rows.chain(call.chain._replace(tensors=list(operands)))
        x = apply_chain(chain.only("prologue"), rows.masked(x)).to(between)
        plain = call._replace(x=x, x_scale=None, weights=[Weight(weight, call.weight_scale)], chain=NO_OPS)
        product = GroupedProduct.apply(x, weight, None, (plain._replace(out_dtype=between), False))
        return rows.masked(apply_chain(chain.only("epilogue"), Anchored.apply(kept, product)))

    x = call.x if call.x_scale is None else FP8Tensor(call.x, call.x_scale, call.recipe).dequantize().bfloat16()
    return differentiate(layer, [x, call.weight, None, *call.chain.tensors], needs.flatten(), dy)
