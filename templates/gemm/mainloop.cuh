// The math warps' loop along K: wait for a stage, issue its wgmma, release the stage, promote the product.
//
// The tensor cores add FP8 products in about 14 bits, and every k-block has its own scales. So each k-block's product
// starts from zero, and is then *promoted*: scaled, and added to the FP32 accumulator. While one warpgroup does that,
// the other multiplies. A recipe may let a product run over two k-blocks, or leave the scaling to the end.
#pragma once
#include "gemm/accumulator.cuh"
#include "gemm/stage_cast.cuh"
#include "instructions/wgmma.cuh"

template <class G, class Consumers> struct Mainloop {
    using State = PipelineState<G>;
    using Sums = Accumulator<G, Consumers>;
    using Fragment = typename Sums::Fragment;
    using Scales = FragmentScales<G, Consumers>;
    static constexpr int MMAS = Sums::MMAS_A * Sums::MMAS_B / G::PASSES;  // for each stage
    static constexpr bool TWO_STAGES = G::PROMOTION_BLOCKS == 2;  // in each product
    static constexpr int NONE = -1;

    const Context<G> context;
    const Consumers consumers;
    SharedStorage<G>& shared = context.shared;
    const Pipeline<G> pipeline = {shared};
    // wgmma wants its descriptors in uniform registers. Each warpgroup has its own 64 rows of A.
    const u8* const tile_a = G::SWAP_AB ? shared.weights[0] : shared.tokens[0];
    const u8* const tile_b = G::SWAP_AB ? shared.tokens[0] : shared.weights[0];
    const u32 first_a = uniform(descriptor_address(tile_a + consumers.warpgroup() * 64 * BLOCK));
    const u32 first_b = uniform(descriptor_address(tile_b));
    State state;
    int operand_stage = NONE;  // that this warp holds

    // `PASSES` in `traits.cuh` says when a tile has more than one.
    template <int PASS = 0> DEVICE void run(const Tile<G>& tile, Sums& sums) {
        constexpr int ENDS = G::OVERLAPS_ENDS ? 1 : 0;  // k-blocks at each end, which are left to `run_product`
        const int end = tile.end_k_block - ENDS;
        Fragment product;
        bool is_known_full = false;
#pragma unroll (G::CASTS_WEIGHTS_IN_STAGE || G::CHAINED || G::OVERLAPS_ENDS ? 1 : 4 / G::PROMOTION_BLOCKS)
        for (int k_block = tile.first_k_block + ENDS; k_block < end; k_block += G::PROMOTION_BLOCKS) {
            wait(tile, k_block, is_known_full);
            State last = state;  // of the product's stages
            if (TWO_STAGES) last.advance();
            State next = last;
            Scales scales(shared, tile, state);

            UNROLL for (int mma = 0; mma < MMAS; ++mma) {
                const int a = mma / Sums::MMAS_B;
                const int b = mma % Sums::MMAS_B;
                load_scales_ahead(scales, a, b);
                issue(product, last, a, b);

                // Everything from here to the wait for wgmma runs in the tensor cores' shadow.
                load_scales_behind(scales, a, b);
                if (mma == MMAS - 1) next.advance();
                if (MMAS == 1 && !G::CASTS_WEIGHTS_IN_STAGE) is_known_full = pipeline.consumer_test(next);
                if (mma == 0 && PASS == 0) add_row_sums(sums, tile, last);
                if (mma == MMAS - 1 && k_block == tile.first_k_block) release_operand_stage();
                if (mma == MMAS - 1) release(product, last);
                else wait_for_product(product);

                promote(sums.fragment[PASS + a][b], product, scales);
            }
            state = next;
        }
        if constexpr (G::WHOLE_ROWS) scale_whole_rows(tile, sums);
        if constexpr (G::STAGES_OPERAND) {
            pipeline.consumer_wait(state);
            operand_stage = state.stage;
            state.advance();
        }
    }

    // One product of a tile's first or last k-block, with other work in its shadow: see `tile_ends.cuh`.
    template <int MMA, bool STARTS, class Work>
    DEVICE void run_product(const Tile<G>& tile, Sums& sums, Work in_shadow) {
        constexpr int A = MMA / Sums::MMAS_B, B = MMA % Sums::MMAS_B;
        Fragment product;
        if (MMA == 0) pipeline.consumer_wait(state);
        issue_stage(product, state, A, B, false);
        pin_schedule();
        in_shadow();
        pin_schedule();

        Scales scales(shared, tile, state);  // only now, since that work needs the registers
        scales.load_rows(consumers, A);
        scales.load_columns(B, 0, Scales::COLUMNS);
        if (MMA == 0 && STARTS) sums.row_sum = 0;
        if (MMA == 0) add_row_sums(sums, tile, state);
        if (MMA == MMAS - 1) release(product, state);
        else wait_for_product(product);

        Fragment& sum = sums.fragment[A][B];
        if (STARTS) {
            UNROLL for (float& each : sum) each = 0;
        }
        promote(sum, product, scales);
        pin(sum);
        if (MMA == MMAS - 1) state.advance();
    }

    // ---- Wait

    DEVICE void wait(const Tile<G>& tile, int k_block, bool is_known_full) const {
        if constexpr (G::CASTS_WEIGHTS_IN_STAGE) cast_weights_in_turn(context, consumers, tile, k_block, state);
        if (!is_known_full) pipeline.consumer_wait(state);
        if constexpr (G::CASTS_WEIGHTS_IN_STAGE) shared.weights_cast[state.stage].wait(state.phase);
    }

    // Column scales that are loaded in two halves are kept for the second product down the tile.
    DEVICE static constexpr bool keeps_column_scales(int a) { return Scales::COLUMNS_AHEAD < Scales::COLUMNS && a > 0; }

    DEVICE void load_scales_ahead(Scales& scales, int a, int b) const {
        if (G::WHOLE_ROWS) return;
        scales.load_rows(consumers, a);
        if (!keeps_column_scales(a)) scales.load_columns(b, 0, Scales::COLUMNS_AHEAD);
    }

    DEVICE static void load_scales_behind(Scales& scales, int a, int b) {
        if (!keeps_column_scales(a)) scales.load_columns(b, Scales::COLUMNS_AHEAD, Scales::COLUMNS);
    }

    // ---- Issue

    DEVICE void issue(Fragment& product, State last, int a, int b) const {
        pin(product);
        issue_stage(product, state, a, b, false);
        if constexpr (TWO_STAGES) {
            if (a == 0 && b == 0) pipeline.consumer_wait(last);
            issue_stage(product, last, a, b, true);
        }
    }

    DEVICE void issue_stage(Fragment& product, State at, int a, int b, bool adds) const {
        constexpr int A_STAGE_BYTES = G::SWAP_AB ? G::WEIGHT_STAGE_BYTES : G::TOKEN_STAGE_BYTES;
        constexpr int B_STAGE_BYTES = G::SWAP_AB ? G::TOKEN_STAGE_BYTES : G::WEIGHT_STAGE_BYTES;
        // Tokens that were cast in the stage lie as far apart as their floats did.
        constexpr int B_GROUP_BYTES = GROUP_ROWS * (G::SWAP_AB ? G::Tokens::STAGED_ROW_BYTES : BLOCK);
        const u32 a_offset = at.stage * A_STAGE_BYTES + a * Consumers::MMA_M * BLOCK;
        const u32 b_offset = at.stage * B_STAGE_BYTES + b * G::MMA_N * BLOCK;
        const u64 of_a = descriptor(first_a + a_offset / 16, GROUP_ROWS * BLOCK);
        const u64 of_b = descriptor(first_b + b_offset / 16, B_GROUP_BYTES);
        wgmma_begin();
        UNROLL for (int k = 0; k < BLOCK; k += 32) G::wgmma(product, of_a + k / 16, of_b + k / 16, adds || k > 0);
        wgmma_commit();
    }

    DEVICE void add_row_sums(Sums& sums, const Tile<G>& tile, State last) const {
        if constexpr (G::SUMS_ROWS) {
            const int token = tile.first_scale() + Sums::summed_token(consumers);
            sums.row_sum += shared.row_sums[state.stage][token];
            if (TWO_STAGES) sums.row_sum += shared.row_sums[last.stage][token];
        }
    }

    // ---- Release

    DEVICE static void wait_for_product(Fragment& product) {
        wgmma_wait<0>();
        pin(product);
    }

    // Each stage goes back to the loader as soon as its last wgmma has ended.
    DEVICE void release(Fragment& product, State last) const {
        pipeline.consumer_finish_loads();
        if constexpr (TWO_STAGES) {
            wgmma_wait<1>();
            pipeline.consumer_release(state);
        }
        wait_for_product(product);
        pipeline.consumer_release(last);
    }

    // See `output_buffers.cuh`.
    DEVICE void release_operand_stage() {
        if (!G::STAGES_OPERAND || operand_stage == NONE) return;
        wait_for_store_reads<0>();
        pipeline.consumer_finish_loads();
        pipeline.consumer_release({(u32)operand_stage});
        operand_stage = NONE;
    }

    // ---- Promote

    DEVICE static void promote(Fragment& sum, const Fragment& product, const Scales& scales) {
        UNROLL for (int i = 0; i < Sums::ELEMENTS; ++i)
            sum[i] = G::WHOLE_ROWS ? sum[i] + product[i] : fmaf(product[i], scales.of(i), sum[i]);
        // Or the compiler puts the additions off, and runs out of registers. A short loop is unrolled whole.
        if (G::WHOLE_ROWS || (G::MMA_N == 192 && G::Tokens::K <= 4 * BLOCK)) pin(sum);
    }

    // Scales that cover whole rows follow the tile in a stage of their own.
    DEVICE void scale_whole_rows(const Tile<G>& tile, Sums& sums) {
        pipeline.consumer_wait(state);
        UNROLL for (int mma = 0; mma < MMAS; ++mma) {
            const int a = mma / Sums::MMAS_B;
            const int b = mma % Sums::MMAS_B;
            Scales scales(shared, tile, state);
            scales.load_rows(consumers, a);
            scales.load_columns(b, 0, Scales::COLUMNS);
            UNROLL for (int i = 0; i < Sums::ELEMENTS; ++i) sums.fragment[a][b][i] *= scales.of(i);
        }
        pipeline.consumer_finish_loads();
        pipeline.consumer_release(state);
        state.advance();
    }

    // ---- A last tile, or any of 64 tokens, may have no row for a warpgroup, which then only passes the stages on

    DEVICE bool can_skip(const Tile<G>& tile) const {
        constexpr bool HAS_OTHER_WORK = G::SWAP_AB || G::SPLIT_K || G::CASTS_WEIGHTS_IN_STAGE;
        // There, this branch makes ptxas take the main loop out of the uniform registers, and spill.
        constexpr bool WOULD_SPILL = G::HAS_CASTERS && G::STAGES_OPERAND;
        return !HAS_OTHER_WORK && !WOULD_SPILL && uniform(consumers.warpgroup() * 64 >= tile.tokens());
    }

    DEVICE void skip(const Tile<G>& tile) {
        constexpr int FOLLOWING_STAGES = (G::WHOLE_ROWS ? 1 : 0) + (G::STAGES_OPERAND ? 1 : 0);
        const int stages = tile.end_k_block - tile.first_k_block + FOLLOWING_STAGES;
        release_operand_stage();
        State at = state;
        NO_UNROLL for (int i = 0; i < stages; ++i) {
            pipeline.consumer_wait(at);
            __syncwarp();
            pipeline.consumer_release(at);
            at.advance();
        }
        state.advance_by(stages);  // in one step, so that the compiler can still tell which stage a tile starts in
    }
};
