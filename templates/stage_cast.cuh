// Casting inside the pipeline, where few CTAs need each element and a trip through a workspace would cost more
// than casting it again.
#pragma once
#include "schedule.cuh"

// wgmma finds each group of eight rows by a stride, so a group's FP8 can overwrite the front of its own floats.
constexpr int GROUP_ROWS = 8, TOKEN_GROUP_BYTES = GROUP_ROWS * STAGED_ROW_BYTES<Tokens>;

DEVICE void cast_token_group(const Arguments& args, Shared& shared, const Tile& tile, int block, int stage, int group) {
    u8* floats = shared.tokens[stage] + group * TOKEN_GROUP_BYTES;
    Encoded encoded[GROUP_ROWS / STEP_CELLS];
    UNROLL for (int step = 0; step < GROUP_ROWS / STEP_CELLS; ++step) {
        const int row = step * STEP_CELLS + cell_in_step();
        RawCell<Tokens> cell;
        UNROLL for (int half = 0; half <= Tokens::Prologue::GATED; ++half) cell.part[half].load_staged(floats + half * TOKEN_TILE_BYTES, row);
        encoded[step] = cell.cast(args.operands, tile.row(tile.token + group * GROUP_ROWS + row), block);
    }
    __syncwarp();  // every lane's reads, before any lane overwrites them
    UNROLL for (int step = 0; step < GROUP_ROWS / STEP_CELLS; ++step) {
        const int row = step * STEP_CELLS + cell_in_step();
        encoded[step].store_values(floats, row);
        if (lane_index() % 8 == 0) {
            shared.token_scales[stage][group * GROUP_ROWS + row] = encoded[step].scale;
            if (SUMS_ROWS) shared.row_sums[stage][group * GROUP_ROWS + row] = encoded[step].row_sum;
        }
    }
    fence_async_shared();  // these accesses, before wgmma reads the stage and TMA refills it
}

// The cast warps' job when tokens are few. They take the groups of successive stages in turn. Each signals every
// stage, even one it had no part in: a warp that fell a lap behind would be misled by the barriers' parity.
DEVICE void cast_tokens_in_stages(const Arguments& args, Shared& shared, int cast_warp) {
    Ring ring;
    int group = cast_warp;  // counted from the current stage's first
    for (Schedule schedule(args); schedule.has_tile(); schedule.advance()) {
        const Tile tile = schedule.tile();
        const int groups = ceil_div(tile.tokens(), GROUP_ROWS);
        // Once the weights are streaming, a load that misses L1 queues behind them for microseconds.
        NO_UNROLL for (int column = tile.first_block * BLOCK + (cast_warp * 32 + lane_index()) * 8; column < tile.end_block * BLOCK; column += CAST_WARPS * 32 * 8)
            Tokens::Prologue::warm(args.operands, {column}, &shared.discarded);
        NO_UNROLL for (int block = tile.first_block; block < tile.end_block; ++block, group -= groups, ring.advance()) {
            shared.floats_landed[ring.stage].wait(ring.lap);
            NO_UNROLL for (; group < groups; group += CAST_WARPS) cast_token_group(args, shared, tile, block, ring.stage, group);
            __syncwarp();
            if (lane_index() == 0) shared.full[ring.stage].arrive();
        }
    }
    wait_for_copies();
    if (keeps_columns(args))
        cast_slices<Tokens::Float, Tokens::WIDTH>(args.token_columns, args.tokens.rows, cast_warp * cta_count() + cta_index(), CAST_WARPS * cta_count(), args.sums_columns);
}

// One warpgroup turns the float block in a full stage into FP8, in place.
DEVICE void cast_weight_block(Shared& shared, Ring ring, int warp) {
    const Team<4> team = {FIRST_WARPGROUP_BARRIER + warp / 4, warp % 4};
    u8* stage = shared.weights[ring.stage];
    // Two steps make a group. Half a warp stores at once, and the swizzle keeps rows four apart off each other's banks.
    auto group_of = [&](int step) { return (team.member * BLOCK / 4 + step / 2 * GROUP_ROWS) * BLOCK; };
    auto row_of = [&](int step) { return cell_in_step() % 2 * 4 + cell_in_step() / 2 + step % 2 * 2; };

    Slab<Weights, 4, false> slab;
    UNROLL for (int step = 0; step < slab.STEPS; ++step) slab.cell[step].load_staged(stage + group_of(step) * sizeof(Weights::Float), row_of(step));
    // Past this barrier every warp has read its floats, so they may be overwritten.
    const Scale scale(team.largest(slab.amax(), shared.board + warp / 4 * 4));
    UNROLL for (int step = 0; step < slab.STEPS; ++step) Encoded(slab.cell[step], scale).store_values(stage + group_of(step), row_of(step));
    if (threadIdx.x % 128 == 0) shared.weight_scales[ring.count % SCALE_RING][0] = scale.value;
    fence_async_shared();  // these accesses, before wgmma reads the stage and TMA refills it
    __syncwarp();
    if (lane_index() == 0) shared.weights_cast[ring.stage].arrive();
}

// The math warps call this before each block. The two warpgroups cast the stages in turn, one stage ahead, so that
// one multiplies while the other casts. A tile starts with a cast by both.
DEVICE void cast_weights_in_turn(Shared& shared, const Tile& tile, int block, Ring ring, int warp) {
    const bool takes_next = ring.count % 2 != warp / 4;
    if (takes_next ? block + 1 == tile.end_block : block != tile.first_block) return;
    if (takes_next) ring.advance();
    ring.wait_until_full(shared);
    cast_weight_block(shared, ring, warp);
}
