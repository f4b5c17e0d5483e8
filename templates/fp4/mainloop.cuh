// The loop along K for MXFP4 weights. They are wgmma's A, which may come from registers. So each lane decodes just
// its own share of them, and no FP8 goes back to shared memory.
//
// A sum does not care about the order of K, as long as both operands agree. So of each of its two rows, a lane takes
// one whole group: one load of the bytes as they were published, and one table. Each wgmma gets eight of those values,
// and the scale warps have put the tokens' columns in that order.
#pragma once
#include "gemm/mainloop.cuh"

template <class G, class Consumers> struct DecodingMainloop : Mainloop<G, Consumers> {
    using Base = Mainloop<G, Consumers>;
    using Base::consumers, Base::pipeline, Base::shared, Base::state;
    using Sums = Accumulator<G, Consumers>;
    using Fragment = typename Sums::Fragment;
    static constexpr int ROW_BYTES = G::Weights::STAGED_ROW_BYTES, STEPS = BLOCK / 32, COLUMN_PAIRS = G::MMA_N / 8;
    // Small products leave the registers to run a tile's two side by side, so that they are waited for only once.
    static constexpr int TOGETHER = G::TILE_M <= 32 ? Sums::MMAS_A : 1;
    // The largest leave none for the tokens' scales until their A is done with.
    static constexpr bool IS_TIGHT = (Sums::MMAS_A + 1) * Sums::ELEMENTS + 2 * COLUMN_PAIRS + 36 > G::MATH_REGISTERS;

    // A lane's share of 64 rows of a stage.
    struct Decoded {
        u32 values[STEPS][4];
        float scales[2];
    };

    // ptxas would work these out again at every use, to save a register. It cannot repeat a shuffle.
    const u32 thread = __shfl_xor_sync(ALL_LANES, consumers.thread(), 0);
    const u32 offset = __shfl_xor_sync(ALL_LANES, fragment_row(consumers.warp, 0) * ROW_BYTES + thread % 4 * 16, 0);

    DEVICE void run(const Tile<G>& tile, Sums& sums) {
        static_assert(G::SWAP_AB && Sums::MMAS_B == 1 && G::PROMOTION_BLOCKS == 1 && !G::WHOLE_ROWS && !G::CHAINED);
        Fragment products[TOGETHER];
        bool is_known_prepared = false;
        NO_UNROLL for (int k_block = tile.first_k_block; k_block < tile.end_k_block; ++k_block) {
            if (!is_known_prepared) {
                shared.decode.prepared[state.stage].wait(state.phase);
                fence_async_shared();  // the scale warps' stores, before wgmma reads them
            }
            PipelineState<G> next = state;
            next.advance();
            float2 columns[COLUMN_PAIRS];

            UNROLL for (int first = 0; first < Sums::MMAS_A; first += TOGETHER) {
                Decoded decoded[TOGETHER];
                UNROLL for (int i = 0; i < TOGETHER; ++i) decoded[i] = decode(first + i);
                issue(products, decoded);

                // Everything from here to the wait for wgmma runs in the tensor cores' shadow.
                if (first == 0 && !IS_TIGHT) load_columns(columns);
                if (first == 0) this->add_row_sums(sums, tile, state);
                if (first + TOGETHER == Sums::MMAS_A) {
                    is_known_prepared = shared.decode.prepared[next.stage].test(next.phase);
                    pipeline.consumer_finish_loads();  // its fence serves the next stage too
                }
                wgmma_wait<0>();
                UNROLL for (int i = 0; i < TOGETHER; ++i) pin(products[i]);

                if (IS_TIGHT) load_columns(columns);
                UNROLL for (int i = 0; i < TOGETHER; ++i)
                    promote(sums.fragment[first + i][0], products[i], decoded[i].scales, columns);
            }
            if (IS_TIGHT) __syncwarp();  // TMA does not write those scales, so they need no fence
            pipeline.consumer_release(state);
            state = next;
        }
    }

    DEVICE Decoded decode(int a) const {
        const auto rows = shared.decode.rows[state.stage][a * Consumers::MMA_M / 2 + thread / 4];
        Decoded decoded;
        UNROLL for (int half = 0; half < 2; ++half) {
            const u8* first = shared.weights[state.stage] + (a * Consumers::MMA_M + 8 * half) * ROW_BYTES;
            const auto group = *(const Vector<E2M1x2, FP4_GROUP / 2>*)(first + offset);
            const DecodeTable table = shared.decode.table_of(rows.half[half], thread % 4);
            UNROLL for (int step = 0; step < STEPS; ++step) {
                const uint2 eight = table.decode(group.word[step]);
                decoded.values[step][half] = eight.x;
                decoded.values[step][2 + half] = eight.y;
            }
            decoded.scales[half] = rows.half[half].scale;
        }
        return decoded;
    }

    DEVICE void issue(Fragment (&products)[TOGETHER], Decoded (&decoded)[TOGETHER]) const {
        const u32 tokens = this->first_b + state.stage * G::TOKEN_STAGE_BYTES / 16;
        const u64 of_b = descriptor(tokens, GROUP_ROWS * G::Tokens::STAGED_ROW_BYTES);
        UNROLL for (int i = 0; i < TOGETHER; ++i) {
            pin(products[i]);
            UNROLL for (int j = 0; j < 4 * STEPS; ++j)  // they must be written before the fence
                asm volatile("" : "+r"(decoded[i].values[j / 4][j % 4])::"memory");
        }
        wgmma_begin();
        UNROLL for (int step = 0; step < STEPS; ++step)
            UNROLL for (int i = 0; i < TOGETHER; ++i)
                G::wgmma_from_registers(products[i], decoded[i].values[step], of_b + 32 * step / 16, step > 0);
        wgmma_commit();
    }

    DEVICE void load_columns(float2 (&columns)[COLUMN_PAIRS]) const {
        UNROLL for (int i = 0; i < COLUMN_PAIRS; ++i)
            columns[i] = shared.decode.token_scales[state.stage][4 * i + thread % 4];
    }

    DEVICE static void promote(Fragment& sum, const Fragment& product, const float (&rows)[2],
                               const float2 (&columns)[COLUMN_PAIRS]) {
        UNROLL for (int i = 0; i < Sums::ELEMENTS; ++i)
            sum[i] = fmaf(product[i], rows[half_of(i)] * (i % 2 ? columns[i / 4].y : columns[i / 4].x), sum[i]);
        if (IS_TIGHT) pin(sum);
    }
};
