"""A wrapper tensor has a size and a null pointer. C++ that reads it unasked would end the process."""

import functools
from typing import Any

import torch
from torch import Tensor

ADVICE = "use weight.contiguous() for a copy of its floats, or call unfreeze() on its module"


class WithoutMemory(Tensor):
    """For tensors that `wrapper` makes."""


def wrapper(cls: type[WithoutMemory], shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: Any) -> Any:
    _guard_data_assignment()
    tensor = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device, storage_size=0)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


@functools.cache
def _guard_data_assignment() -> torch.library.Library:
    """`plain.data = wrapper` takes the pointer, and calls nothing of the wrapper's. It only asks this op first."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        if isinstance(source, WithoutMemory) and not isinstance(target, WithoutMemory):
            raise RuntimeError(f"a frozen weight has no float memory for another tensor to take: {ADVICE}")
        with torch._C.DisableTorchFunction():
            return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, target, source)  # type: ignore[no-any-return]

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, is_compatible, "PythonTLSSnapshot")  # a key that only tensors with `__torch_dispatch__` have
    return library
