"""An engine's expert layer: its weights, how they load, and its call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import epilogues
from ..._calls.checks import MAX_EXPERTS
from ..._formats.blocks import BLOCK, ceil_div, round_up
from ..._formats.recipe import Recipe, has_whole_rows, weight_scale_shape
from ..._functional.experts import moe
from ..._ops.contract import BoundOp
from . import loading
from .storage import Storage, Unsupported

GATE_UP, DOWN = "w13_weight", "w2_weight"
# By the names in both engines and in transformers' configs.
GATES = {
    "silu": epilogues.swiglu(),
    "gelu": epilogues.geglu(),
    "gelu_tanh": epilogues.geglu("tanh"),
    "gelu_pytorch_tanh": epilogues.geglu("tanh"),
}


def gate_for(activation: str, experts: int) -> BoundOp:
    if activation not in GATES:
        raise Unsupported(f"its activation is {activation}")
    if not 1 <= experts <= MAX_EXPERTS:
        raise Unsupported(f"this rank has {experts} of its experts, not 1 to {MAX_EXPERTS}")
    return GATES[activation]


def width_on_a_rank(intermediate: int, ranks: int, recipe: Recipe) -> int:
    """Ranks get whole blocks, and the last get zeros for those that are missing. Their sum is the same."""
    width = ceil_div(intermediate, ranks)
    return width if has_whole_rows(recipe) else round_up(width, BLOCK)


class Experts:
    """The engine's loader knows which rank has which expert. It is handed tensors that it can shard evenly."""

    def __init__(
        self, name: str, storage: Storage, gate: BoundOp, sizes: tuple[int, int, int], ranks: int, dtype: torch.dtype
    ) -> None:
        """`sizes` are this rank's count of experts, and a whole expert's hidden and intermediate size."""
        self.name, self.storage, self.gate, self.ranks, self.dtype = name, storage, gate, ranks, dtype
        self.count, self.hidden, self.intermediate = sizes
        self.width = width_on_a_rank(self.intermediate, ranks, storage.recipe)

    @property
    def shapes(self) -> dict[str, tuple[int, int, int]]:
        return {GATE_UP: (self.count, 2 * self.width, self.hidden), DOWN: (self.count, self.hidden, self.width)}

    def create_weights(
        self, layer: nn.Module, engine_loader: Callable[..., Any], is_local: Callable[[torch.Tensor, int], bool]
    ) -> None:
        @functools.wraps(engine_loader)
        def load_scale(
            param: torch.Tensor, loaded_weight: torch.Tensor, weight_name: str, shard_id: str, *args: Any, **kwargs: Any
        ) -> Any:
            stored, padded = (weight_scale_shape(each, self.storage.recipe) for each in self._matrices(shard_id))
            scale = loaded_weight[:, None] if loaded_weight.ndim == 1 else loaded_weight
            return engine_loader(
                param, self._pad(scale.float(), stored, padded), weight_name, shard_id, *args, **kwargs
            )

        @functools.wraps(engine_loader)
        def load_weight(
            param: torch.Tensor,
            loaded_weight: torch.Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            values, suffix = loaded_weight, self.storage.scale_suffix
            if is_local(param, expert_id):
                loading.check_values(self.name, values, self.storage)
                if self.storage.in_floats:
                    cast = loading.cast_whole(values, param.device, self.dtype, self.storage)
                    scale = getattr(layer, (DOWN if shard_id == "w2" else GATE_UP) + suffix)
                    load_scale(scale, cast.scale, weight_name + suffix, shard_id, expert_id)
                    values = cast.data
                values = self._pad(values, *self._matrices(shard_id))
            return engine_loader(param, values, weight_name, shard_id, expert_id, *args, **kwargs)

        kind = "channel" if has_whole_rows(self.storage.recipe) else "block"
        for name, shape in self.shapes.items():
            loading.add_weight(layer, name, shape, self.storage, (load_weight, load_scale), quant_method=kind)

    def check_loaded(self, layer: nn.Module) -> None:
        for name in (GATE_UP, DOWN):
            loading.check_loaded(self.name, loading.weight_of(layer, name, self.storage))

    def apply(self, layer: nn.Module, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`ids` are this rank's, and negative for another's experts."""
        gate_up, down = loading.weight_of(layer, GATE_UP, self.storage), loading.weight_of(layer, DOWN, self.storage)
        return moe(x, gate_up, down, ids, weights, activation=self.gate)

    def _matrices(self, shard_id: str) -> list[tuple[int, int]]:
        """The shape of an expert's projection: in the checkpoint, and padded for all ranks."""
        widths = self.intermediate, self.width * self.ranks
        return [(self.hidden, width) if shard_id == "w2" else (width, self.hidden) for width in widths]

    def _pad(self, tensor: torch.Tensor, stored: tuple[int, ...], padded: tuple[int, ...]) -> torch.Tensor:
        if tensor.shape[-2:] != stored:
            raise ValueError(f"{self.name} needs {list(stored)} for each expert here, not {list(tensor.shape)}")
        if stored == padded:
            return tensor
        # Not a `copy_` into zeros: by its copies, vLLM counts how much of a layer has been loaded.
        return nn.functional.pad(tensor, (0, padded[1] - stored[1], 0, padded[0] - stored[0]))
