"""What a forward pass keeps for its backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_ops import library


class Unread(NamedTuple):
    """It stands for a tensor whose values the backward pass does not need."""

    shape: torch.Size
    dtype: torch.dtype


def unread(tensor: Tensor) -> Any:
    return Unread(tensor.shape, tensor.dtype)


def save(ctx: Any, *values: Tensor | Unread | None) -> None:
    """Autograd refuses tensors that were made in inference mode, as a frozen weight may be. They are held aside."""
    tensors, ctx.aside = list(values), {}
    for index, each in enumerate(values):
        if each is not None and (isinstance(each, Unread) or each.is_inference()):
            tensors[index], ctx.aside[index] = None, each
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> list[Any]:
    values = list(ctx.saved_tensors)
    for index, each in ctx.aside.items():
        values[index] = each
    return values


_contiguous_copy = library.define(
    "contiguous_copy(Tensor x) -> Tensor",
    lambda x: x.clone(memory_format=torch.contiguous_format),
    lambda x: x.new_empty(x.shape),
)


def savable_scale(scale: Tensor | None) -> Tensor | None:
    """Scales are padded to four tokens. If Inductor saved or read them, it would compile again for other counts."""
    return _contiguous_copy(scale) if scale is not None and isinstance(scale.stride(-1), torch.SymInt) else scale
