// output = epilogue(cast(prologue(tokens)) @ cast(weights).T), in one persistent, warp-specialized kernel.
//
//                     float tokens                    float weights
//                      |        |                      |        |
//     cast warps   shared pass  |                  shared pass  |        shared_pass.cuh, pass_cast.cuh
//                      |        | few tokens           |        | few tokens
//   FP8 tokens --> workspace    |    FP8 weights --> workspace  |
//                      |        |                      |        |
//     loader warp     TMA       | cast warps          TMA      TMA       loader.cuh
//                      v        v                      v        v
//                  [ ring of stages: 128 columns of K each, and their scales ]   pipeline.cuh, stage_cast.cuh
//                                         |
//     math warps       wgmma, then total += product * scales             mainloop.cuh
//                                         |
//                      epilogue and store                                store_many.cuh, store_few.cuh
//
//   barrier           signalled by                              awaited by    meaning
//   full[s]           the loader, its TMA bytes and scale       math warps    stage s may be read
//                     copies; cast warps, if they write it
//   empty[s]          math warps, of both CTAs in a pair        loader        stage s may be overwritten
//   floats_landed[s]  the loader and its TMA bytes              cast warps    stage s's tokens may be cast
//   weights_cast[s]   the math warpgroup whose turn it was      math warps    stage s's weights are FP8
//   counters          any warp of the grid that cast a unit     loader        the workspace holds that block
//   sums_written      the cluster's math warps                  math warps    every split's sums may be read
//   sums_read         the cluster's math warps                  math warps    this CTA's sums may be overwritten
//
// A grouped GEMM differs only in which rows and which weight a tile has: experts.cuh.
// A gradient differs only in that the shared pass transposes, and in where the scales lie: cast_columns.cuh.
// `gemm.cu.j2` defines the constants, the operands' descriptions, `wgmma` and `TileStore` ahead of this file.
#pragma once
#include "loader.cuh"
#include "pass_cast.cuh"

DEVICE void run_math_warp(const Arguments& args, Shared& shared, int warp) {
    Mainloop mainloop = {shared, warp};
    TileStore store = {args, shared, warp};
    // Only experts can leave a CTA with no tile. Any other departs as it starts its last.
    if (GROUPED && !Schedule(args).has_tile()) depart(args, warp);
    for (Schedule schedule(args); schedule.has_tile(); schedule.advance()) {
        help_shared_pass(args, shared, warp, schedule.is_first());
        if (schedule.is_last()) depart(args, warp);
        const Tile tile = schedule.tile();
        if (mainloop.has_no_rows(tile)) {
            mainloop.skip(tile);
            continue;
        }
        prefetch_epilogue(args, tile);
        Totals totals = {};
        mainloop.run(tile, totals);
        store.run(schedule, tile, totals);
    }
    store.drain();
}

DEVICE void run_producer_warp(const Arguments& args, Shared& shared, int warp) {
    if (warp == LOADER_WARP) {
        Loader{args, shared}.run();
    } else {
        if constexpr (HAS_SHARED_PASS) run_shared_pass(args);
        if constexpr (Tokens::SOURCE == Source::IN_STAGE) cast_tokens_in_stages(args, shared, warp - LOADER_WARP - 1);
        depart(args, warp);
        if (GROUPED && args.clears_unused_rows) clear_unused_rows(args, warp - LOADER_WARP - 1, CAST_WARPS);
    }
}

DEVICE void gemm(const Arguments& args) {
    extern __shared__ __align__(1024) u8 shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    const int warp = warp_index();

    shared.init_barriers(warp, args.split.value);
    __syncthreads();
    const bool clustered = PAIRED || (SWAPPED && args.split.value > 1);
    if (clustered) cluster_arrive();
    if (warp == LOADER_WARP) prefetch_weights(args);
    else if (Tokens::SOURCE != Source::FP8 && !Tokens::TRANSPOSED && !WHOLE_ROWS && !GROUPED) prefetch_tokens(args, warp - (warp > LOADER_WARP));
    if (clustered) cluster_wait();

    wait_for_previous_kernel();
    if (args.next_may_start == NextKernel::AT_START) let_next_kernel_start();
    if constexpr (GROUPED) {
        if (warp == LOADER_WARP) schedule_experts(args);
        __syncthreads();
    }

    if (warp < MATH_WARPS) {
        if constexpr (MATH_REGISTERS > 0) grow_registers<MATH_REGISTERS>();
        run_math_warp(args, shared, warp);
    } else {
        if constexpr (MATH_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
        run_producer_warp(args, shared, warp);
    }
}
