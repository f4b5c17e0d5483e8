// How each step of a chain gets its tokens.
//
// A step's epilogue casts what it stores, after the next step's prologue, into a workspace. Each of the step's CTAs
// then bumps a counter, and the next step's loaders wait for them all. That order also covers whatever an earlier
// step wrote, such as a residual, and the shared memory through which the last step's sums were added up.
#pragma once
#include "cast/rows.cuh"
#include "gemm/staged_epilogue.cuh"

// Of the step that takes the tokens.
template <class G> struct HandOver {
    using Tokens = typename G::Tokens;
    using Prologue = typename G::Prologue;
    const Context<G> context;

    DEVICE u32* counter() const { return context.args.counters->hand_overs[G::STEP]; }

    // ---- The writers' side

    DEVICE void warm(Column column, float* discarded) const {
        Prologue::warm_columns(context.args.operands, {}, column, discarded);
    }

    // A warp's row block, as the step before has stored it.
    template <class Values> DEVICE WarpBlock cast(Row row, int column, const Values& stored) const {
        float x[4], unused[4], term[4], sum = 0;
        UNROLL for (int i = 0; i < 4; ++i) x[i] = stored[i];
        Prologue::apply(context.args.operands, row, {column}, x, unused, term);
        UNROLL for (int i = 0; i < 4; ++i) {
            const bool is_inside = !Tokens::HAS_EDGE || column + i < Tokens::K;
            x[i] = is_inside ? x[i] : 0;
            if (Prologue::SUMS_ROWS && is_inside) sum += term[i];
        }
        if constexpr (Prologue::SUMS_ROWS) {
            UNROLL for (int distance = 1; distance < 32; distance *= 2)
                sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        }
        return WarpBlock::of<Tokens>(x, sum);
    }

    DEVICE void store(const WarpBlock& block, int token, int column) const {
        const Matrix& to = context.args.tokens.matrix;
        block.store(to, token, column, token < to.rows && column < Tokens::K);
        store_block_sum<Tokens>(to, token, lane_index() == 0 ? to.rows : 0, column / BLOCK, block.sum);
    }

    template <class Consumers> DEVICE void publish(Consumers consumers) const {
        consumers.sync();  // every warp's stores, before one thread releases them
        if (consumers.thread() == 0) increment_release(counter());
    }

    // ---- The readers' side, by one warp of each

    DEVICE void wait() const {
        if (lane_index() == 0) {
            while (load_relaxed(counter()) < context.args.plan.step.writers) {}
            fence_acquire();
        }
        __syncwarp();          // that lane's acquire, before any lane's loads
        fence_async_global();  // the writers' ordinary stores, before TMA reads them
    }

    // Readers count on from the writers' total, and the last one wraps the counter round to zero.
    DEVICE void leave() const {
        const Plan& plan = context.args.plan;
        const u32 readers = plan.step.teams * plan.split.value;
        if (lane_index() == 0) increment_wrapping(counter(), plan.step.writers + readers - 1);
    }
};

// The math warps cast the first step's tokens, a strip each, and hand them over like any other step's.
template <class G, class Consumers> DEVICE void cast_first_tokens(Context<G> context, Consumers consumers) {
    constexpr int K_BLOCKS = G::Tokens::k_blocks();
    const Matrix& tokens = context.args.tokens.matrix;
    const u32 writers = context.args.plan.step.writers, strips = ceil_div(tokens.rows, STRIP_ROWS) * K_BLOCKS;
    const u32 first = consumers.warp * writers + cta_index();
    if (cta_index() >= writers) return;
    NO_UNROLL for (u32 index = first; index < strips; index += Consumers::WARPS * writers) {
        const Strip strip = {{int(index / K_BLOCKS * STRIP_ROWS), int(index % K_BLOCKS)}, tokens.rows, 0};
        cast_strips<typename G::Tokens>(tokens, context.args.operands, 1, [&](int) { return strip; });
    }
    HandOver<G>{context}.publish(consumers);
}
