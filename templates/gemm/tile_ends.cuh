// A math warp's tiles when K is short: the end of one overlaps the start of the next.
//
// Between two tiles the tensor cores would idle: for an epilogue's arithmetic, and for as long again while the warp
// only waits, for fences, for TMA and for the scheduler's divisions. No register is free for a second accumulator, but
// a large tile has two fragments, which end at different times. So that work goes in the shadows of four products:
//
//   k-block                 fragment    in the product's shadow
//   the last                0           look up the next tile
//   the last                1           finish fragment 0, and send it out
//   the next tile's first   0           finish fragment 1
//   the next tile's first   1           send it out
//
// It hides waits better than arithmetic, since a running wgmma takes half of the cycles in which a warp could issue.
#pragma once
#include "gemm/mainloop.cuh"
#include "gemm/register_epilogue.cuh"

template <class G, class Consumers> struct OverlappedTiles {
    const Context<G> context;
    const Consumers consumers;
    Scheduler<G> scheduler = {context};
    Mainloop<G, Consumers> mainloop = {context, consumers};
    RegisterEpilogue<G, Consumers> epilogue = {context, consumers};
    Accumulator<G, Consumers> sums;
    bool is_unfinished = false;  // fragment 1 of the tile before
    Tile<G> next;
    bool skips_next;

    template <class Prepare> DEVICE void run(Prepare prepare) {
        while (true) {
            const bool has_tile = scheduler.has_tile();
            if (has_tile) prepare(scheduler);
            if (!is_unfinished) look_up_next();
            const Tile<G> tile = next;
            const bool multiplies = has_tile && !skips_next;
            if (is_unfinished && !multiplies) epilogue.template finish_and_send<1>(sums);
            if (!has_tile) break;

            scheduler.advance();
            if (multiplies) multiply(tile);
            else mainloop.skip(tile);
            is_unfinished = multiplies;
        }
        epilogue.drain();
    }

    DEVICE void look_up_next() {
        next = {};
        if (scheduler.has_tile()) next = scheduler.tile();
        skips_next = mainloop.can_skip(next);
    }

    DEVICE void multiply(const Tile<G>& tile) {
        if (is_unfinished) {
            mainloop.template run_product<0, true>(tile, sums, [&] { epilogue.template finish<1>(sums); });
            mainloop.template run_product<1, true>(tile, sums, [&] { epilogue.template send<1>(); });
        } else {
            mainloop.template run_product<0, true>(tile, sums, [] {});
            mainloop.template run_product<1, true>(tile, sums, [] {});
        }
        prefetch_epilogue(context, consumers, tile);
        mainloop.run(tile, sums);
        mainloop.template run_product<0, false>(tile, sums, [&] { look_up_next(); });
        mainloop.template run_product<1, false>(tile, sums, [&] {
            epilogue.start(tile, sums.row_sum);
            epilogue.template finish_and_send<0>(sums);
        });
    }
};
