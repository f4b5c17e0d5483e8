// What happens to finished sums, whichever way they leave: the ops, the rounding, and a plain store.
// All of it works on COUNT neighbouring columns of one token.
#pragma once
#include "gemm/accumulator.cuh"

// What a prologue that sums along K multiplies the row by.
template <class G> DEVICE float row_factor(Context<G> context, Row row, float sum) {
    return G::Prologue::row_factor(context.args.operands, row, sum);
}

// The bias of one of several weights.
template <class G, int COUNT> DEVICE void add_bias(Context<G> context, int weight, Column column, float (&x)[COUNT]) {
    if (!((G::BIASED_WEIGHTS >> weight) & 1)) return;
    const auto* bias = (const typename G::Bias*)context.args.operands[G::OPERANDS - G::WEIGHTS + weight].data;
    const auto values = load_vector<COUNT, G::products_are_aligned()>(bias, column, G::height(weight));
    UNROLL for (int i = 0; i < COUNT; ++i) x[i] += values[i];
}

// Brings eight of its columns into L1.
template <class G> DEVICE void warm_bias(Context<G> context, int weight, Column column) {
    if (!((G::BIASED_WEIGHTS >> weight) & 1) || !G::products_are_aligned() || !(column < G::height(weight))) return;
    const auto* bias = (const typename G::Bias*)context.args.operands[G::OPERANDS - G::WEIGHTS + weight].data;
    copy_float(&context.shared.discarded, (const float*)column.in(bias));
}

// Replaces `sums` with their outputs. `up_sums` are read only by a gated epilogue, and `staged` holds two values of
// an operand that came through shared memory.
template <int COUNT, class G>
DEVICE void apply_epilogue(Context<G> context, const Tile<G>& tile, int token, Column column, float factor, float* sums,
                           const float* up_sums, u32 staged = 0) {
    if constexpr (G::PRODUCTS == 1 && G::width(0) % G::CLUSTER_COLUMNS == 0) __builtin_assume(column < G::width(0));
    float x[COUNT], up[COUNT], unused[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) {
        x[i] = G::HAS_ROW_FACTOR ? sums[i] * factor : sums[i];
        up[i] = G::HAS_ROW_FACTOR ? up_sums[i] * factor : up_sums[i];
    }
    if constexpr (G::BIASED_WEIGHTS != 0) {
        add_bias(context, tile.product, column, x);
        if (G::Epilogue::GATED) add_bias(context, 1, column, up);
    }
    G::Epilogue::apply(context.args.operands, tile.row(token), column, x, up, unused, staged);
    if constexpr (SAME<typename G::Out, E4M3>) {
        constexpr int WIDTH = G::width(0);  // columns past it must stay out of the amax
        UNROLL for (int i = 0; i < COUNT; ++i) x[i] = WIDTH % BLOCK == 0 || column + i < WIDTH ? x[i] : 0;
    }
    UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = x[i];
}

template <int COUNT, class G>
DEVICE void store_output(Context<G> context, const Tile<G>& tile, int token, Column column, const float* outputs) {
    using Out = typename G::Out;
    constexpr bool ALIGNED = G::products_are_aligned();
    if (token >= tile.token_end) return;
    const Matrix& product = context.args.products[tile.product].matrix;
    Out* row = advance((Out*)product.floats, token, product.float_stride);
    Vector<Out, COUNT> before = {};
    if (G::ACCUMULATES) before = load_vector<COUNT, ALIGNED>(row, column, tile.product_width());
    float x[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) x[i] = G::ACCUMULATES ? before[i] + outputs[i] : outputs[i];
    store_vector<ALIGNED>(row, column, tile.product_width(), round_vector<Out, COUNT>(x));
}

// Every tile in a row has the same sums, so the first stores them.
template <class G> DEVICE void store_bias_gradient(Context<G> context, const Tile<G>& tile, int row, float sum) {
    if constexpr (G::MAKES_BIAS_GRADIENT) {
        auto* gradient = (typename G::BiasGradient*)context.args.training.bias_gradient;
        if (tile.column == 0 && row < tile.token_end) store_one(gradient + row, sum);
    }
}

// Called before a tile's main loop, so that its per-element operands are in L2 when the epilogue wants them.
// That would only delay one that has a stage, so it is left out.
// It has no branch: after one, the compiler can take the main loop for divergent, and use no uniform registers.
template <class G, class Consumers>
DEVICE void prefetch_epilogue(Context<G> context, Consumers consumers, const Tile<G>& tile) {
    const Row row = tile.row(tile.token + consumers.thread() % G::TILE_M);
    G::Epilogue::template prefetch<G::TILE_COLUMNS>(context.args.operands, row, {tile.column});
}

// Sorted rows past the last offset belong to no expert. The grid's cast warps make them zeros.
template <class G> DEVICE void clear_unused_rows(Context<G> context, int cast_warp) {
    using Out = typename G::Out;
    const Matrix& out = context.args.products[0].matrix;
    const int first = context.shared.experts.rows.total() + cta_index() * G::CAST_WARPS + cast_warp;
    NO_UNROLL for (int token = first; token < out.rows; token += cta_count() * G::CAST_WARPS) {
        NO_UNROLL for (int column = lane_index(); column < G::width(0); column += 32) {
            advance((Out*)out.floats, token, out.float_stride)[column] = {};
            if (SAME<Out, E4M3> && column % BLOCK == 0) {
                const float of_zeros = Scale::of<typename G::Tokens>(0).value;
                advance(out.scales, column / BLOCK, out.scale_block_stride)[token] = of_zeros;
            }
        }
    }
}
