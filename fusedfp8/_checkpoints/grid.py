"""Which values share a stored scale, and how such scales become a recipe's."""

from typing import NamedTuple

import torch

from .._formats.blocks import BLOCK, ceil_div
from .._formats.fp8_tensor import SCALE_DTYPES
from .._formats.recipe import Recipe, has_whole_rows, weight_scale_shape
from .._frozen.layout import Layout

Shape = tuple[int, ...]
WHOLE = 0
ROWS_AT_ONCE = 1024  # FP32 copies are large
E8M0 = (torch.uint8, torch.float8_e8m0fnu)  # some publishers store its bytes


class Grid(NamedTuple):
    """The rows and columns of a weight `[..., N, K]` that one stored scale is for. `key` is for the errors."""

    rows: int
    columns: int

    @classmethod
    def of(cls, recipe: Recipe) -> "Grid":
        return PER_ROW if has_whole_rows(recipe) else cls(BLOCK, recipe.block_k)

    def scale_shape(self, shape: Shape) -> Shape:
        return *shape[:-2], *(ceil_div(size, step) if step else 1 for size, step in zip(shape[-2:], self))

    def checked(self, key: str, scale: torch.Tensor, shape: Shape, recipe: Recipe) -> torch.Tensor:
        """In FP32, which is exact, and in `scale_shape`. Publishers often leave out its last ones."""
        dtypes = E8M0 if self == MX else (*SCALE_DTYPES, torch.uint8) if recipe.power_of_two else SCALE_DTYPES
        if scale.dtype not in dtypes:
            raise ValueError(f"{key} must be {' or '.join(map(str, dtypes))}, not {scale.dtype}")
        scale, wanted = widen(scale), self.scale_shape(shape)
        if self == PER_TENSOR and scale.numel() == 1:
            return scale.reshape(()).expand(wanted)
        if scale.shape not in [wanted[: len(wanted) - ones] for ones in range(self.count(WHOLE) + 1)]:
            raise ValueError(f"{key} must be {list(wanted)}, not {list(scale.shape)}")
        return scale.reshape(wanted)

    def scale_for(self, key: str, scale: torch.Tensor, shape: Shape, recipe: Recipe) -> torch.Tensor:
        """The recipe's scales for the same values. MXFP8 has none, so it goes through `floats`."""
        scale, wanted = self.checked(key, scale, shape, recipe), weight_scale_shape(shape, recipe)
        if self == PER_TENSOR:
            return scale.expand(wanted).contiguous()
        if not scale.is_meta and (scale := Layout(recipe).coarsen(scale, torch.Size(shape))).shape != wanted:
            raise ValueError(f"{key} must repeat one scale over each {BLOCK}x{recipe.block_k}")
        return scale.clone(memory_format=torch.contiguous_format)

    def floats(
        self, key: str, values: torch.Tensor, scale: torch.Tensor, recipe: Recipe, dtype: torch.dtype = torch.bfloat16
    ) -> torch.Tensor:
        """What one matrix stands for. BF16 holds MXFP8 exactly, and a cast with power-of-two scales then changes only
        exponents: it loses nothing but what underflows."""
        scale = self.checked(key, scale, values.shape, recipe).to(values.device)
        rows, columns = (
            torch.arange(size, device=values.device) // (step or size) for size, step in zip(values.shape, self)
        )
        floats = values.new_empty(values.shape, dtype=dtype)
        for out, some, their_rows in zip(*(each.split(ROWS_AT_ONCE) for each in (floats, values, rows))):
            torch.mul(some.float(), scale[their_rows][:, columns], out=out)
        return floats


PER_TENSOR, PER_ROW, MX = Grid(WHOLE, WHOLE), Grid(1, WHOLE), Grid(1, 32)


def widen(scale: torch.Tensor) -> torch.Tensor:
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
