// The pipeline of stages that carries operands from the producers to the math warps.
#pragma once
#include "gemm/shared_storage.cuh"

// A position in the pipeline. Each role keeps its own, and all visit the stages in the same order.
template <int STAGES, int WEIGHT_SCALE_STAGES> struct RingPosition {
    u32 stage = 0, phase = 0;
    u32 count = 0;  // of stages visited

    DEVICE void advance() {
        ++count;
        if (++stage == STAGES) {
            stage = 0;
            phase ^= 1;
        }
    }

    DEVICE void advance_by(u32 stages) {
        count += stages;
        phase ^= (stage + stages) / STAGES % 2;
        stage = (stage + stages) % STAGES;
    }

    DEVICE u32 weight_scale_stage(u32 ahead = 0) const { return (count + ahead) % WEIGHT_SCALE_STAGES; }
};

template <class G> using PipelineState = RingPosition<G::STAGES, G::WEIGHT_SCALE_STAGES>;

template <class G> struct Pipeline {
    using State = PipelineState<G>;
    SharedStorage<G>& shared;

    // A new barrier counts as having finished the phase before its first, so the first round does not wait.
    DEVICE void producer_acquire(State state) const {
        if constexpr (G::PAIRED) {
            shared.empty[state.stage].acquire_from_cluster(state.phase ^ 1);
            fence_async_from_cluster();
        } else {
            shared.empty[state.stage].wait(state.phase ^ 1);
        }
    }

    // Gathered tokens land by ordinary copies, so a fence lies between them and wgmma. In a chain, `full` tells only
    // of the weights.
    DEVICE bool consumer_test(State state) const {
        bool is_full = shared.full[state.stage].test(state.phase);
        if constexpr (G::CHAINED) is_full &= shared.tokens_landed[state.stage].test(state.phase);
        if constexpr (G::GATHERS_TOKENS) fence_async_shared();
        return is_full;
    }

    DEVICE void consumer_wait(State state) const {
        shared.full[state.stage].wait(state.phase);
        if constexpr (G::CHAINED) shared.tokens_landed[state.stage].wait(state.phase);
        if constexpr (G::GATHERS_TOKENS) fence_async_shared();
    }

    // Without this a stage can be released, and refilled, while the warp's loads from it are still queued.
    DEVICE static void consumer_finish_loads() {
        if constexpr (G::PAIRED) fence_async_to_cluster();  // the partner refills it too
        else fence_async_shared();
        __syncwarp();
    }

    // Each CTA of a pair writes into both, so each hears from the math warps of both.
    DEVICE void consumer_release(State state) const {
        if constexpr (G::PAIRED) shared.empty[state.stage].arrive_as_warp_in(2);
        else shared.empty[state.stage].arrive_as_warp();
    }
};
