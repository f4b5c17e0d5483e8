// The loader warp fills the ring. One lane drives TMA for the FP8 tiles. All lanes fetch the scales, four bytes
// at a time, because TMA would demand a layout that checkpoints do not have.
#pragma once
#include "schedule.cuh"
#include "shared_pass.cuh"

// A tile arrives as two boxes when a pair loads half each, or when its gate and up rows lie apart.
constexpr int WEIGHT_BOXES = Weights::MULTICAST || Epilogue::GATED ? 2 : 1;
constexpr int WEIGHT_BOX_ROWS = Weights::TILE_ROWS / WEIGHT_BOXES;

// The previous kernel may still be writing the weights, so until it ends they go no further than L2.
DEVICE void prefetch_weights(const Arguments& args) {
    if (lane_index() == 0) {
        prefetch_map(args.weight_map);
        if (Tokens::SOURCE != Source::IN_STAGE) prefetch_map(args.token_map);
    }
    const Schedule schedule(args);
    if (Weights::SOURCE == Source::SHARED_PASS || !schedule.has_tile()) return;
    const Tile tile = schedule.tile();
    const int end = min(tile.end_block, tile.first_block + args.prefetch_blocks);
    if (elect_one()) {
        NO_UNROLL for (int block = tile.first_block; block < end; ++block)
            UNROLL for (int box = 0; box < WEIGHT_BOXES; ++box)
                if (!Weights::MULTICAST || box == schedule.rank()) tma_prefetch(args.weight_map, block * BLOCK, tile.weight_row(box * WEIGHT_BOX_ROWS));
    }
}

struct Loader {
    const Arguments& args;
    Shared& shared;
    Frontier<Tokens> token_frontier = {token_pass(args)};
    Frontier<Weights> weight_frontier = {weight_pass(args)};

    // Slots past the operand's end repeat its last scale; their products are never stored.
    template <class Operand, class RowOf>
    DEVICE static void copy_scales(float* to, const float* from, const Matrix& matrix, int block, RowOf row_of) {
        constexpr int SLOTS = Operand::TILE_ROWS / Operand::ROWS_PER_SLOT;
        UNROLL for (int first = 0; first < SLOTS; first += 32) {
            const int slot = first + lane_index(), row = min(row_of(slot * Operand::ROWS_PER_SLOT), matrix.rows - 1);
            if (SLOTS % 32 == 0 || slot < SLOTS)
                copy_float(to + slot, step_by(step_by(from, block, matrix.scale_block_stride), (u32)row / Operand::SCALE_ROWS, matrix.scale_row_stride));
        }
    }

    DEVICE void load_weights(const Tile& tile, int block, int stage, int rank) {
        weight_frontier.wait_for(block);
        if (elect_one()) {
            Barrier& full = shared.full[stage];
            full.arrive_and_expect(WEIGHT_STAGE_BYTES + (Tokens::SOURCE == Source::IN_STAGE ? 0 : TOKEN_STAGE_BYTES));
            const u64 policy = eviction_policy(args.tune & 1);
            UNROLL for (int i = 0; i < (Weights::MULTICAST ? 1 : WEIGHT_BOXES); ++i) {
                const int first = (Weights::MULTICAST ? rank : i) * WEIGHT_BOX_ROWS;
                u8* to = shared.weights[stage] + first * BLOCK;
                if (Weights::MULTICAST) tma_load_to_pair(to, args.weight_map, block * BLOCK, tile.weight_row(first), full, policy);
                else tma_load(to, args.weight_map, block * BLOCK, tile.weight_row(first), full, policy);
            }
        }
        if constexpr (Weights::SOURCE != Source::IN_STAGE)
            copy_scales<Weights>(shared.scales[stage].weights, args.weights.scales, args.weights, block, [&](int i) { return tile.weight_row(i); });
    }

    DEVICE void load_tokens(const Tile& tile, int block, int stage, int rank) {
        if constexpr (Tokens::SOURCE != Source::IN_STAGE) {
            token_frontier.wait_for(block);
            if (elect_one()) {
                const int first = Tokens::MULTICAST ? rank * Tokens::TILE_ROWS / 2 : 0;
                u8* to = shared.tokens[stage] + first * BLOCK;
                if (Tokens::MULTICAST) tma_load_to_pair(to, args.token_map, block * BLOCK, tile.token + first, shared.full[stage], eviction_policy(false));
                else tma_load(to, args.token_map, block * BLOCK, tile.token, shared.full[stage], eviction_policy(false));
            }
            auto row_of = [&](int i) { return tile.token + i; };
            copy_scales<Tokens>(shared.scales[stage].tokens, args.tokens.scales, args.tokens, block, row_of);
            if (SUMS_ROWS) copy_scales<Tokens>(shared.scales[stage].row_sums, args.tokens.row_sums, args.tokens, block, row_of);
        }
        shared.full[stage].arrive_after_copies();
    }

    DEVICE void run() {
        Ring ring;
        for (Schedule schedule(args); schedule.has_tile(); schedule.advance()) {
            const Tile tile = schedule.tile();
            const int rank = schedule.rank();
            token_frontier.enter(tile.token);
            weight_frontier.enter(tile.column);

            // The weights need not wait for the tokens' cast, so at the start they fill the whole ring.
            int weights_loaded = tile.first_block;
            if (Tokens::SOURCE == Source::SHARED_PASS && schedule.is_first()) {
                NO_UNROLL for (int stage = 0; stage < STAGES && weights_loaded < tile.end_block; ++stage) load_weights(tile, weights_loaded++, stage, rank);
            }
            NO_UNROLL for (int block = tile.first_block; block < tile.end_block; ++block, ring.advance()) {
                if (block >= weights_loaded) {
                    ring.wait_until_empty(shared);
                    load_weights(tile, block, ring.stage, rank);
                }
                load_tokens(tile, block, ring.stage, rank);
            }
        }
        if (args.next_may_start == 2) let_next_kernel_start();
        // A CTA must outlive the copies into its shared memory, and its partner's signals to its barriers.
        NO_UNROLL for (int i = 0; i < STAGES; ++i, ring.advance()) ring.wait_until_empty(shared);
    }
};
