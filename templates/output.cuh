// What happens to a finished sum, in either tile orientation: the epilogue, the rounding, and a plain store.
// All of it works on runs of COUNT neighbouring columns.
#pragma once
#include "mainloop.cuh"

constexpr bool FP8_OUTPUT = SAME<Output::Type, E4M3>;

// What a prologue that sums along K multiplies the row by.
DEVICE float row_factor(const Arguments& args, Row row, float sum) { return Tokens::Prologue::row_factor(args.operands, row, sum); }

// Replaces the sums at `run` with their outputs. `up` is read only by a gated epilogue.
template <int COUNT> DEVICE void finish_run(const Arguments& args, Row row, Column column, float factor, float* run, const float* up) {
    float x[COUNT], other[COUNT], unused[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) x[i] = HAS_ROW_FACTOR ? run[i] * factor : run[i], other[i] = HAS_ROW_FACTOR ? up[i] * factor : up[i];
    Epilogue::apply(args.operands, row, column, x, other, unused);
    if constexpr (FP8_OUTPUT) {
        // An FP8 output is the cast of the BF16 one. Columns past the edge must stay out of its amax.
        const Run<BF16, COUNT> rounded = round_run<BF16, COUNT>(x);
        UNROLL for (int i = 0; i < COUNT; ++i) x[i] = Output::WIDTH % BLOCK == 0 || column + i < Output::WIDTH ? rounded[i] : 0;
    }
    UNROLL for (int i = 0; i < COUNT; ++i) run[i] = x[i];
}

template <class T, int COUNT> DEVICE void store_output(const Arguments& args, const Tile& tile, int token, Column column, const float* run) {
    if (token >= tile.token_end) return;
    T* row = step_by((T*)args.output.floats, token, args.output.float_stride);
    const Run<T, COUNT> before = Output::ACCUMULATES ? load_run<COUNT, Output::WIDTH>(row, column) : Run<T, COUNT>{};
    float x[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) x[i] = Output::ACCUMULATES ? before[i] + run[i] : run[i];
    store_run<Output::WIDTH>(row, column, round_run<T, COUNT>(x));
}

DEVICE void store_output_scale(const Arguments& args, const Tile& tile, int token, int column, Scale scale) {
    if (token < tile.token_end && column < Output::WIDTH) step_by(args.output.scales, column / BLOCK, args.output.scale_block_stride)[token] = scale.value;
}

// Every tile in a row has the same sums, so the first stores them.
DEVICE void store_bias_gradient(const Arguments& args, const Tile& tile, int row, float sum) {
    if (MAKES_BIAS_GRADIENT && tile.column == 0 && row < tile.token_end) store_one((Output::BiasGradient*)args.bias_gradient + row, sum);
}

// Called before a tile's loop along K, so that its per-element operands are in L2 when the epilogue wants them.
DEVICE void prefetch_epilogue(const Arguments& args, const Tile& tile) {
    const int token = tile.token + threadIdx.x;
    if (threadIdx.x < Tokens::TILE_ROWS && token < tile.token_end) Epilogue::prefetch<TILE_COLUMNS>(args.operands, {token, tile.expert}, {tile.column});
}

// Sorted rows past the last offset belong to no expert. The grid's warps make them zeros.
DEVICE void clear_unused_rows(const Arguments& args, int warp, int warps) {
    const Matrix& out = args.output;
    const int first = ExpertTable::total(expert_table().row_end) + cta_index() * warps + warp;
    NO_UNROLL for (int token = first; token < args.tokens.rows; token += cta_count() * warps) {
        NO_UNROLL for (int column = lane_index(); column < Output::WIDTH; column += 32) {
            step_by((Output::Type*)out.floats, token, out.float_stride)[column] = {};
            if (FP8_OUTPUT && column % BLOCK == 0) step_by(out.scales, column / BLOCK, out.scale_block_stride)[token] = Scale(0).value;
        }
    }
}
