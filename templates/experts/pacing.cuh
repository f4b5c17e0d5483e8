// How far the math warps cast a stack, or the operands of its gradient, before each tile. Cast all at once, it would
// leave the tensor cores waiting for memory, and its FP8 would have left L2 by the time that it is read.
//
// They keep their next ticket through the tile. That tile needs only earlier ones, so whoever holds the earliest
// ticket can always go on.
#pragma once
#include "gemm/shared_pass.cuh"

// The tickets before this one must be cast, or be in other hands. They run an expert and a few waves ahead of the
// tiles, so that no loader waits for a ticket that is being kept.
template <class G, class Operand>
DEVICE int tickets_due(SharedPass<G, Operand> pass, const Scheduler<G>& scheduler, int needed, int experts, int waves) {
    if (scheduler.is_last()) return pass.units();
    const float of_tiles = __fdividef(scheduler.index + waves * cluster_count(), scheduler.tiles().count);
    const int in_step = fminf(of_tiles + __fdividef(1, experts), 1) * pass.units();
    return min(max(needed, in_step), pass.units());
}

template <class G> DEVICE int weight_blocks_due(const Scheduler<G>& scheduler) {
    const Context<G> context = scheduler.context;
    const SharedPass<G, typename G::Weights> pass = {context};
    // Through the expert's last tile, since the second of a pair may reach into the next expert's rows.
    Tile<G> last = scheduler.tile();
    last.column = Scheduler<G>::CLUSTERS_ACROSS * G::CLUSTER_COLUMNS - G::TILE_COLUMNS;
    const int groups = pass.group_of(padded_weight_row(context, last)) + 1;
    const int needed = groups * pass.order().group_rows.value * pass.units_along_k();
    return tickets_due(pass, scheduler, needed, context.shared.experts.live_experts.total(), 1);
}

template <class G> DEVICE int gradient_strips_due(const Scheduler<G>& scheduler) {
    const SharedPass<G, typename G::Tokens> pass = {scheduler.context};
    const int k_blocks = scheduler.tile().end_k_block + (1 << pass.plan().counter_shift) - 1;  // whole counters
    return tickets_due(pass, scheduler, k_blocks * pass.order().group_rows.value, G::EXPERTS, 2);
}
