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

// A prologue and the cast, ahead of a fused model's GEMM. A CTA holds one row. The row's factor goes into its scales,
// so the values are those that the GEMM's own cast would give, and are stored before the row's sum is known.
template <class Operand, int THREADS> DEVICE void cast_apart(const Matrix& matrix, const OpOperand* operands) {
    using Prologue = typename Operand::Prologue;
    constexpr int K_BLOCKS = Operand::k_blocks(), CTA_BLOCKS = THREADS / BLOCK_LANES, WARPS = THREADS / 32;
    constexpr int STEPS = ceil_div(K_BLOCKS, CTA_BLOCKS);
    const Row row = {(int)blockIdx.x, 0};
    // Lanes past the row's end repeat its last block, so that every warp stays whole.
    auto is_real = [](int step) { return step * CTA_BLOCKS + threadIdx.x / BLOCK_LANES < K_BLOCKS; };
    auto k_block = [](int step) { return min(step * CTA_BLOCKS + int(threadIdx.x) / BLOCK_LANES, K_BLOCKS - 1); };
    let_next_kernel_start();
    wait_for_previous_kernel();

    RawBlock<Operand> raw[STEPS];
    UNROLL for (int step = 0; step < STEPS; ++step) raw[step].load(matrix, row.index, k_block(step));
    float scales[STEPS], sum = 0;
    UNROLL for (int step = 0; step < STEPS; ++step) {
        const EncodedBlock encoded = raw[step].cast(operands, row, k_block(step));
        encoded.store<Operand>(matrix, row.index, is_real(step) ? matrix.rows : 0, k_block(step));
        scales[step] = encoded.scale;
        if (is_real(step)) sum += encoded.sum;
    }

    if constexpr (Prologue::SUMS_ROWS) {
        __shared__ float warp_sums[WARPS];
        UNROLL for (int distance = BLOCK_LANES; distance < 32; distance *= 2)
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        if (lane_index() == 0) warp_sums[threadIdx.x / 32] = sum;
        __syncthreads();
        sum = 0;
        UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += warp_sums[warp];
        const float factor = Prologue::row_factor(operands, row, sum);
        UNROLL for (int step = 0; step < STEPS; ++step) scales[step] *= factor;
    }
    UNROLL for (int step = 0; step < STEPS; ++step) {
        float* scale = advance(matrix.scales, k_block(step), matrix.scale_block_stride) + row.index;
        store_if(lane_in_block() == 0 && is_real(step), scale, scales[step]);
    }
}
