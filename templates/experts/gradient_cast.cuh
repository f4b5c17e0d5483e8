// The shared pass of the experts' weight gradient, which casts both operands along their tokens.
//
// Each expert's run of tokens is padded with zeros to whole k-blocks, so no block holds two experts' tokens. A unit is
// a transposed strip. The strips of one k-block are numbered together, dy's and then the input's, so the loader's wait
// for the tokens covers the weights too.
//
// The math warps cast it all before their first tile. Until then they have the registers for a whole strip.
#pragma once
#include "gemm/shared_pass.cuh"

// `at` is the strip's corner in the result, and `tokens` are those of its k-block. They may be gathered.
template <class Operand> DEVICE void cast_strip_of_run(const Matrix& matrix, Rows tokens, Coord at) {
    using T = typename Operand::Float;
    using SourcePatch = Patch<T, Operand::ROWS>;
    constexpr int PATCHES = BLOCK / PATCH_ROWS, COLUMNS = SourcePatch::LANE_COLUMNS;

    // Each lane looks up one row of each patch.
    int source[PATCHES];
    UNROLL for (int p = 0; p < PATCHES; ++p) {
        const int token = tokens.first + p * PATCH_ROWS + lane_index();
        source[p] = token >= tokens.end ? -1 : matrix.sources ? matrix.sources[token] : token;
    }

    NO_UNROLL for (int left = at.row; left < at.row + TRANSPOSED_STRIP_ROWS; left += SourcePatch::COLUMNS) {
        SourcePatch patch[PATCHES] = {};
        UNROLL for (int p = 0; p < PATCHES; ++p) {
            UNROLL for (int i = 0; i < 8; ++i) {
                const int row = __shfl_sync(ALL_LANES, source[p], SourcePatch::lane_top(0) + i);
                const T* floats = advance((const T*)matrix.floats, row, matrix.float_stride);
                const Column column = {SourcePatch::lane_left(left)};
                if (row >= 0)
                    patch[p].row[i] =
                        stream_vector<COLUMNS, Operand::ROWS, SourcePatch::HAS_EDGE, false>(floats, column);
            }
        }

        Vector<T, COLUMNS> amax = {};
        UNROLL for (int p = 0; p < PATCHES; ++p) patch[p].update_column_amax(amax);
        SourcePatch::share_column_amax(amax);

        float inverses[COLUMNS];
        UNROLL for (int i = 0; i < COLUMNS; ++i) {
            const Scale scale = Scale::of<Operand>(magnitude(amax[i]));
            const int column = SourcePatch::lane_left(left) + i;
            float* to = advance(matrix.scales, at.k_block, matrix.scale_block_stride) + column;
            store_if(lane_index() < 8 && column < Operand::ROWS, to, scale.value);
            inverses[i] = scale.inverse;
        }
        const int top = at.k_block * BLOCK;
        UNROLL for (int p = 0; p < PATCHES; ++p) {
            // Without a branch between them, ptxas encodes all four before it stores one, and runs out of registers.
            if (tokens.first + p * PATCH_ROWS < tokens.end)
                patch[p].store(matrix, top + BLOCK, top + p * PATCH_ROWS, left, [&](int i) { return inverses[i]; });
            else
                SourcePatch{}.store(matrix, top + BLOCK, top + p * PATCH_ROWS, left, [](int) { return 0.f; });
        }
    }
}

// One warp draws and casts strips until none remain.
template <class G> DEVICE void cast_both_operands(Context<G> context) {
    constexpr int DY_ROWS = ceil_div(G::Tokens::ROWS, TRANSPOSED_STRIP_ROWS) * TRANSPOSED_STRIP_ROWS;
    const SharedPass<G, typename G::Tokens> pass = {context};
    int next = lane_index() == 0 ? pass.draw(1) : 0;
    NO_UNROLL for (int ticket = uniform(next); ticket < pass.units(); ticket = uniform(next)) {
        if (lane_index() == 0) next = pass.draw(1);
        const Coord unit = pass.locate(ticket);
        const Rows tokens = context.shared.experts.template rows_from<BLOCK>(unit.k_block * BLOCK, 0);
        if (unit.row < DY_ROWS) {
            cast_strip_of_run<typename G::Tokens>(context.args.tokens.matrix, tokens, unit);
        } else {
            const Coord of_input = {unit.row - DY_ROWS, unit.k_block};
            cast_strip_of_run<typename G::Weights>(context.args.weights[0].matrix, tokens, of_input);
        }
        __syncwarp();  // every lane's stores, before one publishes them
        if (lane_index() == 0) pass.publish(unit);
    }
}

// By one warp, once the previous kernel has written the bounds. The table's tile rows are k-blocks here.
template <class G> DEVICE void schedule_k_blocks(Context<G> context) {
    auto& table = context.shared.experts;
    table.template count<BLOCK>(context.args.expert_rows.bounds, context.args.plan.k);
    __syncwarp();  // the last lane's totals, before the first reads them
    const Raster& planned = context.args.plan.token_pass.units;
    if (lane_index() == 0) table.token_units = planned.over(planned.group_rows.value, table.tile_rows.total());
}
