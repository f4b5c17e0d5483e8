"""The casts of an unfused expert layer's training step, in the layouts of DeepGEMM's grouped kernels."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .._formats.blocks import BLOCK, FP8

Cast = tuple[torch.Tensor, torch.Tensor]


class Runs(NamedTuple):
    """For each block of 128 rows, the first row and the length of its expert's padded run."""

    starts: torch.Tensor
    lengths: torch.Tensor

    @classmethod
    def of(cls, lengths: torch.Tensor) -> "Runs":
        starts = lengths.cumsum(0) - lengths
        return cls(*(each.repeat_interleave(lengths // BLOCK).long() for each in (starts, lengths)))


@triton.jit  # type: ignore[untyped-decorator]
def _by_expert(
    x: tl.tensor,
    sources: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    values_t: tl.tensor,
    scales_t: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    is_weight: tl.constexpr,
    along_rows: tl.constexpr,
) -> None:
    i, j = tl.program_id(1).to(tl.int64), tl.program_id(0)
    row, column = i * 128 + tl.arange(0, 128), j * 128 + tl.arange(0, 128)
    start, length = tl.load(starts + i), tl.load(lengths + i)
    if is_weight:
        block = tl.load(x + row[:, None] * columns + column[None, :]).to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(block)), 1e-10) / 448
        down = (block * (1 / scale)).to(tl.float8e4nv)
        tl.store(values + row[:, None] * columns + column[None, :], down)
        tl.store(scales + i * (columns // 128) + j, scale)
        tl.store(scales_t + start // 128 * (columns // 128) + j * (length // 128) + i - start // 128, scale)
    else:
        source = tl.load(sources + row)[:, None]
        block = tl.load(x + source * columns + column[None, :], source >= 0, 0.0).to(tl.float32)
        if along_rows:
            row_scale = tl.maximum(tl.max(tl.abs(block), 1), 1e-10) / 448
            along = (block * (1 / row_scale)[:, None]).to(tl.float8e4nv)
            tl.store(values + row[:, None] * columns + column[None, :], along)
            tl.store(scales + j * rows + row, row_scale)
        column_scale = tl.maximum(tl.max(tl.abs(block), 0), 1e-10) / 448
        down = (block * (1 / column_scale)[None, :]).to(tl.float8e4nv)
        tl.store(scales_t + i * columns + column, column_scale)
    tl.store(values_t + start * columns + column[:, None] * length + (row - start)[None, :], tl.trans(down))


def cast_rows(x: torch.Tensor, sources: torch.Tensor, runs: Runs, *, along_rows: bool = True) -> tuple[Cast, Cast]:
    """`x[sources]`, with zeros for -1: as sorted rows, and as one transposed matrix for each expert."""
    rows, columns = len(sources), x.shape[1]
    values, values_t = (x.new_empty(rows * columns, dtype=FP8) for _ in range(2))
    scales = x.new_empty(columns // BLOCK, rows, dtype=torch.float32)
    scales_t = x.new_empty(rows // BLOCK, columns, dtype=torch.float32)
    outputs = values, scales, values_t, scales_t
    _by_expert[columns // BLOCK, rows // BLOCK](
        x, sources, *runs, *outputs, rows, columns, False, along_rows, num_warps=8
    )
    return (values.view(rows, columns), scales.T), (values_t, scales_t.T)


def cast_stack(stack: torch.Tensor, runs: Runs) -> tuple[Cast, Cast]:
    """And its transpose."""

    def empty(experts: int, n: int, k: int) -> Cast:
        scales = stack.new_empty(experts, n // BLOCK, k // BLOCK, dtype=torch.float32)
        return stack.new_empty(experts, n, k, dtype=FP8), scales

    experts, n, k = stack.shape
    along, down = empty(experts, n, k), empty(experts, k, n)
    _by_expert[k // BLOCK, experts * n // BLOCK](stack, stack, *runs, *along, *down, 0, k, True, True, num_warps=8)
    return along, down
