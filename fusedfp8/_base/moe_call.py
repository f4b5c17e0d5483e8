"""An expert layer's arguments, and the two GEMMs that it is made of."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .call import Groups, LinearCall, Weight
from .chain import NO_OPS, Chain
from .outputs import Outputs
from .recipe import Recipe, dtype_between_gemms


class Routing(NamedTuple):
    """The tokens' choices of expert, sorted. All are int32."""

    offsets: torch.Tensor  # [E]: where each expert's rows end
    sources: torch.Tensor  # for each row, its token; undefined past the last offset
    positions: torch.Tensor  # for each choice, its row; -1 if it names no expert


class MoECall(NamedTuple):
    x: torch.Tensor
    gate_up: torch.Tensor
    gate_up_scale: torch.Tensor | None
    down: torch.Tensor
    down_scale: torch.Tensor | None
    ids: torch.Tensor
    weights: torch.Tensor
    activation: Chain
    out_dtype: torch.dtype
    recipe: Recipe

    def inputs(self) -> list[torch.Tensor | None]:
        return [*self[:7], *self.activation.tensors]

    def expert_rows(self, routing: Routing, run: Callable[[LinearCall], Outputs]) -> torch.Tensor:
        """What each choice's expert makes of its token."""
        x = self.x.reshape(-1, self.x.shape[-1])
        gate_up, down = [Weight(self.gate_up, self.gate_up_scale)], [Weight(self.down, self.down_scale)]
        gathered = Groups(routing.offsets, sources=routing.sources, tail_is_read=False)
        inner_dtype = dtype_between_gemms(self.recipe)
        inner = run(LinearCall(x, None, gate_up, self.activation, inner_dtype, self.recipe, groups=gathered))
        in_place = Groups(routing.offsets, tail_is_read=False)
        second = LinearCall(inner.products[0], inner.scale, down, NO_OPS, self.out_dtype, self.recipe, groups=in_place)
        return run(second).products[0]
