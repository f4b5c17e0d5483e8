// An epilogue's derivative needs the sums as they were before it: after a prologue's row factor, but with no bias.
// They are kept in BF16, as a row for each token with a column for each row of the weights.
#pragma once
#include "gemm/accumulator.cuh"

// `half` is 1 for a gated tile's up columns.
template <class G, int COUNT>
DEVICE void keep_vector(Context<G> context, const Tile<G>& tile, int token, int half, int column,
                        const Vector<BF16, COUNT>& sums) {
    const int before = G::Epilogue::GATED ? half * G::width(0) : G::rows_before(tile.product);
    BF16* row = advance((BF16*)context.args.training.kept_sums, token, G::rows_before(G::WEIGHTS)) + before;
    if (token < tile.token_end) store_vector<G::products_are_aligned()>(row, {column}, tile.product_width(), sums);
}

template <class G, int COUNT> DEVICE Vector<BF16, COUNT> round_sums(const float* sums, float factor) {
    float scaled[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) scaled[i] = G::HAS_ROW_FACTOR ? sums[i] * factor : sums[i];
    return round_vector<BF16, COUNT>(scaled);
}

// From shared memory, where each lane has four neighbours.
template <class G>
DEVICE void keep_staged_sums(Context<G> context, const Tile<G>& tile, int token, int column, float factor,
                             const float* x, const float* up) {
    if constexpr (G::Epilogue::INTERLEAVED) {
        constexpr int WIDTH = G::height(0);
        const float pairs[8] = {x[0], up[0], x[1], up[1], x[2], up[2], x[3], up[3]};
        BF16* row = advance((BF16*)context.args.training.kept_sums, token, WIDTH);
        if (token < tile.token_end)
            store_vector<is_aligned(WIDTH)>(row, {2 * column}, WIDTH, round_sums<G, 8>(pairs, factor));
        return;
    }
    keep_vector(context, tile, token, 0, column, round_sums<G, 4>(x, factor));
    if (G::Epilogue::GATED) keep_vector(context, tile, token, 1, column, round_sums<G, 4>(up, factor));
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

// A warp's 16 rows of one fragment, from `token` and `column` on. There a lane has two columns of every eight. It
// trades them for eight of every 32, so that its stores fill whole sectors.
template <class G, int ELEMENTS>
DEVICE void keep_sums(Context<G> context, const Tile<G>& tile, const float (&fragment)[ELEMENTS], int token, int column,
                      const float (&factor)[2]) {
    constexpr int COLUMNS = G::FRAGMENT_COLUMNS;
    const int lane = fresh_lane_index();
    UNROLL for (int offset = 0; offset < G::MMA_N; offset += 32) {
        UNROLL for (int half = 0; half < 2; ++half) {
            Vector<BF16, 8> eight = {};
            UNROLL for (int group = 0; group < smaller(4, (G::MMA_N - offset) / 8); ++group) {
                const float* pair = fragment + offset / 2 + 4 * group + 2 * half;
                eight.word[group] = round_sums<G, 2>(pair, factor[half]).word[0];
            }
            transpose_among_four(eight.word);
            const bool is_in_tile = offset + 32 <= G::MMA_N || offset + lane % 4 * 8 < G::MMA_N;
            const int row = is_in_tile ? token + lane / 4 + 8 * half : tile.token_end;
            keep_vector(context, tile, row, offset / COLUMNS, column + lane % 4 * 8 + offset % COLUMNS, eight);
        }
    }
}
