"""vLLM's dense layers."""

from typing import Any

import torch
from vllm.model_executor.layers import activation, linear

from ..serving.dense import check_loader
from ..serving.methods import DenseMethod
from ..serving.storage import Storage, Unsupported


class FusedFP8LinearMethod(DenseMethod, linear.LinearMethodBase):
    supports_pre_processed_weights = True  # nothing is done to them after loading
    layers, activations = linear, activation

    def __init__(self, layer: Any, name: str, storage: Storage) -> None:
        check_loader(layer, linear)
        if getattr(layer, "padding_size", 0):
            raise Unsupported("the engine pads it")
        super().__init__(name, storage)

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        layer.quantizes_on_load = self.storage.is_cast

    def ranks_of(self, layer: Any) -> tuple[int, int]:
        return layer.tp_rank, layer.tp_rank

    def has_bias(self, layer: Any) -> bool:
        return bool(layer.has_bias)

    def dequantize_weight(self, layer: Any) -> torch.Tensor:
        return self.dense.dequantize(layer)

    def may_defer(self) -> bool:
        """The graph pass fuses more."""
        return not torch.compiler.is_compiling()
