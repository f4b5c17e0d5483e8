"""Which tensors the kernels can read where they lie, and copies of those they cannot."""

import torch

from .._base.blocks import FP8, ROW_ALIGNMENT, round_up

MAX_STRIDE = 2**31 - 1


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
    return (rows, columns) if max(rows, columns) <= MAX_STRIDE else None


def row_stride(tensor: torch.Tensor) -> int | None:
    """None unless the kernels can address `tensor` as rows.

    TMA needs FP8 rows on 16-byte boundaries. Floats are read by 16 bytes if the width allows, and else one by one.
    """
    strides, width = matrix_strides(tensor), tensor.shape[-1]
    if strides is None or (strides[1] != 1 and width > 1):
        return None
    stride = round_up(width, ROW_ALIGNMENT) if tensor.numel() == width else strides[0]
    aligned = tensor.data_ptr() % ROW_ALIGNMENT == 0 and stride * tensor.itemsize % ROW_ALIGNMENT == 0
    return stride if stride >= width and (aligned or (tensor.dtype != FP8 and width % 8)) else None


def empty_values(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """An FP8 tensor whose rows are padded so that TMA can address them."""
    padded = round_up(shape[-1], ROW_ALIGNMENT)
    values = like.new_empty((*shape[:-1], padded), dtype=FP8)
    return values if padded == shape[-1] else values[..., : shape[-1]]


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    if row_stride(tensor) is not None:
        return tensor
    copy = empty_values(tensor, tensor.shape) if tensor.dtype == FP8 else tensor.new_empty(tensor.shape)
    return copy.copy_(tensor)


def as_matrix(scale: torch.Tensor) -> torch.Tensor:
    """Scales may have any two strides, but only two."""
    return scale if matrix_strides(scale) else scale.new_empty(scale.shape).copy_(scale)


def scales_suit_tma(scale: torch.Tensor) -> bool:
    """Whether they lie as `empty_token_scales` lays them."""
    strides, rows = matrix_strides(scale), scale.numel() // scale.shape[-1]
    if strides is None or (rows > 1 and strides[0] != 1):
        return False
    return strides[1] >= rows and 4 * strides[1] % ROW_ALIGNMENT == scale.data_ptr() % ROW_ALIGNMENT == 0


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Only their first and last bytes are compared."""
    if b.data_ptr() < a.data_ptr():
        a, b = b, a
    elements = 1 + sum((size - 1) * stride for size, stride in zip(a.shape, a.stride()))
    return b.data_ptr() < a.data_ptr() + elements * a.itemsize
