"""A cast that keeps small updates.

A frozen weight lies exactly on FP8's grid, so rounding to nearest would erase any update under half a step, as a merged
LoRA's is. Rounding up or down by chance, in proportion to the distance, keeps it on average.
"""

import dataclasses
import math

import torch
from torch import Tensor

from .._formats.blocks import FP8
from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import Recipe, weight_scale_rows
from .._reference.cast import FP8_MAX, cast

MANTISSA_BITS, SMALLEST_NORMAL = 3, 2.0**-6
# A block keeps its scale while saturating costs its largest value no more than rounding does.
HEADROOM = 464 / FP8_MAX
# Rounding to nearest loses about twice this share of an update. See `_clustering`.
MOST_CLUSTERING = 0.02


def dithered_cast(floats: Tensor, grid: Tensor, recipe: Recipe, seed: int) -> tuple[Tensor, Tensor] | None:
    """Values and scales for `floats [N, K]`, which were on the grid of the scales `grid` before they changed.

    None where rounding to nearest is better: its error is smaller, once the floats have left that grid behind.
    """
    tightest = FP8Tensor(
        *cast(floats, weight_scale_rows(recipe), dataclasses.replace(recipe, power_of_two=False)), recipe
    )
    growth = tightest.scale.double() / grid
    if not growth.log2().isfinite().all():
        return None
    # A power of two leaves the grid's points where they are.
    scale = (grid * (growth / HEADROOM).log2().ceil().exp2()).float()
    scales = FP8Tensor(torch.ones_like(floats, dtype=FP8), scale, recipe).dequantize()
    values = (floats / scales).clamp(-FP8_MAX, FP8_MAX)
    step = torch.ldexp(torch.ones_like(values), values.abs().clamp(min=SMALLEST_NORMAL).frexp()[1] - 1 - MANTISSA_BITS)
    steps = values / step
    nearest, below = steps.round() * step, steps.floor()
    # Floats of a few distinct values cluster on any grid, and may well fit one of their own.
    errors = [(each - floats).norm() for each in (tightest.dequantize(), nearest * scales)]
    if _clustering(steps[values != 0]) < MOST_CLUSTERING or errors[0] < errors[1] / 4:
        return None

    # The same dither at each write, so that undoing a write undoes its rounding too.
    generator = torch.Generator(floats.device).manual_seed(seed)
    dither = torch.rand(floats.shape, generator=generator, device=floats.device, dtype=torch.float32)
    is_on_grid = (nearest * scales).to(floats.dtype) == floats
    return nearest.where(is_on_grid, (below + (dither < steps - below)) * step).to(FP8), scale


def _clustering(steps: Tensor) -> float:
    """1 if they are all whole, and 0 if they lie anywhere between, less what chance would give."""
    return abs(float(torch.cos(2 * math.pi * steps).mean())) - 3 / math.sqrt(len(steps)) if len(steps) else 0.0
