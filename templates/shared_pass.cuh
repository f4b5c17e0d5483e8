// The shared pass: the grid casts a float operand once, into a workspace, while the GEMM consumes it.
//
// The work is cut into units (a strip of tokens, a block of weights) and numbered in the order the tiles need it:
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
    static constexpr int UNIT_ROWS = Operand::SCALE_ROWS == 1 ? STRIP_ROWS : BLOCK;

    const PassPlan& plan;
    const Bands& bands;

    DEVICE int units() const { return bands.count; }
    DEVICE u32 band_height(int band) const { return band == bands.last ? bands.last_height.value : bands.height.value; }
    DEVICE int band_of(u32 row) const { return min(row / UNIT_ROWS / bands.height, bands.last); }

    DEVICE Place locate(u32 ticket) const {
        const Bands::Cell cell = bands.locate<K_BLOCKS>(ticket);
        return {int(cell.row * UNIT_ROWS), int(cell.column)};
    }

    DEVICE u32* counter(int band, int block) const {
        const int per_band = ((K_BLOCKS - 1) >> plan.counter_shift) + 1;
        return plan.counters + PROGRESS_OFFSET + band * per_band + (block >> plan.counter_shift);
    }

    DEVICE u32 full_count(int band, int block) const {
        const int first = block >> plan.counter_shift << plan.counter_shift;
        return band_height(band) * min(1 << plan.counter_shift, K_BLOCKS - first);
    }

    DEVICE int draw(int count) const { return atomicAdd(plan.counters, count); }

    // The release orders the unit's stores before the count: the caller's own, and those it has synchronized with.
    DEVICE void publish(Place unit) const { increment_release(counter(band_of(unit.row), unit.block)); }

    DEVICE void zero_counters() const {
        if (Operand::SOURCE != Source::SHARED_PASS) return;
        const u32* last = counter(bands.last, K_BLOCKS - 1);
        for (u32* each = plan.counters + lane_index(); each <= last; each += 32) *each = 0;
    }
};

DEVICE Pass<Tokens> token_pass(const Arguments& args) { return {args.token_pass, GROUPED ? expert_table().token_units : args.token_pass.units}; }
DEVICE Pass<Weights> weight_pass(const Arguments& args) { return {args.weight_pass, GROUPED ? expert_table().weight_units : args.weight_pass.units}; }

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
        const Place strip = token_pass(args).locate(ticket);
        const Tokens::Float* row = source_row<Tokens>(args.tokens, strip.row + lane_index() / 2);
        UNROLL for (int offset = 0; offset < BLOCK; offset += 2 * LINE) {
            const int column = strip.block * BLOCK + offset + lane_index() % 2 * LINE;
            if (column < Tokens::WIDTH) prefetch_line(row + column);
        }
    }
}

// Casts up to 32 strips. Each lane locates one, and returns it for publishing.
DEVICE Place cast_token_units(const Arguments& args, int first, int count) {
    const Place mine = token_pass(args).locate(first + min(lane_index(), count - 1));
    auto of_lane = [](int value, int lane) { return __shfl_sync(ALL_LANES, value, lane); };
    Strip held = {mine, args.tokens.rows, 0};
    if constexpr (GROUPED) {
        // Padding is published like the rest, but only real strips are handed to the first lanes and cast.
        int real = 0;
        NO_UNROLL for (int i = 0; i < count; ++i) {
            const Rows rows = expert_table().rows_from<CLUSTER_TOKENS>(args, of_lane(mine.row, i));
            const int block = of_lane(mine.block, i);
            if (rows.first < rows.end && lane_index() == real++) held = {{rows.first, block}, rows.end, rows.expert};
        }
        if (!(count = real)) return mine;
    }
    cast_strips<Tokens>(args.tokens, args.operands, count, [&](int i) {
        const Place place = {of_lane(held.row, i), of_lane(held.block, i)};
        return GROUPED ? Strip{place, of_lane(held.end, i), of_lane(held.expert, i)} : Strip{place, held.end, 0};
    });
    __syncwarp();  // every lane's stores, before another lane publishes them
    return mine;
}

DEVICE void cast_remaining_tokens(const Arguments& args) {
    const Pass<Tokens> pass = token_pass(args);
    // The first draw is one strip, since every tile is waiting for it. Later ones are larger, to share a fence.
    int drawn = 1, ticket = lane_index() == 0 ? pass.draw(drawn) : 0;
    while (true) {
        const int first = __shfl_sync(ALL_LANES, ticket, 0), count = min(drawn, pass.units() - first);
        if (count <= 0) return;
        const Place mine = cast_token_units(args, first, count);
        const bool again = first + count < pass.units();
        // Drawn before publishing, so that the two trips to L2 overlap.
        drawn = pass.plan.batch;
        if (again && lane_index() == 0) ticket = pass.draw(drawn);
        if (lane_index() < count) pass.publish(mine);
        if (!again) return;
    }
}

DEVICE void cast_remaining_weights(const Arguments& args) {
    const Pass<Weights> pass = weight_pass(args);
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
    if constexpr (Tokens::SOURCE == Source::SHARED_PASS) cast_remaining_tokens(args);
    if constexpr (Weights::SOURCE == Source::SHARED_PASS) cast_remaining_weights(args);
}

// ---- Help from the math warps, which would otherwise only wait

DEVICE void help_with_tokens(const Arguments& args, Shared& shared, int warp, int strips) {
    const Pass<Tokens> pass = token_pass(args);
    // One draw serves all eight warps: atomics on one address queue up.
    if (threadIdx.x == 0) shared.tickets[2] = pass.draw(strips);
    sync_warps(MATH_BARRIER, MATH_WARPS);
    const int drawn = shared.tickets[2];
    sync_warps(MATH_BARRIER, MATH_WARPS);  // all have read it before the next draw
    const int end = min(drawn + strips * (warp + 1) / MATH_WARPS, pass.units());
    NO_UNROLL for (int first = drawn + strips * warp / MATH_WARPS; first < end; first += 32) {
        const int count = min(32, end - first);
        const Place mine = cast_token_units(args, first, count);
        if (lane_index() < count) pass.publish(mine);
    }
}

// A warpgroup holds a whole block in registers, and so reads it only once.
DEVICE void help_with_weights(const Arguments& args, Shared& shared, int warp, int blocks) {
    const Pass<Weights> pass = weight_pass(args);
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

DEVICE void help_shared_pass(const Arguments& args, Shared& shared, int warp, bool first_tile) {
    if constexpr (Tokens::SOURCE == Source::SHARED_PASS)
        if (const int strips = first_tile ? args.token_pass.first_help : args.token_pass.later_help) help_with_tokens(args, shared, warp, strips);
    if constexpr (Weights::SOURCE == Source::SHARED_PASS)
        if (const int blocks = first_tile ? args.weight_pass.first_help : args.weight_pass.later_help) help_with_weights(args, shared, warp, blocks);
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
                const int mine = min(block + lane_index(), K_BLOCKS - 1);
                missing = __ballot_sync(ALL_LANES, load_acquire(pass.counter(band, mine)) != pass.full_count(band, mine));
            } while (missing & 1);
            end = block + (missing ? __ffs(missing) - 1 : 32);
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
    token_pass(args).zero_counters();
    weight_pass(args).zero_counters();
    if (lane_index() == 0) *args.departures = 0;
}
