// The end of a tile whose sums leave through shared memory. That adds up a split K, and turns a swapped tile the right
// way round. A warp then finishes one *item* at a time: 128 columns of a pair of tokens.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/kept_sums.cuh"
#include "gemm/split_k.cuh"

// A lane's share of a row block that a whole warp has cast, four columns each.
struct WarpBlock {
    u32 values;
    float scale, sum;

    template <class Tokens, class Values> DEVICE static WarpBlock of(const Values& v, float sum = 0) {
        const float amax = larger_magnitude(larger_magnitude(v[0], v[1]), larger_magnitude(v[2], v[3]));
        const Scale scale = Scale::of<Tokens>(largest_among<32>(magnitude(amax)));
        return {encode_four(v, 0, scale.inverse), scale.value, sum};
    }

    DEVICE void store(const Matrix& to, int token, int column, bool is_real) const {
        store_if(is_real, advance(to.values, token, to.value_stride) + column, values);
        float* scales = advance(to.scales, column / BLOCK, to.scale_block_stride);
        store_if(is_real && lane_index() == 0, scales + token, scale);
    }
};

// Outside a chain, outputs go nowhere but to their product. `HandOver` is the other case.
struct NoNextStep {
    DEVICE void warm(Column, float*) const {}
    template <class Values> DEVICE WarpBlock cast(Row, int, const Values&) const { return {}; }
    DEVICE void store(const WarpBlock&, int, int) const {}
    template <class Consumers> DEVICE void publish(Consumers) const {}
};

template <class G, class Consumers, class Next = NoNextStep> struct StagedEpilogue {
    using Reduction = SplitKReduction<G, Consumers>;
    using Finished = typename Reduction::Finished;
    static constexpr int ITEMS_PER_PAIR = G::TILE_COLUMNS / BLOCK, WARPS = Consumers::WARPS;
    // A warp works on several items at once, to overlap their latencies. A chain has the registers to do so sooner.
    static constexpr int BATCH = G::TILE_M / 2 * ITEMS_PER_PAIR > (G::CHAINED ? 1 : 2) * WARPS ? 2 : 1;

    const Context<G> context;
    const Consumers consumers;
    const Next next = {};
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
            store(tile, tokens, column, outputs);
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

    // All casts come before any store, so that their latencies overlap.
    template <int COUNT>
    DEVICE void store(const Tile<G>& tile, const int (&tokens)[COUNT], int column, const float (&v)[COUNT][4]) const {
        using Out = typename G::Out;
        WarpBlock casts[COUNT];
        if constexpr (SAME<Out, E4M3>) {
            const Matrix& product = context.args.products[0].matrix;
            UNROLL for (int i = 0; i < COUNT; ++i)  // an FP8 output is the cast of the BF16 one
                casts[i] = WarpBlock::of<typename G::Tokens>(round_vector<BF16, 4>(v[i]));
            UNROLL for (int i = 0; i < COUNT; ++i)
                casts[i].store(product, tokens[i], column, tokens[i] < tile.token_end && column < G::width(0));
        } else {
            UNROLL for (int i = 0; i < COUNT; ++i)
                casts[i] = next.cast(tile.row(tokens[i]), column, round_vector<Out, 4>(v[i]));
            UNROLL for (int i = 0; i < COUNT; ++i) next.store(casts[i], tokens[i], column);
            UNROLL for (int i = 0; i < COUNT; ++i) store_output<4>(context, tile, tokens[i], {column}, v[i]);
        }
    }
};
