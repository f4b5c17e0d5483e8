// The end of a swapped tile, whose K may be split over a cluster.
//
// Every CTA lays its sums in its own shared memory, token by token, which turns the tile the right way round. The
// tokens are then dealt out to the cluster's warps. A warp adds 128 columns of a token from all CTAs in rank order,
// so the bits are the same on every run, and finishes them.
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
    u32 parity = 0;

    DEVICE float* sums(int token) const { return (float*)shared.output + token * ROW_FLOATS; }

    DEVICE void lay_out(const Totals& totals) const {
        UNROLL for (int a = 0; a < PARTS_A; ++a)
            UNROLL for (int i = 0; i < 4 * GROUPS; ++i)
                sums(fragment_column(i / 4) + i % 2)[a * PART_ROWS + fragment_row(warp, i / 2 % 2)] = totals.part[a][0][i];
        if (SUMS_ROWS && threadIdx.x < Tokens::TILE_ROWS) sums(threadIdx.x)[ROW_SUM_AT] = totals.row_sum;
    }

    template <bool SPLIT> DEVICE float4 add_up(const float* at) const {
        if constexpr (!SPLIT) return *(const float4*)at;
        float4 sum = load_from_cta(at, 0);
        NO_UNROLL for (int first = 1; first < args.split; first += 4) {
            // Loaded together, since each is a trip to another SM. Adding -0 changes no bit.
            float4 more[4];
            UNROLL for (int i = 0; i < 4; ++i) more[i] = first + i < args.split ? load_from_cta(at, first + i) : float4{-0.f, -0.f, -0.f, -0.f};
            UNROLL for (int i = 0; i < 4; ++i) sum.x += more[i].x, sum.y += more[i].y, sum.z += more[i].z, sum.w += more[i].w;
        }
        return sum;
    }

    template <class T> DEVICE void store_row(int token, int column, const float (&v)[4]) const {
        if constexpr (SAME<T, E4M3>) {
            const Scale scale(largest_among<32>(magnitude(larger_magnitude(larger_magnitude(v[0], v[1]), larger_magnitude(v[2], v[3])))));
            if (lane_index() == 0) store_output_scale(args, token, column, scale);
            if (token < args.tokens.rows && column < Output::WIDTH)
                *(u32*)(step_by(args.output.values, token, args.output.value_stride) + column) = scale.encode(v[0], v[1]) | scale.encode(v[2], v[3]) << 16;
        } else {
            store_run<T, 4>(args, token, {column}, v);
        }
    }

    // An item is 128 columns of one token. A warp works on BATCH at once, to overlap their latencies.
    template <bool SPLIT, int BATCH> DEVICE void finish_items(const Tile& tile, int rank) const {
        const int items = min(Tokens::TILE_ROWS, args.tokens.rows - tile.token) * COLUMN_BLOCKS, warps = MATH_WARPS * args.split;
        NO_UNROLL for (int first = warp * args.split + rank; first < items; first += BATCH * warps) {
            float4 x[BATCH];
            int token[BATCH], column[BATCH];
            UNROLL for (int i = 0; i < BATCH; ++i) {
                const u32 item = min(first + i * warps, items - 1);
                const int offset = item % COLUMN_BLOCKS * BLOCK + 4 * lane_index();
                const float* row = sums(item / COLUMN_BLOCKS);
                token[i] = first + i * warps < items ? tile.token + item / COLUMN_BLOCKS : args.tokens.rows;
                column[i] = tile.column + offset;
                x[i] = add_up<SPLIT>(row + offset);
                const float4 up = Epilogue::GATED ? add_up<SPLIT>(row + TILE_COLUMNS + offset) : x[i];
                const float factor = SUMS_ROWS ? row_factor(args, token[i], add_up<SPLIT>(row + ROW_SUM_AT).x) : 1;
                finish_run<4>(args, token[i], {column[i]}, factor, &x[i].x, &up.x);
            }
            UNROLL for (int i = 0; i < BATCH; ++i) store_row<Output::Type>(token[i], column[i], {x[i].x, x[i].y, x[i].z, x[i].w});
        }
    }

    DEVICE void run(const Schedule& schedule, const Tile& tile, Totals& totals) {
        shared.sums_read.acquire_from_cluster(parity ^ 1);
        lay_out(totals);
        shared.sums_written.release_to_cluster(args.split);
        shared.sums_written.acquire_from_cluster(parity);
        parity ^= 1;
        if (args.split > 1) finish_items<true, 1>(tile, schedule.rank());
        else finish_items<false, smaller(4, Tokens::TILE_ROWS * COLUMN_BLOCKS / MATH_WARPS)>(tile, 0);
        shared.sums_read.release_to_cluster(args.split);
    }

    // A CTA must outlive the others' reads of its sums.
    DEVICE void drain() const { shared.sums_read.wait(parity ^ 1); }
};
