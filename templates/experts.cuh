// Grouped GEMMs. Each expert has its own weight and a run of token rows, whose length only the device knows.
//
// Tiles and cast units are numbered as if every run were padded to whole tiles, which makes the schedule and the
// shared pass those of a dense GEMM. The padding exists only in that numbering: this table leads back to real rows.
#pragma once
#include "op_operands.cuh"

constexpr bool GROUPED = EXPERTS > 0;

// Rows of one expert. A dense GEMM has one expert with all the rows.
struct Rows { int first, end, expert; };

struct ExpertTable {
    // Experts for a lane. With only one, ptxas takes wgmma's descriptors out of the uniform registers.
    static constexpr int EACH = GROUPED ? 2 * ceil_div(EXPERTS, 64) : 1;

    // Running totals, of rows, of rows of tiles, and of experts that have any row.
    int row_end[32 * EACH], tile_end[32 * EACH], live_end[32 * EACH];
    Bands tiles, token_units, weight_units;  // the host's, cut to what there is

    // By one warp. Whatever the bounds hold, the runs end up in order and inside the matrix.
    template <int TILE_ROWS> DEVICE void count(const Arguments& args) {
        const int first = lane_index() * EACH, limit = MASKED ? args.rows_per_expert : args.tokens.rows;
        int rows[EACH], top = 0;
        UNROLL for (int i = 0; i < EACH; ++i) rows[i] = first + i < EXPERTS ? args.bounds.clamped(first + i, 0, limit) : 0;
        UNROLL for (int i = 0; i < EACH; ++i) top = max(top, rows[i]);

        int end = MASKED ? 0 : scan_earlier_lanes(top, [](int a, int b) { return max(a, b); }), tile_total = 0, live_total = 0;
        UNROLL for (int i = 0; i < EACH; ++i) {
            const int begin = MASKED ? min(first + i, EXPERTS) * limit : end;
            row_end[first + i] = end = MASKED ? begin + rows[i] : max(begin, rows[i]);
            rows[i] = end - begin, tile_total += ceil_div(rows[i], TILE_ROWS), live_total += rows[i] > 0;
        }
        tile_total = sum_earlier_lanes(tile_total), live_total = sum_earlier_lanes(live_total);
        UNROLL for (int i = 0; i < EACH; ++i)
            tile_end[first + i] = tile_total += ceil_div(rows[i], TILE_ROWS), live_end[first + i] = live_total += rows[i] > 0;
    }

    DEVICE static int total(const int* ends) { return ends[32 * EACH - 1]; }
    DEVICE static int before(const int* ends, int expert) { return expert ? ends[expert - 1] : 0; }

    // The expert that item `index` of a running total belongs to. The whole warp asks at once.
    DEVICE static int owner(const int* ends, int index) {
        int earlier = 0;
        UNROLL for (int i = 0; i < EACH; ++i) earlier += ends[32 * i + lane_index()] <= index;
        return __reduce_add_sync(ALL_LANES, earlier);
    }

    // The real rows from a padded row on. In the padding, `first` is at or past `end`.
    template <int TILE_ROWS> DEVICE Rows rows_from(const Arguments& args, u32 padded_row) const {
        const int expert = owner(tile_end, padded_row / TILE_ROWS);
        const int begin = MASKED ? expert * args.rows_per_expert : before(row_end, expert);
        return {int(begin + padded_row - before(tile_end, expert) * TILE_ROWS), row_end[expert], expert};
    }
};

// It lies at the end of shared memory, so a dense kernel gives it no room.
DEVICE ExpertTable& expert_table() {
    extern __shared__ __align__(1024) u8 shared_bytes[];
    return ((ExpertTable*)(shared_bytes + SHARED_BYTES))[-1];
}
