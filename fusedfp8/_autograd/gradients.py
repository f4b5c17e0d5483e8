"""The two gradient GEMMs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._calls.call import Gradient, Groups, LinearCall, Training, Weight
from .._calls.outputs import Outputs
from .._formats.recipe import Recipe
from .._ops.chain import NO_OPS, Chain
from .._torch_ops import library
from .other_recipes import in_plain_blocks


class Buffer(NamedTuple):
    """Where a weight's gradient is added, if not to its `.grad`."""

    tensor: Tensor | None = None
    node: Any = None  # through which the gradient would go

    def is_wanted(self) -> bool:
        """`needs_input_grad` ignores the `inputs` of a backward pass, and autograd cannot discard an addition."""
        return self.node is None or torch._C._will_engine_execute_node(self.node)


NO_BUFFER = Buffer()


class Transposed(NamedTuple):
    """A transposed copy. With no scale it is only a view of floats, which the weight gradient casts."""

    values: Tensor
    scale: Tensor | None = None


def transposed_copy_in(outputs: Outputs) -> Transposed | None:
    values = outputs.transposed_values
    return None if values is None else Transposed(values, outputs.transposed_scale)


def input_gradient(
    dy: Tensor,
    weights: Sequence[Weight],
    dtype: torch.dtype,
    recipe: Recipe,
    *,
    dy_scale: Tensor | None = None,
    chain: Chain = NO_OPS,
    groups: Groups | None = None,
    copies: bool = False,
    bias_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Transposed | None]:
    """`dy @ weights`, and if it `copies`, dy's transposed copy. A prologue makes the real dy from the given one."""
    training = Training(Gradient.INPUT, copies, bias_dtype if copies else None)
    weights, recipe, chain = in_plain_blocks(weights, recipe, chain)
    transposed = [Weight(data.mT, None if scale is None else scale.mT) for data, scale, _ in weights]
    outputs = library.linear(
        LinearCall(dy, dy_scale, transposed, chain, dtype, recipe, groups=groups, training=training)
    )
    return outputs.products[0], transposed_copy_in(outputs)


def weight_gradient(
    dy: Transposed, x: Transposed, dtype: torch.dtype, recipe: Recipe, bias_dtype: torch.dtype | None, into: Buffer
) -> tuple[Tensor | None, Tensor | None]:
    """Unless it goes `into` a buffer; and the bias's."""
    call = LinearCall(*dy, [Weight(*x)], NO_OPS, dtype, recipe, training=Training(Gradient.WEIGHT, False, bias_dtype))
    if into.tensor is None:
        outputs = library.linear(call)
        return outputs.products[0], outputs.bias_gradient
    outputs = library.linear(call._replace(out_dtype=torch.float32, targets=[into.tensor], accumulates=True))
    return None, outputs.bias_gradient
