"""A wrapper tensor has a size and a null pointer. C++ that reads it unasked would end the process."""

import functools
from typing import Any

import torch
from torch import Tensor

ADVICE = "use weight.contiguous() for a copy of its floats, or call unfreeze() on its module"


class WithoutMemory(Tensor):
    """For tensors that `wrapper` makes."""


def wrapper(cls: type[WithoutMemory], shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: Any) -> Any:
    _guard_pointer()
    tensor = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device, storage_size=0)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


@functools.cache
def _guard_pointer() -> torch.library.Library:
    """`plain.data = wrapper` and `plain.set_(wrapper, ...)` take it, and call nothing of the wrapper's, only these."""
    library, aten = torch.library.Library("aten", "IMPL"), torch.ops.aten
    for op in (aten._has_compatible_shallow_copy_type.default, aten.set_.source_Tensor_storage_offset):
        # Only tensors with a `__torch_dispatch__` have this key.
        stock = torch.library.get_kernel(op, "PythonTLSSnapshot")
        library.impl(op, functools.partial(_refuse_plain_target, stock), "PythonTLSSnapshot", with_keyset=True)
    return library


def _refuse_plain_target(stock: Any, keys: Any, target: Tensor, source: Tensor, *rest: Any) -> Any:
    if isinstance(source, WithoutMemory) and not isinstance(target, WithoutMemory):
        raise RuntimeError(f"a frozen weight has no float memory for another tensor to take: {ADVICE}")
    with torch._C.DisableTorchFunction():
        return stock.call_boxed(keys, target, source, *rest)
