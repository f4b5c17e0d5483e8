// Who casts the units of a shared pass: the cast warps all the time, and the math warps when they would only wait.
// `casters.cuh` has the other way.
#pragma once
#include "cast/rows.cuh"
#include "experts/pacing.cuh"

// The first strips' input, spread over all warps of the grid.
template <class G> DEVICE void prefetch_tokens(Context<G> context, int warp) {
    using Tokens = typename G::Tokens;
    constexpr int LINE_COLUMNS = 128 / sizeof(typename Tokens::Float);
    const SharedPass<G, Tokens> pass = {context};
    const int ticket = warp * cta_count() + cta_index();
    if (ticket >= pass.plan().prefetch) return;
    const Coord strip = pass.locate(ticket);
    const auto* row = Tokens::float_row(context.args.tokens.matrix, strip.row + lane_index() / 2);
    UNROLL for (int offset = 0; offset < BLOCK; offset += 2 * LINE_COLUMNS) {
        const int column = strip.k_block * BLOCK + offset + lane_index() % 2 * LINE_COLUMNS;
        if (column < Tokens::K) prefetch_line(row + column);
    }
}

// In what follows a warp has a batch of units, and each of its first `count` lanes names one as `mine`.

DEVICE Coord of_lane(Coord mine, int lane) {
    return {__shfl_sync(ALL_LANES, mine.row, lane), __shfl_sync(ALL_LANES, mine.k_block, lane)};
}

template <class G> DEVICE void cast_token_units(Context<G> context, Coord mine, int count) {
    using Tokens = typename G::Tokens;
    const auto& args = context.args;
    const Matrix& tokens = args.tokens.matrix;
    Strip my_strip = {mine, tokens.rows, 0};
    if constexpr (G::HAS_EXPERTS) {
        // Padding is published like the rest, but only real units are handed to the first lanes and cast.
        int real = 0;
        NO_UNROLL for (int i = 0; i < count; ++i) {
            const Coord unit = of_lane(mine, i);
            const Rows rows = Scheduler<G>::rows_from(context, unit.row);
            if (rows.first < rows.end) {
                if (lane_index() == real) my_strip = {{rows.first, unit.k_block}, rows.end, rows.expert};
                ++real;
            }
        }
        if (real == 0) return;
        count = real;
    }

    auto strip_at = [&](int lane) {
        Strip strip = {of_lane(my_strip, lane), my_strip.end_row, 0};
        if constexpr (G::HAS_EXPERTS) {
            strip.end_row = __shfl_sync(ALL_LANES, my_strip.end_row, lane);
            strip.expert = __shfl_sync(ALL_LANES, my_strip.expert, lane);
        }
        return strip;
    };
    if constexpr (Tokens::TRANSPOSED) {
        NO_UNROLL for (int i = 0; i < count; ++i)
            cast_transposed_strip<Tokens, Tokens::ROWS>(tokens, args.plan.k, strip_at(i), args.training.sums_columns);
    } else if constexpr (G::WHOLE_ROWS) {
        NO_UNROLL for (int i = 0; i < count; ++i)
            cast_whole_row<Tokens>(tokens, args.operands, {strip_at(i).row, strip_at(i).expert});
    } else {
        cast_strips<Tokens>(tokens, args.operands, count, strip_at);
    }
}

template <class G> DEVICE void cast_weight_rows(Context<G> context, Coord mine, int count) {
    NO_UNROLL for (int i = 0; i < count; ++i) {
        const WeightUnit unit = weight_unit(context, of_lane(mine, i));
        if (unit.coord.row < unit.weight.rows)
            cast_whole_row<typename G::Weights>(unit.weight, nullptr, {unit.coord.row, 0});
    }
}

// A 128x128 block of the tokens is eight strips, and two transposed ones. So whoever casts its first or its fifth strip
// also makes half of its transposed copy, while the block is still in L2.
template <class G> DEVICE void copy_transposed(Context<G> context, Coord mine, int count) {
    using Tokens = typename G::Tokens;
    const TrainingStep& training = context.args.training;
    const int height = context.args.tokens.matrix.rows;
    u32 lanes = __ballot_sync(ALL_LANES, lane_index() < count && mine.row % TRANSPOSED_STRIP_ROWS == 0);
    NO_UNROLL for (; lanes; lanes &= lanes - 1) {
        const Coord strip = of_lane(mine, __ffs(lanes) - 1);
        const Coord in_copy = {strip.k_block * BLOCK + int((u32)strip.row % BLOCK), int((u32)strip.row / BLOCK)};
        cast_transposed_strip<Tokens, Tokens::K>(training.transposed_copy, height, in_copy, training.sums_columns);
    }
}

// One warp casts and publishes up to 32 units of rows. It calls `draw_next` when it is nearly free for more.
template <class G, class Operand, class Draw>
DEVICE void cast_units(SharedPass<G, Operand> pass, int first, int count, Draw draw_next) {
    constexpr bool OF_TOKENS = SharedPass<G, Operand>::OF_TOKENS;
    const Coord mine = pass.locate(first + min(lane_index(), count - 1));
    if constexpr (OF_TOKENS) cast_token_units(pass.context, mine, count);
    else cast_weight_rows(pass.context, mine, count);
    __syncwarp();  // every lane's stores, before another lane publishes them

    const bool copies = OF_TOKENS && pass.context.copies_transposed();
    if (!copies) draw_next();  // before publishing, so that the two trips to L2 overlap
    if (lane_index() < count) pass.publish(mine);
    if constexpr (G::MAY_COPY_TRANSPOSED) {
        if (copies) {  // nothing in this launch waits for the copy, so it comes last
            copy_transposed(pass.context, mine, count);
            draw_next();
        }
    }
}

// One warp draws and casts units of rows until none remain.
template <class G, class Operand> DEVICE void cast_remaining_rows(SharedPass<G, Operand> pass) {
    // The first draw is one unit, since every tile is waiting for it. Later ones are larger, to share a fence.
    int drawn = 1;
    int ticket = lane_index() == 0 ? pass.draw(drawn) : 0;
    while (true) {
        const int first = __shfl_sync(ALL_LANES, ticket, 0);
        const int count = min(drawn, pass.units() - first);
        if (count <= 0) return;
        const bool more_remain = first + count < pass.units();
        drawn = pass.plan().batch;
        cast_units(pass, first, count, [&] {
            if (more_remain && lane_index() == 0) ticket = pass.draw(drawn);
        });
        if (!more_remain) return;
    }
}

// The cast warps' job. They leave weight blocks alone: one warp takes so long over a block that every tile would wait.
template <class G> DEVICE void run_shared_pass(Context<G> context) {
    if constexpr (G::Tokens::SOURCE == Source::SHARED_PASS)
        cast_remaining_rows(SharedPass<G, typename G::Tokens>{context});
    if constexpr (G::Weights::SOURCE == Source::SHARED_PASS && G::WHOLE_ROWS)
        cast_remaining_rows(SharedPass<G, typename G::Weights>{context});
}

// ---- Help from the math warps, which would otherwise only wait

template <class G, class Consumers>
DEVICE void help_with_tokens(Context<G> context, Consumers consumers, bool is_first_tile) {
    const SharedPass<G, typename G::Tokens> pass = {context};
    const int units = is_first_tile ? pass.plan().first_help : pass.plan().later_help;
    if (units == 0) return;

    // One draw serves all the warps: atomics on one address queue up. Drawing on after the end could overflow.
    int& ticket = context.shared.token_ticket;
    if (consumers.thread() == 0 && ticket < pass.units()) ticket = pass.draw(units);
    consumers.sync();
    const int drawn = ticket;
    consumers.sync();  // all have read it before the next draw

    const int end = min(drawn + units * (consumers.warp + 1) / Consumers::WARPS, pass.units());
    NO_UNROLL for (int first = drawn + units * consumers.warp / Consumers::WARPS; first < end; first += 32)
        cast_units(pass, first, min(32, end - first), [] {});
}

// A warpgroup draws and casts the weights' blocks, until it holds a ticket from `end` on.
template <class G, class Consumers>
DEVICE void cast_weight_blocks(Context<G> context, Consumers consumers, bool holds_ticket, int end) {
    const SharedPass<G, typename G::Weights> pass = {context};
    const Warpgroup warpgroup = context.warpgroup_of(consumers.warp);
    int& ticket = context.shared.weight_ticket[consumers.warpgroup()];
    const bool draws = threadIdx.x % 128 == 0;
    const bool publishes = threadIdx.x % 128 == 32;

    if (!holds_ticket) {
        if (draws) ticket = pass.draw(1);
        warpgroup.sync();
    }
    // A release waits for the warpgroup's stores to land, so it is put off until the next block's loads wait too.
    Coord stored = {-1};
    auto publish = [&] {
        if (publishes && stored.row >= 0) pass.publish(stored);
    };
    NO_UNROLL while (ticket < end) {
        const Coord padded = pass.locate(ticket);
        const int next = draws ? pass.draw(1) : 0;
        const WeightUnit unit = weight_unit(context, padded);
        cast_block<typename G::Weights>(unit.weight, unit.coord, warpgroup, publish);
        if (draws) ticket = next;
        warpgroup.sync();  // the warpgroup's stores, before one thread publishes them
        stored = padded;
    }
    publish();
}

// The first tiles need most of a dense weight between them, so all of it is cast before they start.
template <class G, class Consumers>
DEVICE void help_shared_pass(Context<G> context, Consumers consumers, const Scheduler<G>& scheduler) {
    const bool is_first_tile = scheduler.is_first();
    if constexpr (G::Tokens::SOURCE == Source::SHARED_PASS) help_with_tokens(context, consumers, is_first_tile);
    if constexpr (G::Weights::SOURCE == Source::SHARED_PASS) {
        const SharedPass<G, typename G::Weights> pass = {context};
        if constexpr (G::WHOLE_ROWS) {
            if (is_first_tile) cast_remaining_rows(pass);
        } else if constexpr (G::HAS_EXPERTS) {
            cast_weight_blocks(context, consumers, !is_first_tile, weight_blocks_due(scheduler));
        } else if (is_first_tile) {
            cast_weight_blocks(context, consumers, false, pass.units());
        }
    }
}
