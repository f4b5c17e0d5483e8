// An expert layer's backward pass needs the first GEMM's sums as they were before the activation. They are kept in
// BF16, as a row for each token with a column for each row of the weight.
#pragma once
#include "gemm/accumulator.cuh"

// `half` is 1 for a gated tile's up columns.
template <class G, int COUNT>
DEVICE void keep_vector(Context<G> context, const Tile<G>& tile, int token, int half, int column,
                        const Vector<BF16, COUNT>& sums) {
    constexpr int WIDTH = G::width(0);
    BF16* row = advance((BF16*)context.args.expert_rows.kept_sums, token, G::height(0)) + half * WIDTH;
    if (token < tile.token_end) store_vector<is_aligned(WIDTH)>(row, {column}, WIDTH, sums);
}

// From shared memory, where each lane has four neighbours.
template <class G>
DEVICE void keep_staged_sums(Context<G> context, const Tile<G>& tile, int token, int column, const float* x,
                             const float* up) {
    keep_vector(context, tile, token, 0, column, round_vector<BF16, 4>(x));
    if (G::Epilogue::GATED) keep_vector(context, tile, token, 1, column, round_vector<BF16, 4>(up));
}

// Among four neighbouring lanes, word j of lane i changes places with word i of lane j.
DEVICE void transpose_among_four(u32 (&word)[4]) {
    UNROLL for (int distance = 1; distance < 4; distance *= 2) {
        const bool is_upper = lane_index() & distance;
        UNROLL for (int low = 0; low < 4; ++low) {
            if (low & distance) continue;
            const u32 other = __shfl_xor_sync(ALL_LANES, is_upper ? word[low] : word[low + distance], distance);
            word[low] = is_upper ? other : word[low];
            word[low + distance] = is_upper ? word[low + distance] : other;
        }
    }
}

// From the accumulator, where a lane has two columns of every eight. It trades them for eight of every 32, so that
// its stores fill whole sectors.
template <class G, class Consumers>
DEVICE void keep_sums(Context<G> context, Consumers consumers, const Tile<G>& tile,
                      const Accumulator<G, Consumers>& sums) {
    using Sums = Accumulator<G, Consumers>;
    static_assert(!G::SWAP_AB && G::MMA_N % 32 == 0);
    const int lane = fresh_lane_index();
    UNROLL for (int mma = 0; mma < Sums::MMAS_A * Sums::MMAS_B; ++mma) {
        const int a = mma / Sums::MMAS_B;
        const int b = mma % Sums::MMAS_B;
        const int first_token = tile.token + a * Consumers::MMA_M + consumers.warp * 16 + lane / 4;
        const int first_column = tile.column + (G::Epilogue::GATED ? 0 : b * G::MMA_N) + lane % 4 * 8;
        UNROLL for (int offset = 0; offset < G::MMA_N; offset += 32) {
            UNROLL for (int half = 0; half < 2; ++half) {
                Vector<BF16, 8> eight;
                UNROLL for (int group = 0; group < 4; ++group) {
                    const float* pair = sums.fragment[a][b] + offset / 2 + 4 * group + 2 * half;
                    eight.word[group] = round_vector<BF16, 2>(pair).word[0];
                }
                transpose_among_four(eight.word);
                const int token = first_token + 8 * half;
                keep_vector(context, tile, token, G::Epilogue::GATED ? b : 0, first_column + offset, eight);
            }
        }
    }
}
