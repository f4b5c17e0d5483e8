// Prologues and the cast as a kernel of their own, ahead of a GEMM on their FP8.
//
// A CTA holds one row in its registers. So an op may read sums along the row, as LayerNorm does, and what an op gives
// may be stored for other readers, while the row is read only once. `row_pass.cu.j2` lists the steps.
#pragma once
#include "cast/rows.cuh"

template <class Operand, int THREADS> struct RowPass {
    static constexpr int K = Operand::K, K_BLOCKS = Operand::k_blocks();
    static constexpr int CTA_BLOCKS = THREADS / BLOCK_LANES, WARPS = THREADS / 32;
    // Row blocks in a lane. A longer row has no ops, and is cut among a column of the grid.
    static constexpr int HELD = smaller(2, ceil_div(K_BLOCKS, CTA_BLOCKS));
    static constexpr bool IS_CUT = HELD * CTA_BLOCKS < K_BLOCKS;

    const Matrix& matrix;
    const OpOperand* operands;
    const Row row = {(int)blockIdx.x, 0};
    float x[HELD][2][8], up[HELD][2][8];

    // Lanes past the row's end repeat its last block, so that every warp stays whole.
    DEVICE static int place(int held) {
        return ((IS_CUT ? blockIdx.y * HELD : 0) + held) * CTA_BLOCKS + threadIdx.x / BLOCK_LANES;
    }
    DEVICE static bool has_block(int held) { return place(held) < K_BLOCKS; }
    DEVICE static int k_block(int held) { return min(place(held), K_BLOCKS - 1); }

    DEVICE static Column column(int held, int half) {
        const Column column = lane_column(k_block(held), half);
        if constexpr (!Operand::HAS_EDGE) __builtin_assume(column < K);
        return column;
    }

    DEVICE static bool is_inside(Column column) { return !Operand::HAS_EDGE || column < K; }

    DEVICE void load() {
        let_next_kernel_start();
        wait_for_previous_kernel();
        UNROLL for (int held = 0; held < HELD; ++held) {
            RawBlock<Operand> raw;
            raw.load(matrix, row.index, k_block(held));
            UNROLL for (int half = 0; half < 2; ++half) {
                UNROLL for (int i = 0; i < 8; ++i) {
                    x[held][half][i] = raw.input[0].half[half][i];
                    up[held][half][i] = raw.input[raw.INPUTS - 1].half[half][i];
                }
            }
        }
    }

    // No load moves up across a sum's barrier, so a later op's rows are asked for at the start.
    template <class Ops> DEVICE void prefetch() const {
        UNROLL for (int held = 0; held < HELD; ++held)
            UNROLL for (int half = 0; half < 2; ++half) Ops::template prefetch<8>(operands, row, column(held, half));
    }

    // Of what `Term` makes of each value. It may read earlier `sums`.
    template <class Term> DEVICE float sum(const float* sums) {
        float sum = 0;
        UNROLL for (int held = 0; held < HELD; ++held) {
            UNROLL for (int half = 0; half < 2; ++half) {
                float terms[8], unused[8];
                UNROLL for (int i = 0; i < 8; ++i) terms[i] = x[held][half][i];
                Term::apply(operands, row, column(held, half), terms, unused, unused, sums);
                add_real_terms(sum, terms, held, half);
            }
        }
        return across_row<Term>(sum, add);
    }

    // Returns the row's factor, which is 1 unless the last op makes one.
    template <class Ops> DEVICE float apply(const float* sums) {
        float sum = 0;
        UNROLL for (int held = 0; held < HELD; ++held) {
            UNROLL for (int half = 0; half < 2; ++half) {
                float terms[8];
                Ops::apply(operands, row, column(held, half), x[held][half], up[held][half], terms, sums);
                if constexpr (Ops::SUMS_ROWS) add_real_terms(sum, terms, held, half);
            }
        }
        if constexpr (Ops::SUMS_ROWS) sum = across_row<Ops>(sum, add);
        return Ops::row_factor(operands, row, sum);
    }

    template <class T> DEVICE void keep(T* rows) const {
        UNROLL for (int held = 0; held < HELD; ++held) {
            if (!has_block(held)) continue;
            UNROLL for (int half = 0; half < 2; ++half) {
                const auto values = round_vector<T, 8>(x[held][half]);
                store_vector<is_aligned(K)>(advance(rows, row.index, K), column(held, half), K, values);
            }
        }
    }

    // The factor goes into the scales, so the values are those that a GEMM's own cast would give.
    DEVICE void cast(float factor) const {
        RowBlock<FP32> blocks[HELD];
        Magnitude row_amax = 0;
        UNROLL for (int held = 0; held < HELD; ++held) {
            // An op need not map the padding's zero to zero.
            UNROLL for (int half = 0; half < 2; ++half) {
                UNROLL for (int i = 0; i < 8; ++i) {
                    const float value = is_inside(column(held, half) + i) ? x[held][half][i] : 0;
                    blocks[held].half[half].word[i] = __float_as_uint(value);
                }
            }
            row_amax = max(row_amax, blocks[held].amax());
        }
        if constexpr (Operand::WHOLE_ROWS) row_amax = across_row<Operand>(row_amax, larger);

        constexpr int SCALE_LANES = Operand::WHOLE_ROWS ? THREADS : BLOCK_LANES * Operand::SCALE_SPAN;
        UNROLL for (int held = 0; held < HELD; ++held) {
            Magnitude amax = row_amax;
            if constexpr (!Operand::WHOLE_ROWS) amax = largest_among<SCALE_LANES>(blocks[held].amax());
            const EncodedBlock encoded = EncodedBlock::of(blocks[held], Scale::of<Operand>(amax));
            encoded.store<Operand>(matrix, row.index, has_block(held) ? matrix.rows : 0, k_block(held));
            float* scales = advance(matrix.scales, Operand::scale_index(k_block(held)), matrix.scale_block_stride);
            store_if(threadIdx.x % SCALE_LANES == 0 && has_block(held), scales + row.index, encoded.scale * factor);
        }
    }

    DEVICE static void add_real_terms(float& sum, const float (&terms)[8], int held, int half) {
        UNROLL for (int i = 0; i < 8; ++i)
            if (has_block(held) && is_inside(column(held, half) + i)) sum += terms[i];
    }

    DEVICE static float add(float a, float b) { return a + b; }
    DEVICE static Magnitude larger(Magnitude a, Magnitude b) { return max(a, b); }

    // In a fixed order. Each `Use` comes once and has shared memory of its own, so one barrier is enough.
    template <class Use, class T> DEVICE static T across_row(T mine, T (&combine)(T, T)) {
        __shared__ T of_warps[WARPS];
        UNROLL for (int distance = 1; distance < 32; distance *= 2)
            mine = combine(mine, __shfl_xor_sync(ALL_LANES, mine, distance));
        if (lane_index() == 0) of_warps[threadIdx.x / 32] = mine;
        __syncthreads();
        T total = of_warps[0];
        UNROLL for (int warp = 1; warp < WARPS; ++warp) total = combine(total, of_warps[warp]);
        return total;
    }
};
