// Grouped GEMMs. Each expert has its own weight and a run of token rows, whose length only the device knows.
//
// Tiles and cast units are numbered as if every run were padded to whole tiles, which makes the scheduler and the
// shared pass those of a dense GEMM. The padding exists only in that numbering: this table leads back to real rows.
#pragma once
#include "arguments.cuh"

// Rows of one expert. A dense GEMM has one expert with all the rows.
struct Rows { int first, end, expert; };

// For each expert, a count over it and all before it. Entries past the last expert repeat the total.
template <int PER_LANE> struct RunningTotal {
    int ends[32 * PER_LANE];

    DEVICE int total() const { return ends[32 * PER_LANE - 1]; }
    DEVICE int before(int expert) const { return expert ? ends[expert - 1] : 0; }

    // The expert that item `index` belongs to. The whole warp asks at once.
    DEVICE int owner(int index) const {
        int earlier = 0;
        UNROLL for (int i = 0; i < PER_LANE; ++i)
            if (ends[32 * i + lane_index()] <= index) ++earlier;
        return __reduce_add_sync(ALL_LANES, earlier);
    }
};

template <int EXPERTS, bool MASKED> struct ExpertTable {
    // With only one expert for a lane, ptxas takes wgmma's descriptors out of the uniform registers.
    static constexpr int PER_LANE = 2 * ceil_div(EXPERTS, 64);

    RunningTotal<PER_LANE> rows, tile_rows, live_experts;  // a live expert has at least one row
    Raster tiles, token_units, weight_units;               // the host's, cut to what there is

    // By one warp. `limit` is the most that a bound may be. Whatever the bounds hold, the runs end up in order and
    // inside the matrix.
    template <int TILE_ROWS> DEVICE void count(const Integers& bounds, int limit) {
        const int first = lane_index() * PER_LANE;
        int bound[PER_LANE];
        UNROLL for (int i = 0; i < PER_LANE; ++i)
            bound[i] = first + i < EXPERTS ? bounds.clamped(first + i, 0, limit) : 0;
        int highest = 0;
        UNROLL for (int i = 0; i < PER_LANE; ++i) highest = max(highest, bound[i]);

        int end = MASKED ? 0 : scan_earlier_lanes(highest, [](int a, int b) { return max(a, b); });
        int length[PER_LANE], tile_total = 0, live_total = 0;
        UNROLL for (int i = 0; i < PER_LANE; ++i) {
            const int begin = MASKED ? min(first + i, EXPERTS) * limit : end;
            end = MASKED ? begin + bound[i] : max(begin, bound[i]);
            rows.ends[first + i] = end;
            length[i] = end - begin;
            tile_total += ceil_div(length[i], TILE_ROWS);
            if (length[i] > 0) ++live_total;
        }

        tile_total = sum_earlier_lanes(tile_total);
        live_total = sum_earlier_lanes(live_total);
        UNROLL for (int i = 0; i < PER_LANE; ++i) {
            tile_total += ceil_div(length[i], TILE_ROWS);
            if (length[i] > 0) ++live_total;
            tile_rows.ends[first + i] = tile_total;
            live_experts.ends[first + i] = live_total;
        }
    }

    // The real rows from a padded row on. In the padding, `first` is at or past `end`.
    template <int TILE_ROWS> DEVICE Rows rows_from(u32 padded_row, int rows_per_expert) const {
        const int expert = tile_rows.owner(padded_row / TILE_ROWS);
        const int begin = MASKED ? expert * rows_per_expert : rows.before(expert);
        return {int(begin + padded_row - tile_rows.before(expert) * TILE_ROWS), rows.ends[expert], expert};
    }
};
