"""The cast. The kernels match it bit for bit."""

import torch
from einops import rearrange, reduce, repeat

from .._formats.blocks import BLOCK, FP8, ROW_ALIGNMENT, ceil_div, scale_block_stride, with_padded_rows
from .._formats.recipe import DEFAULT, Recipe, empty_scales_for, has_whole_rows, scales_along, weight_scale_rows

FP8_MAX = 448.0
# Low enough to keep the smallest gradients, and high enough that 1 / scale stays finite.
AMAX_FLOOR = 2.0**-100
# The cast makes several FP32 copies of what it is given, so on the host it is given this many elements at a time.
PIECE = 2**17


def cast(x: torch.Tensor, block_rows: int, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    """Values and scales of `x [..., rows, K]`, for blocks of `block_rows` rows."""
    if x.numel() <= PIECE or not x.is_cpu:
        return _cast_at_once(x, block_rows, recipe)
    *stack, rows, width = x.shape
    values = x.new_empty(x.shape, dtype=FP8)
    scale = x.new_empty((*stack, ceil_div(rows, block_rows), scales_along(recipe, width)), dtype=torch.float32)
    _cast_in_pieces(x, values, scale, block_rows, recipe)
    return values, scale


def _cast_in_pieces(
    x: torch.Tensor, values: torch.Tensor, scale: torch.Tensor, block_rows: int, recipe: Recipe
) -> None:
    """Halves `x` between blocks, along its outermost dimension that has several, until it is small."""
    dim = next((dim for dim, blocks in enumerate(scale.shape) if blocks > 1), None)
    if x.numel() <= PIECE or dim is None:
        values[...], scale[...] = _cast_at_once(x, block_rows, recipe)
        return
    block = [*[1] * (x.ndim - 2), block_rows, recipe.block_k][dim]
    half = scale.shape[dim] // 2
    cuts = (x, half * block), (values, half * block), (scale, half)
    for x_half, values_half, scale_half in zip(*(each.tensor_split([cut], dim) for each, cut in cuts)):
        _cast_in_pieces(x_half, values_half, scale_half, block_rows, recipe)


def _cast_at_once(x: torch.Tensor, block_rows: int, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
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
    values, scale = cast(weight, weight_scale_rows(recipe), recipe)
    return with_padded_rows(values), scale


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


def weight_copies(weight: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, ...]:
    """The values, their scales, their transposed copy, and the floats' `checksums`."""
    values, scale = quantize_weight(weight, recipe)
    return values, scale, values.T.contiguous(), checksums(weight)


def checksums(weight: torch.Tensor) -> torch.Tensor:
    """Integers that follow every bit. They are not the kernel's, and need not be: each is compared with its like."""
    bits = weight.view(torch.int32 if weight.itemsize == 4 else torch.int16)
    factors = torch.randint(2**62, weight.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    return (bits * (factors.to(weight.device) | 1)).sum(1)
