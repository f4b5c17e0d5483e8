"""An engine's expert layer: its weights, how they load, and its call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import epilogues
from ..._calls.checks import MAX_EXPERTS
from ..._checkpoints.grid import MX
from ..._formats.blocks import BLOCK, FP4_GROUP, ceil_div, round_up
from ..._formats.fp4_tensor import FP4Tensor
from ..._formats.fp8_tensor import FP8Tensor
from ..._formats.recipe import has_whole_rows, weight_scale_shape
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


@functools.cache
def gate_for(activation: str, experts: int, limit: float | None = None, alpha: float | None = None) -> BoundOp:
    """A `limit` makes it DeepSeek-V4's SwiGLU, and with an `alpha` gpt-oss's."""
    if activation not in (GATES if limit is None else ["silu"]):
        raise Unsupported(f"its activation is {activation}")
    if not 1 <= experts <= MAX_EXPERTS:
        raise Unsupported(f"this rank has {experts} of its experts, not 1 to {MAX_EXPERTS}")
    if limit is None:
        return GATES[activation]
    return epilogues.limited_swiglu(limit) if alpha is None else epilogues.clamped_swiglu(alpha, limit)


def width_on_a_rank(intermediate: int, ranks: int, storage: Storage) -> int:
    """Ranks get whole blocks, and the last get zeros for those that are missing. Their sum is the same."""
    width = ceil_div(intermediate, ranks)
    return round_up(width, FP4_GROUP if storage.fp4 else 1 if has_whole_rows(storage.recipe) else BLOCK)


class Experts:
    """The engine's loader knows which rank has which expert. It is handed tensors that it can shard evenly."""

    def __init__(
        self,
        name: str,
        storage: Storage,
        gate: BoundOp,
        sizes: tuple[int, int, int],
        ranks: int,
        dtype: torch.dtype,
        rank: int = 0,
    ) -> None:
        """`sizes` are this rank's count of experts, and a whole expert's hidden and intermediate size.

        `ranks` split each expert, and this one is `rank` among them.
        """
        self.name, self.storage, self.gate, self.ranks, self.dtype = name, storage, gate, ranks, dtype
        (self.count, self.hidden, self.intermediate), self.rank = sizes, rank
        self.width = width_on_a_rank(self.intermediate, ranks, storage)
        self.pairs = loading.Pairs(name)

    @property
    def shapes(self) -> dict[str, tuple[int, int, int]]:
        return {GATE_UP: (self.count, 2 * self.width, self.hidden), DOWN: (self.count, self.hidden, self.width)}

    def create_weights(
        self, layer: nn.Module, engine_loader: Callable[..., Any], is_local: Callable[[torch.Tensor, int], bool]
    ) -> None:
        def loader_of(part: str) -> Callable[..., Any]:
            @functools.wraps(engine_loader)
            def load(
                param: torch.Tensor,
                loaded_weight: torch.Tensor,
                weight_name: str,
                shard_id: str,
                expert_id: int,
                *args: Any,
                **kwargs: Any,
            ) -> Any:
                if not is_local(param, expert_id):
                    return engine_loader(param, loaded_weight, weight_name, shard_id, expert_id, *args, **kwargs)
                result = True
                for name, tensor in self._converted(part, loaded_weight, shard_id, expert_id, param.device).items():
                    # The engines tell scales from values by the name.
                    result = engine_loader(getattr(layer, name), tensor, name, shard_id, expert_id, *args, **kwargs)
                return result

            return load

        for name in self.shapes:
            self._add_weight(layer, name, (loader_of("values"), loader_of("scales")))

    def check_loaded(self, layer: nn.Module) -> None:
        self.pairs.check_complete()
        for name in (GATE_UP, DOWN):
            loading.check_loaded(self.name, self._weight(layer, name).scale.isnan())

    def apply(self, layer: nn.Module, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`ids` count this rank's experts. Another's are below them or above."""
        stacks = self._weight(layer, GATE_UP), self._weight(layer, DOWN)
        return moe(x, *stacks, ids, weights, activation=self.gate, recipe=self.storage.recipe)

    def _add_weight(self, layer: nn.Module, name: str, loaders: tuple[loading.Loader, loading.Loader]) -> None:
        kind = "channel" if has_whole_rows(self.storage.recipe) else "block"
        loading.add_weight(layer, name, self.shapes[name], self.storage, loaders, quant_method=kind)

    def _weight(self, layer: nn.Module, name: str) -> FP8Tensor | FP4Tensor:
        return loading.weight_of(layer, name, self.storage)

    def _converted(
        self, part: str, tensor: torch.Tensor, shard_id: str, expert_id: int, device: torch.device
    ) -> dict[str, torch.Tensor]:
        """What a stored tensor gives for each of the layer's parameters."""
        storage, key, (stored, padded) = self.storage, f"{self.name}'s scale", self._matrices(shard_id)
        name = DOWN if shard_id == "w2" else GATE_UP

        def scales(scale: torch.Tensor) -> dict[str, torch.Tensor]:
            return {name + storage.scale_suffix: pad(scale, weight_scale_shape(padded, storage.recipe))}

        if part == "values":
            loading.check_values(self.name, tensor, storage)
            if tensor.shape[-2:] != stored:
                raise ValueError(f"{self.name} needs {list(stored)} for each expert here, not {list(tensor.shape)}")
        if storage.grid == MX:
            if not (pair := self.pairs.add((shard_id, expert_id), part, tensor)):
                return {}
            tensor = MX.floats(key, pair[0].to(device), pair[1], storage.recipe)
        elif part == "scales":
            return scales(storage.grid.scale_for(key, tensor, (*tensor.shape[:-2], *stored), storage.recipe))
        if not storage.is_cast:
            return {name: pad(tensor, padded)}
        cast = loading.cast_whole(tensor, device, self.dtype, storage)
        return scales(cast.scale) | {name: pad(cast.data, padded)}

    def _matrices(self, shard_id: str) -> list[tuple[int, int]]:
        """The shape of an expert's projection: in the checkpoint, and padded for all ranks."""
        widths = self.intermediate, self.width * self.ranks
        return [(self.hidden, width) if shard_id == "w2" else (width, self.hidden) for width in widths]


def pad(tensor: torch.Tensor, padded: tuple[int, ...]) -> torch.Tensor:
    if tensor.shape[-2:] == padded:
        return tensor
    # Not a `copy_` into zeros: by its copies, vLLM counts how much of a layer has been loaded.
    return nn.functional.pad(tensor, (0, padded[1] - tensor.shape[-1], 0, padded[0] - tensor.shape[-2]))
