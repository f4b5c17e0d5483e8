"""transformers' expert modules that are biased, transposed, interleaved or without a gate."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import activations

from .._calls.checks import MAX_EXPERTS
from .._frozen.layout import Layout, gates_first
from .._modules.experts import FusedFP8Experts
from .._ops.contract import BoundOp
from ..epilogues import clamped_swiglu, gelu, limited_swiglu, relu, relu_squared, silu
from .experts import GATED_FORMS

UNGATED_FORMS = {
    nn.SiLU: silu(),
    activations.SiLUActivation: silu(),
    activations.GELUActivation: gelu(),
    activations.GELUTanh: gelu("tanh"),
    activations.NewGELUActivation: gelu("tanh"),
    nn.ReLU: relu(),
    activations.ReLUSquaredActivation: relu_squared(),
}
LLAMA_4 = "transformers.models.llama4.modeling_llama4", "Llama4TextExperts"


def replacement(module: Any) -> type[FusedFP8Experts] | str:
    """For a module that `are_experts`, or `is_llama_4_s`: the class, or the reason why there is none."""
    cls = EveryTokenExperts if is_llama_4_s(module) else OtherExperts if module.has_gate else UngatedExperts
    if getattr(module, "has_post_expert_norm", False):
        return "experts with has_post_expert_norm=True are not supported"
    biases = [name + "_bias" for name in cls._weight_names if getattr(module, "has_bias", False)]
    if lacking := [name for name in (*cls._weight_names, *biases) if not hasattr(module, name)]:
        return f"the experts lack {lacking[0]}"
    if len(module.down_proj) > MAX_EXPERTS:
        return f"there may be at most {MAX_EXPERTS} experts"
    activation = cls._activation_of(module)
    return activation if isinstance(activation, str) else cls


def is_llama_4_s(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == LLAMA_4


def _by_type(function: object, forms: dict[type, BoundOp], wanted: str) -> BoundOp | str:
    return forms.get(type(function), f"the experts' activation must be {wanted}, not {type(function).__name__}")


def _is_the_gate(op: BoundOp, module: Any) -> bool:
    """A module's own gate is a method, so it is known by its values. They reach far past any limit that is in use."""
    values = torch.logspace(-2, 4, 25, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat([values, -values])] * 2).T.reshape(2, 50, 50)
    sums = torch.cat([gate, up], -1) if module.is_concatenated else torch.stack([gate, up], -1).flatten(-2)
    try:
        found = module._apply_gate(sums)
    except (RuntimeError, TypeError, ValueError):  # it has tensors, or a width, of its own
        return False
    expected = op.op.meaning(gate, up, *op.operands)
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=1e-6)


class OtherExperts(FusedFP8Experts):
    """The parameters keep their names and shapes. Frozen weights lie in memory as the kernels read them, and float
    ones that are transposed or interleaved are copied on each call.

    No publisher's FP8 has that order, so checkpoints hold these weights as floats.
    """

    is_transposed, is_concatenated = True, True  # Llama 4's, which has no flags of its own
    _pads: ClassVar[bool] = False

    @staticmethod
    def _activation_of(module: Any) -> BoundOp | str:
        function = getattr(module, "act_fn", None)
        candidates = [GATED_FORMS.get(type(function))]
        if isinstance(limit := getattr(module, "limit", None), (int, float)):
            alpha = getattr(module, "alpha", None)
            candidates.append(
                clamped_swiglu(alpha, limit) if isinstance(alpha, (int, float)) else limited_swiglu(limit)
            )
        if found := next((op for op in candidates if op and _is_the_gate(op, module)), None):
            return found
        if function is None or any(candidates):
            return "the experts have a gate of their own"
        return _by_type(function, GATED_FORMS, "SiLU or GELU")

    @classmethod
    def _adopted(cls, module: Any) -> None:  # type: ignore[override]
        module.experts, module.activation = len(module.down_proj), cls._activation_of(module)
        module.hidden = module.down_proj.shape[-1 if getattr(module, "is_transposed", True) else -2]

    @property
    def intermediate(self) -> int:
        return self.down_proj.shape[-2 if self.is_transposed else -1]

    @property
    def _input_width(self) -> int:
        return self.hidden

    def _layout(self, name: str) -> Layout:
        return Layout(self.recipe, self.is_transposed, interleaved=name == "gate_up_proj" and not self.is_concatenated)

    def _stack(self, name: str) -> tuple[Tensor, Tensor | None]:
        (weight, scale), layout = self._weight_parts(name), self._layout(name)
        if scale is None:
            return layout.as_multiplied(weight), None
        return (weight.mT, scale.mT) if layout.transposed else (weight, scale)

    def _bias(self, name: str) -> Tensor:
        bias = super()._bias(name)
        return gates_first(bias, -1) if self._layout(name).interleaved else bias

    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:  # type: ignore[override]
        return self._layer(hidden_states, router_indices, routing_weights).to(hidden_states.dtype)


class UngatedExperts(OtherExperts):
    _weight_names = ("up_proj", "down_proj")

    @staticmethod
    def _activation_of(module: Any) -> BoundOp | str:
        return _by_type(getattr(module, "act_fn", None), UNGATED_FORMS, "SiLU, GELU, ReLU or its square")


class EveryTokenExperts(OtherExperts):
    """Llama 4 hands each expert a copy of every token, scaled by its score, which is zero unless it was chosen.

    A row of zeros gives zeros and no gradient, so here it goes to no expert.
    """

    @staticmethod
    def _activation_of(module: Any) -> BoundOp | str:
        return _by_type(module.act_fn, GATED_FORMS, "SiLU or GELU")

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        x = hidden_states.view(self.experts, -1, self.hidden)
        ids = torch.arange(self.experts, device=x.device)[:, None, None].where((x != 0).any(-1, keepdim=True), -1)
        return self._layer(x, ids, x.new_ones(ids.shape)).flatten(0, 1).to(x.dtype)
