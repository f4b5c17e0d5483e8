"""`FusedFP8MLP`."""

import math
from typing import cast

import torch
from torch import nn

from .._base.recipe import Recipe, dtype_between_gemms
from .._torch.functional import linear_of_parts, recipe_for
from ..epilogues import residual, swiglu
from ..prologues.rms_norm import rms_norm
from .freezable import Freezable, check_sizes


class FusedFP8MLP(Freezable):
    """`x + down(silu(gate(h)) * up(h))` with `h = rms_norm(x)`, in two launches.

    `gate_up` is `[2 * intermediate, hidden]`, gate rows first, and `down` is `[hidden, intermediate]`.
    """

    _weight_names = ("gate_up", "down")

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        eps: float = 1e-6,
        *,
        recipe: Recipe | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.recipe = recipe_for(recipe)
        check_sizes(hidden=hidden, intermediate=intermediate)
        if isinstance(eps, (int, float)) and not eps >= 0:
            raise ValueError(f"eps must be 0 or more, not {eps}")
        self.hidden, self.intermediate, self.eps = hidden, intermediate, eps
        self.norm_weight = nn.Parameter(torch.empty(hidden, device=device, dtype=dtype))
        self.gate_up = nn.Parameter(torch.empty(2 * intermediate, hidden, device=device, dtype=dtype))
        self.down = nn.Parameter(torch.empty(hidden, intermediate, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.norm_weight)
        for weight in (self.gate_up, self.down):
            nn.init.kaiming_uniform_(weight, a=math.sqrt(5))  # as nn.Linear does

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x must be a tensor, not {type(x).__name__}")
        norm, between = rms_norm(self.norm_weight, self.eps), dtype_between_gemms(self.recipe)
        inner = linear_of_parts(x, *self._weight_parts("gate_up"), None, norm, swiglu(), between, recipe=self.recipe)
        # The residual stream keeps its dtype under autocast, as `x + mlp(x)` would.
        out = linear_of_parts(inner, *self._weight_parts("down"), None, (), residual(x), x.dtype, recipe=self.recipe)
        return cast(torch.Tensor, out)

    def extra_repr(self) -> str:
        return f"hidden={self.hidden}, intermediate={self.intermediate}, eps={self.eps}, {self._state_in_words()}"
