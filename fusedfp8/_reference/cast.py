"""The cast. The kernels match it bit for bit."""

import torch
from einops import rearrange, reduce, repeat

from .._base.blocks import BLOCK, FP8, ROW_ALIGNMENT, ceil_div, scale_block_stride
from .._base.recipe import DEFAULT, Recipe, empty_scales_for, has_whole_rows, scales_along, weight_scale_rows

FP8_MAX = 448.0
# Low enough to keep the smallest gradients, and high enough that 1 / scale stays finite.
AMAX_FLOOR = 2.0**-100


def cast(x: torch.Tensor, block_rows: int, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    """Values and scales of `x [..., rows, K]`, for blocks of `block_rows` rows."""
    rows, width = x.shape[-2:]
    span = max(1, width) if has_whole_rows(recipe) else recipe.block_k
    padded = torch.nn.functional.pad(x.float(), (0, scales_along(recipe, width) * span - width, 0, -rows % block_rows))
    sizes = {"r": block_rows, "c": span}
    amax = reduce(padded.abs(), "... (i r) (j c) -> ... i j", "max", **sizes)
    scale = amax.clamp(min=AMAX_FLOOR) * (1 / FP8_MAX)
    if recipe.power_of_two:
        # By its bits: `ceil(log2())` differs just above a power of two.
        scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32).where(scale.isfinite(), scale)
    inverse = repeat(scale.reciprocal(), "... i j -> ... (i r) (j c)", **sizes)
    # Whether an overflow saturates or turns to NaN depends on torch's version.
    values = (padded * inverse).clamp(-FP8_MAX, FP8_MAX)[..., :rows, :width]
    return values.to(FP8).contiguous(), scale.contiguous()


def quantize(x: torch.Tensor, recipe: Recipe = DEFAULT) -> tuple[torch.Tensor, torch.Tensor]:
    values, scale = cast(rearrange(x, "... k -> ... 1 k"), 1, recipe)
    return values.squeeze(-2), empty_scales_for(x, recipe).copy_(scale.squeeze(-2))


def quantize_weight(weight: torch.Tensor, recipe: Recipe = DEFAULT) -> tuple[torch.Tensor, torch.Tensor]:
    return cast(weight, weight_scale_rows(recipe), recipe)


def quantize_columns(
    x: torch.Tensor, recipe: Recipe = DEFAULT, sums: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x [M, K]`, cast along its tokens. See `empty_transposed_copy`."""
    tokens, width = x.shape
    values, scale = cast(torch.nn.functional.pad(x.T, (0, -tokens % ROW_ALIGNMENT)), 1, recipe)
    if sums:
        padded = torch.nn.functional.pad(x.T.float(), (0, -tokens % BLOCK))
        scale = torch.cat([scale, padded.reshape(width, ceil_div(tokens, BLOCK), BLOCK).sum(-1)], 1)
    return values, torch.nn.functional.pad(scale.T, (0, scale_block_stride(width) - width)).flatten()
