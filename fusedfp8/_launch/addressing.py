"""Which tensors the kernels can read where they lie, and copies of those they cannot."""

import math
from collections.abc import Sequence
from typing import cast

import torch

from .._formats.blocks import FP4, FP8, ROW_ALIGNMENT, empty_rows, round_up
from .._jit import driver

MAX_STRIDE = 2**31 - 1
WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def matrix_strides(tensor: torch.Tensor) -> tuple[int, int] | None:
    """The strides of `tensor` with its leading dimensions merged, if no copy is needed for that."""
    if tensor.ndim == 2:
        rows, columns = tensor.stride()
    else:
        try:
            # A view may report any stride for a dimension of one.
            rows, columns = tensor.view(-1, tensor.shape[-1]).stride(0), tensor.stride(-1)
        except RuntimeError:
            return None
    return (rows, columns) if rows <= MAX_STRIDE and columns <= MAX_STRIDE else None


def row_stride(tensor: torch.Tensor) -> int | None:
    """None unless the kernels can address `tensor` as rows.

    TMA needs bytes' rows on 16-byte boundaries. Floats are read by 16 bytes if the width allows, and else one by one.
    """
    strides, width = matrix_strides(tensor), tensor.shape[-1]
    if strides is None or (strides[1] != 1 and width > 1):
        return None
    stride = round_up(width, ROW_ALIGNMENT) if tensor.numel() == width else strides[0]
    aligned = tensor.data_ptr() % ROW_ALIGNMENT == 0 and stride * tensor.itemsize % ROW_ALIGNMENT == 0
    return stride if stride >= width and (aligned or (tensor.itemsize > 1 and width % 8)) else None


def contiguous_layout(row_shape: Sequence[int], width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A product's shape and strides."""
    if len(row_shape) == 1:
        return (row_shape[0], width), (width, 1)
    stride, strides = width, [1]
    for size in reversed(row_shape):
        strides.insert(0, stride)
        stride *= size or 1
    return (*row_shape, width), tuple(strides)


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    if row_stride(tensor) is not None:
        return tensor
    rows = empty_rows(tensor, tensor.shape, tensor.dtype)
    if tensor.dtype == FP8 and tensor.stride(-1) == 1:
        # Between strided tensors, torch copies one element at a time. So the elements are made as wide as they can be.
        places = tensor.shape[-1], *tensor.stride()[:-1], int(tensor.storage_offset()), tensor.data_ptr()
        if word := WORDS.get(math.gcd(max(WORDS), *places)):
            rows.view(word).copy_(tensor.view(word))
            return rows
    return rows.copy_(tensor)


def locate_rows(tensor: torch.Tensor, held: list[torch.Tensor]) -> tuple[int, int]:
    """The address and the row stride of the tensor, or of a copy, which is added to `held` to keep it alive."""
    address, width = tensor.data_ptr(), tensor.shape[-1]
    if not (address | width) % ROW_ALIGNMENT and tensor.is_contiguous():
        return address, width
    held.append(addressable(tensor))
    return held[-1].data_ptr(), cast(int, row_stride(held[-1]))


def locate_scales(scale: torch.Tensor, held: list[torch.Tensor]) -> tuple[int, int, int]:
    """Likewise. Scales may have any two strides, but only two."""
    if scale.dtype == FP4:
        return _locate_exponents(scale, held), scale.shape[-1], 1
    strides = matrix_strides(scale)
    if strides is None:
        held.append(scale.new_empty(scale.shape).copy_(scale))
        return held[-1].data_ptr(), scale.shape[-1], 1
    return scale.data_ptr(), *strides


def _locate_exponents(scale: torch.Tensor, held: list[torch.Tensor]) -> int:
    """An FP4 weight's scales are read in aligned chunks: see `fp4/scale_warps.cuh`."""
    count = scale.numel()
    if scale.is_contiguous() and not (scale.data_ptr() | count) % ROW_ALIGNMENT:
        return scale.data_ptr()
    held.append(scale.new_empty(round_up(count, ROW_ALIGNMENT)))
    return held[-1][:count].view(scale.shape).copy_(scale).data_ptr()


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Only their first and last bytes are compared."""
    if b.data_ptr() < a.data_ptr():
        a, b = b, a
    elements = 1 + sum((size - 1) * stride for size, stride in zip(a.shape, a.stride()))
    return b.data_ptr() < a.data_ptr() + elements * a.itemsize


def share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """As `may_overlap`, but different columns of one matrix are told apart."""
    if not (a.numel() and b.numel() and may_overlap(a, b)):
        return False
    strides = matrix_strides(a)
    if strides is None or strides != matrix_strides(b) or strides[1] != 1 or strides[0] == 0:
        return True
    offset = (b.data_ptr() - a.data_ptr()) // a.itemsize % strides[0]
    return not a.shape[-1] <= offset <= strides[0] - b.shape[-1]


def reserve(device: int, size: int, held: list[torch.Tensor]) -> int:
    """The address of a workspace of this many bytes.

    `held` is freed when the call returns. The allocator reuses its memory only for later work on this stream.
    """
    held.append(driver.empty(device, (size,), (1,), torch.uint8))
    return held[-1].data_ptr()
