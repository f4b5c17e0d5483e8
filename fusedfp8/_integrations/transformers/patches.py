"""All that fusedfp8 changes in transformers. Each patch leaves other models and configs to the stock code."""

import copy
import functools
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import AutoHfQuantizer

from ..._checkpoints.formats import read_scheme
from ..._checkpoints.save import STOCK_SAVE, save, unquantized_twin
from ..._checkpoints.scheme import stated
from ..._formats.stored_values import StoredValues
from ..._modules.freezable import Freezable
from ..._modules.frozen_layers import frozen_layers
from ..._modules.fuse import AFTER_CONVERT
from .checkpointing import keep_traceable

METHOD = "fusedfp8"
STOCK_MERGE = AutoHfQuantizer.merge_quantization_configs


@functools.wraps(STOCK_SAVE)
def _save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
    """The stock one would write values and scales where no reader pairs them, and `Trainer` calls it.

    A quantizer's hook would do if it saw the folder and the caller's `state_dict`, and if converted models had one.
    """
    saves_an_adapter = getattr(self, "_hf_peft_config_loaded", False)
    options |= dict(zip(list(inspect.signature(STOCK_SAVE).parameters)[2:], arguments))
    is_ours = any(isinstance(module, Freezable) for module in self.modules())
    has_fp8 = any(type(each) is StoredValues for each in (options.get("state_dict") or {}).values())
    if has_fp8 and not (frozen_layers(self) or stated(self.config)):
        raise ValueError("state_dict is a frozen model's, and this one's config says floats: save that model itself")
    if saves_an_adapter or not (is_ours or _has_a_frozen_model_s_config(self, options.get("state_dict"))):
        return STOCK_SAVE(self, save_directory, **options)
    if frozen_layers(self):
        return save(self, Path(save_directory), **options)
    return STOCK_SAVE(unquantized_twin(self), save_directory, **options)


def _has_a_frozen_model_s_config(model: Any, state_dict: dict[str, torch.Tensor] | None) -> bool:
    """It was built from that config, in floats."""
    method = stated(model.config).get("quant_method") if isinstance(stated(model.config), dict) else None
    if method not in ("fp8", "compressed-tensors", "mxfp4") or getattr(model, "hf_quantizer", None) is not None:
        return False
    tensors = model.parameters() if state_dict is None else state_dict.values()
    return hasattr(model.config, "_is_quantized") and all(each.itemsize > 1 for each in tensors)


def _is_our_config(config: Any) -> bool:
    return getattr(config, "quant_method", None) == METHOD


def _merge_quantization_configs(stored: Any, given: Any) -> Any:
    """The stock one refuses two methods. A hook by which one quantizer can take another's checkpoint would do."""
    if not _is_our_config(given):
        return STOCK_MERGE(stored, given)
    stored, merged = stored if isinstance(stored, dict) else stored.to_dict(), copy.copy(given)
    if stored["quant_method"] != METHOD:
        merged._scheme = read_scheme(stored)
    return merged


def _allowing_ours(name: str) -> Any:
    """`half()` and `float()` are refused on any quantized model. A quantizer's flag that allows them would do."""
    stock = getattr(PreTrainedModel, name)

    @functools.wraps(stock)
    def cast(self: Any, *arguments: Any) -> Any:
        is_ours = _is_our_config(getattr(getattr(self, "hf_quantizer", None), "quantization_config", None))
        return (getattr(nn.Module, name) if is_ours else stock)(self, *arguments)

    return cast


def _kept_traceable(name: str) -> Any:
    """What it sets up breaks Dynamo's graph. A checkpoint function and a hook that can be traced would do."""
    stock = getattr(PreTrainedModel, name)

    @functools.wraps(stock)
    def set_up(self: Any, *arguments: Any, **options: Any) -> None:
        stock(self, *arguments, **options)
        keep_traceable(self)

    return set_up


AFTER_CONVERT.append(keep_traceable)  # checkpointing may be on already
PreTrainedModel._set_gradient_checkpointing = _kept_traceable("_set_gradient_checkpointing")
PreTrainedModel.enable_input_require_grads = _kept_traceable("enable_input_require_grads")
PreTrainedModel.save_pretrained = _save_pretrained
PreTrainedModel.half = _allowing_ours("half")
PreTrainedModel.float = _allowing_ours("float")
AutoHfQuantizer.merge_quantization_configs = staticmethod(_merge_quantization_configs)
