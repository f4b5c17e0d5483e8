// The shared pass of the experts' weight gradient, which casts both operands along their tokens.
//
// Each expert's run of tokens is padded with zeros to whole k-blocks, so no block holds two experts' tokens. A unit is
// a transposed strip. The strips of one k-block are numbered together, dy's and then the input's, so the loader's wait
// for the tokens covers the weights too.
//
// The math warps cast between tiles, when they have the registers for a whole strip. In the workspace each k-block is
// a matrix of its own, below the one before, so that a strip and a stage are each one piece of memory.
#pragma once
#include "experts/pacing.cuh"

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
        Matrix block = matrix;
        block.values = advance(matrix.values, at.k_block, Operand::ROWS * BLOCK);
        block.value_stride = BLOCK;
        UNROLL for (int p = 0; p < PATCHES; ++p) {
            // Without a branch between them, ptxas encodes all four before it stores one, and runs out of registers.
            if (tokens.first + p * PATCH_ROWS < tokens.end)
                patch[p].store(block, BLOCK, p * PATCH_ROWS, left, [&](int i) { return inverses[i]; });
            else
                SourcePatch{}.store(block, BLOCK, p * PATCH_ROWS, left, [](int) { return 0.f; });
        }
    }
}

template <class G> DEVICE void cast_gradient_strip(Context<G> context, Coord unit) {
    constexpr int DY_ROWS = ceil_div(G::Tokens::ROWS, TRANSPOSED_STRIP_ROWS) * TRANSPOSED_STRIP_ROWS;
    const Rows tokens = context.shared.experts.template rows_from<BLOCK>(unit.k_block * BLOCK, 0);
    if (unit.row < DY_ROWS) {
        cast_strip_of_run<typename G::Tokens>(context.args.tokens.matrix, tokens, unit);
    } else {
        const Coord of_input = {unit.row - DY_ROWS, unit.k_block};
        cast_strip_of_run<typename G::Weights>(context.args.weights[0].matrix, tokens, of_input);
    }
}

// Before a tile. The warps draw a strip each at once, since the tile would wait for any one of them.
template <class G, class Consumers>
DEVICE void cast_both_operands(Context<G> context, Consumers consumers, const Scheduler<G>& scheduler) {
    constexpr int WARPS = Consumers::WARPS;
    const SharedPass<G, typename G::Tokens> pass = {context};
    const int due = gradient_strips_due(scheduler);
    const bool draws = consumers.thread() == 0;
    const bool publishes = consumers.warp == WARPS - 1 && lane_index() < WARPS;
    int& ticket = context.shared.token_ticket;

    if (scheduler.is_first()) {
        if (draws) ticket = pass.draw(WARPS);
        consumers.sync();
    }
    NO_UNROLL for (int first = uniform(ticket); first < due; first = uniform(ticket)) {
        const int next = draws ? pass.draw(WARPS) : 0;
        if (first + consumers.warp < pass.units()) cast_gradient_strip(context, pass.locate(first + consumers.warp));
        consumers.sync();  // every warp's stores, before they are published; and its read of the ticket
        if (draws) ticket = next;
        consumers.sync();
        if (publishes && first + lane_index() < pass.units()) pass.publish(pass.locate(first + lane_index()));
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
