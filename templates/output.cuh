// What happens to a finished sum, in either tile orientation: the epilogue, the rounding, and a plain store.
// All of it works on pairs of neighbouring columns, as the accumulators hold them.
#pragma once
#include "mainloop.cuh"

constexpr bool FP8_OUTPUT = SAME<Output::Type, E4M3>;

// What a prologue that sums along K multiplies the row by.
DEVICE float row_factor(const Arguments& args, int token, float sum) {
    return Tokens::Prologue::row_factor(args.operands, min(token, args.tokens.rows - 1), sum);
}

// Replaces the two sums at `pair` with their outputs. `up` is read only by a gated epilogue.
DEVICE void finish_pair(const Arguments& args, int token, Column column, float factor, float* pair, const float* up) {
    float x[2] = {pair[0], pair[1]}, other[2] = {up[0], up[1]}, unused[2];
    if (SUMS_ROWS) x[0] *= factor, x[1] *= factor, other[0] *= factor, other[1] *= factor;
    Epilogue::apply(args.operands, min(token, args.tokens.rows - 1), column, x, other, unused);
    if constexpr (FP8_OUTPUT) {
        // An FP8 output is the cast of the BF16 one. Columns past the edge must stay out of its amax.
        const Run<BF16, 2> rounded = round_pair<BF16>(x[0], x[1]);
        UNROLL for (int e = 0; e < 2; ++e) x[e] = Output::WIDTH % BLOCK == 0 || column + e < Output::WIDTH ? rounded[e] : 0;
    }
    pair[0] = x[0], pair[1] = x[1];
}

template <class T> DEVICE void store_pair(const Arguments& args, int token, Column column, const float* pair) {
    if (token >= args.tokens.rows || !(column < Output::WIDTH)) return;
    T* row = step_by((T*)args.output.floats, token, args.output.float_stride);
    Run<T, 2> rounded = round_pair<T>(pair[0], pair[1]);
    if constexpr (Output::ACCUMULATES) {
        const Run<T, 2> before = load_run<2, Output::WIDTH>(row, column);
        rounded = round_pair<T>(before[0] + pair[0], before[1] + pair[1]);
    }
    if constexpr (Output::WIDTH % 8 == 0) {
        *(Run<T, 2>*)column.in(row) = rounded;
    } else {
        column.in(row)[0].bits = rounded.word[0];
        if (column + 1 < Output::WIDTH) column.in(row)[1].bits = sizeof(T) == 4 ? rounded.word[rounded.WORDS - 1] : rounded.word[0] >> 16;
    }
}

DEVICE void store_output_scale(const Arguments& args, int token, int column, Scale scale) {
    if (token < args.tokens.rows && column < Output::WIDTH) step_by(args.output.scales, column / BLOCK, args.output.scale_block_stride)[token] = scale.value;
}

// Called before a tile's loop along K, so that its per-element operands are in L2 when the epilogue wants them.
DEVICE void prefetch_epilogue(const Arguments& args, const Tile& tile) {
    const int token = tile.token + threadIdx.x;
    if (threadIdx.x < Tokens::TILE_ROWS && token < args.tokens.rows) Epilogue::prefetch<TILE_COLUMNS>(args.operands, token, {tile.column});
}
