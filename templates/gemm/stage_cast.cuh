// Casting inside the pipeline, where few CTAs need each element and a trip through a workspace would cost more
// than casting it again.
#pragma once
#include "cast/rows.cuh"
#include "gemm/scheduler.cuh"

// wgmma finds each group of eight rows by a stride, so a group's FP8 can overwrite the front of its own floats.
constexpr int GROUP_ROWS = 8;

// ---- Tokens, by the cast warps

template <class G>
DEVICE void cast_token_group(Context<G> context, const Tile<G>& tile, int k_block, int stage, int group) {
    using Tokens = typename G::Tokens;
    constexpr int STEPS = GROUP_ROWS / BLOCKS_PER_WARP;
    auto& shared = context.shared;
    u8* floats = shared.tokens[stage] + group * GROUP_ROWS * Tokens::STAGED_ROW_BYTES;

    EncodedBlock encoded[STEPS];
    UNROLL for (int step = 0; step < STEPS; ++step) {
        const int row = step * BLOCKS_PER_WARP + block_in_warp();
        RawBlock<Tokens> raw;
        UNROLL for (int i = 0; i < G::TOKEN_INPUTS; ++i) raw.input[i].load_staged(floats + i * Tokens::TILE_BYTES, row);
        encoded[step] = raw.cast(context.args.operands, tile.row(tile.token + group * GROUP_ROWS + row), k_block);
    }
    __syncwarp();  // every lane's reads, before any lane overwrites them
    UNROLL for (int step = 0; step < STEPS; ++step) {
        const int row = step * BLOCKS_PER_WARP + block_in_warp();
        encoded[step].store_staged(floats, row);
        if (lane_in_block() == 0) {
            shared.token_scales[stage][group * GROUP_ROWS + row] = encoded[step].scale;
            if (G::SUMS_ROWS) shared.row_sums[stage][group * GROUP_ROWS + row] = encoded[step].sum;
        }
    }
    fence_async_shared();  // these accesses, before wgmma reads the stage and TMA refills it
}

// Once the weights are streaming, a load that misses L1 queues behind them for microseconds.
template <class G> DEVICE void warm_prologue_operands(Context<G> context, const Tile<G>& tile, int cast_warp) {
    if (FOR_RACECHECK) return;  // these copies do race, for a word that nothing reads
    const int first = tile.first_k_block * BLOCK + (cast_warp * 32 + lane_index()) * 8;
    NO_UNROLL for (int column = first; column < tile.end_k_block * BLOCK; column += G::CAST_WARPS * 32 * 8)
        G::Prologue::warm_columns(context.args.operands, {}, {column}, &context.shared.discarded);
}

// The cast warps take the groups of successive stages in turn. Each signals every stage, even one it had no part in:
// a warp that fell a whole round of the pipeline behind would be misled by the barriers' phases.
template <class G> DEVICE void cast_tokens_in_stages(Context<G> context, int cast_warp) {
    PipelineState<G> state;
    int group = cast_warp;  // counted from the current stage's first
    for (Scheduler<G> scheduler = {context}; scheduler.has_tile(); scheduler.advance()) {
        const Tile<G> tile = scheduler.tile();
        const int groups = ceil_div(tile.tokens(), GROUP_ROWS);
        warm_prologue_operands(context, tile, cast_warp);
        NO_UNROLL for (int k_block = tile.first_k_block; k_block < tile.end_k_block; ++k_block) {
            context.shared.tokens_landed[state.stage].wait(state.phase);
            NO_UNROLL for (; group < groups; group += G::CAST_WARPS)
                cast_token_group(context, tile, k_block, state.stage, group);
            __syncwarp();
            context.shared.full[state.stage].arrive_as_warp();
            group -= groups;
            state.advance();
        }
    }
    wait_for_copies();

    if constexpr (G::MAY_COPY_TRANSPOSED) {
        if (!context.copies_transposed()) return;
        const TrainingStep& training = context.args.training;
        const u32 warp = cast_warp * cta_count() + cta_index();
        cast_transposed<typename G::Tokens, G::Tokens::K>(training.transposed_copy, context.args.tokens.matrix.rows,
                                                          warp, G::CAST_WARPS * cta_count(), training.sums_columns);
    }
}

// ---- Weights, by the math warps

// One warpgroup turns the float block in a full stage into FP8, in place.
template <class G> DEVICE void cast_weight_stage(Context<G> context, PipelineState<G> state, Warpgroup warpgroup) {
    using Weights = typename G::Weights;
    auto& shared = context.shared;
    u8* stage = shared.weights[state.stage];
    // Two steps make a group. Half a warp stores at once, and the swizzle keeps rows four apart off each other's banks.
    auto group_start = [&](int step) {
        return (warpgroup.warp * BLOCK / WARPGROUP_WARPS + step / 2 * GROUP_ROWS) * BLOCK;
    };
    auto row_in_group = [&](int step) { return block_in_warp() % 2 * 4 + block_in_warp() / 2 + step % 2 * 2; };

    BlockQuarter<Weights, false> quarter;
    UNROLL for (int step = 0; step < quarter.STEPS; ++step)
        quarter.rows[step].load_staged(stage + group_start(step) * sizeof(typename Weights::Float), row_in_group(step));
    // Past the barrier in `largest`, every warp has read its floats, so they may be overwritten.
    const Scale scale = Scale::of<Weights>(warpgroup.largest(quarter.amax()));
    UNROLL for (int step = 0; step < quarter.STEPS; ++step)
        EncodedBlock::of(quarter.rows[step], scale).store_staged(stage + group_start(step), row_in_group(step));
    if (threadIdx.x % 128 == 0) shared.weight_scales[state.weight_scale_stage()][0] = scale.value;
    fence_async_shared();  // these accesses, before wgmma reads the stage and TMA refills it
    __syncwarp();
    shared.weights_cast[state.stage].arrive_as_warp();
}

// The math warps call this before each k-block. The two warpgroups cast the stages in turn, one stage ahead, so that
// one multiplies while the other casts. A tile starts with a cast by both.
template <class G, class Consumers>
DEVICE void cast_weights_in_turn(Context<G> context, Consumers consumers, const Tile<G>& tile, int k_block,
                                 PipelineState<G> state) {
    static_assert(Consumers::WARPS == 2 * WARPGROUP_WARPS);
    const bool takes_next = state.count % 2 != consumers.warpgroup();
    const bool has_work = takes_next ? k_block + 1 != tile.end_k_block : k_block == tile.first_k_block;
    if (!has_work) return;
    if (takes_next) state.advance();
    Pipeline<G>{context.shared}.consumer_wait(state);
    cast_weight_stage(context, state, context.warpgroup_of(consumers.warp));
}
