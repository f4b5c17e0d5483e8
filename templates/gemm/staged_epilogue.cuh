// The end of a tile whose sums leave through shared memory. That adds up a split K, and turns a swapped tile the right
// way round. A warp then finishes one *item* at a time: 128 columns of a pair of tokens.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/kept_sums.cuh"
#include "gemm/split_k.cuh"

template <class G, class Consumers> struct StagedEpilogue {
    using Reduction = SplitKReduction<G, Consumers>;
    using Finished = typename Reduction::Finished;
    static constexpr int ITEMS_PER_PAIR = G::TILE_COLUMNS / BLOCK, WARPS = Consumers::WARPS;
    // A warp works on several items at once, to overlap their latencies.
    static constexpr int BATCH = G::TILE_M / 2 * ITEMS_PER_PAIR > 2 * WARPS ? 2 : 1;

    const Context<G> context;
    const Consumers consumers;
    Reduction reduction = {context, consumers};

    DEVICE void run(const Tile<G>& tile, const Accumulator<G, Consumers>& sums, bool is_first_tile, bool is_last_tile) {
        static_assert(G::TILE_COLUMNS % BLOCK == 0);
        reduction.exchange(sums, tile.tokens(), is_first_tile);
        const bool is_sliced = G::MAY_SLICE_K && context.args.plan.slices.value > 1;
        if (is_sliced) {
            NO_UNROLL for (int item = consumers.warp; is_real(tile, item); item += WARPS)
                reduction.store_slice(item / ITEMS_PER_PAIR, column_in_tile());
            if (!reduction.arrives_last()) return;
        }
        finish_items(tile, is_sliced);
        reduction.release(is_last_tile);
    }

    DEVICE int pair_of(u32 item) const { return reduction.own_pair(item / ITEMS_PER_PAIR); }
    DEVICE bool is_real(const Tile<G>& tile, int item) const {
        return Reduction::token_of(pair_of(item), 0) < tile.tokens();
    }
    DEVICE int column_in_tile() const { return consumers.warp % ITEMS_PER_PAIR * BLOCK + 4 * lane_index(); }

    DEVICE void finish_items(const Tile<G>& tile, bool is_sliced) const {
        const int column = tile.column + column_in_tile();
        NO_UNROLL for (int first = consumers.warp; is_real(tile, first); first += BATCH * WARPS) {
            u32 pairs[BATCH];  // by their index among this CTA's
            int tokens[2 * BATCH];
            UNROLL for (int i = 0; i < BATCH; ++i) {
                // An item past the end repeats the batch's first, and is not stored.
                const u32 item = first + i * WARPS;
                pairs[i] = (is_real(tile, item) ? item : first) / ITEMS_PER_PAIR;
                UNROLL for (int second = 0; second < 2; ++second) {
                    const int token = Reduction::token_of(pair_of(item), second);
                    tokens[2 * i + second] = token < G::TILE_M ? tile.token + token : tile.token_end;
                }
            }
            Finished sums[BATCH];
            if (is_sliced) {
                UNROLL for (int i = 0; i < BATCH; ++i) sums[i] = reduction.add_slices(pairs[i], column_in_tile());
            } else {
                reduction.add_ranks(pairs, column_in_tile(), sums);
            }
            float outputs[2 * BATCH][4];
            UNROLL for (int i = 0; i < 2 * BATCH; ++i) finish(tile, tokens[i], column, sums[i / 2], i % 2, outputs[i]);
            UNROLL for (int i = 0; i < 2 * BATCH; ++i) store(tile, tokens[i], column, outputs[i]);
        }
    }

    DEVICE void finish(const Tile<G>& tile, int token, int column, const Finished& sums, bool second,
                       float (&x)[4]) const {
        auto of_token = [&](float2 both) { return second ? both.y : both.x; };
        float up[4];
        UNROLL for (int i = 0; i < 4; ++i) {
            x[i] = of_token(sums.column[0][i]);
            up[i] = of_token(sums.column[Reduction::HALVES - 1][i]);
        }
        const float row_sum = of_token(sums.row_sum);
        if (G::MAKES_BIAS_GRADIENT && column_in_tile() == 0) store_bias_gradient(context, tile, token, row_sum);
        const float factor = G::HAS_ROW_FACTOR ? row_factor(context, tile.row(token), row_sum) : 1;
        if constexpr (G::KEEPS_SUMS) keep_staged_sums(context, tile, token, column, factor, x, up);
        apply_epilogue<4>(context, tile, token, {column}, factor, x, up);
    }

    DEVICE void store(const Tile<G>& tile, int token, int column, const float (&v)[4]) const {
        if constexpr (SAME<typename G::Out, E4M3>) {
            const float amax = larger_magnitude(larger_magnitude(v[0], v[1]), larger_magnitude(v[2], v[3]));
            const Scale scale = Scale::of<typename G::Tokens>(largest_among<32>(magnitude(amax)));
            if (lane_index() == 0) store_output_scale(context, tile, token, column, scale);
            const Matrix& product = context.args.products[0].matrix;
            u8* to = advance(product.values, token, product.value_stride) + column;
            if (token < tile.token_end && column < G::width(0)) *(u32*)to = encode_four(v, 0, scale.inverse);
        } else {
            store_output<4>(context, tile, token, {column}, v);
        }
    }
};
