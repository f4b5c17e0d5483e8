"""An engine's expert layer in MXFP4. Its parameters hold the checkpoint's bytes, in the checkpoint's order."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._formats.blocks import FP4, FP4_GROUP
from ..._formats.fp4_tensor import NAN_EXPONENT, FP4Tensor
from ..._frozen.fp4_layout import GPT_OSS, SCALE_DTYPES, VALUE_DTYPES, check_published
from ..._functional.experts import moe
from . import loading
from .experts import DOWN, GATE_UP, Experts, pad
from .storage import Storage

VALUES_IN_A_BYTE = {"values": 2, "scales": FP4_GROUP}


class FP4Experts(Experts):
    """DeepSeek-V4's come a matrix at a time, as FP8 does."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.arrivals: set[tuple[object, str]] = set()  # values have no byte that could mark them as not loaded

    def check_loaded(self, layer: nn.Module) -> None:
        if any((matrix, part) not in self.arrivals for matrix, _ in self.arrivals for part in VALUES_IN_A_BYTE):
            raise ValueError(f"{self.name} got MXFP4 values or scales alone: the checkpoint must have both")
        for name in self.shapes:
            loading.check_loaded(self.name, self._weight(layer, name).scale == NAN_EXPONENT)

    def _add_weight(self, layer: nn.Module, name: str, loaders: tuple[loading.Loader, loading.Loader]) -> None:
        *rows, columns = self.shapes[name]
        values = torch.zeros(*rows, columns // 2, dtype=FP4)
        scale = torch.full((*rows, columns // FP4_GROUP), NAN_EXPONENT, dtype=torch.uint8)
        for key, tensor, loader in zip((name, name + self.storage.scale_suffix), (values, scale), loaders):
            loading.add_parameter(layer, key, tensor, loader, quant_method="block")

    def _weight(self, layer: nn.Module, name: str) -> FP4Tensor:
        scale, interleaved = getattr(layer, name + self.storage.scale_suffix), self.storage.fp4 == GPT_OSS
        return FP4Tensor(getattr(layer, name), scale, interleaved=interleaved and name == GATE_UP)

    def _converted(
        self, part: str, tensor: torch.Tensor, shard_id: str, expert_id: int, device: torch.device
    ) -> dict[str, torch.Tensor]:
        stored, padded = ((rows, columns // VALUES_IN_A_BYTE[part]) for rows, columns in self._matrices(shard_id))
        self._note(part, (shard_id, expert_id), tensor, stored)
        name = (DOWN if shard_id == "w2" else GATE_UP) + (self.storage.scale_suffix if part == "scales" else "")
        return {name: pad(tensor.view(torch.uint8), padded)}

    def _note(self, part: str, matrix: object, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
        check_published(f"{self.name}'s {part}", tensor, shape, VALUE_DTYPES if part == "values" else SCALE_DTYPES)
        self.arrivals.add((matrix, part))


class GptOssExperts(FP4Experts):
    """The model itself cuts each stack for this rank, in whole groups, so the last ranks' parts may be narrower."""

    bias_names = "w13_bias", "w2_bias"

    def create_weights(self, layer: nn.Module, engine_loader: Callable[..., Any], is_local: object) -> None:
        own = max(0, min(self.width, self.intermediate - self.rank * self.width))
        shapes = {GATE_UP: (self.count, 2 * own, self.hidden), DOWN: (self.count, self.hidden, own)}

        def loader_of(name: str, part: str) -> Callable[..., Any]:
            *rows, columns = shapes[name]
            shape = tuple(rows) if part == "bias" else (*rows, columns // VALUES_IN_A_BYTE[part])

            @functools.wraps(engine_loader)
            def load(param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                if part != "bias":
                    # vLLM also takes one whole expert, and cuts it later.
                    is_a_stack = kwargs.get("expert_id") is None
                    self._note(part, name, loaded_weight, shape if is_a_stack else loaded_weight.shape)
                    loaded_weight = loaded_weight.view(torch.uint8)
                for dim, size in enumerate(shape):  # an engine may have discarded the padding's memory
                    param.data.narrow(dim, size, param.shape[dim] - size).zero_()
                return engine_loader(param, loaded_weight, *args, **kwargs)

            return load

        for name, bias_name in zip(shapes, self.bias_names):
            self._add_weight(layer, name, (loader_of(name, "values"), loader_of(name, "scales")))
            bias = torch.full(self.shapes[name][:2], torch.nan, dtype=self.dtype)
            loading.add_parameter(layer, bias_name, bias, loader_of(name, "bias"))

    def check_loaded(self, layer: nn.Module) -> None:
        super().check_loaded(layer)
        if any(getattr(layer, name).isnan().any() for name in self.bias_names):
            raise ValueError(f"{self.name} has biases that were not loaded: the checkpoint lacks a part of it")

    def apply(self, layer: nn.Module, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Of ranks that split an expert, the engines give all but the first zeros for its last bias."""
        gate_up, down = self._weight(layer, GATE_UP), self._weight(layer, DOWN)
        first, second = (getattr(layer, name) for name in self.bias_names)
        return moe(x, gate_up, down, ids, weights, activation=self.gate, gate_up_bias=first, down_bias=second)


def experts_class(storage: Storage) -> type[Experts]:
    return GptOssExperts if storage.fp4 == GPT_OSS else FP4Experts if storage.fp4 else Experts
