"""Tells in a few steps that a call is like an earlier one.

In a model, other code has emptied the CPU's caches by each call, so reading a tensor's attributes one by one takes
several times what it does in a loop.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from .._calls import settings
from .._calls.checks import MAX_ROWS


class Guard:
    """Only the address, the strides and the number of x's rows may differ. It keeps no tensor alive.

    Dynamo's check covers each tensor's type, dtype, device, shape, strides and `requires_grad`. It also covers the
    dispatch keys, by which modes, functorch and the JIT's tracer watch a call.
    """

    __slots__ = "check", "count", "most_elements", "state"

    def __init__(self, x: Tensor, tensors: Sequence[Tensor | None]) -> None:
        present = [each for each in tensors if each is not None]
        free: list[int | None] = [None] * x.ndim
        sizes: list[Any] = [[*free[1:], x.shape[-1]], *(list(each.shape) for each in present)]
        strides: list[Any] = [free, *(list(each.stride()) for each in present)]
        self.check = cast(Any, TensorGuards)(x, *present, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        self.count, self.most_elements, self.state = len(present), MAX_ROWS * x.shape[-1], _state(tensors)

    def holds(self, x: Tensor, tensors: Sequence[Any]) -> bool:
        present = [each for each in tensors if each is not None]
        if len(present) != self.count or not self.check(x, *present):
            return False
        return self.state == _state(tensors) and 0 < x.numel() <= self.most_elements


def has_rows(x: Tensor) -> bool:
    """Some, and no more than a launch takes."""
    return x.ndim > 0 and 0 < x.numel() <= MAX_ROWS * x.shape[-1]


def _state(tensors: Sequence[Tensor | None]) -> tuple[object, ...]:
    any_autocast = torch._C._is_any_autocast_enabled()
    return (
        settings.current,
        torch.is_grad_enabled(),
        forward_ad._current_level,
        any_autocast and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        [None if each is None else each.data_ptr() for each in tensors],
    )
