// The loader warp fills the pipeline. One lane drives TMA; the whole warp polls the shared pass and fetches the scales
// that TMA cannot address.
#pragma once
#include "gemm/output_buffers.cuh"
#include "gemm/shared_pass.cuh"

template <class G> struct Loader {
    using Tokens = typename G::Tokens;
    using Weights = typename G::Weights;

    // A tile's weights arrive as several boxes when a pair loads half each, or when its gate and up rows lie apart.
    static constexpr int WEIGHT_SHARE = G::WEIGHT_STAGE_ROWS / (Weights::MULTICAST ? 2 : 1);  // that this CTA loads
    static constexpr int WEIGHT_BOX_ROWS = smaller(WEIGHT_SHARE, G::WEIGHT_RUN);
    static constexpr int WEIGHT_SCALE_BYTES = Weights::SCALES_BY_TMA ? G::WEIGHT_SCALES * sizeof(float) : 0;

    // Ordinary copies are slow beside wgmma, so the weights' scales are fetched for this many k-blocks at once.
    static constexpr bool COPIES_SCALES = !G::WHOLE_ROWS && !Weights::SCALES_BY_TMA;
    static constexpr int SCALE_BATCH = G::WEIGHT_SCALE_STAGES - G::STAGES + 1;

    const Context<G> context;
    const typename G::Arguments& args = context.args;
    SharedStorage<G>& shared = context.shared;
    const Pipeline<G> pipeline = {shared};
    CastProgress<G, Tokens> token_progress = {{context}};
    CastProgress<G, Weights> weight_progress = {{context}};
    const int rank = cluster_rank();
    PipelineState<G> state;

    DEVICE static void prefetch_maps(Context<G> context) {
        const auto& args = context.args;
        if (elect_one()) {
            UNROLL for (int i = 0; i < G::WEIGHTS; ++i) prefetch_map(args.weights[i].map);
            if (!G::GATHERS_TOKENS) prefetch_map(args.tokens.map);
            if (args.tokens.scales_by_tma) prefetch_map(args.tokens.scale_map);
            if (Weights::SCALES_BY_TMA) prefetch_map(args.weights[0].scale_map);
            if (G::CHUNK_BYTES > 0) prefetch_map(args.products[0].map);
        }
    }

    // The previous kernel may still be writing the weights, so until it ends they go no further than L2.
    DEVICE static void prefetch(Context<G> context) {
        // Which experts are live is not known yet, and neither is a place that is drawn.
        if (Weights::SOURCE == Source::SHARED_PASS || G::EXPERTS > 0 || G::DRAWS_PLACES) return;
        const auto& args = context.args;
        if (G::CHAINED && !Scheduler<G>{context}.has_tile()) return;
        const Tile<G> tile = Scheduler<G>{context}.tile();
        if constexpr (Weights::SOURCE == Source::FP8) {
            // Even lanes take the tile's first row of scales, and odd ones its last.
            const int k_block = min(tile.first_k_block + lane_index() / 2 * 2, tile.end_k_block - 1);
            const WeightRow at = tile.weight_row(lane_index() % 2 * (G::TILE_N - 1));
            prefetch_line(Weights::scale_at(args.weights[at.weight].matrix, at.row, k_block));
        }
        const int end = min(tile.end_k_block, tile.first_k_block + args.plan.prefetch_blocks);
        if (!elect_one()) return;
        NO_UNROLL for (int k_block = tile.first_k_block; k_block < end; ++k_block) {
            UNROLL for (int row = 0; row < WEIGHT_SHARE; row += WEIGHT_BOX_ROWS) {
                const WeightRow at = tile.weight_row((Weights::MULTICAST ? cluster_rank() * WEIGHT_SHARE : 0) + row);
                const Input& weight = args.weights[at.weight];
                tma_prefetch(weight.map, map_column(weight, at.row, k_block), map_row(at.row));
            }
        }
    }

    // FP4's map counts bytes. It sees interleaved rows in pairs, with each up row beside its gate row.
    DEVICE static int map_row(int row) { return G::Epilogue::INTERLEAVED ? row / 2 : row; }
    DEVICE static int map_column(const Input& weight, int row, int k_block) {
        const int column = k_block * (G::DECODES_WEIGHTS ? BLOCK / 2 : BLOCK);
        return G::Epilogue::INTERLEAVED ? column + row % 2 * weight.matrix.value_stride : column;
    }

    // The experts' weight gradient has its k-blocks one below another.
    template <class Operand>
    DEVICE static void load_box(u8* to, const TensorMap& map, int k_block, int row, Barrier& full) {
        if constexpr (G::SUMS_BY_EXPERT) tma_load<Operand::MULTICAST>(to, map, 0, k_block * Operand::ROWS + row, full);
        else tma_load<Operand::MULTICAST>(to, map, k_block * BLOCK, row, full);
    }

    DEVICE void load_weights(const Tile<G>& tile, int k_block) const {
        Barrier& full = shared.full[state.stage];
        if constexpr (Weights::SCALES_BY_TMA) {
            float* scales = shared.weight_scales[state.weight_scale_stage()];
            tma_load<false>(scales, args.weights[0].scale_map, tile.column, k_block, full);
        }
        UNROLL for (int box = 0; box < WEIGHT_SHARE / WEIGHT_BOX_ROWS; ++box) {
            const int first = (Weights::MULTICAST ? rank * WEIGHT_SHARE : 0) + box * WEIGHT_BOX_ROWS;
            const WeightRow at = tile.weight_row(first);
            const TensorMap& map = args.weights[at.weight].map;
            const int row = G::HAS_EXPERTS ? tile.expert * G::height(0) + at.row : at.row;
            const int column = map_column(args.weights[at.weight], row, k_block);
            u8* to = shared.weights[state.stage] + first * Weights::STAGED_ROW_BYTES;
            // What one miss brings into L2 serves four k-blocks of FP4. Marked as read once, it would not last for them.
            if constexpr (G::DECODES_WEIGHTS) tma_load<false>(to, map, column, map_row(row), full);
            else if (!Weights::MULTICAST && args.plan.weights_read_once)
                tma_load_once(to, map, column, map_row(row), full);
            else load_box<Weights>(to, map, k_block, row, full);
        }
    }

    // Those of the pipeline's first lap, where the previous kernel is known not to write them.
    DEVICE void load_first_weights() {
        for (Scheduler<G> scheduler = {context}; scheduler.has_tile(); scheduler.advance()) {
            const Tile<G> tile = scheduler.tile();
            NO_UNROLL for (int k_block = tile.first_k_block; k_block < tile.end_k_block; ++k_block) {
                if (elect_one()) load_weights(tile, k_block);
                state.advance();
                if (state.count == G::STAGES) return;
            }
        }
    }

    // Makes the loader's one arrival on the stage. Bytes may land before they are announced. A chain's tokens have
    // a loader and a barrier of their own.
    DEVICE void load_tokens(const Tile<G>& tile, int k_block) const {
        const Input& tokens = args.tokens;
        const int stage = state.stage;
        u8* to = shared.tokens[stage];
        Barrier& full = G::CHAINED ? shared.tokens_landed[stage] : shared.full[stage];
        if constexpr (G::CASTS_TOKENS_IN_STAGE) {
            Barrier& landed = shared.tokens_landed[stage];
            landed.arrive_and_expect(tokens.stage_bytes);
            UNROLL for (int i = 0; i < G::TOKEN_INPUTS; ++i) {
                const int column = i * Tokens::K + k_block * BLOCK;
                const int row = G::SHARES_TOKENS ? 0 : tile.token;
                tma_load<false>(to + i * Tokens::TILE_BYTES, tokens.map, column, row, landed);
            }
            full.arrive_and_expect(G::WEIGHT_STAGE_BYTES);
        } else if constexpr (G::GATHERS_TOKENS) {
            full.arrive_and_expect(G::WEIGHT_STAGE_BYTES);
        } else {
            const int weight_bytes = G::CHAINED ? 0 : G::WEIGHT_STAGE_BYTES + WEIGHT_SCALE_BYTES;
            full.arrive_and_expect(weight_bytes + tokens.stage_bytes);
            const int first = Tokens::MULTICAST ? rank * G::TILE_M / 2 : 0;
            load_box<Tokens>(to + first * BLOCK, tokens.map, k_block, tile.token + first, full);

            const int token = tile.token - tile.first_scale();
            const int along_k = Tokens::scale_index(k_block);
            if (!G::WHOLE_ROWS && (Tokens::SCALES_BY_TMA || tokens.scales_by_tma))
                tma_load<false>(shared.token_scales[stage], tokens.scale_map, token, along_k, full);
            if (G::SUMS_ROWS) {
                const int after_scales = Tokens::scales_in(context.k_blocks());
                tma_load<false>(shared.row_sums[stage], tokens.scale_map, token, after_scales + k_block, full);
            }
        }
    }

    // Four bytes at a time, from any layout: the weights' scales for `count` k-blocks, and the tokens' for the first
    // if their owner laid them out against TMA.
    DEVICE void copy_scales(const Tile<G>& tile, int k_block, int count, bool of_tokens) const {
        if constexpr (!G::CASTS_WEIGHTS_IN_STAGE && !G::DECODES_WEIGHTS) {
            NO_UNROLL for (u32 i = lane_index(); i < count * G::WEIGHT_SCALES; i += 32) {
                const int ahead = i / G::WEIGHT_SCALES;
                const int scale = i % G::WEIGHT_SCALES;
                const WeightRow at = tile.weight_row(scale * Weights::ROWS_PER_SCALE);
                const Matrix weight = Weights::of_expert(args.weights[at.weight].matrix, tile.expert);
                float* to = shared.weight_scales[state.weight_scale_stage(ahead)] + scale;
                copy_float(to, Weights::scale_at(weight, at.row, k_block + ahead));
            }
        }
        if (of_tokens) {
            float* to = shared.token_scales[state.stage] + tile.first_scale();
            NO_UNROLL for (int i = lane_index(); i < G::TILE_M; i += 32)
                copy_float(to + i, Tokens::scale_at(args.tokens.matrix, tile.token + i, k_block));
        }
        if (of_tokens || lane_index() < count * G::WEIGHT_SCALES) shared.full[state.stage].hold_for_copies();
        __syncwarp();  // every hold, before the arrival that could end the phase
    }

    DEVICE void load_stage(const Tile<G>& tile, int k_block) const {
        load_tokens(tile, k_block);
        if (!G::COMBINES || state.count >= G::STAGES) load_weights(tile, k_block);
    }

    // The narrowest tiles wait for this loop, and one lane runs it sooner alone. Wider tiles would lose 1% by that.
    DEVICE void load_stages(const Tile<G>& tile, int first, int end) {
        if constexpr (G::TILE_N <= 32) {
            const PipelineState<G> at_first = state;
            if (elect_one()) {
                NO_UNROLL for (int k_block = first; k_block < end; ++k_block) {
                    pipeline.producer_acquire(state);
                    load_stage(tile, k_block);
                    state.advance();
                }
            }
            __syncwarp();  // that lane's waits, before the others copy the next scales
            state = at_first;
            state.advance_by(end - first);
        } else {
            NO_UNROLL for (int k_block = first; k_block < end; ++k_block) {
                pipeline.producer_acquire(state);
                if (elect_one()) load_stage(tile, k_block);
                state.advance();
            }
        }
    }

    // Weights wait for the tokens' cast too. Sent ahead, they would queue before its accesses and delay everything.
    DEVICE void load_tile(const Tile<G>& tile) {
        constexpr bool LOADS_FP8_TOKENS = Tokens::SOURCE == Source::FP8 && !G::GATHERS_TOKENS;
        const bool copies_token_scales = COPIES_SCALES && LOADS_FP8_TOKENS && !args.tokens.scales_by_tma;
        token_progress.start_tile(tile.padded_token);
        weight_progress.start_tile(padded_weight_row(context, tile));

        int k_block = tile.first_k_block;
        NO_UNROLL while (k_block < tile.end_k_block) {
            // A batch ends where its scales do, or where the cast has got to.
            int end = tile.end_k_block;
            if (COPIES_SCALES) end = min(end, k_block + (copies_token_scales ? 1 : SCALE_BATCH));
            end = weight_progress.wait_for(k_block, end);
            end = token_progress.wait_for(k_block, end);
            pipeline.producer_acquire(state);
            if (COPIES_SCALES) copy_scales(tile, k_block, end - k_block, copies_token_scales);

            load_stages(tile, k_block, end);
            k_block = end;
        }

        if constexpr (G::WHOLE_ROWS) {
            // Such scales are needed only once, so they follow the tile in a stage of their own.
            pipeline.producer_acquire(state);
            copy_scales(tile, 0, 1, !G::GATHERS_TOKENS);
            if (elect_one()) shared.full[state.stage].arrive();
            state.advance();
        }
        if constexpr (G::STAGES_OPERAND) {
            pipeline.producer_acquire(state);
            if (elect_one()) load_operand(tile);
            state.advance();
        }
    }

    // K has as many k-blocks as there are stages. So the last tile's operand stage has come back by now, and with it
    // the buffers that lie outside the stages.
    DEVICE void load_operand(const Tile<G>& tile) const {
        using Buffers = OutputBuffers<G>;
        Barrier& full = shared.full[state.stage];
        full.arrive_and_expect(Buffers::PER_TILE * Buffers::BYTES);
        UNROLL for (int i = 0; i < Buffers::PER_TILE; ++i) {
            const int column = tile.column + i % Buffers::ACROSS * Buffers::CHUNK_COLUMNS;
            const int token = tile.token + i / Buffers::ACROSS * Buffers::ROWS;
            u8* to = Buffers::of_tile(shared, state.stage, i);
            tma_load<false>(to, args.products[G::PRODUCTS].map, column, token, full);
        }
    }

    DEVICE void run() {
        if (G::PAIRED) context.wait_for_cluster();
        for (Scheduler<G> scheduler = {context}; scheduler.has_tile(); scheduler.advance()) load_tile(scheduler.tile());
        if (args.plan.next_may_start == NextKernel::AFTER_LOADS) let_next_kernel_start();
        if (!G::PAIRED) context.wait_for_cluster();
        depart(context, G::LOADER_WARP);
        if constexpr (G::PAIRED) {  // a CTA must outlive its partner's signals to its barriers
            NO_UNROLL for (int i = 0; i < G::STAGES; ++i) {
                pipeline.producer_acquire(state);
                state.advance();
            }
        }
    }
};
