"""`FusedFP8MLP`."""

import math
from typing import Any, cast

import torch
from torch import nn

from .._calls.call import LinearCall, Weight
from .._calls.chain_call import Earlier
from .._formats.blocks import FLOAT_DTYPES
from .._formats.recipe import Recipe, dtype_between_gemms
from .._functional.dense import Operand, Ops, linear_of_parts, needs_gradient, recipe_for
from .._ops.chain import flatten
from .._torch_ops import library
from ..epilogues import residual, swiglu
from ..prologues.rms_norm import rms_norm
from .freezable import Freezable, check_sizes


class FusedFP8MLP(Freezable):
    """`x + down(silu(gate(h)) * up(h))` with `h = rms_norm(x)`, in two launches.

    Frozen, and with no gradient to make, it takes a few tokens in one.

    `gate_up` is `[2 * intermediate, hidden]`, gate rows first, and `down` is `[hidden, intermediate]`.
    With `recompute`, the backward pass multiplies by `gate_up` again, rather than keep that product.

    `weight_grad_into` may be set to a dict from "gate_up", "down" or both to FP32 tensors. Those weights' gradients
    are then added to them, and not to `.grad`.
    """

    _weight_names = ("gate_up", "down")
    weight_grad_into: dict[str, torch.Tensor] | None = None
    recompute = False

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        eps: float = 1e-6,
        *,
        recipe: Recipe | None = None,
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.recipe, self.recompute = recipe_for(recipe), recompute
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
        gate_up, down = Weight(*self._weight_parts("gate_up")), Weight(*self._weight_parts("down"))
        if self._may_chain(x, gate_up, down):
            first = LinearCall(x, None, [gate_up], flatten([norm], [swiglu()]), between, self.recipe)
            second = LinearCall(cast(Any, Earlier(0)), None, [down], flatten([], [residual(x)]), x.dtype, self.recipe)
            return library.chain([first, second])[-1]
        inner = self._linear("gate_up", x, norm, swiglu(), between)
        # The residual stream keeps its dtype under autocast, as `x + mlp(x)` would.
        return cast(torch.Tensor, self._linear("down", inner, (), residual(x), x.dtype))

    def _may_chain(self, x: torch.Tensor, gate_up: Weight, down: Weight) -> bool:
        """A chain has no backward pass and takes no shards, and an exported program holds only single GEMMs."""
        if gate_up.scale is None or down.scale is None or torch.compiler._is_exporting_flag:
            return False
        if self.weight_grad_into is not None or needs_gradient([x, self.norm_weight, *gate_up[:2], *down[:2]]):
            return False
        return x.dtype in FLOAT_DTYPES and not (hasattr(x, "device_mesh") or hasattr(gate_up.data, "device_mesh"))

    def _linear(self, name: str, x: Operand, prologue: Ops, epilogue: Ops, out_dtype: torch.dtype) -> Operand:
        buffers = self.weight_grad_into
        if buffers is not None and not (
            isinstance(buffers, dict) and all([key in self._weight_names for key in buffers])
        ):
            raise TypeError("weight_grad_into must be a dict from 'gate_up', 'down' or both to FP32 tensors")
        operands = *self._weight_parts(name), None, prologue, epilogue, out_dtype
        into = None if buffers is None else buffers.get(name)
        return linear_of_parts(x, *operands, recipe=self.recipe, weight_grad_into=into, recompute=self.recompute)

    def extra_repr(self) -> str:
        return f"hidden={self.hidden}, intermediate={self.intermediate}, eps={self.eps}, {self._state_in_words()}"
