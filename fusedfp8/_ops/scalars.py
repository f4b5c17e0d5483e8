"""An op's function gets a tensor for each `Scalar`. Python's numbers mean other things: `~True` is -2."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .._lowering.tracing import outside_all_modes
from .contract import TRACED_SHAPES, Kind, Op
from .keys import find_op


def as_tensor(op: Op, name: str, number: float, like: Tensor) -> Tensor:
    """One whose value the function reads stays on the host, so that it waits for no GPU and a compiler knows it."""
    if name in _read_as_numbers(op.key):
        return torch.tensor(number, dtype=like.dtype, device="cpu")
    return like.new_full((), number)


@functools.cache
def _read_as_numbers(key: str) -> set[str]:
    op = find_op(key)
    scalars = [each.name for each in op.parameters if each.kind is Kind.Scalar]
    return {name for name in scalars if outside_all_modes(_is_read, op, name)}


class _NaNWasRead(Exception):
    pass


class _StopAtNaN(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten._local_scalar_dense.default and result != result:
            raise _NaNWasRead
        return result


def _is_read(op: Op, name: str) -> bool:
    inputs = [torch.ones(TRACED_SHAPES[Kind.PerElement]) for _ in range(1 + op.gated)]
    operands = [torch.full(TRACED_SHAPES[each.kind], torch.nan if each.name == name else 1.0) for each in op.parameters]
    try:
        with _StopAtNaN():
            op.meaning(*inputs, *operands)
    except Exception:  # the function is the user's, and may also fail on these few columns
        return True
    return False
