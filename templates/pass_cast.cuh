// Who casts the units of a shared pass: the cast warps all the time, and the math warps when they would only wait.
#pragma once
#include "shared_pass.cuh"

// The first units' input, spread over all warps of the grid.
DEVICE void prefetch_tokens(const Arguments& args, int warp) {
    constexpr int LINE = 128 / sizeof(Tokens::Float);
    const int ticket = warp * cta_count() + cta_index();
    if (ticket < args.token_pass.prefetch) {
        const Place strip = Pass<Tokens>(args).locate(ticket);
        const Tokens::Float* row = source_row<Tokens>(args.tokens, strip.row + lane_index() / 2);
        UNROLL for (int offset = 0; offset < BLOCK; offset += 2 * LINE) {
            const int column = strip.block * BLOCK + offset + lane_index() % 2 * LINE;
            if (column < Tokens::WIDTH) prefetch_line(row + column);
        }
    }
}

DEVICE Place of_lane(Place mine, int lane) { return {__shfl_sync(ALL_LANES, mine.row, lane), __shfl_sync(ALL_LANES, mine.block, lane)}; }

// Each of the first `count` lanes names a unit.
DEVICE void cast_token_units(const Arguments& args, Place mine, int count) {
    Strip held = {mine, args.tokens.rows, 0};
    if constexpr (GROUPED) {
        // Padding is published like the rest, but only real units are handed to the first lanes and cast.
        int real = 0;
        NO_UNROLL for (int i = 0; i < count; ++i) {
            const Place unit = of_lane(mine, i);
            const Rows rows = expert_table().rows_from<CLUSTER_TOKENS>(args, unit.row);
            if (rows.first < rows.end && lane_index() == real++) held = {{rows.first, unit.block}, rows.end, rows.expert};
        }
        if (!(count = real)) return;
    }
    auto strip_at = [&](int i) {
        return GROUPED ? Strip{of_lane(held, i), __shfl_sync(ALL_LANES, held.end, i), __shfl_sync(ALL_LANES, held.expert, i)} : Strip{of_lane(held, i), held.end, 0};
    };
    if constexpr (Tokens::TRANSPOSED) {
        NO_UNROLL for (int i = 0; i < count; ++i) cast_slice<Tokens::Float, Tokens::ROWS>(args.tokens, args.k, strip_at(i), args.sums_columns);
    } else if constexpr (WHOLE_ROWS) {
        NO_UNROLL for (int i = 0; i < count; ++i) cast_whole_row<Tokens>(args.tokens, args.operands, {strip_at(i).row, strip_at(i).expert});
    } else {
        cast_strips<Tokens>(args.tokens, args.operands, count, strip_at);
    }
}

DEVICE void cast_weight_rows(const Arguments& args, Place mine, int count) {
    NO_UNROLL for (int i = 0; i < count; ++i) {
        const WeightBlock unit = weight_block(args, of_lane(mine, i));
        if (unit.place.row < WEIGHT_ROWS) cast_whole_row<Weights>(unit.weight, nullptr, {unit.place.row, 0});
    }
}

// A block has eight strips and two slices. Whoever casts every fourth strip also casts a slice, while the block is in
// L2. Nothing in this launch waits for those, so they come after the strips are published.
DEVICE void keep_columns(const Arguments& args, Place mine, int count) {
    NO_UNROLL for (u32 lanes = __ballot_sync(ALL_LANES, lane_index() < count && mine.row % SLICE_COLUMNS == 0); lanes; lanes &= lanes - 1) {
        const Place strip = of_lane(mine, __ffs(lanes) - 1), slice = {strip.block * BLOCK + int((u32)strip.row % BLOCK), int((u32)strip.row / BLOCK)};
        cast_slice<Tokens::Float, Tokens::WIDTH>(args.token_columns, args.tokens.rows, slice, args.sums_columns);
    }
}

// One warp casts and publishes up to 32 units of rows. It calls `draw` when it is nearly free for more.
template <class Operand, class Draw> DEVICE void cast_units(const Arguments& args, int first, int count, Draw draw) {
    const Pass<Operand> pass(args);
    const Place mine = pass.locate(first + min(lane_index(), count - 1));
    if constexpr (SAME<Operand, Tokens>) cast_token_units(args, mine, count);
    else cast_weight_rows(args, mine, count);
    __syncwarp();  // every lane's stores, before another lane publishes them
    const bool keeps = SAME<Operand, Tokens> && keeps_columns(args);
    if (!keeps) draw();  // before publishing, so that the two trips to L2 overlap
    if (lane_index() < count) pass.publish(mine);
    if (keeps) keep_columns(args, mine, count), draw();
}

template <class Operand> DEVICE void cast_remaining_rows(const Arguments& args) {
    const Pass<Operand> pass(args);
    // The first draw is one unit, since every tile is waiting for it. Later ones are larger, to share a fence.
    int drawn = 1, ticket = lane_index() == 0 ? pass.draw(drawn) : 0;
    while (true) {
        const int first = __shfl_sync(ALL_LANES, ticket, 0), count = min(drawn, pass.units() - first);
        if (count <= 0) return;
        const bool again = first + count < pass.units();
        drawn = pass.plan.batch;
        cast_units<Operand>(args, first, count, [&] { if (again && lane_index() == 0) ticket = pass.draw(drawn); });
        if (!again) return;
    }
}

// The cast warps' job. They leave weight blocks alone: one warp takes so long over a block that every tile would wait.
DEVICE void run_shared_pass(const Arguments& args) {
    if constexpr (Tokens::SOURCE == Source::SHARED_PASS) cast_remaining_rows<Tokens>(args);
    if constexpr (Weights::SOURCE == Source::SHARED_PASS && WHOLE_ROWS) cast_remaining_rows<Weights>(args);
}

// ---- Help from the math warps, which would otherwise only wait

DEVICE void help_with_tokens(const Arguments& args, Shared& shared, int warp, bool first_tile) {
    const Pass<Tokens> pass(args);
    const int units = first_tile ? pass.plan.first_help : pass.plan.later_help;
    int& ticket = shared.tickets[2];
    if (!units) return;
    // One draw serves all eight warps: atomics on one address queue up. Drawing on after the end could overflow.
    if (threadIdx.x == 0 && ticket < pass.units()) ticket = pass.draw(units);
    sync_warps(MATH_BARRIER, MATH_WARPS);
    const int drawn = ticket;
    sync_warps(MATH_BARRIER, MATH_WARPS);  // all have read it before the next draw
    const int end = min(drawn + units * (warp + 1) / MATH_WARPS, pass.units());
    NO_UNROLL for (int first = drawn + units * warp / MATH_WARPS; first < end; first += 32) cast_units<Tokens>(args, first, min(32, end - first), [] {});
}

// A warpgroup holds a whole block in registers, and so reads it only once.
DEVICE void cast_remaining_blocks(const Arguments& args, Shared& shared, int warp) {
    const Pass<Weights> pass(args);
    const int group = warp / 4;
    const Team<4> team = {FIRST_WARPGROUP_BARRIER + group, warp % 4};
    const bool draws = threadIdx.x % 128 == 0, publishes = threadIdx.x % 128 == 32;
    if (draws) shared.tickets[group] = pass.draw(1);
    sync_warps(team.barrier, 4);
    NO_UNROLL for (int ticket; (ticket = shared.tickets[group]) < pass.units();) {
        const int next = draws ? pass.draw(1) : 0;
        const Place unit = pass.locate(ticket);
        const WeightBlock block = weight_block(args, unit);
        cast_block_as_team<Weights>(block.weight, block.place, team, shared.board + 4 * group);
        if (draws) shared.tickets[group] = next;
        sync_warps(team.barrier, 4);  // the team's stores, before one thread publishes them
        if (publishes) pass.publish(unit);
    }
}

// The first tiles need most of the weight between them, so all of it is cast before they start.
DEVICE void help_shared_pass(const Arguments& args, Shared& shared, int warp, bool first_tile) {
    if constexpr (Tokens::SOURCE == Source::SHARED_PASS) help_with_tokens(args, shared, warp, first_tile);
    if constexpr (Weights::SOURCE == Source::SHARED_PASS) {
        if (!first_tile) return;
        if constexpr (WHOLE_ROWS) cast_remaining_rows<Weights>(args);
        else cast_remaining_blocks(args, shared, warp);
    }
}
