"""A config for each kind of checkpoint. Those for FP8 are SGLang's own, which its models test for, with our methods."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp8Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.layers.quantization.mxfp8_input import batch_invariant_or_deterministic
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from sglang.srt.layers.quantization.utils import is_layer_skipped
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.platforms import current_platform

from ..._calls.settings import set_batch_invariant
from ..._checkpoints.files import MODELOPT_FILE, read_json
from ..._checkpoints.scheme import stated
from ..._formats.blocks import BLOCK
from ..._frozen.layout import COMPRESSED_SUFFIX, SCALE_SUFFIX
from ..serving import methods, startup, storage
from ..serving.storage import Storage, Unsupported
from . import loading
from .experts import FusedFP8MoEMethod
from .linear import FusedFP8LinearMethod

NO_DIRECT_UPDATES = "--quantization fusedfp8 casts and shards weights as they load: leave out load_format='direct'"


def verify_quantization(verify: Callable[[Any], None], model_config: Any) -> None:
    """Runs around SGLang's own choice of a method, once ours is asked for."""
    name, config = model_config.quantization, model_config.hf_config
    QUANTIZATION_METHODS[name] = FloatCheckpoint
    loading.install_hooks()
    if stated(config) is None and model_config._parse_quant_hf_config():  # SGLang hands that file only to its own
        config.quantization_config = read_json(model_config.model_path, MODELOPT_FILE, revision=model_config.revision)
    verify(model_config)
    if (own := model_config.quantization) not in (name, "modelopt_fp8"):
        raise ValueError(f"--quantization {name} cannot serve this checkpoint, which needs SGLang's {own}")
    model_config.quantization = name


class TakesLayers(methods.TakesLayers):
    layer_classes = LinearBase, FusedMoE
    head_class = ParallelLMHead
    logger = logging.getLogger("fusedfp8")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        if method is not None and (isinstance(layer, self.head_class) or storage.is_router(prefix)):
            loading.WITH_A_METHOD.add(loading.role_of("lm_head" if isinstance(layer, self.head_class) else prefix))
        return method

    def our_method(self, layer: Any, name: str, stored: Storage) -> Any:
        storage.check_device(current_platform.device_type)
        method = (FusedFP8LinearMethod if isinstance(layer, LinearBase) else FusedFP8MoEMethod)(layer, name, stored)
        method.quant_config = self  # models read the block's size from it
        layer._direct_weight_update_error = NO_DIRECT_UPDATES  # SGLang's own hook
        if batch_invariant_or_deterministic():
            set_batch_invariant(True)
        startup.start(current_platform.device_type)
        return method

    def float_method(self, layer: Any) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else UnquantizedEmbeddingMethod()


class FP8Checkpoint(TakesLayers, Fp8Config):
    def get_min_capability(self) -> int:
        """SGLang's own MXFP8 needs a newer card than ours does."""
        return min(90, int(super().get_min_capability()))

    def storage_of(self, layer: Any, name: str) -> Storage | None:
        if is_layer_skipped(name, self.ignored_layers, fused_mapping=self.packed_modules_mapping):
            return None
        if isinstance(layer, FusedMoE) and self.is_fp4_experts:
            return storage.fp4_storage(self.stated, SCALE_SUFFIX)
        return storage.fp8_storage(self.stated)


class GptOssCheckpoint(TakesLayers, Mxfp4Config):
    def storage_of(self, layer: Any, name: str) -> Storage | None:
        return storage.fp4_storage(self.stated, COMPRESSED_SUFFIX) if isinstance(layer, FusedMoE) else None


class CompressedCheckpoint(TakesLayers, CompressedTensorsConfig):
    def storage_of(self, layer: Any, name: str) -> Storage | None:
        if isinstance(layer, FusedMoE):
            return storage.compressed_storage(self.stated, self._get_moe_scheme_dict(layer, name))
        if self.linear_fp8_config is not None:
            raise Unsupported("the checkpoint has a linear_fp8_config")
        return storage.compressed_storage(self.stated, self.get_scheme_dict(layer, name))


class ModelOptCheckpoint(TakesLayers, ModelOptFp8Config):
    def storage_of(self, layer: Any, name: str) -> Storage | None:
        is_listed = is_layer_skipped(name, self.exclude_modules, self.packed_modules_mapping or {})
        return None if is_listed or self.is_layer_excluded(name) else storage.fp8_storage(self.stated)


CONFIGS = {
    "fp8": FP8Checkpoint,
    "compressed-tensors": CompressedCheckpoint,
    "modelopt": ModelOptCheckpoint,
    "mxfp8": FP8Checkpoint,
    "mxfp4": GptOssCheckpoint,
}


class Unquantized(QuantizationConfig):
    """SGLang calls a method's class with no arguments for a float checkpoint, and its `from_config` for any other."""

    weight_block_size = (BLOCK, BLOCK)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        loading.install_hooks()
        return storage.config_for(config, CONFIGS)

    @classmethod
    def override_quantization_method(cls, config: dict[str, Any], asked: str | None) -> str | None:
        if asked != cls.get_name():
            return None
        storage.checked_config(config)
        return asked

    @classmethod
    def get_name(cls) -> str:
        return "fusedfp8"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_scaled_act_names(self) -> list[str]:
        return []

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class FloatCheckpoint(TakesLayers, Unquantized):
    def storage_of(self, layer: Any, name: str) -> Storage | None:
        return storage.FLOATS if isinstance(layer, FusedMoE) else storage.float_storage(layer, name)
