"""The block grid that scales live on, and the dtypes on either side of the cast."""

import torch

BLOCK = 128
ROW_ALIGNMENT = 16  # in bytes, for TMA
FP8 = torch.float8_e4m3fn
FP4 = torch.uint8  # two E2M1 values
FP4_GROUP = 32  # values that share an E8M0 scale
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return (a + multiple - 1) // multiple * multiple


def width_of(values: torch.Tensor) -> int:
    """How many values a row holds."""
    return 2 * values.shape[-1] if values.dtype == FP4 else values.shape[-1]


def needs_padded_rows(values: torch.Tensor) -> bool:
    """Whether the kernels would copy these values on every call, were they contiguous."""
    return values.dtype == FP8 and values.is_cuda and values.shape[-1] % ROW_ALIGNMENT != 0


def has_padded_rows(values: torch.Tensor) -> bool:
    stride = round_up(values.shape[-1], ROW_ALIGNMENT)
    return stride != values.shape[-1] and values.stride()[-2:] == (stride, 1)


def empty_rows(like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """FP8 rows are padded, so that TMA can address them."""
    padded = round_up(shape[-1], ROW_ALIGNMENT) if dtype == FP8 else shape[-1]
    rows = like.new_empty((*shape[:-1], padded), dtype=dtype)
    return rows if padded == shape[-1] else rows[..., : shape[-1]]


def with_padded_rows(values: torch.Tensor) -> torch.Tensor:
    """The same shape, with each row on a boundary that TMA can address."""
    if not needs_padded_rows(values) or has_padded_rows(values):
        return values
    *rows, width = values.shape
    return values.new_empty((*rows, round_up(width, ROW_ALIGNMENT)))[..., :width].copy_(values)


def scale_block_stride(tokens: int) -> int:
    """Token scales are stored block by block, on 16-byte boundaries: TMA reads one block of many tokens at a time."""
    return round_up(tokens, 4)


def empty_token_scales(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """`shape` is the scales' own."""
    strides: list[int] = []
    tokens = 1
    for size in reversed(shape[:-1]):
        strides.insert(0, tokens)
        tokens = tokens * size
    return like.new_empty_strided(shape, (*strides, scale_block_stride(tokens)), dtype=torch.float32)


def empty_transposed_copy(
    like: torch.Tensor, tokens: int, width: int, with_sums: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """For `[tokens, width]` cast along its tokens: the values, padded with zero tokens, and their 1x128 scales.

    The scales may be followed by the blocks' sums. They are flat, as torch.compile would compile again for a
    dimension of one block; `transposed_scales` gives them their shape.
    """
    values = like.new_empty((width, round_up(tokens, ROW_ALIGNMENT)), dtype=FP8)
    planes = 2 if with_sums else 1
    return values, like.new_empty(planes * ceil_div(tokens, BLOCK) * scale_block_stride(width), dtype=torch.float32)


def transposed_scales(flat: torch.Tensor, width: int) -> torch.Tensor:
    stride = scale_block_stride(width)
    return flat.view(len(flat) // max(1, stride), stride)[:, :width].T
