// Casting inside the pipeline, where few CTAs need each element and a trip through a workspace would cost more
// than casting it again.
#pragma once
#include "schedule.cuh"

// The cast warps' job when tokens are few. They take the strips of successive stages in turn.
DEVICE void cast_tokens_into_stages(const Arguments& args, Shared& shared, int cast_warp) {
    // A warp skips stages. Were it to skip a whole lap, the barrier's parity would mislead it.
    static_assert(Tokens::SOURCE != Source::IN_STAGE || STAGES * STRIPS_PER_STAGE >= CAST_WARPS);
    constexpr int STEPS = smaller(Tokens::TILE_ROWS, STRIP_ROWS) / STEP_ROWS;

    Ring ring;
    int strip = cast_warp;  // counted from the current stage's first
    for (Schedule schedule(args); schedule.has_tile(); schedule.advance()) {
        const Tile tile = schedule.tile();
        NO_UNROLL for (int block = tile.first_block; block < tile.end_block; ++block, strip -= STRIPS_PER_STAGE, ring.advance()) {
            NO_UNROLL for (; strip < STRIPS_PER_STAGE; strip += CAST_WARPS) {
                ring.wait_until_empty(shared);
                const Place place = {tile.token + strip * STRIP_ROWS, block};
                if (place.row < args.tokens.rows)
                    cast_strips<Tokens, STEPS>(args.tokens, args.operands, 1, [&](int) { return place; }, [&](const Encoded& encoded, int row, int) {
                        encoded.store_values(shared.tokens[ring.stage], row - tile.token);
                        if (lane_index() % 8 == 0) {
                            shared.scales[ring.stage].tokens[row - tile.token] = encoded.scale;
                            if (SUMS_ROWS) shared.scales[ring.stage].row_sums[row - tile.token] = encoded.row_sum;
                        }
                    });
                fence_async_shared();  // these stores, before wgmma reads them
                __syncwarp();
                if (lane_index() == 0) shared.full[ring.stage].arrive();
            }
        }
    }
}

// The math warps turn the float block in a full stage into FP8, in place, and return its scale.
// Each warp casts the sixteen rows that it will multiply.
DEVICE float cast_weights_in_stage(Shared& shared, Ring ring, int warp) {
    ring.wait_until_full(shared);
    u8* stage = shared.weights[ring.stage];
    const int first_row = warp * STRIP_ROWS + row_in_step();

    Slab<Weights, STRIP_ROWS / STEP_ROWS> slab;
    UNROLL for (int step = 0; step < STRIP_ROWS / STEP_ROWS; ++step)
        UNROLL for (int h = 0; h < 2; ++h)
            slab.cell[step].half[h] = *(Run<Weights::Float, 8>*)cell_column(0, h).in((Weights::Float*)stage + (first_row + step * STEP_ROWS) * BLOCK);

    // Past this barrier every warp has read its floats, so they may be overwritten.
    const Scale scale(Team<MATH_WARPS>{MATH_BARRIER, warp}.largest(slab.amax(), shared.scales[ring.stage].board));
    UNROLL for (int step = 0; step < STRIP_ROWS / STEP_ROWS; ++step)
        Encoded(slab.cell[step], scale).store_values(stage, first_row + step * STEP_ROWS);
    fence_async_shared();  // these accesses, before wgmma reads the stage and TMA refills it
    sync_warps(FIRST_WARPGROUP_BARRIER + warp / 4, 4);
    return scale.value;
}
