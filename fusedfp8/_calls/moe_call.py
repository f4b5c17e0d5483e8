"""An expert layer's arguments, and the two GEMMs that it is made of."""

from typing import NamedTuple

import torch

from .._formats.recipe import Recipe, dtype_between_gemms
from .._ops.chain import NO_OPS, Chain, flatten
from .._ops.contract import BoundOp
from .._ops.keys import find_op
from .call import Groups, LinearCall, Weight
from .outputs import Outputs


class Routing(NamedTuple):
    """The tokens' choices of expert, sorted stably. All are int32."""

    offsets: torch.Tensor  # [E]: where each expert's rows end
    sources: torch.Tensor  # for each row, its token; undefined past the last offset
    positions: torch.Tensor  # for each choice, its row; -1 if it names no expert


class Kept(NamedTuple):
    """What a forward pass leaves for the backward one: the `Routing`, and the activation's input in BF16."""

    offsets: torch.Tensor
    sources: torch.Tensor
    positions: torch.Tensor
    sums: torch.Tensor  # undefined past the last offset


class MoECall(NamedTuple):
    x: torch.Tensor
    gate_up: torch.Tensor
    gate_up_scale: torch.Tensor | None
    down: torch.Tensor
    down_scale: torch.Tensor | None
    ids: torch.Tensor
    weights: torch.Tensor
    activation: Chain  # it starts with gate_up's bias, if there is one
    out_dtype: torch.dtype
    recipe: Recipe
    x_scale: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    def inputs(self) -> list[torch.Tensor | None]:
        return [*self[:7], self.x_scale, self.down_bias, *self.activation.tensors]

    def empty_kept(self) -> Kept:
        ids, (experts, height, _) = self.ids, self.gate_up.shape
        routing = (ids.new_empty(shape, dtype=torch.int32) for shape in ((experts,), (ids.numel(),), ids.shape))
        return Kept._make((*routing, ids.new_empty((ids.numel(), height), dtype=torch.bfloat16)))

    def first_gemm(self, values: torch.Tensor, scale: torch.Tensor, routing: Routing) -> LinearCall:
        """On the tokens' FP8, `[tokens, H]`."""
        weight, inner_dtype = Weight(self.gate_up, self.gate_up_scale), dtype_between_gemms(self.recipe)
        groups = Groups(routing.offsets, sources=routing.sources, tail_is_read=False)
        return LinearCall(values, scale, [weight], self.activation, inner_dtype, self.recipe, groups=groups)

    def second_gemm(self, inner: Outputs, routing: Routing) -> LinearCall:
        weight, groups = Weight(self.down, self.down_scale), Groups(routing.offsets, tail_is_read=False)
        chain = NO_OPS if self.down_bias is None else flatten((), [BoundOp(find_op("epilogue.bias"), [self.down_bias])])
        return LinearCall(inner.products[0], inner.scale, [weight], chain, self.out_dtype, self.recipe, groups=groups)
