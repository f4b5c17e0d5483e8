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


def empty_token_scales(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Scales for tokens of this shape, stored block by block: a tile reads one block of many tokens at a time."""
    return like.new_empty((ceil_div(shape[-1], BLOCK), *shape[:-1]), dtype=torch.float32).movedim(0, -1)
