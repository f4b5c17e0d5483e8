"""The block grid that scales live on, and the dtypes on either side of the cast."""

import torch

BLOCK = 128
FP8 = torch.float8_e4m3fn
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def token_scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], ceil_div(shape[-1], BLOCK))


def weight_scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], ceil_div(shape[-2], BLOCK), ceil_div(shape[-1], BLOCK))


def scale_block_stride(tokens: int) -> int:
    """Token scales are stored block by block, on 16-byte boundaries: TMA reads one block of many tokens at a time."""
    return round_up(tokens, 4)


def empty_token_scales(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    strides: list[int] = []
    tokens = 1
    for size in reversed(shape[:-1]):
        strides.insert(0, tokens)
        tokens = tokens * size
    return like.new_empty_strided(token_scale_shape(shape), (*strides, scale_block_stride(tokens)), dtype=torch.float32)
