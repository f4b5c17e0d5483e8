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
    ctx.aside = [None if isinstance(each, Tensor) and not each.is_inference() else each for each in values]
    ctx.save_for_backward(*[each if aside is None else None for each, aside in zip(values, ctx.aside)])


def saved(ctx: Any) -> list[Any]:
    return [each if aside is None else aside for each, aside in zip(ctx.saved_tensors, ctx.aside)]


_contiguous_copy = library.define(
    "contiguous_copy(Tensor x) -> Tensor",
    lambda x: x.clone(memory_format=torch.contiguous_format),
    lambda x: x.new_empty(x.shape),
)


def savable_scale(scale: Tensor | None) -> Tensor | None:
    """Scales are padded to four tokens. If Inductor saved or read them, it would compile again for other counts."""
    return _contiguous_copy(scale) if scale is not None and isinstance(scale.stride(-1), torch.SymInt) else scale
