"""A backward pass whose ops all run in PyTorch, around a plain layer's gradient GEMMs.

It serves `grouped_linear`, and programs that version 0.1 exported, whose gradients keep their rounding.
"""

from torch import Tensor

from .._base.call import LinearCall, Weight
from .._base.chain import NO_OPS
from .._base.fp8_tensor import Anchored, FP8Tensor
from .._reference.linear import apply_steps
from .chain_gradients import apply_chain, differentiate, dtype_between_ops
from .fused_backward import Needs
from .gradients import Buffer, Product
from .grouped_gradients import GroupedProduct, SortedRows


def unfused_gradients(
    call: LinearCall, needs: Needs, sums: Tensor | None, dy: Tensor, into: Tensor | None
) -> list[Tensor | None]:
    """For the call's `differentiable_inputs`. Without `sums`, it multiplies again."""
    rows = None if call.groups is None else SortedRows(call.groups.bounds, call.x.shape[0])
    between = dtype_between_ops(call.x)

    def masked(values: Tensor) -> Tensor:
        return values if rows is None else rows.masked(values)

    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        x = x.to(between)
        plain = LinearCall(x, None, [Weight(weight, call.weight_scale)], NO_OPS, between, call.recipe)
        if rows is None:
            return Product.apply(x, weight, None, (plain, Buffer(into), None)).float()  # type: ignore[no-any-return]
        how = plain._replace(groups=call.groups), sums is None
        return GroupedProduct.apply(x, weight, None, how).float()  # type: ignore[no-any-return]

    def layer(x: Tensor, weight: Tensor, no_bias: None, *operands: Tensor) -> Tensor:
        chain = call.chain._replace(tensors=list(operands))
        chain, x = chain if rows is None else rows.chain(chain), masked(x.reshape(call.rows, x.shape[-1]))
        if sums is None:
            values, factor = apply_steps(chain.steps("prologue"), x.float())
            product = multiply(values, weight) if factor is None else multiply(values, weight) * factor
        else:
            product = Anchored.apply(masked(sums).float(), multiply(apply_chain(chain.only("prologue"), x), weight))
        return masked(apply_chain(chain.only("epilogue"), product))

    x = call.x if call.x_scale is None else FP8Tensor(call.x, call.x_scale, call.recipe).dequantize().bfloat16()
    return differentiate(layer, [x, call.weight, None, *call.chain.tensors], needs.flatten(), dy)
