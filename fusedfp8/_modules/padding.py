"""`pad_rows`."""

from typing import TypeVar

from torch import nn

from .._base.blocks import with_padded_rows
from .._base.fp8_tensor import FP8Tensor
from .freezable import Freezable

Weights = TypeVar("Weights", bound=nn.Module | FP8Tensor)


def pad_rows(weights: Weights) -> Weights:
    """Pad the rows of FP8 weights to a multiple of 16 bytes in memory, so that no call copies them. Returns `weights`.

    Shapes and values stay. As after `.to(memory_format=...)`, a padded tensor has moved and is not contiguous.

    Args:
        weights: an `FP8Tensor`, or a module. Its layers stay padded when they are frozen, moved, copied or loaded.
    """
    if isinstance(weights, FP8Tensor):
        weights.data = with_padded_rows(weights.data)
    elif isinstance(weights, nn.Module):
        for layer in weights.modules():
            if isinstance(layer, Freezable):
                layer._pads_rows = True
                layer._pad_rows()
    else:
        raise TypeError(f"weights must be an FP8Tensor or an nn.Module, not {type(weights).__name__}")
    return weights
