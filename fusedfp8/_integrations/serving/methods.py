"""The parts of a quantization method that both engines, which have one ancestor, ask for in the same words."""

import contextlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from ..._checkpoints.formats import float_list
from ..._ops.contract import BoundOp
from . import mlps, storage
from .dense import Dense
from .experts import Experts
from .kernels import compile_dense_ahead
from .shards import Shard, Span
from .storage import Storage, Unsupported
from .widening import widening


class TakesLayers(ABC):
    """It stands before one of the engine's configs, whose methods serve the layers that we do not take."""

    stated: Mapping[str, Any] = {}  # the checkpoint's `quantization_config`
    layer_classes: tuple[type, ...]  # the engine's, for dense layers and for experts
    head_class: type
    logger: logging.Logger

    @abstractmethod
    def storage_of(self, layer: Any, name: str) -> Storage | None:
        """None for a layer that is meant to stay in floats."""

    @abstractmethod
    def our_method(self, layer: Any, name: str, stored: Storage) -> Any: ...

    @abstractmethod
    def float_method(self, layer: Any) -> Any:
        """The engine's own, for a dense layer or the head."""

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        try:
            if isinstance(layer, self.layer_classes) and (method := self._method_for(layer, prefix)):
                return method
        except Unsupported as reason:
            storage.report(self.logger, f"fusedfp8 leaves {prefix} on the engine's kernel: {reason}")
        method = super().get_quant_method(layer, prefix)  # type: ignore[misc]
        if method is None and isinstance(layer, self.head_class) and self._may_be_fp8(prefix):
            with contextlib.suppress(Unsupported):  # then no head that we could read is meant
                return widening(self.float_method(layer), prefix, storage.stated_storage(self.stated))
        return method

    def _method_for(self, layer: Any, name: str) -> Any:
        try:
            stored = self.storage_of(layer, name)
        except ValueError as error:  # both engines refuse to stack matrices of which only some are FP8
            if not re.search("not all shards|different quantization schemes", str(error)):
                raise
            storage.report(self.logger, f"fusedfp8 runs {name} in floats: only some of its matrices are stored in FP8")
            return widening(self.float_method(layer), name, storage.stated_storage(self.stated))
        if stored is None:
            return None
        method = self.our_method(layer, name, stored)
        for note in stored.scheme.notes() if stored.scheme else ():
            storage.report(self.logger, f"fusedfp8: {note}")
        return method

    def _may_be_fp8(self, head: str) -> bool:
        """The engines take a head for floats unasked, and SGLang would load FP8 values without their scales."""
        left = float_list(self.stated)
        return left is not None and not any(head.rpartition(".")[2] in name for name in left)


class ExpertsMethod(ABC):
    experts: Experts

    @abstractmethod
    def gate_of(self, layer: Any) -> BoundOp:
        """Raises `Unsupported` unless `moe` computes what the layer's settings ask for."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """Some models change those settings after they have built the layer, too late to leave it to the engine."""
        try:
            if self.gate_of(layer) is not self.experts.gate:
                raise Unsupported("its activation has changed")
        except Unsupported as reason:
            raise ValueError(
                f"--quantization fusedfp8 cannot serve {self.experts.name}, as {reason}: serve this model without it"
            ) from None
        self.experts.check_loaded(layer)


class DenseMethod(ABC):
    layers: ModuleType  # the engine's linear ones
    activations: ModuleType

    def __init__(self, name: str, stored: Storage) -> None:
        self.name, self.storage = name, stored
        mlps.fuse_when_built()

    @abstractmethod
    def ranks_of(self, layer: Any) -> tuple[int, int]:
        """Among those that share the layer, and among those that share its key heads, if it has any."""

    @abstractmethod
    def has_bias(self, layer: Any) -> bool: ...

    @abstractmethod
    def may_defer(self) -> bool:
        """Whether, in this call, an MLP's first layer may leave its work to the second. See `mlps.py`."""

    def tokens_of(self, x: Any) -> Any:
        return x

    def apply(self, layer: Any, x: Any, bias: torch.Tensor | None = None) -> Any:
        if isinstance(x, mlps.Deferred):
            return x.through(layer, bias)
        return self.dense.apply(layer, self.tokens_of(x), bias)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        rank, key_rank = self.ranks_of(layer)
        if hasattr(layer, "num_kv_head_replicas"):
            rows = _qkv_spans(layer, rank, key_rank)
        else:
            wholes = getattr(layer, "output_sizes", [output_size])
            rows = [Span.of_rank(whole, size, rank) for whole, size in zip(wholes, output_partition_sizes)]
        shard = Shard.of(rows, Span.of_rank(input_size, input_size_per_partition, rank), self.storage.recipe)
        self.dense = Dense(self.name, self.storage, shard, params_dtype)
        self.dense.create_weights(layer)
        compile_dense_ahead(self.dense, self.has_bias(layer) and not layer.skip_bias_add)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.dense.check_loaded(layer)


def _qkv_spans(layer: Any, rank: int, key_rank: int) -> list[Span]:
    """With more ranks than key heads, neighbouring ranks have the same head."""
    keys = [
        Span.of_rank(layer.total_num_kv_heads * size, layer.num_kv_heads * size, key_rank // layer.num_kv_head_replicas)
        for size in (layer.head_size, layer.v_head_size)
    ]
    return [Span.of_rank(layer.total_num_heads * layer.head_size, layer.num_heads * layer.head_size, rank), *keys]
