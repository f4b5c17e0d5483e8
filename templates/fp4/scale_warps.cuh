// The scale warps prepare each full stage for `DecodingMainloop`: they make its `RowScale`s, and reorder its tokens.
#pragma once
#include "gemm/shared_pass.cuh"
#include "gemm/split_k.cuh"
#include "gemm/stage_cast.cuh"

// One row's exponents, a word for each k-block. TMA cannot bring them, since a row may start at any byte. So they come
// in aligned chunks of 16 bytes. The host sees to it that the tensor is contiguous, and fills whole chunks.
template <int GROUPS, int BATCH> struct RowExponents {
    static constexpr int CHUNKS = BATCH / 4 + 1;
    const u8* first;  // of the batch
    u32 word[4 * CHUNKS];

    // A batch that follows another starts in that one's last chunk. Later batches come back to the same line, and with
    // `L1::no_allocate` they would have to fetch it from memory again.
    DEVICE void load(int k_block, bool follows) {
        const int offset = (u64)first % 16, end = offset + GROUPS - k_block * GROUPS_PER_BLOCK;
        UNROLL for (int i = 0; i < 4; ++i) word[i] = word[BATCH + i];
        UNROLL for (int i = 0; i < CHUNKS; ++i) {
            u32* to = word + 4 * i;
            asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0;"
                         "@p ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%5];}"
                         : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
                         : "r"(int(i == 0 ? !follows : 16 * i < end)), "l"(first - offset + 16 * i) : "memory");
        }
    }

    // Registers have no index, so the batch moves to the front by one bit of its offset at a time.
    DEVICE void align(u32 (&batch)[BATCH]) const {
        const u32 offset = (u64)first % 16;
        u32 moved[BATCH + 2];
        UNROLL for (int i = 0; i < BATCH + 2; ++i) moved[i] = offset & 8 ? word[i + 2] : word[i];
        UNROLL for (int i = 0; i < BATCH + 1; ++i) moved[i] = offset & 4 ? moved[i + 1] : moved[i];
        UNROLL for (int i = 0; i < BATCH; ++i)
            batch[i] = GROUPS % 4 == 0 ? moved[i] : __funnelshift_r(moved[i], moved[i + 1], 8 * offset);
    }
};

// A thread keeps to one or two rows of a tile, and loads their exponents a batch of k-blocks ahead.
template <class G> struct ScaleWarp {
    static constexpr int THREADS = 32 * G::SCALE_WARPS, ROWS = G::TILE_N / THREADS, BATCH = 8 / ROWS;
    static constexpr int GROUPS = G::Weights::K / FP4_GROUP;  // in a row

    const Context<G> context;
    const int warp;  // among the scale warps
    SharedStorage<G>& shared = context.shared;
    const u32 thread = 32 * warp + lane_index();
    RowExponents<GROUPS, BATCH> exponents[ROWS] = {};

    // Rows past the end repeat the last one.
    DEVICE const u8* first_exponent(const Tile<G>& tile, int index) const {
        const WeightRow at = tile.weight_row(deinterleaved(thread) + index * THREADS);
        const int height = G::height(at.weight);
        const u8* first = (const u8*)context.args.weights[at.weight].matrix.scales;
        const u8* row = advance(first, tile.expert * height + min(at.row, height - 1), GROUPS);
        return row + tile.first_k_block * GROUPS_PER_BLOCK;
    }

    DEVICE void prefetch() const {
        const Scheduler<G> scheduler = {context};
        if (!scheduler.has_tile()) return;
        UNROLL for (int index = 0; index < ROWS; ++index) prefetch_line(first_exponent(scheduler.tile(), index));
    }

    // What is left of a tile. A whole `Tile` would take too many registers.
    struct Share { int k_block, end, tokens, first_scale; };

    DEVICE Share start(const Tile<G>& tile) {
        UNROLL for (int index = 0; index < ROWS; ++index) exponents[index].first = first_exponent(tile, index);
        return {tile.first_k_block, tile.end_k_block, (int)uniform(tile.tokens()), (int)uniform(tile.first_scale())};
    }

    DEVICE void run() {
        Scheduler<G> scheduler = {context};
        if (!uniform(scheduler.has_tile())) return;
        PipelineState<G> state;
        Share next = start(scheduler.tile());
        UNROLL for (auto& row : exponents) row.load(next.k_block, false);
        while (next.k_block < next.end) {
            const Share share = next;
            u32 batch[ROWS][BATCH];
            UNROLL for (int index = 0; index < ROWS; ++index) exponents[index].align(batch[index]);
            next.k_block += BATCH;
            UNROLL for (auto& row : exponents) row.first += BATCH * GROUPS_PER_BLOCK;
            const bool follows = next.k_block < next.end;
            if (!follows) {
                scheduler.advance();
                if (uniform(scheduler.has_tile())) next = start(scheduler.tile());
            }
            if (next.k_block < next.end) UNROLL for (auto& row : exponents) row.load(next.k_block, follows);

            UNROLL for (int i = 0; i < BATCH; ++i) {
                if (share.k_block + i >= share.end) break;
                RowScale rows[ROWS];
                UNROLL for (int index = 0; index < ROWS; ++index)
                    rows[index] = RowScale::of(within_k(batch[index][i], share.k_block + i));
                prepare(state, share, rows);
                state.advance();
            }
        }
    }

    // Groups past K get the least exponent. Their values are finite whatever the stage holds, and meet zeros.
    DEVICE static u32 within_k(u32 exponents, int k_block) {
        constexpr u32 OF_LAST_BLOCK = (1u << GROUPS % GROUPS_PER_BLOCK * 8) - 1;
        return OF_LAST_BLOCK && k_block == GROUPS / GROUPS_PER_BLOCK ? exponents & OF_LAST_BLOCK : exponents;
    }

    // The math warps fence these stores off from wgmma. A fence here would wait for the next batch's loads.
    DEVICE void prepare(PipelineState<G> state, const Share& share, const RowScale (&rows)[ROWS]) const {
        auto& decode = shared.decode;
        shared.full[state.stage].wait(state.phase);
        UNROLL for (int index = 0; index < ROWS; ++index)
            ((RowScale*)decode.rows[state.stage])[thread + index * THREADS] = rows[index];
        // An expert's scales may start at any word, and are read by pairs.
        if (thread < G::TILE_M)
            ((float*)decode.token_scales[state.stage])[thread] =
                shared.token_scales[state.stage][share.first_scale + thread];
        NO_UNROLL for (int token = warp * GROUP_ROWS; token < share.tokens; token += G::SCALE_WARPS * GROUP_ROWS)
            reorder_eight_tokens(shared.tokens[state.stage] + token * G::Tokens::STAGED_ROW_BYTES);
        __syncwarp();
        decode.prepared[state.stage].arrive_as_warp();
    }

    // Column 32 t + 8 s + 4 h + i goes to 32 s + 16 h + 4 t + i. A lane takes one s of one row. This order of the rows
    // keeps both the loads and the stores off each other's banks.
    DEVICE static void reorder_eight_tokens(u8* first) {
        const u32 quad = lane_index() / 4, s = lane_index() % 4, row = quad % 4 * 2 + (quad + quad / 4) % 2;
        uint2 of[4];
        UNROLL for (int t = 0; t < 4; ++t)
            of[t] = *(const uint2*)(first + (swizzled<BLOCK>(row * BLOCK + 8 * s) ^ 32 * t));
        __syncwarp();  // every lane's reads, before any lane overwrites them
        *(uint4*)(first + swizzled<BLOCK>(row * BLOCK + 32 * s)) = {of[0].x, of[1].x, of[2].x, of[3].x};
        *(uint4*)(first + (swizzled<BLOCK>(row * BLOCK + 32 * s) ^ 16)) = {of[0].y, of[1].y, of[2].y, of[3].y};
    }
};

// Before the previous kernel has ended, if the first tile is known by then.
template <class G> DEVICE void prefetch_exponents(Context<G> context, int warp) {
    if constexpr (G::DECODES_WEIGHTS) {
        if (warp >= G::FIRST_SCALE_WARP) ScaleWarp<G>{context, warp - G::FIRST_SCALE_WARP}.prefetch();
    }
}

template <class G> DEVICE void run_scale_warp(Context<G> context, int warp) {
    if constexpr (G::DECODES_WEIGHTS) {
        shrink_registers<512 - 2 * G::MATH_REGISTERS - G::PRODUCER_REGISTERS>();  // what the other warpgroups leave
        context.wait_for_cluster();
        ScaleWarp<G>{context, warp - G::FIRST_SCALE_WARP}.run();
        depart(context, warp);
    }
}
