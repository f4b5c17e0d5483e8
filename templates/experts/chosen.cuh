// The experts that a few tokens chose, in the order in which they are first named. Each has a *slot*: one row of
// tiles, and a row of the products for every token. It stands in for `ExpertTable`, and is much quicker to build.
#pragma once
#include "experts/table.cuh"

template <int EXPERTS> struct ChosenExperts {
    short slot_of[EXPERTS], expert_in[EXPERTS];
    int count;
    Raster tiles;  // only their count: they run slot by slot

    // By one warp, as is the next.
    DEVICE void clear() {
        UNROLL for (int first = 0; first < EXPERTS; first += 32)
            if (first + lane_index() < EXPERTS) slot_of[first + lane_index()] = -1;
        __syncwarp();
    }

    DEVICE void list(const Integers& ids, int choices, u32 columns) {
        const u32 earlier_lanes = (1u << lane_index()) - 1;
        u32 listed = 0;
        NO_UNROLL for (int first = 0; first < choices; first += 32) {
            // Lanes past the end repeat the last choice.
            const u32 id = ids.clamped(min(first + lane_index(), choices - 1), -1, EXPERTS);
            const bool is_new = !(__match_any_sync(ALL_LANES, id) & earlier_lanes) && id < EXPERTS && slot_of[id] < 0;
            const u32 new_lanes = __ballot_sync(ALL_LANES, is_new);
            if (is_new) {
                const int slot = listed + __popc(new_lanes & earlier_lanes);
                slot_of[id] = slot;
                expert_in[slot] = id;
            }
            listed += __popc(new_lanes);
            __syncwarp();
        }
        if (lane_index() == 0) {
            count = listed;
            tiles.count = listed * columns;
        }
    }

    // The whole warp asks at once.
    DEVICE Rows rows_of(int slot, int tokens) const {
        return {slot * tokens, (slot + 1) * tokens, (int)uniform(expert_in[slot])};
    }
};
