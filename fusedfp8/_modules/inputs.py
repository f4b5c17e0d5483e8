"""A call may change its arguments, such as a KV cache. So a trial call gets copies."""

import copy
from typing import Any, TypeVar

import torch

Inputs = TypeVar("Inputs")


def copy_of(inputs: Inputs) -> Inputs:
    with _CopyingWithoutHistory():
        return copy.deepcopy(inputs)


class _CopyingWithoutHistory(torch.overrides.TorchFunctionMode):
    """`deepcopy` refuses a tensor that autograd made."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return func(*args, **(kwargs or {}))
