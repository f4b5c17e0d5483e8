"""From MXFP4 to E4M3. The kernels match it bit for bit."""

import torch
from einops import reduce, repeat

from .._formats.blocks import BLOCK, FP4_GROUP, FP8, with_padded_rows
from .._formats.fp4_tensor import NAN_EXPONENT, groups_of, power_of_two

HEADROOM = 6  # binades that a block's largest group is raised by: 6 * 2**6 still fits E4M3


def decode(data: torch.Tensor, scale: torch.Tensor, block_rows: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    """Values and scales for blocks of `block_rows` x 128. A group is exact down to 2**-14 of its block's largest scale.

    A NaN scale gives NaN values, and leaves the rest of its block as it is.
    """
    (rows, groups), sizes = scale.shape[-2:], {"r": block_rows, "c": BLOCK // FP4_GROUP}
    exponents = scale.int().where(scale != NAN_EXPONENT, 0)
    padded = torch.nn.functional.pad(exponents, (0, -groups % sizes["c"], 0, -rows % block_rows))
    # The floor keeps every block's scale a normal number.
    of_blocks = (reduce(padded, "... (i r) (j c) -> ... i j", "max", **sizes) - HEADROOM).clamp(min=1)
    shifts = exponents - repeat(of_blocks, "... i j -> ... (i r) (j c)", **sizes)[..., :rows, :groups]
    factors = power_of_two((shifts + 127).clamp(min=0).where(scale != NAN_EXPONENT, NAN_EXPONENT))
    values = (groups_of(data) * factors[..., None]).flatten(-2).to(FP8)
    return with_padded_rows(values), power_of_two(of_blocks).contiguous()
