// The scale warps turn MXFP4's exponents into each stage's `RowScale`s. A thread keeps to one or two rows of a tile.
//
// TMA cannot bring the exponents: a row of them may start at any byte. So a thread loads the aligned chunks that hold
// its next few k-blocks, and does so before it waits for their stages. The host sees to it that the exponents are
// contiguous, and start and end with a whole chunk.
#pragma once
#include "gemm/shared_pass.cuh"

template <class G> struct ScaleWarp {
    static constexpr int THREADS = 32 * G::SCALE_WARPS, ROWS = G::TILE_N / THREADS;
    static constexpr int GROUPS = G::Weights::K / FP4_GROUP;  // in a row
    static constexpr int BATCH = 8 / ROWS, CHUNKS = BATCH / 4 + 1;  // k-blocks, with a word each

    const Context<G> context;
    const int thread = threadIdx.x - 32 * G::FIRST_SCALE_WARP;

    // Rows past the end repeat the last one.
    DEVICE const u8* exponents_of(const Tile<G>& tile, int index) const {
        const WeightRow at = tile.weight_row(thread + index * THREADS);
        const int height = G::height(at.weight);
        const u8* first = (const u8*)context.args.weights[at.weight].matrix.scales;
        return advance(first, tile.expert * height + min(at.row, height - 1), GROUPS);
    }

    DEVICE void prefetch(const Scheduler<G>& scheduler) const {
        if (!scheduler.has_tile()) return;
        const Tile<G> tile = scheduler.tile();
        UNROLL for (int index = 0; index < ROWS; ++index) {
            const u8* row = exponents_of(tile, index);
            prefetch_line(row + tile.first_k_block * GROUPS_PER_BLOCK);
            prefetch_line(row + (tile.end_k_block - 1) * GROUPS_PER_BLOCK);
        }
    }

    DEVICE static void load_chunk_if(bool condition, const u8* from, u32* word) {
        asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0;"
                     "@p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%5];}"
                     : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                     : "r"((int)condition), "l"(from) : "memory");
    }

    // A batch of one row, from the chunk in which it starts.
    struct Window {
        u32 word[4 * CHUNKS], offset;

        DEVICE void load(const u8* row, int k_block) {
            const u8* first = row + k_block * GROUPS_PER_BLOCK;
            offset = (u64)first % 16;
            const int bytes = offset + min(GROUPS - k_block * GROUPS_PER_BLOCK, 4 * BATCH);
            UNROLL for (int i = 0; i < CHUNKS; ++i) load_chunk_if(16 * i < bytes, first - offset + 16 * i, word + 4 * i);
        }

        // Moves the batch to the front. Registers have no index, so it goes by one bit of the offset at a time.
        DEVICE void align() {
            UNROLL for (int i = 0; i < BATCH + 2; ++i) word[i] = offset & 8 ? word[i + 2] : word[i];
            UNROLL for (int i = 0; i < BATCH + 1; ++i) word[i] = offset & 4 ? word[i + 1] : word[i];
            if (GROUPS % 4 == 0) return;
            UNROLL for (int i = 0; i < BATCH; ++i) word[i] = __funnelshift_r(word[i], word[i + 1], 8 * offset);
        }
    };

    // Groups past K get the least exponent. Their values are finite whatever the stage holds, and meet zeros.
    DEVICE static u32 within_k(u32 exponents, int k_block) {
        constexpr u32 OF_LAST_BLOCK = (1u << GROUPS % GROUPS_PER_BLOCK * 8) - 1;
        return OF_LAST_BLOCK && k_block == GROUPS / GROUPS_PER_BLOCK ? exponents & OF_LAST_BLOCK : exponents;
    }

    DEVICE void run() const {
        auto& shared = context.shared;
        PipelineState<G> state;
        for (Scheduler<G> scheduler = {context}; scheduler.has_tile();) {
            const Tile<G> tile = scheduler.tile();
            scheduler.advance();
            NO_UNROLL for (int first = tile.first_k_block; first < tile.end_k_block; first += BATCH) {
                Window windows[ROWS];
                UNROLL for (int index = 0; index < ROWS; ++index) windows[index].load(exponents_of(tile, index), first);
                if (first == tile.first_k_block) prefetch(scheduler);
                UNROLL for (int index = 0; index < ROWS; ++index) windows[index].align();

                UNROLL for (int i = 0; i < BATCH; ++i) {
                    if (first + i >= tile.end_k_block) break;
                    Pipeline<G>{shared}.producer_acquire(state);
                    UNROLL for (int index = 0; index < ROWS; ++index) {
                        const u32 exponents = within_k(windows[index].word[i], first + i);
                        shared.decode.rows[state.stage][thread + index * THREADS] = RowScale::of(exponents);
                    }
                    __syncwarp();
                    shared.full[state.stage].arrive_as_warp();
                    state.advance();
                }
            }
        }
    }
};

// Before the previous kernel has ended, if the first tile is known by then.
template <class G> DEVICE void prefetch_exponents(Context<G> context, int warp) {
    if constexpr (G::DECODES_WEIGHTS) {
        if (warp >= G::FIRST_SCALE_WARP) ScaleWarp<G>{context}.prefetch({context});
    }
}

template <class G> DEVICE void run_scale_warp(Context<G> context, int warp) {
    if constexpr (G::DECODES_WEIGHTS) {
        context.wait_for_cluster();
        ScaleWarp<G>{context}.run();
        depart(context, warp);
    }
}
