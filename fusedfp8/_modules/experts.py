"""`FusedFP8Experts`."""

import torch
from torch import nn

from .._calls.checks import MAX_ROWS
from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import Recipe
from .._functional.dense import Ops, as_list, recipe_for
from .._functional.experts import SWIGLU, moe_of_parts
from .._ops.chain import flatten, is_gated
from .freezable import Freezable, check_flags, check_sizes


class FusedFP8Experts(Freezable):
    """A layer of MLP experts: `moe` with weights of its own.

    `gate_up_proj` is `[experts, 2 * intermediate, hidden]`, gate rows first, and `down_proj` is
    `[experts, hidden, intermediate]`. The activation is SwiGLU unless another is given; if that has no gate,
    `gate_up_proj` has only the up rows. `bias` adds `gate_up_proj_bias` and `down_proj_bias`, a row for each expert.
    """

    _weight_names = ("gate_up_proj", "down_proj")
    has_bias = False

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
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.recipe = recipe_for(recipe)
        check_sizes(experts=experts, hidden=hidden, intermediate=intermediate)
        self.experts, self.hidden, self.activation = experts, hidden, activation
        check_flags(bias=bias)
        steps = flatten((), as_list("activation", activation or SWIGLU)).steps()
        height = 2 * intermediate if is_gated(steps) else intermediate
        if experts * max(height, hidden) > MAX_ROWS:
            raise ValueError(f"experts may have at most {MAX_ROWS} rows in all, not {experts} x {max(height, hidden)}")
        self.gate_up_proj = nn.Parameter(torch.empty(experts, height, hidden, device=device, dtype=dtype))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden, intermediate, device=device, dtype=dtype))
        if bias:
            self.has_bias = True
            self.gate_up_proj_bias = nn.Parameter(torch.empty(experts, height, device=device, dtype=dtype))
            self.down_proj_bias = nn.Parameter(torch.empty(experts, hidden, device=device, dtype=dtype))
        self.reset_parameters()

    @property
    def intermediate(self) -> int:
        return self.down_proj.shape[-1]

    def reset_parameters(self) -> None:
        for name in self._weight_names:
            weight = getattr(self, name)
            bound = weight.shape[-1] ** -0.5  # as nn.Linear has
            nn.init.uniform_(weight, -bound, bound)
            if self.has_bias:
                nn.init.uniform_(getattr(self, name + "_bias"), -bound, bound)

    def forward(
        self, x: torch.Tensor | FP8Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor
    ) -> torch.Tensor:
        return self._layer(x, expert_ids, expert_weights)

    def _layer(self, x: torch.Tensor | FP8Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Subclasses have other libraries' signatures for `forward`."""
        first, second = self._weight_names
        (gate_up, gate_up_scale), (down, down_scale) = self._stack(first), self._stack(second)
        gate_up_bias, down_bias = (self._bias(first), self._bias(second)) if self.has_bias else (None, None)
        # peft adds LoRA to a frozen stack's floats, which lie on FP8's grid, so their cast would round it away.
        # Factors that cancel take them off the grid.
        factors = None
        if self._transparent and gate_up_scale is None and isinstance(x, torch.Tensor):
            gate_up, x = (
                gate_up * _uneven_factors(gate_up, self.hidden),
                x / _uneven_factors(gate_up, self.hidden).to(x),
            )
        if self._transparent and down_scale is None:
            factors = _uneven_factors(down, self.hidden)
            down, down_bias = down * factors[:, None], None if down_bias is None else down_bias * factors
        stacks, activation = (gate_up, gate_up_scale, down, down_scale), self._activation_after(gate_up, gate_up_scale)
        out = moe_of_parts(x, *stacks, ids, weights, activation, self.recipe, gate_up_bias, down_bias)
        return out if factors is None else out / factors.to(out)

    def _stack(self, name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        """As `moe` takes it."""
        return self._weight_parts(name)

    def _activation_after(self, gate_up: torch.Tensor, scale: torch.Tensor | None) -> Ops:
        return self.activation or SWIGLU

    def _bias(self, name: str) -> torch.Tensor:
        return self._parameter(name + "_bias")  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return (
            f"experts={self.experts}, hidden={self.hidden}, intermediate={self.intermediate}, {self._state_in_words()}"
        )


def _uneven_factors(like: torch.Tensor, count: int) -> torch.Tensor:
    """From 1 to 1.25, and exact in any float dtype."""
    return (1 + torch.arange(count, device=like.device) * 13 % 32 / 128).to(like.dtype)
