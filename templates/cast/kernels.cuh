// The casts as kernels of their own.
#pragma once
#include "cast/blocks.cuh"
#include "cast/rows.cuh"

// For `quantize` and `quantize_weight`. A warp casts one strip or whole row; a CTA, which is one warpgroup, casts one
// block of a weight. The rows of a stack follow each other.
//
// The experts' sort writes nothing that the cast reads, and lets it start only once all earlier kernels have ended.
// BESIDE_SORT, it then waits just before its own end, so that the next kernel's wait covers both.
template <class Operand, bool BESIDE_SORT> DEVICE void quantize(const Matrix& matrix) {
    constexpr int SCALES = Operand::scales_in(Operand::k_blocks()), SPAN = Operand::SCALE_SPAN;
    const u32 warp = blockIdx.x * WARPGROUP_WARPS + warp_index();
    let_next_kernel_start();
    if (!BESIDE_SORT) wait_for_previous_kernel();

    if constexpr (Operand::WHOLE_ROWS) {
        if (warp < matrix.rows) cast_whole_row<Operand>(matrix, nullptr, {(int)warp, 0});
    } else if constexpr (Operand::SCALE_ROWS == 1) {
        const Strip strip = {{int(warp / SCALES * STRIP_ROWS), int(warp % SCALES * SPAN)}, matrix.rows, 0};
        if (strip.row < matrix.rows) cast_strips<Operand>(matrix, nullptr, 1, [&](int) { return strip; });
    } else {
        __shared__ Magnitude warp_amax[WARPGROUP_WARPS];
        const int blocks_per_expert = ceil_div(matrix.rows, BLOCK) * SCALES;
        const int block = blockIdx.x % blocks_per_expert;
        const Matrix weight = Operand::of_expert(matrix, blockIdx.x / blocks_per_expert);
        const Coord corner = {block / SCALES * BLOCK, block % SCALES * SPAN};
        cast_block<Operand>(weight, corner, {0, warp_index(), warp_amax}, [] {});
    }
    if (BESIDE_SORT && blockIdx.x == 0) wait_for_previous_kernel();
}
