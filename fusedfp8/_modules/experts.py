"""`FusedFP8Experts`."""

import torch
from torch import nn

from .._base.recipe import Recipe
from .._torch.experts import SWIGLU, moe_of_parts
from .._torch.functional import Ops, recipe_for
from .freezable import Freezable, check_sizes


class FusedFP8Experts(Freezable):
    """A layer of gated MLP experts: `moe` with weights of its own.

    `gate_up_proj` is `[experts, 2 * intermediate, hidden]`, gate rows first, and `down_proj` is
    `[experts, hidden, intermediate]`. The activation is SwiGLU unless another is given.
    """

    _weight_names = ("gate_up_proj", "down_proj")

    def __init__(
        self,
        experts: int,
        hidden: int,
        intermediate: int,
        *,
        activation: Ops | None = None,
        recipe: Recipe | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.recipe = recipe_for(recipe)
        check_sizes(experts=experts, hidden=hidden, intermediate=intermediate)
        self.experts, self.hidden, self.activation = experts, hidden, activation
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * intermediate, hidden, device=device, dtype=dtype))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden, intermediate, device=device, dtype=dtype))
        self.reset_parameters()

    @property
    def intermediate(self) -> int:
        return self.down_proj.shape[-1]

    def reset_parameters(self) -> None:
        for weight in (self.gate_up_proj, self.down_proj):
            bound = weight.shape[-1] ** -0.5  # as nn.Linear has
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor) -> torch.Tensor:
        weights = *self._weight_parts("gate_up_proj"), *self._weight_parts("down_proj")
        return moe_of_parts(x, *weights, expert_ids, expert_weights, self.activation or SWIGLU, self.recipe)

    def extra_repr(self) -> str:
        return (
            f"experts={self.experts}, hidden={self.hidden}, intermediate={self.intermediate}, {self._state_in_words()}"
        )
