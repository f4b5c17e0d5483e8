// Gathered FP8 tokens. TMA cannot follow a list of rows, so the cast warps, which have nothing to cast, copy each
// stage's rows and scales. Every thread of theirs arrives on the stage when its copies have landed.
#pragma once
#include "cast/row_block.cuh"
#include "gemm/scheduler.cuh"

// One thread's share of a tile. Rows past the expert's end keep what the stage held, and are never stored.
template <class G> struct GatheredRows {
    using Tokens = typename G::Tokens;
    static constexpr int THREADS = 32 * G::CAST_WARPS, STEP_ROWS = THREADS / BLOCK_LANES;
    static constexpr int VALUE_STEPS = ceil_div(G::TILE_M, STEP_ROWS), SCALE_STEPS = ceil_div(G::TILE_M, THREADS);

    const Matrix& tokens;
    const int thread;
    int of_values[VALUE_STEPS], of_scales[SCALE_STEPS];  // the rows of `tokens`; -1 for none

    DEVICE int value_row(int step) const { return thread / BLOCK_LANES + step * STEP_ROWS; }
    DEVICE int scale_row(int step) const { return thread + step * THREADS; }

    DEVICE void look_up(const Tile<G>& tile) {
        auto source = [&](int row) { return row < tile.tokens() ? tokens.sources[tile.token + row] : -1; };
        UNROLL for (int step = 0; step < VALUE_STEPS; ++step) of_values[step] = source(value_row(step));
        UNROLL for (int step = 0; step < SCALE_STEPS; ++step) of_scales[step] = source(scale_row(step));
    }

    // Columns past K become zeros.
    DEVICE void copy_values(u8* stage, int k_block) const {
        const int in_block = thread % BLOCK_LANES * 16;
        const int column = k_block * BLOCK + in_block;
        const int bytes = Tokens::HAS_EDGE ? min(max(Tokens::K - column, 0), 16) : 16;
        const u8* first = tokens.values + (bytes ? column : 0);
        asm volatile("" : "+l"(first));  // or the compiler adds its parts to every row's address apart
        static_assert(2 * STEP_ROWS % 8 == 0, "the swizzle must repeat every second step");
        UNROLL for (int step = 0; step < VALUE_STEPS; ++step) {
            u8* to = stage + swizzled<BLOCK>(value_row(step % 2) * BLOCK + in_block) + step / 2 * 2 * STEP_ROWS * BLOCK;
            copy_16_bytes_if(of_values[step] >= 0, to, advance(first, of_values[step], tokens.value_stride), bytes);
        }
    }

    DEVICE void copy_scales(float* stage, int k_block) const {
        const float* first = advance(tokens.scales, Tokens::scale_index(k_block), tokens.scale_block_stride);
        UNROLL for (int step = 0; step < SCALE_STEPS; ++step)
            if (of_scales[step] >= 0)
                copy_float(stage + scale_row(step), advance(first, of_scales[step], tokens.scale_row_stride));
    }
};

template <class G> DEVICE void gather_tokens(Context<G> context, int cast_warp) {
    static_assert(G::Tokens::SOURCE == Source::FP8 && !G::Tokens::MULTICAST && !G::STAGES_OPERAND);
    auto& shared = context.shared;
    const Pipeline<G> pipeline = {shared};
    PipelineState<G> state;
    GatheredRows<G> rows = {context.args.tokens.matrix, cast_warp * 32 + lane_index()};

    for (Scheduler<G> scheduler = {context}; scheduler.has_tile(); scheduler.advance()) {
        const Tile<G> tile = scheduler.tile();
        rows.look_up(tile);
        // Scales that cover whole rows follow the tile in a stage of their own.
        const int end = G::WHOLE_ROWS ? tile.end_k_block + 1 : tile.end_k_block;
        NO_UNROLL for (int k_block = tile.first_k_block; k_block < end; ++k_block) {
            const bool has_values = !G::WHOLE_ROWS || k_block < tile.end_k_block;
            pipeline.producer_acquire(state);
            if (has_values) rows.copy_values(shared.tokens[state.stage], k_block);
            if (!G::WHOLE_ROWS || !has_values)
                rows.copy_scales(shared.token_scales[state.stage] + tile.first_scale(), k_block);
            shared.full[state.stage].arrive_after_copies();
            state.advance();
        }
    }
    wait_for_copies();
    __syncwarp();
}
