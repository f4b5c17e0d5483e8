// An expert layer for a few tokens, which is only its two GEMMs.
//
// The narrowest tile holds all the tokens, so every chosen expert multiplies them all, and nothing is sorted. A CTA of
// the second GEMM that has stored its tiles bumps a counter for each one's columns. The last to do so adds up those
// columns of every token's own experts. No CTA waits for another.
//
// The first GEMM lets the second start only once all earlier kernels have ended, and writes neither the ids nor a
// weight. So the second lists its experts, and loads its first weights, before it waits for the first.
#pragma once
#include "experts/weighted_sum.cuh"
#include "gemm/scheduler.cuh"

DEVICE float load_choice_weight(const Choices& choices, int index) {
    if (choices.weight_type == FloatType::FP32) return load_one((const FP32*)choices.weights + index);
    const u16 bits = ((const u16*)choices.weights)[index];
    return choices.weight_type == FloatType::BF16 ? Vector<BF16, 2>{bits}[0] : Vector<FP16, 2>{bits}[0];
}

// By one warp, while the previous kernel may still be writing the routing.
template <class G> DEVICE void prepare_list(Context<G> context) {
    const Integers& ids = context.args.expert_rows.bounds;
    const Choices& choices = context.args.expert_rows.choices;
    const int choice = min(8 * lane_index(), choices.tokens * choices.top_k - 1);
    if constexpr (G::SHARES_TOKENS) prefetch_line((const u32*)ids.data + (choice << ids.are_64_bit));
    else prefetch_line((const u16*)choices.weights + (choice << (choices.weight_type == FloatType::FP32)));
    context.shared.experts.clear();
}

// By the same warp.
template <class G> DEVICE void list_experts(Context<G> context) {
    const ExpertRows& routing = context.args.expert_rows;
    const int choices = routing.choices.tokens * routing.choices.top_k;
    context.shared.experts.list(routing.bounds, choices, Scheduler<G>::CLUSTERS_ACROSS);
}

// One token's choices, a lane for each. So the host allows at most 32.
template <class G> struct TokenChoices {
    using Out = typename G::Out;
    static constexpr int WIDTH = G::width(0), BATCH = sizeof(Out) == 2 ? 10 : 5;
    const Context<G> context;
    const Choices& choices = context.args.expert_rows.choices;
    int token, row;
    float weight;

    DEVICE TokenChoices(Context<G> context, int token) : context(context), token(token) {
        const int choice = token * choices.top_k + min(lane_index(), choices.top_k - 1);
        const u32 id = context.args.expert_rows.bounds.clamped(choice, -1, G::EXPERTS);
        weight = load_choice_weight(choices, choice);
        row = id < G::EXPERTS ? context.shared.experts.slot_of[id] * choices.tokens + token : -1;
    }

    // Of 128 columns.
    DEVICE void store_sum(int first_column) const {
        const Out* rows = (const Out*)context.args.products[0].matrix.floats;
        Out* out = advance((Out*)choices.combined, token, WIDTH);
        auto row_of = [&](int choice) { return __shfl_sync(ALL_LANES, row, choice); };
        auto weight_of = [&](int choice) { return __shfl_sync(ALL_LANES, weight, choice); };
        const Column column = {first_column + 4 * lane_index()};
        store_weighted_sum<4, BATCH, WIDTH>(out, rows, column, choices.top_k, row_of, weight_of);
    }
};

// Whether this CTA was the last with a part in those columns. The last leaves their counter zeroed.
template <class G> DEVICE bool finishes_columns(Context<G> context, int column_tile) {
    u32* counter = context.args.counters->tokens.progress + column_tile;
    const u32 parts = context.shared.experts.count * context.args.plan.split.value;
    const bool is_last = increment_acquire_release(counter) + 1 == parts;
    if (is_last) *counter = 0;
    return is_last;
}

// By the math warps, after their last tile. The first counts 32 tiles at a time, one in each lane.
template <class G, class Consumers> DEVICE void combine_finished_columns(Context<G> context, Consumers consumers) {
    static_assert(G::TILE_M <= Consumers::WARPS);
    static_assert(G::SPLIT_K && !G::HAS_SHARED_PASS, "its stores must be ordinary ones, and the counters free");
    const Choices& choices = context.args.expert_rows.choices;
    const Raster& tiles = context.shared.experts.tiles;
    if (tiles.count == 0 && cta_index() == 0) {  // no id names an expert
        NO_UNROLL for (int i = consumers.thread(); i < choices.tokens * G::width(0); i += Consumers::THREADS)
            ((typename G::Out*)choices.combined)[i] = {};
    }

    // A warp keeps to one token, and shares its blocks of columns with that token's other warps.
    constexpr int BLOCKS = G::TILE_COLUMNS / BLOCK;  // in a tile
    const TokenChoices<G> own(context, consumers.warp % choices.tokens);
    const int warps_of_token = ceil_div(Consumers::WARPS - own.token, choices.tokens);
    int& finished_lanes = context.shared.token_ticket;
    NO_UNROLL for (u32 first = cluster_index(); first < tiles.count; first += 32 * cluster_count()) {
        const u32 index = first + lane_index() * cluster_count();
        const int column_tile = Scheduler<G>{context}.locate(index).column;
        consumers.sync();  // every warp's stores, before they are counted; and its read of the last round's lanes
        if (consumers.warp == 0) {
            const u32 lanes = __ballot_sync(ALL_LANES, index < tiles.count && finishes_columns(context, column_tile));
            if (lane_index() == 0) finished_lanes = lanes;
        }
        consumers.sync();  // the acquire, before any warp's loads

        const u32 lanes = finished_lanes;
        const int blocks = __popc(lanes) * BLOCKS;
        NO_UNROLL for (int block = consumers.warp / choices.tokens; block < blocks; block += warps_of_token) {
            const int lane = __fns(lanes, 0, block / BLOCKS + 1);
            own.store_sum(__shfl_sync(ALL_LANES, column_tile, lane) * G::TILE_COLUMNS + block % BLOCKS * BLOCK);
        }
    }
}
