"""transformers' expert modules."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

from .._calls.checks import MAX_EXPERTS
from .._formats.blocks import BLOCK, ceil_div, round_up
from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import Recipe, weight_scale_rows
from .._frozen.layout import SCALE_SUFFIX, Layout, Padding
from .._frozen.reload import Piece
from .._functional.experts import SWIGLU, moe
from .._modules.experts import FusedFP8Experts
from ..epilogues import geglu

GATED_FORMS = {
    nn.SiLU: SWIGLU,
    activations.SiLUActivation: SWIGLU,
    activations.GELUActivation: geglu(),
    activations.GELUTanh: geglu("tanh"),
    activations.NewGELUActivation: geglu("tanh"),
}
# The flags that transformers puts on an expert module, and the values that `moe` computes.
PLAIN_EXPERTS = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
PLAIN_FP8_EXPERTS = {"activation_scheme": "dynamic", "limit": None, "swiglu_alpha": None, "gate_softcap": None}
# What checkpoints call an expert's matrices: the stacked weight that each goes into, and which half of it.
MATRICES = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0)),
}
ONE_MATRIX = re.compile(rf"(?P<expert>\d+)\.(?P<matrix>{'|'.join(MATRICES)})\.weight")


def are_experts(module: nn.Module) -> bool:
    return all(hasattr(module, flag) for flag in PLAIN_EXPERTS)


def holds_stacks(name: str, module: nn.Module) -> bool:
    """Experts that have a forward pass of their own, as Llama 4's do, lack those flags."""
    return name.endswith("experts") and any(each.ndim == 3 for each in module.parameters(recurse=False))


def why_unsupported(module: Any) -> str | None:
    has_own_gate = getattr(module._apply_gate, "__func__", None) is not _default_apply_gate
    return "the experts have a gate of their own" if has_own_gate else _why_not_these_settings(module, {})


def why_not_these_fp8_experts(module: Any) -> str | None:
    """For those of a checkpoint that transformers loaded in FP8 by itself."""
    if tuple(module.block_size or ()) != (BLOCK, BLOCK) or module.intermediate_dim % BLOCK:
        return "the experts must be made of whole 128x128 blocks; fusedfp8.load_pretrained takes ragged ones"
    return _why_not_these_settings(module, PLAIN_FP8_EXPERTS)


def _why_not_these_settings(module: Any, further_flags: Mapping[str, object]) -> str | None:
    for flag, plain in {**PLAIN_EXPERTS, "has_post_expert_norm": False, **further_flags}.items():
        if getattr(module, flag, plain) != plain:
            return f"experts with {flag}={getattr(module, flag)!r} are not supported"
    if type(module.act_fn) not in GATED_FORMS:
        return f"the experts' activation must be SiLU or GELU, not {type(module.act_fn).__name__}"
    if len(module.down_proj) > MAX_EXPERTS:
        return f"there may be at most {MAX_EXPERTS} experts"
    return None


def experts_forward(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The experts implementation that `register_experts` offers to transformers."""
    if reason := why_unsupported(self):
        raise ValueError(f"fusedfp8 cannot run {type(self).__name__}: {reason}")
    activation = GATED_FORMS[type(self.act_fn)]
    out = moe(hidden_states, self.gate_up_proj, self.down_proj, top_k_index, top_k_weights, activation=activation)
    return out.to(hidden_states.dtype)


def fp8_experts_forward(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The same, for the experts of a checkpoint that transformers loaded in FP8 by itself."""
    if reason := why_not_these_fp8_experts(self):
        raise ValueError(f"fusedfp8 cannot run {type(self).__name__}: {reason}")
    recipe = Recipe(power_of_two=self.down_proj_scale_inv.dtype == torch.float8_e8m0fnu)
    gate_up, down = (
        FP8Tensor(getattr(self, name).detach(), getattr(self, name + SCALE_SUFFIX).detach(), recipe)
        for name in FusedFP8Experts._weight_names
    )
    out = moe(hidden_states, gate_up, down, top_k_index, top_k_weights, activation=GATED_FORMS[type(self.act_fn)])
    return out.to(hidden_states.dtype)


class ConvertedExperts(FusedFP8Experts):
    """Checkpoints quantize gate and up apart, so no block may hold rows of both.

    Frozen weights are therefore padded with zeros, to an intermediate size of whole blocks. `stored_intermediate` is
    the model's own.
    """

    _pads = True  # unless a checkpoint has them stacked, and was quantized that way

    def _adopted(self) -> None:
        self.experts, self.hidden, self.stored_intermediate = self.down_proj.shape
        self.activation = GATED_FORMS[type(self.act_fn)]

    def __getstate__(self) -> dict[str, Any]:
        """An op cannot be pickled, and this one follows from `act_fn`."""
        state: dict[str, Any] = super().__getstate__()
        if self.activation is GATED_FORMS[type(self.act_fn)]:
            del state["activation"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"activation": GATED_FORMS[type(state["_modules"]["act_fn"])], **state})

    def _layout(self, name: str) -> Layout:
        size = self.stored_intermediate
        if size % BLOCK == 0 or not self._pads:
            return Layout(self.recipe)
        return Layout(self.recipe, padding=Padding(-2, 2, size) if name == "gate_up_proj" else Padding(-1, 1, size))

    def _piece(self, name: str, expert: int, half: int) -> Piece:
        """One expert's gate, up or down matrix."""
        size = self.stored_intermediate
        if name == "down_proj":
            return Piece((expert, slice(None), slice(size)), (expert,))
        scale_rows = weight_scale_rows(self.recipe)
        if size % scale_rows and not self._pads:
            raise ValueError("these experts have blocks that hold rows of both gate and up, so they come only stacked")
        first = half * (round_up(size, BLOCK) if self._pads else size)
        scales = slice(first // scale_rows, ceil_div(first + size, scale_rows))
        return Piece((expert, slice(first, first + size)), (expert, scales))

    def _pieces_in(self, keys: list[str]) -> dict[str, tuple[str, Piece]]:
        pieces = {}
        for match in filter(None, map(ONE_MATRIX.fullmatch, keys)):
            expert, (name, half) = int(match["expert"]), MATRICES[match["matrix"]]
            if self._is_frozen(name) and expert < self.experts:
                pieces[match[0]] = name, self._piece(name, expert, half)
        return pieces

    def forward(  # type: ignore[override]
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        # Under autocast, transformers' own implementations return the input's dtype.
        return self._layer(hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)
