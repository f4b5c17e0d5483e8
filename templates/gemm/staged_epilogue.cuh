// The end of a tile whose sums leave through shared memory. That adds up a split K, and turns a swapped tile the right
// way round. A warp then finishes one *item* at a time: 128 columns of one token.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/split_k.cuh"

template <class G, class Consumers> struct StagedEpilogue {
    using Reduction = SplitKReduction<G, Consumers>;
    static constexpr int ITEMS_PER_TOKEN = G::TILE_COLUMNS / BLOCK, WARPS = Consumers::WARPS;

    const Context<G> context;
    const Consumers consumers;
    Reduction reduction = {context, consumers};

    DEVICE void run(const Tile<G>& tile, const Accumulator<G, Consumers>& sums, bool is_first_tile) {
        static_assert(G::TILE_COLUMNS % BLOCK == 0);
        reduction.run(sums, tile.tokens(), is_first_tile);
        finish_items(tile);
    }

    DEVICE void drain() const { reduction.drain(); }

    // A warp works on several items at once, to overlap their latencies.
    DEVICE void finish_items(const Tile<G>& tile) const {
        constexpr int BATCH = smaller(4, G::TILE_M * ITEMS_PER_TOKEN / WARPS);
        constexpr int UP_OFFSET = G::Epilogue::GATED ? G::TILE_COLUMNS : 0;
        const int tokens = tile.tokens();
        const int column_in_tile = consumers.warp % ITEMS_PER_TOKEN * BLOCK + 4 * lane_index();
        const int column = tile.column + column_in_tile;
        auto token_of = [&](u32 item) { return (int)reduction.own_token(item / ITEMS_PER_TOKEN); };

        NO_UNROLL for (int first = consumers.warp; token_of(first) < tokens; first += BATCH * WARPS) {
            float4 x[BATCH];
            int token[BATCH];
            UNROLL for (int i = 0; i < BATCH; ++i) {
                // An item past the end repeats the batch's first, and is not stored.
                const int token_in_tile = token_of(first + i * WARPS);
                const bool is_real = token_in_tile < tokens;
                const float* row = reduction.row_of(is_real ? token_in_tile : token_of(first));
                token[i] = is_real ? tile.token + token_in_tile : tile.token_end;

                const float& row_sum = row[Reduction::ROW_SUM_AT];
                if (G::MAKES_BIAS_GRADIENT && column_in_tile == 0) store_bias_gradient(context, tile, token[i], row_sum);
                x[i] = *(const float4*)(row + column_in_tile);
                const float4 up = *(const float4*)(row + UP_OFFSET + column_in_tile);
                const float factor = G::HAS_ROW_FACTOR ? row_factor(context, tile.row(token[i]), row_sum) : 1;
                apply_epilogue<4>(context, tile, token[i], {column}, factor, &x[i].x, &up.x);
            }
            UNROLL for (int i = 0; i < BATCH; ++i) store(tile, token[i], column, {x[i].x, x[i].y, x[i].z, x[i].w});
        }
    }

    DEVICE void store(const Tile<G>& tile, int token, int column, const float (&v)[4]) const {
        if constexpr (SAME<typename G::Out, E4M3>) {
            const float amax = larger_magnitude(larger_magnitude(v[0], v[1]), larger_magnitude(v[2], v[3]));
            const Scale scale = Scale::of<typename G::Tokens>(largest_among<32>(magnitude(amax)));
            if (lane_index() == 0) store_output_scale(context, tile, token, column, scale);
            const Matrix& product = context.args.products[0].matrix;
            if (token < tile.token_end && column < G::width(0))
                *(u32*)(advance(product.values, token, product.value_stride) + column) = encode_four(v, 0, scale.inverse);
        } else {
            store_output<4>(context, tile, token, {column}, v);
        }
    }
};
