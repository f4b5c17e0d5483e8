// The shared pass: the grid casts a float operand once, into a workspace, while the GEMM consumes it.
//
// The work is cut into units (a strip, a whole row, a block of weights) and numbered in the order the tiles need it:
// band by band, and along K within a band. A warp draws a ticket, casts that unit, and bumps the counter of its
// band and block. The loader reads a block once that counter is full.
//
// No unit belongs to a CTA, and whoever holds a ticket finishes it without waiting for another CTA. So the pass
// ends even when other streams keep most of the grid off the card.
#pragma once
#include "pipeline.cuh"

constexpr bool HAS_SHARED_PASS = Tokens::SOURCE == Source::SHARED_PASS || Weights::SOURCE == Source::SHARED_PASS;

// The ticket counter has a 128-byte line to itself, so that polling does not slow the draws.
constexpr int PROGRESS_OFFSET = 32;

template <class Operand> struct Pass {
    const PassPlan& plan;
    const Bands& bands;
    const int across;  // units along K

    DEVICE explicit Pass(const Arguments& args)
        : plan(SAME<Operand, Tokens> ? args.token_pass : args.weight_pass),
          bands(!GROUPED ? plan.units : SAME<Operand, Tokens> ? expert_table().token_units : expert_table().weight_units),
          across(scales_in(k_blocks(args))) {}

    DEVICE int units() const { return bands.count; }
    DEVICE u32 band_height(int band) const { return band == bands.last ? bands.last_height.value : bands.height.value; }
    DEVICE int band_of(u32 row) const { return min(row / UNIT_ROWS<Operand> / bands.height, bands.last); }

    DEVICE Place locate(u32 ticket) const {
        const Bands::Cell cell = bands.locate(ticket, across);
        return {int(cell.row * UNIT_ROWS<Operand>), int(cell.column * SCALE_SPAN)};
    }

    DEVICE int per_band() const { return ((across - 1) >> plan.counter_shift) + 1; }
    DEVICE u32* counter(int band, int block) const { return plan.counters + PROGRESS_OFFSET + band * per_band() + int(scale_of(block) >> plan.counter_shift); }

    DEVICE u32 full_count(int band, int block) const {
        const int first = scale_of(block) >> plan.counter_shift << plan.counter_shift;
        return band_height(band) * min(1 << plan.counter_shift, across - first);
    }

    DEVICE int draw(int count) const { return atomicAdd(plan.counters, count); }

    // The release orders the unit's stores before the count: the caller's own, and those it has synchronized with.
    DEVICE void publish(Place unit) const { increment_release(counter(band_of(unit.row), unit.block)); }

    DEVICE void zero_counters() const {
        if (Operand::SOURCE != Source::SHARED_PASS) return;
        const u32* end = plan.counters + PROGRESS_OFFSET + (bands.last + 1) * per_band();
        for (u32* each = plan.counters + lane_index(); each < end; each += 32) *each = 0;
    }
};

// The pass over a stack of weights numbers only the experts that have rows, so the others are never read.
DEVICE int padded_weight_row(int expert, int row) { return GROUPED ? ExpertTable::before(expert_table().live_end, expert) * N_BLOCKS * BLOCK + row : row; }

struct WeightBlock { Matrix weight; Place place; };

DEVICE WeightBlock weight_block(const Arguments& args, Place unit) {
    if (!GROUPED) return {args.weights, unit};
    const int expert = ExpertTable::owner(expert_table().live_end, unit.row / (N_BLOCKS * BLOCK));
    return {weight_of<Weights>(args.weights, expert), {unit.row % (N_BLOCKS * BLOCK), unit.block}};
}

// ---- Casting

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

// A block has eight strips and eight slices. Whoever casts the i-th strip also casts the i-th slice, while the block
// is in L2. Nothing in this launch waits for those, so they come after the strips are published.
DEVICE void keep_columns(const Arguments& args, Place mine, int count) {
    NO_UNROLL for (int i = 0; i < count; ++i) {
        const Place strip = of_lane(mine, i);
        const Place transposed = {strip.block * BLOCK + int((u32)strip.row % BLOCK), int((u32)strip.row / BLOCK)};
        cast_slice<Tokens::Float, Tokens::WIDTH>(args.token_columns, args.tokens.rows, transposed, args.sums_columns);
    }
}

// One warp casts and publishes up to 32 units of rows. `meanwhile` runs just before it publishes them.
template <class Operand, class Meanwhile> DEVICE void cast_units(const Arguments& args, int first, int count, Meanwhile meanwhile) {
    const Pass<Operand> pass(args);
    const Place mine = pass.locate(first + min(lane_index(), count - 1));
    if constexpr (SAME<Operand, Tokens>) cast_token_units(args, mine, count);
    else cast_weight_rows(args, mine, count);
    __syncwarp();  // every lane's stores, before another lane publishes them
    meanwhile();
    if (lane_index() < count) pass.publish(mine);
    if (SAME<Operand, Tokens> && MAY_KEEP_COLUMNS && args.token_columns.values) keep_columns(args, mine, count);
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
        // Drawn before publishing, so that the two trips to L2 overlap.
        cast_units<Operand>(args, first, count, [&] { if (again && lane_index() == 0) ticket = pass.draw(drawn); });
        if (!again) return;
    }
}

DEVICE void cast_remaining_blocks(const Arguments& args) {
    const Pass<Weights> pass(args);
    while (true) {
        const int ticket = __shfl_sync(ALL_LANES, lane_index() == 0 ? pass.draw(1) : 0, 0);
        if (ticket >= pass.units()) return;
        const Place unit = pass.locate(ticket);
        const WeightBlock block = weight_block(args, unit);
        cast_block_alone<Weights>(block.weight, block.place);
        __syncwarp();  // every lane's stores, before lane 0 publishes them
        if (lane_index() == 0) pass.publish(unit);
    }
}

// The cast warps' job. Tokens come first, since the math warps are the faster at weights.
DEVICE void run_shared_pass(const Arguments& args) {
    if constexpr (Tokens::SOURCE == Source::SHARED_PASS) cast_remaining_rows<Tokens>(args);
    if constexpr (Weights::SOURCE == Source::SHARED_PASS && WHOLE_ROWS) cast_remaining_rows<Weights>(args);
    else if constexpr (Weights::SOURCE == Source::SHARED_PASS) cast_remaining_blocks(args);
}

// ---- Help from the math warps, which would otherwise only wait

template <class Operand> DEVICE void help_with_rows(const Arguments& args, Shared& shared, int warp, int units) {
    const Pass<Operand> pass(args);
    // One draw serves all eight warps: atomics on one address queue up.
    if (threadIdx.x == 0) shared.tickets[2] = pass.draw(units);
    sync_warps(MATH_BARRIER, MATH_WARPS);
    const int drawn = shared.tickets[2];
    sync_warps(MATH_BARRIER, MATH_WARPS);  // all have read it before the next draw
    const int end = min(drawn + units * (warp + 1) / MATH_WARPS, pass.units());
    NO_UNROLL for (int first = drawn + units * warp / MATH_WARPS; first < end; first += 32) cast_units<Operand>(args, first, min(32, end - first), [] {});
}

// A warpgroup holds a whole block in registers, and so reads it only once.
DEVICE void help_with_blocks(const Arguments& args, Shared& shared, int warp, int blocks) {
    const Pass<Weights> pass(args);
    const int group = warp / 4, rounds = ceil_div(blocks, 2);
    const Team<4> team = {FIRST_WARPGROUP_BARRIER + group, warp % 4};
    const bool draws = threadIdx.x % 128 == 0, publishes = threadIdx.x % 128 == 32;
    if (draws) shared.tickets[group] = pass.draw(1);
    sync_warps(team.barrier, 4);
    NO_UNROLL for (int round = 1; round <= rounds; ++round) {
        const int ticket = shared.tickets[group];
        if (ticket >= pass.units()) break;
        const int next = draws && round < rounds ? pass.draw(1) : 0;
        const Place unit = pass.locate(ticket);
        const WeightBlock block = weight_block(args, unit);
        cast_block_as_team<Weights>(block.weight, block.place, team, shared.board + 4 * group);
        if (draws) shared.tickets[group] = next;
        sync_warps(team.barrier, 4);  // the team's stores, before one thread publishes them
        if (publishes) pass.publish(unit);
    }
    sync_warps(team.barrier, 4);  // all have read the ticket before the next draw
}

template <class Operand> DEVICE void help_shared_pass(const Arguments& args, Shared& shared, int warp, bool first_tile) {
    if constexpr (Operand::SOURCE == Source::SHARED_PASS) {
        const PassPlan& plan = Pass<Operand>(args).plan;
        const int units = first_tile ? plan.first_help : plan.later_help;
        if (!units) return;
        if constexpr (Operand::SCALE_ROWS == 1) help_with_rows<Operand>(args, shared, warp, units);
        else help_with_blocks(args, shared, warp, units);
    }
}

// ---- Consuming

// How far along K the loader knows its band to be cast.
template <class Operand> struct Frontier {
    const Pass<Operand> pass;
    int band = -1, end = 0;

    DEVICE void enter(int row) {
        if (Operand::SOURCE == Source::SHARED_PASS && pass.band_of(row) != band) band = pass.band_of(row), end = 0;
    }

    // Waits for `block`, and returns how far the loader may go towards `wanted_end`.
    DEVICE int wait_for(int block, int wanted_end) {
        if (Operand::SOURCE != Source::SHARED_PASS) return wanted_end;
        if (block >= end) {
            u32 missing;
            do {
                // Each lane looks at one block, so one trip to L2 usually answers for the next 32.
                const int mine = min(block + lane_index(), pass.across * SCALE_SPAN - 1);
                missing = __ballot_sync(ALL_LANES, load_acquire(pass.counter(band, mine)) != pass.full_count(band, mine));
            } while (missing & 1);
            end = WHOLE_ROWS ? k_blocks_of(Operand::WIDTH) : block + (missing ? __ffs(missing) - 1 : 32);
            __syncwarp();          // each lane's acquire, before any lane's loads
            fence_async_global();  // the cast's ordinary stores, before TMA reads them
        }
        return min(end, wanted_end);
    }
};

// The last CTA to be done with the counters zeroes them, so the next launch needs no memset.
DEVICE void depart(const Arguments& args, int warp) {
    if (!HAS_SHARED_PASS) return;
    if (warp < MATH_WARPS) return arrive_warps(DEPARTURE_BARRIER, WARPS);
    sync_warps(DEPARTURE_BARRIER, WARPS);
    if (warp != LOADER_WARP) return;
    const u32 before = lane_index() == 0 ? increment_acquire_release(args.departures) : 0;
    if (__shfl_sync(ALL_LANES, before, 0) + 1 < cta_count()) return;
    __syncwarp();  // lane 0's acquire, before the other lanes' stores
    Pass<Tokens>(args).zero_counters();
    Pass<Weights>(args).zero_counters();
    if (lane_index() == 0) *args.departures = 0;
}
