// Casts each token once, and stores it in the sorted row of each of its choices. The first GEMM then loads by TMA.
#pragma once
#include "cast/row_block.cuh"

constexpr int PLACE_THREADS = 128;

struct Placement {
    Matrix matrix;  // its floats and `rows` are the tokens'; its values and scales have a row for each choice
    const int* positions;
    int top_k;
};

// Eight lanes take a row block. Those past the end repeat the last token, so that every warp stays whole.
template <class Operand> DEVICE void cast_and_place(const Placement& args) {
    constexpr u32 K_BLOCKS = Operand::k_blocks();
    const Matrix& matrix = args.matrix;
    const u32 item = blockIdx.x * (PLACE_THREADS / BLOCK_LANES) + threadIdx.x / BLOCK_LANES;
    const int token = min(item / K_BLOCKS, matrix.rows - 1), k_block = item % K_BLOCKS;
    let_next_kernel_start();

    // The sort lets this kernel start only once all earlier ones have ended.
    RowBlock<typename Operand::Float> floats;
    floats.template load<Operand, true>(Operand::float_row(matrix, token), k_block);
    const auto encoded = EncodedBlock::of(floats, Scale::of<Operand>(largest_among<BLOCK_LANES>(floats.amax())));
    wait_for_previous_kernel();

    const int* positions = advance(args.positions, token, args.top_k);
    NO_UNROLL for (int first = 0; first < args.top_k; first += BLOCK_LANES) {
        const int mine = first + lane_in_block() < args.top_k ? positions[first + lane_in_block()] : -1;
        store_if(mine >= 0, advance(matrix.scales, k_block, matrix.scale_block_stride) + mine, encoded.scale);
        UNROLL for (int i = 0; i < BLOCK_LANES; ++i) {
            const int row = __shfl_sync(ALL_LANES, mine, i, BLOCK_LANES);
            encoded.template store<Operand>(matrix, row, row >= 0 ? row + 1 : row, k_block);
        }
    }
}
