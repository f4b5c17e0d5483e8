"""A config for each kind of checkpoint. Those for FP8 are vLLM's own, which its models test for, with our methods."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, QuantizationConfig, get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config, ModelOptMxFp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.models.utils import WeightsMapper
from vllm.platforms import current_platform

from ..._calls.settings import set_batch_invariant
from ..._checkpoints.formats import FP4, read_scheme
from ..._checkpoints.names import KEPT_SCALES, KEPT_UNPADDED_SCALES
from ..._formats.blocks import FP8
from ..._frozen.layout import COMPRESSED_SUFFIX
from ..serving import methods, startup, storage
from ..serving.storage import Storage, Unsupported
from .experts import FusedFP8MoEMethod
from .linear import FusedFP8LinearMethod

BYTES_AS_SCALES = "torch.uint8 into parameter with dtype torch.float32"


def check_checkpoint(config: dict[str, Any], hf_config: Any = None) -> None:
    if storage.checked_config(config)["quant_method"] == "mxfp4" and getattr(hf_config, "model_type", "") != "gpt_oss":
        raise ValueError("--quantization fusedfp8 serves the quant_method 'mxfp4' only for gpt-oss")
    for name in QUANTIZATION_METHODS:
        own = get_quantization_config(name).override_quantization_method(config, None, hf_config=hf_config)
        if own == "deepseek_v4_fp8":
            read_scheme(config)  # we take only its experts, so they must be of a kind that we read
        elif own not in (None, "modelopt", "gpt_oss_mxfp4"):
            raise ValueError(f"--quantization fusedfp8 cannot serve this checkpoint, which needs vLLM's {own}")


def config_for(config: dict[str, Any] | None) -> Any:
    return FloatCheckpoint() if config is None else storage.config_for(config, CONFIGS)


class TakesLayers(methods.TakesLayers):
    layer_classes = LinearBase, RoutedExperts
    head_class = ParallelLMHead
    logger = logging.getLogger("vllm.fusedfp8")  # only loggers under vLLM's have its handlers

    def our_method(self, layer: Any, name: str, stored: Storage) -> Any:
        storage.check_device(current_platform.device_type)
        method = (FusedFP8LinearMethod if isinstance(layer, LinearBase) else FusedFP8MoEMethod)(layer, name, stored)
        # So that a weight transfer does not go around our loader. gpt-oss refuses to be built with that mark, for the
        # sake of its experts, which stay vLLM's. Its dense layers get it once they are loaded.
        layer.quantizes_on_load = stored.is_cast and not (isinstance(layer, LinearBase) and _model_type() == "gpt_oss")
        if envs.VLLM_BATCH_INVARIANT:
            set_batch_invariant(True)
        logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_not_about_our_cast)
        startup.start(current_platform.device_type)
        _add_fusion_pass()
        return method

    def float_method(self, layer: Any) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else UnquantizedEmbeddingMethod()

    def get_checkpoint_weight_mapper(self) -> Any:
        kept_scales = WeightsMapper(orig_to_new_substr=dict.fromkeys((KEPT_SCALES, KEPT_UNPADDED_SCALES)))
        return super().get_checkpoint_weight_mapper() | kept_scales  # type: ignore[misc]

    def get_name(self) -> Any:
        # vLLM has no hook between its config and its compiler's copy of that. Its own models build their layers first.
        # Those that it takes from transformers, such as Llama, build them last, but ask for this name first.
        _add_fusion_pass()
        return super().get_name()  # type: ignore[misc]


def _model_type() -> str | None:
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    return None if model is None else str(model.hf_text_config.model_type)


def _add_fusion_pass() -> None:
    config = get_current_vllm_config_or_none()
    if config is not None and config.compilation_config.mode != CompilationMode.NONE:
        from .fusion import add_fusion_pass  # Inductor takes seconds to import

        add_fusion_pass(config.compilation_config)


class FP8Checkpoint(TakesLayers, Fp8Config):
    def storage_of(self, layer: Any, name: str) -> Storage | None:
        mode = self.ignored_layers_match_mode
        if is_layer_skipped(name, self.ignored_layers, self.packed_modules_mapping, match_mode=mode):
            return None
        if isinstance(layer, RoutedExperts) and self.store_dtype in FP4:
            return storage.fp4_storage(self.stated, COMPRESSED_SUFFIX)
        if isinstance(layer, RoutedExperts) and self.store_dtype not in (None, "fp8"):
            raise Unsupported(f"it is stored in {self.store_dtype}")
        return storage.fp8_storage(self.stated)


class DeepSeekV4Checkpoint(TakesLayers, get_quantization_config("deepseek_v4_fp8")):  # type: ignore[misc]
    def storage_of(self, layer: Any, name: str) -> Storage | None:
        if is_layer_skipped(name, self.ignored_layers, self.packed_modules_mapping):
            return None
        if isinstance(layer, LinearBase):
            raise Unsupported("DeepSeek-V4 reads dense layers' weights in the engine's own layout")
        if self.expert_dtype == "fp4":
            return storage.fp4_storage(self.stated, COMPRESSED_SUFFIX)
        return storage.fp8_storage(self.stated)


class GptOssCheckpoint(TakesLayers, GptOssMxfp4Config):
    def storage_of(self, layer: Any, name: str) -> Storage | None:
        return storage.fp4_storage(self.stated, COMPRESSED_SUFFIX) if isinstance(layer, RoutedExperts) else None


class CompressedCheckpoint(TakesLayers, CompressedTensorsConfig):
    def storage_of(self, layer: Any, name: str) -> Storage | None:
        if isinstance(layer, LinearBase):
            return storage.compressed_storage(self.stated, self.get_scheme_dict(layer, name))
        self._add_fused_moe_to_target_scheme_map()
        projections = filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name))
        first, *others = (self.get_scheme_dict(layer, f"{name}.0.{each}") for each in projections)
        if any(each != first for each in others):
            raise Unsupported("its projections have different schemes")
        if first is None:
            raise Unsupported("no config group names its experts' projections")
        return storage.compressed_storage(self.stated, first)


class TakesModelOptLayers(TakesLayers):
    is_layer_excluded: Callable[[str], bool]

    def storage_of(self, layer: Any, name: str) -> Storage | None:
        # vLLM takes these for floats, as older files do not list them.
        is_vision = any(part in name for part in ("vision_tower", "vision_model", "vit_large_projector"))
        return None if is_vision or self.is_layer_excluded(name) else storage.fp8_storage(self.stated)


class ModelOptCheckpoint(TakesModelOptLayers, ModelOptFp8Config):
    pass


class MXFP8Checkpoint(TakesModelOptLayers, ModelOptMxFp8Config):
    pass


CONFIGS = {
    "fp8": FP8Checkpoint,
    "compressed-tensors": CompressedCheckpoint,
    "modelopt": ModelOptCheckpoint,
    "mxfp8": MXFP8Checkpoint,
    "mxfp4": GptOssCheckpoint,
    "deepseek_v4_fp8": DeepSeekV4Checkpoint,
}


class Unquantized(QuantizationConfig):
    def get_name(self) -> str:
        return "fusedfp8"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return config_for(config)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return UnquantizedFusedMoEMethod(layer.moe_config)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class FloatCheckpoint(TakesLayers, Unquantized):
    def storage_of(self, layer: Any, name: str) -> Storage | None:
        return storage.FLOATS if isinstance(layer, RoutedExperts) else storage.float_storage(layer, name)


def _is_not_about_our_cast(record: logging.LogRecord) -> bool:
    """vLLM would warn of every float tensor, and every E8M0 scale, that it hands to our loaders."""
    return not record.getMessage().endswith((f"into parameter with dtype {FP8}", BYTES_AS_SCALES))
