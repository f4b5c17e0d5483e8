"""The casts of an unfused training step: one kernel for each tensor, which reads it once and writes it both ways."""

import torch
import triton
import triton.language as tl

from .._formats.blocks import BLOCK, FP8

Cast = tuple[torch.Tensor, torch.Tensor]


@triton.jit  # type: ignore[untyped-decorator]
def _both_ways(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    values_t: tl.tensor,
    scales_t: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    is_weight: tl.constexpr,
) -> None:
    i, j = tl.program_id(1), tl.program_id(0)
    row, column = i * 128 + tl.arange(0, 128), j * 128 + tl.arange(0, 128)
    block = tl.load(x + row[:, None] * columns + column[None, :]).to(tl.float32)
    if is_weight:
        scale = tl.maximum(tl.max(tl.abs(block)), 1e-10) / 448
        along = (block * (1 / scale)).to(tl.float8e4nv)
        down = along
        tl.store(scales + i * (columns // 128) + j, scale)
        tl.store(scales_t + j * (rows // 128) + i, scale)
    else:
        row_scale = tl.maximum(tl.max(tl.abs(block), 1), 1e-10) / 448
        column_scale = tl.maximum(tl.max(tl.abs(block), 0), 1e-10) / 448
        along = (block * (1 / row_scale)[:, None]).to(tl.float8e4nv)
        down = (block * (1 / column_scale)[None, :]).to(tl.float8e4nv)
        tl.store(scales + j * rows + row, row_scale)
        tl.store(scales_t + i * columns + column, column_scale)
    tl.store(values + row[:, None] * columns + column[None, :], along)
    tl.store(values_t + column[:, None] * rows + row[None, :], tl.trans(down))


def cast_both_ways(x: torch.Tensor, *, is_weight: bool = False) -> tuple[Cast, Cast]:
    """`x` and its transpose. Both sizes are multiples of 128."""

    def empty(rows: int, columns: int) -> Cast:
        shape = (rows // BLOCK, columns // BLOCK) if is_weight else (columns // BLOCK, rows)
        scales = x.new_empty(shape, dtype=torch.float32)
        return x.new_empty(rows, columns, dtype=FP8), scales if is_weight else scales.T

    rows, columns = x.shape
    along, down = empty(rows, columns), empty(columns, rows)
    _both_ways[columns // BLOCK, rows // BLOCK](x, *along, *down, rows, columns, is_weight, num_warps=8)
    return along, down
