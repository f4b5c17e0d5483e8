// The shared pass: the grid casts a float operand once, into a workspace, while the GEMM consumes it.
//
// The work is cut into *units* (see UNIT_ROWS) and numbered in the order the tiles need it: by raster group, and along
// K within a group. A warp draws a ticket, casts that unit, and bumps the counter of its group and k-block.
// The loader reads a k-block once that counter is full.
//
// No unit belongs to a CTA, and whoever holds a ticket finishes it without waiting for a later one. So the pass
// ends even when other streams keep most of the grid off the card.
#pragma once
#include "gemm/scheduler.cuh"

template <class G, class Operand> struct SharedPass {
    static constexpr bool OF_TOKENS = SAME<Operand, typename G::Tokens>;
    static constexpr bool DOUBLES = Operand::Prologue::DOUBLES;
    const Context<G> context;

    DEVICE const PassPlan& plan() const {
        return OF_TOKENS ? context.args.plan.token_pass : context.args.plan.weight_pass;
    }

    DEVICE const Raster& order() const {
        if constexpr (!G::HAS_EXPERT_TABLE) return plan().units;
        else return OF_TOKENS ? context.shared.experts.token_units : context.shared.experts.weight_units;
    }

    DEVICE auto& counters() const {
        if constexpr (OF_TOKENS) return context.args.counters->tokens;
        else return context.args.counters->weights;
    }

    DEVICE int units() const { return order().count; }
    // A doubling prologue's unit makes a k-block in each half of K.
    DEVICE int units_along_k() const { return Operand::scales_in(context.k_blocks()) / (DOUBLES ? 2 : 1); }

    DEVICE int unit_along_k(int k_block) const {
        return DOUBLES && k_block >= units_along_k() ? k_block - units_along_k() : Operand::scale_index(k_block);
    }

    DEVICE int group_of(u32 row) const {
        return min(row / Operand::UNIT_ROWS / order().group_rows, order().last_group);
    }

    DEVICE Coord locate(u32 ticket) const {
        const Raster::Position position = order().locate(ticket, units_along_k());
        u32 along_k = position.column;
        if constexpr (G::SPLIT_K) {  // the parts of a split K start together, so they take turns
            const Divisor& parts = context.args.plan.k_parts;
            along_k = start_of_part(units_along_k(), along_k % parts, parts) + along_k / parts;
        }
        return {int(position.row * Operand::UNIT_ROWS), int(along_k * Operand::SCALE_SPAN)};
    }

    DEVICE int counters_per_group() const { return ((units_along_k() - 1) >> plan().counter_shift) + 1; }

    DEVICE u32* counter(int group, int k_block) const {
        const int along_k = unit_along_k(k_block) >> plan().counter_shift;
        return counters().progress + group * counters_per_group() + along_k;
    }

    // What that counter holds once all its units are cast.
    DEVICE u32 full_count(int group, int k_block) const {
        const int shift = plan().counter_shift;
        const int first_unit = (unit_along_k(k_block) >> shift) << shift;
        const u32 rows = group == order().last_group ? order().last_group_rows.value : order().group_rows.value;
        return rows * min(1 << shift, units_along_k() - first_unit);
    }

    // By a warp's lane 0. If ptxas saw that the address is the same for every lane, it would merge their additions and
    // wait for the answer at once, where the caller has other work meanwhile.
    DEVICE int draw(int count) const { return atomicAdd(&counters().tickets + mask_of_lower_lanes(), count); }

    // The release orders the unit's stores before the count: the caller's own, and those it has synchronized with.
    DEVICE void publish(Coord unit) const { increment_release(counter(group_of(unit.row), unit.k_block)); }

    // By one warp.
    DEVICE void zero_counters() const {
        if constexpr (Operand::SOURCE == Source::SHARED_PASS) {
            if (lane_index() == 0) counters().tickets = 0;
            const int used = (order().last_group + 1) * counters_per_group();
            NO_UNROLL for (int i = lane_index(); i < used; i += 32) counters().progress[i] = 0;
        }
    }
};

// A tile's first row in the pass over the weights. That numbers only live experts, so the others are never read.
template <class G> DEVICE int padded_weight_row(Context<G> context, const Tile<G>& tile) {
    if constexpr (G::HAS_EXPERTS && G::HAS_EXPERT_TABLE)
        return context.shared.experts.live_experts.before(tile.expert) * G::padded_rows_before(1) + tile.column;
    else if constexpr (G::INTERLEAVES_HALVES)
        return 2 * tile.column;
    else
        return G::padded_rows_before(tile.product) + tile.column;
}

struct WeightUnit {
    Matrix weight;
    Coord coord;
    int index = 0;          // among the launch's weights
    int first_k_block = 0;  // where it starts, if they are stacked along K
};

// From that numbering back to a weight.
template <class G> DEVICE WeightUnit weight_unit(Context<G> context, Coord unit) {
    const Input* weights = context.args.weights;
    if constexpr (G::HAS_EXPERTS) {
        constexpr int EXPERT_ROWS = G::padded_rows_before(1);
        const int expert = context.shared.experts.live_experts.owner(unit.row / EXPERT_ROWS);
        return {G::Weights::of_expert(weights[0].matrix, expert), {unit.row % EXPERT_ROWS, unit.k_block}};
    } else if constexpr (G::Weights::TRANSPOSED) {
        WeightUnit found = {weights[0].matrix, unit};
        UNROLL for (const StackedWeight& later : context.args.training.stacked) {
            if (later.first_k_block == 0 || unit.k_block < later.first_k_block) continue;
            // Where it would start, if it had the rows of those before it.
            const u64 before = (u64)later.first_k_block * BLOCK * later.stride;
            found.weight.floats = (typename G::Weights::Stored*)later.stored - before;
            found.weight.float_stride = later.stride;
            found.first_k_block = later.first_k_block;
            ++found.index;
        }
        return found;
    } else if constexpr (G::INTERLEAVES_HALVES) {
        const int half = (u32)unit.row / BLOCK % 2, row = (u32)unit.row / (2 * BLOCK) * BLOCK;
        if (G::HALVES_IN_ONE_WEIGHT) return {weights[0].matrix, {row + half * G::width(0), unit.k_block}};
        return {weights[half].matrix, {row, unit.k_block}, half};
    } else {
        int weight = 0;
        UNROLL for (int i = 1; i < G::WEIGHTS; ++i)
            if (unit.row >= G::padded_rows_before(i)) weight = i;
        return {weights[weight].matrix, {unit.row - G::padded_rows_before(weight), unit.k_block}, weight};
    }
}

// How far along K the loader knows its raster group to be cast.
template <class G, class Operand> struct CastProgress {
    static constexpr bool HAS_PASS = Operand::SOURCE == Source::SHARED_PASS;
    const SharedPass<G, Operand> pass;
    int group = -1, ready_k_blocks = 0;

    DEVICE void start_tile(int padded_row) {
        if (HAS_PASS && pass.group_of(padded_row) != group) {
            group = pass.group_of(padded_row);
            ready_k_blocks = 0;
        }
    }

    // Waits for `k_block`, and returns how far the loader may go towards `wanted_end`.
    DEVICE int wait_for(int k_block, int wanted_end) {
        if (!HAS_PASS) return wanted_end;
        if (k_block >= ready_k_blocks) {
            u32 missing;
            do {
                // Each lane looks at one k-block, so one trip to L2 usually answers for the next 32.
                const int mine = min(k_block + lane_index(), pass.context.k_blocks() - 1);
                const bool is_missing = load_acquire(pass.counter(group, mine)) != pass.full_count(group, mine);
                missing = __ballot_sync(ALL_LANES, is_missing);
            } while (missing & 1);
            ready_k_blocks = G::WHOLE_ROWS ? Operand::k_blocks() : k_block + (missing ? __ffs(missing) - 1 : 32);
            __syncwarp();          // each lane's acquire, before any lane's loads
            fence_async_global();  // the cast's ordinary stores, before TMA reads them
        }
        return min(ready_k_blocks, wanted_end);
    }
};

// Every warp calls this once it is done with the counters. The last CTA to be done zeroes them, so the next launch
// needs no memset.
template <class G> DEVICE void depart(Context<G> context, int warp) {
    if (!G::HAS_SHARED_PASS) return;
    if (warp < G::MATH_WARPS) {
        arrive_for_roles(DEPARTURE_BARRIER, G::WARPS);
        return;
    }
    sync_roles(DEPARTURE_BARRIER, G::WARPS);
    if (warp != G::LOADER_WARP) return;

    u32* departures = &context.args.counters->departures;
    const u32 earlier = lane_index() == 0 ? increment_acquire_release(departures) : 0;
    if (__shfl_sync(ALL_LANES, earlier, 0) + 1 < cta_count()) return;
    __syncwarp();  // lane 0's acquire, before the other lanes' stores
    SharedPass<G, typename G::Tokens>{context}.zero_counters();
    SharedPass<G, typename G::Weights>{context}.zero_counters();
    if (lane_index() == 0) *departures = 0;
    if (G::DRAWS_PLACES && lane_index() == 0) context.args.counters->arrivals = 0;
}
