"""The cast. The kernels match it bit for bit."""

import torch
from einops import rearrange, reduce, repeat

from .._base.blocks import BLOCK, FP8, empty_token_scales

FP8_MAX = 448.0
# Low enough to keep the smallest gradients, and high enough that 1 / scale stays finite.
AMAX_FLOOR = 2.0**-100


def cast(x: torch.Tensor, block_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Values and scales of `x [..., rows, K]`, for blocks of `block_rows` x 128."""
    rows, width = x.shape[-2:]
    padded = torch.nn.functional.pad(x.float(), (0, -width % BLOCK, 0, -rows % block_rows))
    sizes = {"r": block_rows, "c": BLOCK}
    amax = reduce(padded.abs(), "... (i r) (j c) -> ... i j", "max", **sizes)
    scale = amax.clamp(min=AMAX_FLOOR) * (1 / FP8_MAX)
    inverse = repeat(scale.reciprocal(), "... i j -> ... (i r) (j c)", **sizes)
    # Whether an overflow saturates or turns to NaN depends on torch's version.
    values = (padded * inverse).clamp(-FP8_MAX, FP8_MAX)[..., :rows, :width]
    return values.to(FP8).contiguous(), scale.contiguous()


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values, scale = cast(rearrange(x, "... k -> ... 1 k"), 1)
    return values.squeeze(-2), empty_token_scales(x, x.shape).copy_(scale.squeeze(-2))


def quantize_weight(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return cast(weight, BLOCK)
