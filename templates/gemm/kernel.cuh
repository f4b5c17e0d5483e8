// products = epilogue(cast(prologue(tokens)) @ cast(weights).T), in one persistent, warp-specialized kernel.
//
//   role          warps      job                                                         file
//   math warps    0 to 7     wgmma and promotion                                         mainloop.cuh
//                            the epilogue and the store                                  *_epilogue.cuh, split_k.cuh
//                            with a short K, both at once                                tile_ends.cuh
//                            cast the weights' blocks, and tokens that would be late     pass_cast.cuh, stage_cast.cuh
//   loader        8          fills the pipeline's stages, by TMA                         loader.cuh
//   cast warps    9 and on   cast the tokens, and weights that have whole-row scales     pass_cast.cuh, stage_cast.cuh
//                            gather FP8 tokens for experts                               experts/gather.cuh
//   scale warps   12 to 15   only for MXFP4 weights: prepare each stage for decoding     fp4/scale_warps.cuh
//
// In a training step, the three roles may first cast together: casters.cuh. chain.cuh runs several GEMMs.
//
//   mbarrier           signalled by                            awaited by    meaning
//   full[s]            the loader, its TMA bytes and scale     math warps    stage s may be read
//                      copies; cast warps, if they write it
//   empty[s]           math warps, of both CTAs in a pair      loader        stage s may be overwritten
//   tokens_landed[s]   the loader and its TMA bytes            cast warps    stage s's tokens may be cast
//   weights_cast[s]    the math warpgroup whose turn it was    math warps    stage s's weights are FP8
//   prepared[s]        scale warps, once the stage is full     math warps    stage s's MXFP4 may be decoded
//   partials_sent      the bytes that the cluster sends        math warps    this CTA's parcels may be added up
//   partials_read      the cluster's math warps                math warps    the next tile's may be sent
//   amax_mailboxes     the other CTA of a pair, by its bytes   a math warp   the amaxes of its half blocks are known
//   tokens_landed[t]   with casters, the loader and its bytes  math warps    turn t's floats may be read
//   place_landed       the first loader of a pair              the second    the pair's place is known
//   stages_returned    both loaders of a pair                  both          neither CTA still casts in its stages
//
//   named barrier      who meets                               meaning
//   0                  the CTA                                 the mbarriers, and then the expert table, are set up
//   CONSUMER           math warps                              a ticket, amaxes, strips or sums are stored or read
//   DEPARTURE          producers wait; math warps only arrive  the CTA is done with the shared pass's counters
//   WARPGROUP, two     one math warpgroup                      a weight block's amax, ticket or stores are complete
//   TURN, three        math warps, loader and one cast warp    a caster's turn is read, and the one before is stored
//
// The cluster's barrier is used once, so that no CTA signals another's mbarriers before they are set up. Counters in
// global memory tell the loader what the shared pass has cast: shared_pass.cuh.
#pragma once
#include "experts/few_tokens.cuh"
#include "experts/gather.cuh"
#include "experts/gradient_cast.cuh"
#include "fp4/mainloop.cuh"
#include "fp4/scale_warps.cuh"
#include "gemm/casters.cuh"
#include "gemm/loader.cuh"
#include "gemm/pass_cast.cuh"
#include "gemm/staged_epilogue.cuh"
#include "gemm/tile_ends.cuh"

// One tile after another. `tile_ends.cuh` has the other way.
template <class G, class Consumers, class Prepare>
DEVICE void run_tiles(Context<G> context, Consumers consumers, Prepare prepare) {
    using Epilogue = Conditional<G::SPLIT_K, StagedEpilogue<G, Consumers>, RegisterEpilogue<G, Consumers>>;
    using Loop = Conditional<G::DECODES_WEIGHTS, DecodingMainloop<G, Consumers>, Mainloop<G, Consumers>>;
    Loop mainloop = {context, consumers};
    Epilogue epilogue = {context, consumers};
    for (Scheduler<G> scheduler = {context}; scheduler.has_tile(); scheduler.advance()) {
        prepare(scheduler);
        const Tile<G> tile = scheduler.tile();
        if (mainloop.can_skip(tile)) {
            mainloop.skip(tile);
            continue;
        }
        prefetch_epilogue(context, consumers, tile);
        Accumulator<G, Consumers> sums = {};
        mainloop.run(tile, sums);
        if constexpr (G::SPLIT_K) epilogue.run(tile, sums, scheduler.is_first(), scheduler.is_last());
        else epilogue.run(tile.in_product(), sums, mainloop.operand_stage);
    }
    mainloop.release_operand_stage();
    if constexpr (!G::SPLIT_K) epilogue.drain();
}

template <class G, class Consumers> DEVICE void run_math_warp(Context<G> context, Consumers consumers, int warp) {
    if constexpr (G::HAS_CASTERS) Caster<G>{context}.cast_turns(consumers);
    // Only experts and casters can have no tile. Any other CTA departs as it starts its last.
    if ((G::HAS_EXPERTS || G::DRAWS_PLACES) && !Scheduler<G>{context}.has_tile()) {
        context.wait_for_cluster();
        depart(context, warp);
    }
    auto prepare = [&](const Scheduler<G>& scheduler) {
        if constexpr (G::SUMS_BY_EXPERT) cast_both_operands(context, consumers, scheduler);
        else if constexpr (!G::HAS_CASTERS) help_shared_pass(context, consumers, scheduler);
        if (scheduler.is_first()) context.wait_for_cluster();
        if (scheduler.is_last()) depart(context, warp);
    };
    if constexpr (G::OVERLAPS_ENDS) OverlappedTiles<G, Consumers>{context, consumers}.run(prepare);
    else run_tiles(context, consumers, prepare);
    if constexpr (G::COMBINES) combine_finished_columns(context, consumers);
}

template <class G> DEVICE void run_cast_warp(Context<G> context, int warp) {
    const int cast_warp = warp - G::LOADER_WARP - 1;
    if constexpr (G::HAS_CASTERS) Caster<G>{context}.publish_turns(cast_warp);
    else if constexpr (G::HAS_SHARED_PASS && !G::SUMS_BY_EXPERT) run_shared_pass(context);
    if constexpr (G::CASTS_TOKENS_IN_STAGE) cast_tokens_in_stages(context, cast_warp);
    context.wait_for_cluster();
    if constexpr (G::GATHERS_TOKENS) gather_tokens(context, cast_warp);
    depart(context, warp);
    if constexpr (G::HAS_EXPERTS && G::HAS_EXPERT_TABLE) {
        if (context.args.expert_rows.clears_unused_rows) clear_unused_rows(context, cast_warp);
    }
}

template <class G> DEVICE void run_loader(Context<G> context) {
    if constexpr (G::HAS_CASTERS) Caster<G>{context}.draw_turns();
    Loader<G>{context}.run();
}

// All that may overlap the previous kernel, which can still be writing any input. So it only prefetches into L2.
template <class G> DEVICE void start_up(Context<G> context, int warp) {
    using Tokens = typename G::Tokens;
    constexpr bool KNOWS_FIRST_STRIPS = !Tokens::TRANSPOSED && !Tokens::BOTH_WAYS && !G::WHOLE_ROWS && !G::HAS_EXPERTS;
    if (warp == G::LOADER_WARP) Loader<G>::prefetch_maps(context);
    if (G::SPLIT_K && warp == G::WARPS - 1) context.init_split_barriers();
    context.shared.init_barriers(warp);
    if constexpr (G::DECODES_WEIGHTS) context.shared.decode.init();
    __syncthreads();
    if (context.is_clustered()) cluster_arrive();
    if (warp == G::LOADER_WARP) {
        Loader<G>::prefetch(context);
        if constexpr (G::HAS_CASTERS) Caster<G>{context}.prefetch();
    } else if constexpr (Tokens::SOURCE != Source::FP8 && KNOWS_FIRST_STRIPS) {
        prefetch_tokens(context, warp < G::LOADER_WARP ? warp : warp - 1);
    }
    if constexpr (G::EXPERTS == 0) prefetch_exponents(context, warp);
    if constexpr (G::LISTS_EXPERTS) {
        if (warp == G::LOADER_WARP) prepare_list(context);
    }
}

template <class G> DEVICE void find_experts(Context<G> context, int warp) {
    if (warp == G::LOADER_WARP) {
        if constexpr (G::LISTS_EXPERTS) list_experts(context);
        else if constexpr (G::SUMS_BY_EXPERT) schedule_k_blocks(context);
        else schedule_experts(context);
    }
    __syncthreads();
}

template <class G> DEVICE void run_gemm(Context<G> context) {
    const int warp = warp_index();
    start_up(context, warp);
    if constexpr (G::COMBINES) {  // `experts/few_tokens.cuh` says why it need not wait for this
        find_experts(context, warp);
        if (warp == G::LOADER_WARP) Loader<G>{context}.load_first_weights();
        prefetch_exponents(context, warp);
    }
    if (G::HAS_CASTERS && context.is_clustered()) cluster_wait();
    wait_for_previous_kernel();
    if (context.args.plan.next_may_start == NextKernel::AT_START) let_next_kernel_start();
    if constexpr (G::EXPERTS > 0 && !G::COMBINES) find_experts(context, warp);

    if (warp < G::MATH_WARPS) {
        if constexpr (G::MATH_REGISTERS > 0) grow_registers<G::MATH_REGISTERS>();
        run_math_warp(context, typename G::Consumers{warp}, warp);
    } else if (G::DECODES_WEIGHTS && warp >= G::FIRST_SCALE_WARP) {
        run_scale_warp(context, warp);
    } else {
        if constexpr (G::MATH_REGISTERS > 0) shrink_registers<G::PRODUCER_REGISTERS>();
        if (warp == G::LOADER_WARP) run_loader(context);
        else run_cast_warp(context, warp);
    }

    if constexpr (FOR_RACECHECK) {  // only this tells it that a CTA has outlived its neighbours' reads
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;");
    }
}
