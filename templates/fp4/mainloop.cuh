// The loop along K for MXFP4 weights. They are wgmma's A, which may come from registers. So each lane decodes just
// its own share of them, and no FP8 goes back to shared memory.
//
// One wgmma covers one group. Of each of its two rows a lane holds columns 4 (lane % 4) to 4 (lane % 4) + 3, and the
// four that lie sixteen further on. Four nibbles are one 16-bit load, so the weights are read as they were published.
#pragma once
#include "gemm/mainloop.cuh"

// ptxas would work such a value out again at every use, to save a register. It cannot repeat a shuffle.
DEVICE u32 kept(u32 value) { return __shfl_xor_sync(ALL_LANES, value, 0); }

template <class G, class Consumers> struct DecodingMainloop : Mainloop<G, Consumers> {
    using Base = Mainloop<G, Consumers>;
    using Base::consumers, Base::pipeline, Base::shared, Base::state;
    using Sums = Accumulator<G, Consumers>;
    using Fragment = typename Sums::Fragment;
    static constexpr int COLUMNS = G::MMA_N / 4;  // of a lane
    static constexpr int ROW_BYTES = G::Weights::STAGED_ROW_BYTES, GROUP_BYTES = FP4_GROUP / 2;
    // Small products leave the registers to run a tile's two side by side, so that they are waited for only once.
    static constexpr int TOGETHER = G::TILE_M <= 32 && G::MATH_REGISTERS > 0 ? Sums::MMAS_A : 1;
    // The largest leave none for the tokens' scales until their A is done with.
    static constexpr bool IS_TIGHT = G::MATH_REGISTERS > 0 && (Sums::MMAS_A + 1) * Sums::ELEMENTS + COLUMNS + 32 > G::MATH_REGISTERS - 4;

    // A lane's share of one group.
    struct Packed {
        u32 nibbles[4];
        DecodeTable tables[2];
    };

    const u32 row = kept(fragment_row(consumers.warp, 0));
    const u32 ones = ONES + (row >> 16);  // just ONES, but a constant would be copied into a register for every use
    // Where this lane's first nibbles of each group lie in a stage. The swizzle is the same for all of its rows.
    const u32 offsets[GROUPS_PER_BLOCK] = {offset_of(0), offset_of(1), offset_of(2), offset_of(3)};

    DEVICE u32 offset_of(int group) const {
        return kept(swizzled<ROW_BYTES>(row * ROW_BYTES + group * GROUP_BYTES + lane_index() % 4 * 2));
    }

    DEVICE void run(const Tile<G>& tile, Sums& sums) {
        static_assert(G::SWAP_AB && Sums::MMAS_B == 1 && G::PROMOTION_BLOCKS == 1 && !G::WHOLE_ROWS && !G::CHAINED);
        Fragment products[TOGETHER];
        bool is_known_full = false;
        NO_UNROLL for (int k_block = tile.first_k_block; k_block < tile.end_k_block; ++k_block) {
            if (!is_known_full) pipeline.consumer_wait(state);
            PipelineState<G> next = state;
            next.advance();
            const float* token_scales = shared.token_scales[state.stage] + (u32)(tile.first_scale() + fragment_column(0));
            float columns[COLUMNS];

            UNROLL for (int first = 0; first < Sums::MMAS_A; first += TOGETHER) {
                RowScale rows[TOGETHER][2];
                UNROLL for (int i = 0; i < TOGETHER; ++i) load_rows(first + i, rows[i]);
                issue(products, first, rows);

                // Everything from here to the wait for wgmma runs in the tensor cores' shadow.
                const bool is_last = first + TOGETHER == Sums::MMAS_A;
                if (first == 0 && !IS_TIGHT) load_columns(token_scales, columns);
                if (first == 0) this->add_row_sums(sums, tile, state);
                if (is_last && !IS_TIGHT) is_known_full = finish_loads(next);
                wgmma_wait<0>();
                UNROLL for (int i = 0; i < TOGETHER; ++i) pin(products[i]);

                if (IS_TIGHT) load_columns(token_scales, columns);
                UNROLL for (int i = 0; i < TOGETHER; ++i) promote(sums.fragment[first + i][0], products[i], rows[i], columns);
            }
            if (IS_TIGHT) is_known_full = finish_loads(next);
            pipeline.consumer_release(state);
            state = next;
        }
    }

    // Whether the next stage is full. The one fence also lies between its gathered tokens and wgmma.
    DEVICE bool finish_loads(PipelineState<G> next) const {
        const bool is_full = shared.full[next.stage].test(next.phase);
        pipeline.consumer_finish_loads();
        return is_full;
    }

    DEVICE static void load_columns(const float* first, float (&columns)[COLUMNS]) {
        UNROLL for (int i = 0; i < COLUMNS; ++i) columns[i] = first[i / 2 * 8 + i % 2];
    }

    DEVICE static void promote(Fragment& sum, const Fragment& product, const RowScale (&rows)[2], const float (&columns)[COLUMNS]) {
        UNROLL for (int i = 0; i < Sums::ELEMENTS; ++i)
            sum[i] = fmaf(product[i], rows[half_of(i)].scale * columns[i / 4 * 2 + i % 2], sum[i]);
        if (IS_TIGHT) pin(sum);
    }

    DEVICE void load_rows(int a, RowScale (&rows)[2]) const {
        UNROLL for (int half = 0; half < 2; ++half)
            rows[half] = shared.decode.rows[state.stage][row + a * Consumers::MMA_M + 8 * half];
    }

    DEVICE Packed load_group(int a, int group, const RowScale (&rows)[2]) const {
        const u8* first = shared.weights[state.stage] + offsets[group];
        Packed packed;
        UNROLL for (int i = 0; i < 4; ++i) {
            const int rows_down = a * Consumers::MMA_M + i % 2 * 8;
            packed.nibbles[i] = *(const u16*)(first + rows_down * ROW_BYTES + i / 2 * GROUP_BYTES / 2);
        }
        UNROLL for (int half = 0; half < 2; ++half) packed.tables[half] = shared.decode.table_of(rows[half], group);
        return packed;
    }

    // While a group is multiplied, the next is decoded, and the one after that is loaded.
    DEVICE void issue(Fragment (&products)[TOGETHER], int first, const RowScale (&rows)[TOGETHER][2]) const {
        const u32 tokens = this->first_b + state.stage * G::TOKEN_STAGE_BYTES / 16;
        const u64 of_b = descriptor(tokens, GROUP_ROWS * G::Tokens::STAGED_ROW_BYTES);
        Packed packed[GROUPS_PER_BLOCK][TOGETHER];
        UNROLL for (int i = 0; i < TOGETHER; ++i) packed[0][i] = load_group(first + i, 0, rows[i]);
        UNROLL for (int i = 0; i < TOGETHER; ++i) pin(products[i]);
        UNROLL for (int group = 0; group < GROUPS_PER_BLOCK; ++group) {
            u32 values[TOGETHER][4];
            UNROLL for (int i = 0; i < TOGETHER; ++i)
                if (group + 1 < GROUPS_PER_BLOCK) packed[group + 1][i] = load_group(first + i, group + 1, rows[i]);
            UNROLL for (int i = 0; i < TOGETHER; ++i) decode(packed[group][i], values[i]);
            wgmma_begin();
            UNROLL for (int i = 0; i < TOGETHER; ++i)
                G::wgmma_from_registers(products[i], values[i], of_b + group * FP4_GROUP / 16, group > 0);
        }
        wgmma_commit();
    }

    DEVICE void decode(const Packed& packed, u32 (&values)[4]) const {
        UNROLL for (int i = 0; i < 4; ++i) {
            values[i] = packed.tables[i % 2].decode(packed.nibbles[i], ones);
            asm volatile("" : "+r"(values[i])::"memory");  // it must be written before the fence
        }
    }
};
