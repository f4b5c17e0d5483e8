// A tile's FP32 sums in the math warps' registers, and the scales that a product is promoted with.
#pragma once
#include "gemm/scheduler.cuh"

// wgmma multiplies 64 rows of A by up to 256 rows of B. Tokens are A and weights B, unless SWAP_AB: then a few tokens
// take B's narrow side, and no tensor-core work goes to padding.
template <class G> using OperandA = Conditional<G::SWAP_AB, typename G::Weights, typename G::Tokens>;
template <class G> using OperandB = Conditional<G::SWAP_AB, typename G::Tokens, typename G::Weights>;

// A lane's share of one wgmma is a fragment. Its element 4g + 2h + e lies at row lane / 4 + 8h of the warp's sixteen,
// and at column 8g + 2 (lane % 4) + e.
DEVICE constexpr int half_of(int element) { return element / 2 % 2; }
DEVICE int fragment_row(int warp, int half) { return warp * 16 + lane_index() / 4 + 8 * half; }
DEVICE int fragment_column(int element) { return element / 4 * 8 + lane_index() % 4 * 2 + element % 2; }

template <class G, class Consumers> struct Accumulator {
    // The tile takes MMAS_A x MMAS_B products of MMA_M x MMA_N.
    static constexpr int MMAS_A = ceil_div(OperandA<G>::TILE_ROWS, Consumers::MMA_M);
    static constexpr int MMAS_B = OperandB<G>::TILE_ROWS / G::MMA_N;
    static constexpr int ELEMENTS = G::MMA_N / 2;
    using Fragment = float[ELEMENTS];

    Fragment fragment[MMAS_A][MMAS_B];
    float row_sum;  // of `summed_token`

    // Each thread adds up one token's sums along K. Where tokens are A, it is a token of its own warp's rows.
    DEVICE static int summed_token(Consumers consumers) {
        const int of_warp = lane_index() / 16 * Consumers::MMA_M + consumers.warp * 16 + lane_index() % 16;
        return (G::SWAP_AB ? consumers.thread() : of_warp) % G::TILE_M;
    }

    // Several threads may add up the same token's. This is true for one of them.
    DEVICE static bool owns_row_sum(Consumers consumers) {
        return G::SWAP_AB ? consumers.thread() < G::TILE_M : lane_index() / 16 < MMAS_A;
    }
};

// The scales of a fragment's two rows and of its columns.
template <class G, class Consumers> struct FragmentScales {
    static constexpr int A_ROWS_PER_SCALE = OperandA<G>::ROWS_PER_SCALE, B_ROWS_PER_SCALE = OperandB<G>::ROWS_PER_SCALE;
    static constexpr bool PER_COLUMN = B_ROWS_PER_SCALE == 1;
    static constexpr int COLUMNS = PER_COLUMN ? G::MMA_N / 4 : G::MMA_N / B_ROWS_PER_SCALE;

    // Loads ahead of a product delay it, and those behind it queue behind wgmma. Many are fastest half and half.
    static constexpr int COLUMNS_AHEAD = G::Weights::SCALES_BY_TMA && !G::SWAP_AB ? COLUMNS / 4 * 2 : COLUMNS;

    const float *of_a, *of_b;
    float row[2], column[COLUMNS];

    DEVICE FragmentScales(const SharedStorage<G>& shared, const Tile<G>& tile, PipelineState<G> state) {
        const float* of_tokens = shared.token_scales[state.stage] + tile.first_scale();
        const float* of_weights = shared.weight_scales[state.weight_scale_stage()];
        of_a = G::SWAP_AB ? of_weights : of_tokens;
        of_b = G::SWAP_AB ? of_tokens : of_weights;
    }

    DEVICE void load_rows(Consumers consumers, int mma_a) {
        UNROLL for (int half = 0; half < 2; ++half) {
            const int in_mma = A_ROWS_PER_SCALE == 1 ? fragment_row(consumers.warp, half) : consumers.warp * 16;
            row[half] = of_a[(mma_a * Consumers::MMA_M + in_mma) / A_ROWS_PER_SCALE];
        }
    }

    DEVICE void load_columns(int mma_b, int first, int end) {
        UNROLL for (int i = first; i < end; ++i)
            column[i] = of_b[PER_COLUMN ? mma_b * G::MMA_N + fragment_column(i / 2 * 4 + i % 2) : mma_b * COLUMNS + i];
    }

    DEVICE float of(int element) const {
        const int group = element / 4;  // of eight columns
        return row[half_of(element)] * column[PER_COLUMN ? 2 * group + element % 2 : 8 * group / B_ROWS_PER_SCALE];
    }
};
