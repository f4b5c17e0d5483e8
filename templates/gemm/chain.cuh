// Two to four GEMMs on a few tokens in one launch, each of which reads the product of the one before.
//
// With few tokens a GEMM only streams its weights, and memory would idle between launches. Here the weights and the
// tokens of a stage have a loader each. The weights' loader never waits for a step to end, so it fills the pipeline
// while the grid hands a product on, and the math warps catch up afterwards.
//
//   role             warps     job
//   math warps       0 to 7    as in `kernel.cuh`; they also cast the next step's tokens: `hand_over.cuh`
//   weight loader    8         the weights and their scales, which `full[s]` then tells of
//   token loader     9         waits for the hand-over, and loads the tokens, which `tokens_landed[s]` tells of
//
// Both loaders wait for `empty[s]`. A step waits for other CTAs, so the launch is cooperative: all are resident.
#pragma once
#include "gemm/hand_over.cuh"
#include "gemm/loader.cuh"
#include "gemm/mainloop.cuh"

template <class... Steps> struct ChainArguments;
template <class G> struct ChainArguments<G> { typename G::Arguments first; };
template <class G, class... Later> struct ChainArguments<G, Later...> {
    typename G::Arguments first;
    ChainArguments<Later...> later;
};

template <class G, class... Later>
DEVICE HandOver<G> hand_over_to(const ChainArguments<G, Later...>& steps, SharedStorage<G>& shared) {
    return {{steps.first, shared}};
}

// Runs a role on each step's context, and on the hand-over that ends the step.
template <class G, class... Later, class Role>
DEVICE void run_steps(const ChainArguments<G, Later...>& steps, SharedStorage<G>& shared, Role role) {
    const Context<G> context = {steps.first, shared};
    if constexpr (sizeof...(Later) == 0) {
        role.run(context, NoNextStep{});
    } else {
        role.run(context, hand_over_to(steps.later, shared));
        run_steps(steps.later, shared, role);
    }
}

struct SplitBarriers {
    template <class G, class Next> DEVICE void run(Context<G> context, Next) const { context.init_split_barriers(); }
};

// What a step's loaders will need first. A warp fetches it while the first tokens are handed over.
struct Prefetcher {
    int warp;

    template <class G, class Next> DEVICE void run(Context<G> context, Next) const {
        if (G::STEP == 0 || warp != G::STEP) return;
        Loader<G>::prefetch_maps(context);
        Loader<G>::prefetch(context);
    }
};

// More loads than memory needs only lengthen the queues in which a hand-over waits. So they are kept to a window.
template <class State> struct WeightLoader {
    State state, oldest;  // the window's two ends

    template <class G, class Next> DEVICE void run(Context<G> context, Next) {
        const StepPlan& plan = context.args.plan.step;
        auto& shared = context.shared;
        const State first = state;
        Loader<G> loader = {context};
        bool has_tokens = false;
        for (Scheduler<G> scheduler = {context}; scheduler.has_tile(); scheduler.advance()) {
            NO_UNROLL for (Tile<G> tile = scheduler.tile(); tile.pass < G::PASSES; ++tile.pass) {
                NO_UNROLL for (int k_block = tile.first_k_block; k_block < tile.end_k_block; ++k_block) {
                    loader.state = state;
                    loader.pipeline.producer_acquire(state);
                    has_tokens = has_tokens || state.count >= first.count + G::STAGES ||
                                 uniform(shared.tokens_landed[first.stage].test(first.phase));
                    const u32 window = has_tokens ? plan.window : plan.waiting_window;
                    NO_UNROLL for (; oldest.count + window <= state.count; oldest.advance())
                        shared.full[oldest.stage].wait(oldest.phase);

                    if (u32(k_block - tile.first_k_block) % loader.SCALE_BATCH == 0)
                        loader.copy_scales(tile, k_block, min(loader.SCALE_BATCH, tile.end_k_block - k_block), false);
                    if (elect_one()) {
                        shared.full[state.stage].arrive_and_expect(G::WEIGHT_STAGE_BYTES);
                        loader.load_weights(tile, k_block);
                    }
                    state.advance();
                }
            }
        }
    }
};

template <class State> struct TokenLoader {
    State state;

    template <class G, class Next> DEVICE void run(Context<G> context, Next next) {
        constexpr bool IS_HANDED_OVER = G::STEP > 0 || G::Tokens::SOURCE == Source::SHARED_PASS;
        Scheduler<G> scheduler = {context};
        if (!scheduler.has_tile()) return;
        if (IS_HANDED_OVER) HandOver<G>{context}.wait();
        for (; scheduler.has_tile(); scheduler.advance()) {
            const Tile<G> tile = scheduler.tile();
            NO_UNROLL for (int pass = 0; pass < G::PASSES; ++pass) load(context, tile);
            warm_epilogue_operands(context, tile, next);
        }
        if (IS_HANDED_OVER) HandOver<G>{context}.leave();
    }

    template <class G> DEVICE void load(Context<G> context, const Tile<G>& tile) {
        Loader<G> loader = {context};
        NO_UNROLL for (int k_block = tile.first_k_block; k_block < tile.end_k_block; ++k_block) {
            loader.state = state;
            loader.pipeline.producer_acquire(state);
            if (elect_one()) loader.load_tokens(tile, k_block);
            state.advance();
        }
    }

    // The whole grid waits for a step's last epilogue, and a load that misses L1 queues behind the weights.
    template <class G, class Next>
    DEVICE static void warm_epilogue_operands(Context<G> context, const Tile<G>& tile, Next next) {
        if (FOR_RACECHECK) return;  // these copies do race, for a word that nothing reads
        const OpOperand* operands = context.args.operands;
        const Column column = {tile.column + lane_index() % 16 * 8};
        float* discarded = &context.shared.discarded;
        next.warm(column, discarded);
        warm_bias(context, tile.product, column);
        if (G::Epilogue::GATED) warm_bias(context, 1, column);
        G::Epilogue::warm_columns(operands, {}, column, discarded);

        const SplitKReduction<G, typename G::Consumers> reduction = {context, {}};
        NO_UNROLL for (u32 index = 0; 2 * reduction.own_pair(index) < tile.tokens(); ++index) {
            const Row row = tile.row(2 * reduction.own_pair(index) + lane_index() / 16);
            G::Epilogue::warm_elements(operands, row, column, discarded);
        }
    }
};

template <class State> struct MathWarp {
    int warp;
    State state;

    template <class G, class Next> DEVICE void run(Context<G> context, Next next) {
        using Consumers = typename G::Consumers;
        const Consumers consumers = {warp};
        Scheduler<G> scheduler = {context};
        if (!scheduler.has_tile()) return;
        Mainloop<G, Consumers> mainloop = {context, consumers};
        StagedEpilogue<G, Consumers, Next> epilogue = {context, consumers, next};
        mainloop.state = state;
        for (; scheduler.has_tile(); scheduler.advance()) {
            const Tile<G> tile = scheduler.tile();
            Accumulator<G, Consumers> sums = {};
            mainloop.run(tile, sums);
            if constexpr (G::PASSES == 2) mainloop.template run<1>(tile, sums);
            epilogue.run(tile, sums, scheduler.is_first(), scheduler.is_last());
        }
        state = mainloop.state;
        next.publish(consumers);
    }
};

template <class G, class... Later>
DEVICE void run_chain(const ChainArguments<G, Later...>& steps, SharedStorage<G>& shared) {
    using State = PipelineState<G>;
    constexpr int TOKEN_WARP = G::LOADER_WARP + 1;
    const Context<G> first = {steps.first, shared};
    const int warp = warp_index();
    // Until the previous kernel has ended, it only prefetches into L2.
    if (warp == G::LOADER_WARP) Loader<G>::prefetch_maps(first);
    shared.init_barriers(warp);
    __syncthreads();
    if (warp == G::MATH_WARPS - 1) Loader<G>::prefetch(first);
    if (warp == TOKEN_WARP) {
        run_steps(steps, shared, SplitBarriers{});
        fence_barrier_init();
        fence_async_shared();
    }
    // Only the math warps wait for this. So the launch must have clusters, or that wait would be one for the whole CTA.
    cluster_arrive();
    if (FOR_RACECHECK) cluster_wait();
    wait_for_previous_kernel();
    let_next_kernel_start();

    if (warp < G::MATH_WARPS) {
        if constexpr (G::Tokens::SOURCE == Source::SHARED_PASS) cast_first_tokens(first, typename G::Consumers{warp});
        run_steps(steps, shared, Prefetcher{warp});
        if (!FOR_RACECHECK) cluster_wait();
        run_steps(steps, shared, MathWarp<State>{warp});
    } else if (warp == G::LOADER_WARP) {
        run_steps(steps, shared, WeightLoader<State>{});
    } else {
        run_steps(steps, shared, TokenLoader<State>{});
        wait_for_copies();
    }

    if constexpr (FOR_RACECHECK) {  // only this tells it that a CTA has outlived its neighbours' reads
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;");
    }
}
