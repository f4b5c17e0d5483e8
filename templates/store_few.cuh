// The end of a swapped tile, whose K may be split over a cluster.
//
// Tokens go in pairs, as the accumulators hold them, and the pairs are dealt out to the cluster's CTAs. Every CTA
// sends its sums to each pair's owner, who adds them in rank order, so the bits are the same on every run.
// The trip through shared memory also turns the tile around: a warp ends up with 128 columns of two tokens.
#pragma once
#include "output.cuh"

struct TileStore {
    static constexpr int MAX_SPLIT = 8;
    // One float4 holds two tokens of weight rows r and r + 8. A slot holds one CTA's sums for one pair of tokens,
    // and then their row sums.
    static constexpr int ROW_SUMS_AT = Weights::TILE_ROWS / 2, SLOT_VECTORS = ROW_SUMS_AT + 2;
    static constexpr int SLOT_BYTES = 16 * ROW_SUMS_AT + (SUMS_ROWS ? 8 : 0);
    static constexpr int COLUMN_BLOCKS = ceil_div(TILE_COLUMNS, BLOCK);

    const Arguments& args;
    Shared& shared;
    const int warp;
    u32 parity = 0;

    // pair / split, without a division: exact for the 64 pairs that a tile can have.
    const int reciprocal = 1024 / args.split + 1;
    DEVICE int turn_of(int pair) const { return pair * reciprocal >> 10; }
    DEVICE int owner_of(int pair) const { return pair - turn_of(pair) * args.split; }
    DEVICE float4* slot(int turn, int sender) const { return (float4*)shared.output + (turn * args.split + sender) * SLOT_VECTORS; }

    DEVICE void send_sums(const Totals& totals, int pairs, int rank) const {
        UNROLL for (int group = 0; group < GROUPS; ++group) {
            const int pair = fragment_column(group) / 2;
            UNROLL for (int a = 0; a < PARTS_A; ++a)
                if (pair < pairs)
                    send(slot(turn_of(pair), rank) + a * 64 + warp * 8 + lane_index() / 4, owner_of(pair), totals.part[a][0] + 4 * group, shared.sums_landed);
        }
        const int pair = threadIdx.x / 2;
        if (SUMS_ROWS && pair < pairs)
            send((float*)(slot(turn_of(pair), rank) + ROW_SUMS_AT) + threadIdx.x % 2, owner_of(pair), totals.row_sum, shared.sums_landed);
    }

    DEVICE float4 add_up(int turn, int vector) const {
        float4 sum = slot(turn, 0)[vector];
        UNROLL for (int sender = 1; sender < MAX_SPLIT; ++sender)
            if (sender < args.split) {
                const float4 more = slot(turn, sender)[vector];
                sum.x += more.x, sum.y += more.y, sum.z += more.z, sum.w += more.w;
            }
        return sum;
    }

    // A lane's columns c, c + 1, c + 8 and c + 9, for each of two tokens.
    struct Columns { float of_token[2][4]; };

    DEVICE Columns add_up_columns(int turn, int first_row) const {
        const float4 even = add_up(turn, first_row / 2 + 2 * lane_index()), odd = add_up(turn, first_row / 2 + 2 * lane_index() + 1);
        return {{{even.x, odd.x, even.z, odd.z}, {even.y, odd.y, even.w, odd.w}}};
    }

    template <class T> DEVICE void store_row(int token, int column, const float (&v)[4]) const {
        if constexpr (SAME<T, E4M3>) {
            const Scale scale(largest_among<32>(magnitude(larger_magnitude(larger_magnitude(v[0], v[1]), larger_magnitude(v[2], v[3])))));
            if (lane_index() == 0) store_output_scale(args, token, column, scale);
            UNROLL for (int h = 0; h < 2; ++h)
                if (token < args.tokens.rows && column + 8 * h < Output::WIDTH)
                    *(u16*)(step_by(args.output.values, token, args.output.value_stride) + column + 8 * h) = scale.encode(v[2 * h], v[2 * h + 1]);
        } else {
            UNROLL for (int h = 0; h < 2; ++h) store_pair<T>(args, token, {column, 8 * h}, v + 2 * h);
        }
    }

    DEVICE void finish_block(const Tile& tile, int turn, int rank, int first_column) const {
        Columns x = add_up_columns(turn, first_column);
        const Columns up = Epilogue::GATED ? add_up_columns(turn, TILE_COLUMNS + first_column) : x;
        const float4 row_sums = SUMS_ROWS ? add_up(turn, ROW_SUMS_AT) : float4{};
        const int token = tile.token + 2 * (turn * args.split + rank);
        const int column = tile.column + first_column + lane_index() / 4 * 16 + lane_index() % 4 * 2;
        UNROLL for (int t = 0; t < 2; ++t) {
            const float factor = row_factor(args, token + t, t ? row_sums.y : row_sums.x);
            UNROLL for (int h = 0; h < 2; ++h) finish_pair(args, token + t, {column, 8 * h}, factor, x.of_token[t] + 2 * h, up.of_token[t] + 2 * h);
        }
        UNROLL for (int t = 0; t < 2; ++t) store_row<Output::Type>(token + t, column, x.of_token[t]);
    }

    DEVICE void run(const Schedule& schedule, const Tile& tile, Totals& totals) {
        const int rank = schedule.rank(), pairs = ceil_div(min(Tokens::TILE_ROWS, args.tokens.rows - tile.token), 2);
        const int turns = turn_of(pairs - rank + args.split - 1);

        shared.sums_read.wait_for_cluster(parity ^ 1);
        if (threadIdx.x == 0) shared.sums_landed.arrive_and_expect(turns * args.split * SLOT_BYTES);
        send_sums(totals, pairs, rank);
        shared.sums_landed.wait_for_cluster(parity);
        parity ^= 1;

        NO_UNROLL for (int item = warp; item < turns * COLUMN_BLOCKS; item += MATH_WARPS)
            finish_block(tile, item / COLUMN_BLOCKS, rank, item % COLUMN_BLOCKS * BLOCK);

        // After the last tile nobody listens, and the other CTAs may be gone.
        if (schedule.is_last()) return;
        fence_async_shared();  // these reads, before the next tile's sums overwrite them
        __syncwarp();
        if (lane_index() < args.split) shared.sums_read.arrive_in_cta(lane_index());
    }

    DEVICE void drain() const {}
};
