// The end of an expert layer for a few tokens, in its second GEMM.
//
// The narrowest tile holds all the tokens, so every chosen expert multiplies them all, and nothing is sorted. A CTA
// that has stored its tiles bumps a counter for each one's columns. The last to do so adds up those columns of every
// token's own experts. No CTA waits for another.
#pragma once
#include "experts/weighted_sum.cuh"
#include "gemm/scheduler.cuh"

DEVICE float load_choice_weight(const Choices& choices, int index) {
    if (choices.weight_type == FloatType::FP32) return load_one((const FP32*)choices.weights + index);
    const u16 bits = ((const u16*)choices.weights)[index];
    return choices.weight_type == FloatType::BF16 ? Vector<BF16, 2>{bits}[0] : Vector<FP16, 2>{bits}[0];
}

// By one warp: a tile's columns of one token. Each lane looks up one choice, so the host allows at most 32.
template <class G> DEVICE void combine_columns(Context<G> context, int token, int first_column) {
    using Out = typename G::Out;
    constexpr int WIDTH = G::width(0), BATCH = sizeof(Out) == 2 ? 10 : 5;
    const ExpertRows& experts = context.args.expert_rows;
    const int top_k = experts.choices.top_k;
    const int my_choice = token * top_k + min(lane_index(), top_k - 1);
    const u32 id = experts.bounds.clamped(my_choice, -1, G::EXPERTS);
    const float my_weight = load_choice_weight(experts.choices, my_choice);
    const int my_row = id < G::EXPERTS ? context.shared.experts.rows.before(id) + token : -1;

    const Out* rows = (const Out*)context.args.products[0].matrix.floats;
    Out* out = advance((Out*)experts.choices.combined, token, WIDTH);
    auto row_of = [&](int choice) { return __shfl_sync(ALL_LANES, my_row, choice); };
    auto weight_of = [&](int choice) { return __shfl_sync(ALL_LANES, my_weight, choice); };
    NO_UNROLL for (int column = first_column; column < first_column + G::TILE_COLUMNS; column += BLOCK)
        store_weighted_sum<4, BATCH, WIDTH>(out, rows, {column + 4 * lane_index()}, top_k, row_of, weight_of);
}

// Whether this CTA was the last with a part in those columns. The last leaves their counter zeroed.
template <class G> DEVICE bool finishes_columns(Context<G> context, int column_tile) {
    u32* counter = context.args.counters->tokens.progress + column_tile;
    const u32 parts = context.shared.experts.tile_rows.total() * context.args.plan.split.value;
    const bool is_last = increment_acquire_release(counter) + 1 == parts;
    if (is_last) *counter = 0;
    return is_last;
}

// By the math warps, after their last tile. The first counts 32 tiles at a time, one in each lane.
template <class G, class Consumers> DEVICE void combine_finished_columns(Context<G> context, Consumers consumers) {
    static_assert(G::SPLIT_K && !G::HAS_SHARED_PASS, "its stores must be ordinary ones, and the counters free");
    const Choices& choices = context.args.expert_rows.choices;
    const Raster& tiles = context.shared.experts.tiles;
    if (tiles.count == 0 && cta_index() == 0) {  // no id names an expert
        NO_UNROLL for (int i = consumers.thread(); i < choices.tokens * G::width(0); i += Consumers::THREADS)
            ((typename G::Out*)choices.combined)[i] = {};
    }

    int& finished_lanes = context.shared.token_ticket;
    NO_UNROLL for (u32 first = cluster_index(); first < tiles.count; first += 32 * cluster_count()) {
        const u32 index = first + lane_index() * cluster_count();
        const int column_tile = tiles.locate(min(index, tiles.count - 1), Scheduler<G>::CLUSTERS_ACROSS).column;
        consumers.sync();  // every warp's stores, before they are counted; and its read of the last round's lanes
        if (consumers.warp == 0) {
            const u32 lanes = __ballot_sync(ALL_LANES, index < tiles.count && finishes_columns(context, column_tile));
            if (lane_index() == 0) finished_lanes = lanes;
        }
        consumers.sync();  // the acquire, before any warp's loads

        const u32 lanes = finished_lanes;
        NO_UNROLL for (int item = consumers.warp; item < __popc(lanes) * choices.tokens; item += Consumers::WARPS) {
            const int lane = __fns(lanes, 0, item / choices.tokens + 1);
            const int column = __shfl_sync(ALL_LANES, column_tile, lane) * G::TILE_COLUMNS;
            combine_columns(context, item % choices.tokens, column);
        }
    }
}
