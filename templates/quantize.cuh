// The cast by itself, for `quantize` and `quantize_weight`.
#pragma once
#include "cast_blocks.cuh"
#include "cast_rows.cuh"

constexpr int QUANTIZE_WARPS = 4;

// A warp casts one strip, slice or whole row; a CTA casts one weight block. The rows of a stack follow each other.
template <class Operand> DEVICE void quantize(const Matrix& matrix) {
    constexpr int SCALES = scales_in(k_blocks_of(Operand::WIDTH));
    const u32 warp = blockIdx.x * QUANTIZE_WARPS + warp_index();
    let_next_kernel_start();
    wait_for_previous_kernel();

    if constexpr (Operand::TRANSPOSED) {
        cast_slices<typename Operand::Float, Operand::ROWS>(matrix, matrix.rows, warp, gridDim.x * QUANTIZE_WARPS, false);
    } else if constexpr (WHOLE_ROWS) {
        if (warp < matrix.rows) cast_whole_row<Operand>(matrix, nullptr, {(int)warp, 0});
    } else if constexpr (Operand::SCALE_ROWS == 1) {
        const Strip place = {{int(warp / SCALES * STRIP_ROWS), int(warp % SCALES * SCALE_SPAN)}, matrix.rows, 0};
        if (place.row < matrix.rows) cast_strips<Operand>(matrix, nullptr, 1, [&](int) { return place; });
    } else {
        __shared__ Magnitude board[QUANTIZE_WARPS];
        const int blocks_each = ceil_div(matrix.rows, BLOCK) * SCALES, block = blockIdx.x % blocks_each;
        const Matrix weight = weight_of<Operand>(matrix, blockIdx.x / blocks_each);
        cast_block_as_team<Operand>(weight, {block / SCALES * BLOCK, block % SCALES * SCALE_SPAN}, Team<QUANTIZE_WARPS>{0, warp_index()}, board);
    }
}
