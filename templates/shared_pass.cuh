// The shared pass: the grid casts a float operand once, into a workspace, while the GEMM consumes it.
//
// The work is cut into units (see UNIT_ROWS) and numbered in the order the tiles need it: band by band, and along K
// within a band. A warp draws a ticket, casts that unit, and bumps the counter of its band and block.
// The loader reads a block once that counter is full.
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
    if (warp < MATH_WARPS) return arrive_for_roles(DEPARTURE_BARRIER, WARPS);
    sync_roles(DEPARTURE_BARRIER, WARPS);
    if (warp != LOADER_WARP) return;
    const u32 before = lane_index() == 0 ? increment_acquire_release(args.departures) : 0;
    if (__shfl_sync(ALL_LANES, before, 0) + 1 < cta_count()) return;
    __syncwarp();  // lane 0's acquire, before the other lanes' stores
    Pass<Tokens>(args).zero_counters();
    Pass<Weights>(args).zero_counters();
    if (lane_index() == 0) *args.departures = 0;
}
