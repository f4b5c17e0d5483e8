// The end of a swapped tile, whose K may be split over a cluster.
//
// Every CTA lays its sums in its own shared memory, token by token, which turns the tile the right way round. The
// tokens are then dealt out to the CTAs. Each adds up its own in rank order, so the bits are the same on every run,
// and finishes them.
#pragma once
#include "output.cuh"

struct TileStore {
    // The four spare floats keep the transposing stores off each other's banks. The first holds the row sum.
    static constexpr int ROW_SUM_AT = Weights::TILE_ROWS, ROW_FLOATS = ROW_SUM_AT + 4;
    static constexpr int COLUMN_BLOCKS = TILE_COLUMNS / BLOCK;
    static_assert(OUTPUT_BYTES >= Tokens::TILE_ROWS * ROW_FLOATS * 4);

    const Arguments& args;
    Shared& shared;
    const int warp;
    const int split = args.split.value;
    u32 parity = 0;

    DEVICE float* sums(int token) const { return (float*)shared.output + token * ROW_FLOATS; }

    DEVICE void lay_out(const Totals& totals) const {
        UNROLL for (int a = 0; a < PARTS_A; ++a)
            UNROLL for (int i = 0; i < 4 * GROUPS; ++i)
                sums(fragment_column(i / 4) + i % 2)[a * PART_ROWS + fragment_row(warp, i / 2 % 2)] = totals.part[a][0][i];
        if (SUMS_ROWS && threadIdx.x < Tokens::TILE_ROWS) sums(threadIdx.x)[ROW_SUM_AT] = totals.row_sum;
    }

    // Leaves in this CTA the whole sums of the tokens it was dealt: `rank`, `rank + split` and so on.
    // Each load is a trip to another SM, so a thread makes up to eight at once.
    template <int MOST_CTAS> DEVICE void add_up(int tokens, int rank) const {
        constexpr int QUADS = Weights::TILE_ROWS / 4 + SUMS_ROWS, THREADS = MATH_WARPS * 32;
        constexpr int BATCH = smaller(8 / MOST_CTAS, ceil_div(Tokens::TILE_ROWS * QUADS, THREADS * (MOST_CTAS / 2 + 1)));
        auto token_of = [&](u32 index) { return rank + index / QUADS * split; };
        NO_UNROLL for (u32 first = threadIdx.x; token_of(first) < tokens; first += BATCH * THREADS) {
            float* at[BATCH];
            float4 part[BATCH][MOST_CTAS];
            UNROLL for (int i = 0; i < BATCH; ++i) {
                const u32 index = first + i * THREADS;
                at[i] = sums(token_of(index)) + index % QUADS * 4;
                UNROLL for (int cta = 0; cta < MOST_CTAS; ++cta) part[i][cta] = load_from_cta_if(cta < split && token_of(index) < tokens, at[i], cta);
            }
            UNROLL for (int i = 0; i < BATCH; ++i) {
                float4 sum = part[i][0];
                UNROLL for (int cta = 1; cta < MOST_CTAS; ++cta) sum = {sum.x + part[i][cta].x, sum.y + part[i][cta].y, sum.z + part[i][cta].z, sum.w + part[i][cta].w};
                if (token_of(first + i * THREADS) < tokens) *(float4*)at[i] = sum;
            }
        }
    }

    template <class T> DEVICE void store_row(const Tile& tile, int token, int column, const float (&v)[4]) const {
        if constexpr (SAME<T, E4M3>) {
            const Scale scale(largest_among<32>(magnitude(larger_magnitude(larger_magnitude(v[0], v[1]), larger_magnitude(v[2], v[3])))));
            if (lane_index() == 0) store_output_scale(args, tile, token, column, scale);
            if (token < tile.token_end && column < Output::WIDTH)
                *(u32*)(step_by(args.output.values, token, args.output.value_stride) + column) = scale.encode(v[0], v[1]) | scale.encode(v[2], v[3]) << 16;
        } else {
            store_output<T, 4>(args, tile, token, {column}, v);
        }
    }

    // An item is 128 columns of one token. A warp works on several at once, to overlap their latencies.
    DEVICE void finish_items(const Tile& tile, int tokens, int rank) const {
        constexpr int BATCH = smaller(4, Tokens::TILE_ROWS * COLUMN_BLOCKS / MATH_WARPS);
        auto token_of = [&](u32 item) { return int(rank + item / COLUMN_BLOCKS * split); };
        const int offset = warp % COLUMN_BLOCKS * BLOCK + 4 * lane_index(), column = tile.column + offset;
        NO_UNROLL for (int first = warp; token_of(first) < tokens; first += BATCH * MATH_WARPS) {
            float4 x[BATCH];
            int token[BATCH];
            UNROLL for (int i = 0; i < BATCH; ++i) {
                const int mine = token_of(first + i * MATH_WARPS);
                const float* row = sums(mine < tokens ? mine : token_of(first));
                token[i] = mine < tokens ? tile.token + mine : tile.token_end;
                if (MAKES_BIAS_GRADIENT && offset == 0) store_bias_gradient(args, tile, token[i], row[ROW_SUM_AT]);
                x[i] = *(const float4*)(row + offset);
                const float4 up = *(const float4*)(row + Epilogue::GATED * TILE_COLUMNS + offset);
                finish_run<4>(args, tile.row(token[i]), {column}, HAS_ROW_FACTOR ? row_factor(args, tile.row(token[i]), row[ROW_SUM_AT]) : 1, &x[i].x, &up.x);
            }
            UNROLL for (int i = 0; i < BATCH; ++i) store_row<Output::Type>(tile, token[i], column, {x[i].x, x[i].y, x[i].z, x[i].w});
        }
    }

    DEVICE void run(const Schedule& schedule, const Tile& tile, Totals& totals) {
        const int tokens = tile.tokens(), rank = cluster_rank();
        if (!schedule.is_first()) {
            sync_warps(MATH_BARRIER, MATH_WARPS);  // the last tile's sums have been read, here and by the other CTAs
            drain();
        }
        lay_out(totals);
        if (split > 1) {
            shared.sums_written.release_to_cluster(split);
            shared.sums_written.acquire_from_cluster(parity);
            parity ^= 1;
            if (split == 2) add_up<2>(tokens, rank);
            else if (split <= 4) add_up<4>(tokens, rank);
            else add_up<8>(tokens, rank);
            // The release covers only this CTA's memory, but each remote load has fed a store to it.
            shared.sums_read.release_to_cluster(split);
        }
        sync_warps(MATH_BARRIER, MATH_WARPS);
        finish_items(tile, tokens, rank);
    }

    // A CTA must outlive the others' reads of its sums.
    DEVICE void drain() const { shared.sums_read.acquire_from_cluster(parity ^ 1); }
};
