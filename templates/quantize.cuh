// The cast by itself, for `quantize` and `quantize_weight`.
#pragma once
#include "cast.cuh"

constexpr int QUANTIZE_WARPS = 4;

// A warp casts one strip; a CTA casts one weight block. The rows of a stack of weights follow each other.
template <class Operand> DEVICE void quantize(const Matrix& matrix) {
    constexpr int BLOCKS = ceil_div(Operand::WIDTH, BLOCK);
    let_next_kernel_start();
    wait_for_previous_kernel();

    if constexpr (Operand::SCALE_ROWS == 1) {
        const u32 strip = blockIdx.x * QUANTIZE_WARPS + warp_index();
        const Strip place = {{int(strip / BLOCKS * STRIP_ROWS), int(strip % BLOCKS)}, matrix.rows, 0};
        if (place.row < matrix.rows) cast_strips<Operand>(matrix, nullptr, 1, [&](int) { return place; });
    } else {
        __shared__ Magnitude board[QUANTIZE_WARPS];
        const int blocks_each = ceil_div(matrix.rows, BLOCK) * BLOCKS, block = blockIdx.x % blocks_each;
        const Matrix weight = weight_of<Operand>(matrix, blockIdx.x / blocks_each);
        cast_block_as_team<Operand>(weight, {block / BLOCKS * BLOCK, block % BLOCKS}, Team<QUANTIZE_WARPS>{0, warp_index()}, board);
    }
}
