"""The public functions that need transformers."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._base.blocks import FLOAT_DTYPES

SIZE = r"(?i)\s*(\d+\.?\d*|\.\d+)(e\d+)?\s*[KMGT]B\s*"


def load_pretrained(
    name_or_folder: str | os.PathLike[str], *, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
) -> Any:
    """A transformers model from an FP8 checkpoint, with the stored values and scales in frozen layers.

    Args:
        name_or_folder: a hub name or a folder, in DeepSeek-V3's layout or compressed-tensors' FP8_BLOCK or
            FP8_DYNAMIC.
        device: where the whole model goes.
        dtype: of the tensors that are not FP8; by default the config's.
    """
    _check_path("name_or_folder", name_or_folder)
    if dtype not in (None, *FLOAT_DTYPES):
        raise TypeError(f"dtype must be BF16, FP16 or FP32, not {dtype!r}")
    try:
        device = torch.device(device)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"device must name one device, such as 'cuda', not {device!r}") from error
    from .._hf.load import load

    return load(name_or_folder, device, dtype)


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], *, max_shard_size: int | str = "50GB") -> None:
    """Save a transformers model that has frozen layers, in DeepSeek-V3's layout, or as FP8_DYNAMIC if its
    recipe has a scale for each channel."""
    _check_path("folder", folder)
    if not isinstance(max_shard_size, (int, float)) and not re.fullmatch(SIZE, str(max_shard_size)):
        raise ValueError(f"max_shard_size must be a count of bytes, or a size such as '5GB', not {max_shard_size!r}")
    from .._hf.save import save

    save(model, Path(folder), max_shard_size)


def register_experts() -> None:
    """Let transformers run its experts, float or FP8, through `moe`, as `experts_implementation="fusedfp8"`."""
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    from .._hf.experts import experts_forward, fp8_experts_forward

    ALL_EXPERTS_FUNCTIONS.register("fusedfp8", experts_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("fusedfp8", fp8_experts_forward)


def _check_path(name: str, value: object) -> None:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a string or a path, not {type(value).__name__}")
    if value == "":
        raise ValueError(f"{name} must not be empty")
