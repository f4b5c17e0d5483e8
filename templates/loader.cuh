// The loader warp fills the ring. One lane drives TMA; the whole warp polls the shared pass and fetches the scales
// that TMA cannot address.
#pragma once
#include "schedule.cuh"
#include "shared_pass.cuh"

// A tile arrives as two boxes when a pair loads half each, or when its gate and up rows lie apart.
constexpr int WEIGHT_BOXES = Weights::MULTICAST || Epilogue::GATED ? 2 : 1;
constexpr int WEIGHT_BOX_ROWS = Weights::TILE_ROWS / WEIGHT_BOXES;

// The previous kernel may still be writing the weights, so until it ends they go no further than L2.
DEVICE void prefetch_weights(const Arguments& args) {
    if (lane_index() == 0) {
        prefetch_map(args.weight_map), prefetch_map(args.token_map);
        if (args.token_scales_by_tma) prefetch_map(args.token_scale_map);
        if (WEIGHT_GRADIENT) prefetch_map(args.weight_scale_map);
    }
    if (Weights::SOURCE == Source::SHARED_PASS || GROUPED) return;  // which experts have rows is not known yet
    const Tile tile = Schedule(args).tile();
    if constexpr (Weights::SOURCE == Source::FP8) {
        const int block = min(tile.first_block + lane_index() / 2 * 2, tile.end_block - 1);
        prefetch_line(scale_at<Weights>(args.weights, tile.weight_row(lane_index() % 2 * (Weights::TILE_ROWS - 1)), block));
    }
    const int end = min(tile.end_block, tile.first_block + args.prefetch_blocks);
    if (elect_one()) {
        NO_UNROLL for (int block = tile.first_block; block < end; ++block)
            UNROLL for (int box = 0; box < WEIGHT_BOXES; ++box)
                if (!Weights::MULTICAST || box == cluster_rank()) tma_prefetch(args.weight_map, block * BLOCK, tile.weight_row(box * WEIGHT_BOX_ROWS));
    }
}

struct Loader {
    const Arguments& args;
    Shared& shared;
    Frontier<Tokens> token_frontier = {Pass<Tokens>(args)};
    Frontier<Weights> weight_frontier = {Pass<Weights>(args)};
    const int rank = cluster_rank();
    Ring ring;

    DEVICE void load_weights(const Tile& tile, int block, Ring at) const {
        const int stage = at.stage;
        if (WEIGHT_GRADIENT) tma_load<false>(shared.weight_scales[at.count % SCALE_RING], args.weight_scale_map, tile.column, block, shared.full[stage]);
        UNROLL for (int i = 0; i < (Weights::MULTICAST ? 1 : WEIGHT_BOXES); ++i) {
            const int first = (Weights::MULTICAST ? rank : i) * WEIGHT_BOX_ROWS;
            u8* to = shared.weights[stage] + first * BLOCK;
            if (!Weights::MULTICAST && args.weights_read_once) tma_load_once(to, args.weight_map, block * BLOCK, tile.stack_row(first), shared.full[stage]);
            else tma_load<Weights::MULTICAST>(to, args.weight_map, block * BLOCK, tile.stack_row(first), shared.full[stage]);
        }
    }

    // Makes the loader's one arrival on the stage. Bytes may land before they are announced.
    DEVICE void load_tokens(const Tile& tile, int block, int stage) const {
        u8* to = shared.tokens[stage];
        Barrier& full = shared.full[stage];
        if constexpr (Tokens::SOURCE == Source::IN_STAGE) {
            Barrier& landed = shared.floats_landed[stage];
            landed.arrive_and_expect(args.token_bytes);
            UNROLL for (int half = 0; half <= Tokens::Prologue::GATED; ++half)
                tma_load<false>(to + half * TOKEN_TILE_BYTES, args.token_map, half * Tokens::WIDTH + block * BLOCK, tile.token, landed);
            full.arrive_and_expect(WEIGHT_STAGE_BYTES);
        } else {
            const int first = Tokens::MULTICAST ? rank * Tokens::TILE_ROWS / 2 : 0;
            full.arrive_and_expect(WEIGHT_STAGE_BYTES + WEIGHT_GRADIENT * WEIGHT_SLOTS * sizeof(float) + args.token_bytes);
            tma_load<Tokens::MULTICAST>(to + first * BLOCK, args.token_map, block * BLOCK, tile.token + first, full);
            const int first_scale = tile.token - tile.first_slot();
            if (!WHOLE_ROWS && (Tokens::SOURCE == Source::SHARED_PASS || WEIGHT_GRADIENT || args.token_scales_by_tma))
                tma_load<false>(shared.token_scales[stage], args.token_scale_map, first_scale, scale_of(block), full);
            if (SUMS_ROWS) tma_load<false>(shared.row_sums[stage], args.token_scale_map, first_scale, scales_in(k_blocks(args)) + block, full);
        }
    }

    // Four bytes at a time, from any layout. Ordinary copies are slow beside wgmma, so the weights' scales are
    // fetched for a run of blocks at once, and the tokens' only if their owner laid them out against TMA.
    DEVICE void copy_scales(const Tile& tile, int block, int count, bool of_tokens) const {
        if constexpr (Weights::SOURCE != Source::IN_STAGE) {
            NO_UNROLL for (u32 i = lane_index(); i < count * WEIGHT_SLOTS; i += 32) {
                const int ahead = i / WEIGHT_SLOTS, slot = i % WEIGHT_SLOTS;
                copy_float(&shared.weight_scales[(ring.count + ahead) % SCALE_RING][slot],
                           scale_at<Weights>(weight_of<Weights>(args.weights, tile.expert), tile.weight_row(slot * Weights::ROWS_PER_SLOT), block + ahead));
            }
        }
        if (of_tokens) {
            NO_UNROLL for (int i = lane_index(); i < Tokens::TILE_ROWS; i += 32)
                copy_float(&shared.token_scales[ring.stage][tile.first_slot() + i], scale_at<Tokens>(args.tokens, tile.token + i, block));
        }
        if (of_tokens || lane_index() < count * WEIGHT_SLOTS) shared.full[ring.stage].hold_for_copies();
        __syncwarp();  // every hold, before the arrival that could end the phase
    }

    // Weights wait for the tokens' cast too. Sent ahead, they would queue before its accesses and delay everything.
    DEVICE void load_tile(const Tile& tile) {
        constexpr bool COPIES_SCALES = !WHOLE_ROWS && !WEIGHT_GRADIENT;
        const bool copies_token_scales = COPIES_SCALES && Tokens::SOURCE == Source::FP8 && !args.token_scales_by_tma;
        token_frontier.enter(tile.padded_token);
        weight_frontier.enter(padded_weight_row(tile.expert, tile.column));
        NO_UNROLL for (int first = tile.first_block, end; first < tile.end_block; first = end) {
            end = COPIES_SCALES ? min(tile.end_block, first + (copies_token_scales ? 1 : SCALE_RUN)) : tile.end_block;
            end = token_frontier.wait_for(first, weight_frontier.wait_for(first, end));
            ring.wait_until_empty(shared);
            if (COPIES_SCALES) copy_scales(tile, first, end - first, copies_token_scales);
            // The whole warp loops, so that TMA's operands stay in uniform registers. A lone lane is too slow for narrow tiles.
            NO_UNROLL for (int block = first; block < end; ++block, ring.advance()) {
                ring.wait_until_empty(shared);
                if (elect_one()) load_tokens(tile, block, ring.stage), load_weights(tile, block, ring);
            }
        }
        if constexpr (WHOLE_ROWS) {
            // Such scales are needed only once, so they follow the tile in a stage of their own.
            ring.wait_until_empty(shared);
            copy_scales(tile, 0, 1, true);
            if (elect_one()) shared.full[ring.stage].arrive();
            ring.advance();
        }
    }

    DEVICE void run() {
        for (Schedule schedule(args); schedule.has_tile(); schedule.advance()) load_tile(schedule.tile());
        if (args.next_may_start == NextKernel::AFTER_LOADS) let_next_kernel_start();
        depart(args, LOADER_WARP);
        // A CTA must outlive its partner's signals to its barriers.
        NO_UNROLL for (int i = 0; PAIRED && i < STAGES; ++i, ring.advance()) ring.wait_until_empty(shared);
    }
};
