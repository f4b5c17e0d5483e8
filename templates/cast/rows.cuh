// The casts in which each row has scales of its own: tokens, and weights with a scale for each channel.
#pragma once
#include "cast/row_block.cuh"
#include "ops/operands.cuh"

// A row block as loaded, before the prologue. A gated prologue reads a second one, K columns to the right.
template <class Operand> struct RawBlock {
    using Prologue = typename Operand::Prologue;
    using Float = typename Operand::Float;
    static constexpr int INPUTS = Prologue::GATED ? 2 : 1;
    RowBlock<Float> input[INPUTS];

    // How many a cast warp's registers hold, less the room that a prologue's FP32 values take.
    static constexpr int BYTES_IN_FLIGHT = !is_aligned(Operand::K) ? 0 : Prologue::EMPTY ? 128 : 64;
    static constexpr int IN_FLIGHT = BYTES_IN_FLIGHT < sizeof(input) ? 1 : BYTES_IN_FLIGHT / sizeof(input);

    DEVICE void load(const Matrix& matrix, int row, int k_block) {
        const Float* floats = advance((const Float*)matrix.floats, row, matrix.float_stride);
        UNROLL for (int i = 0; i < INPUTS; ++i)
            input[i].template load<Operand, Operand::READ_ONCE>(floats + i * Operand::K, k_block);
    }

    // Adds the block's terms to `sum`, if the prologue has any.
    DEVICE auto after_prologue(const OpOperand* operands, Row row, int k_block, float& sum) const {
        if constexpr (Prologue::EMPTY) {
            return input[0];
        } else {
            static_assert(Operand::K > 0, "a prologue needs K at compile time");
            RowBlock<FP32> block;
            UNROLL for (int h = 0; h < 2; ++h) {
                const Column column = lane_column(k_block, h);
                if constexpr (!Operand::HAS_EDGE) __builtin_assume(column < Operand::K);
                float x[8], up[8], term[8];
                UNROLL for (int i = 0; i < 8; ++i) {
                    x[i] = input[0].half[h][i];
                    up[i] = input[INPUTS - 1].half[h][i];
                }
                Prologue::apply(operands, row, column, x, up, term);
                UNROLL for (int i = 0; i < 8; ++i) {
                    // An op need not map the padding's zero to zero.
                    const bool is_real = !Operand::HAS_EDGE || column + i < Operand::K;
                    block.half[h].word[i] = __float_as_uint(is_real ? x[i] : 0);
                    if (Prologue::SUMS_ROWS && is_real) sum += term[i];
                }
            }
            if constexpr (Prologue::SUMS_ROWS) {
                UNROLL for (int distance = 1; distance < BLOCK_LANES; distance *= 2)
                    sum += __shfl_xor_sync(ALL_LANES, sum, distance);
            }
            return block;
        }
    }

    // Blocks that share a scale must lie side by side in the warp.
    DEVICE EncodedBlock cast(const OpOperand* operands, Row row, int k_block) const {
        float sum = 0;
        const auto block = after_prologue(operands, row, k_block, sum);
        const Magnitude amax = largest_among<BLOCK_LANES * Operand::SCALE_SPAN>(block.amax());
        return EncodedBlock::of(block, Scale::of<Operand>(amax), sum);
    }
};

// The sums lie after the scales.
template <class Operand>
DEVICE void store_block_sum(const Matrix& matrix, int row, int end_row, int k_block, float sum) {
    if constexpr (Operand::Prologue::SUMS_ROWS) {
        constexpr int K_BLOCKS = Operand::k_blocks();
        const bool is_real = row < end_row && (!Operand::WHOLE_ROWS || k_block < K_BLOCKS);
        float* sums = advance(matrix.scales, Operand::scales_in(K_BLOCKS) + k_block, matrix.scale_block_stride);
        store_if(lane_in_block() == 0 && is_real, sums + (u32)row, sum);
    }
}

// Its rows from `end_row` on belong to another expert, or to nobody.
struct Strip : Coord { int end_row, expert; };

// One warp casts `count` strips, four row blocks in a step. As soon as a step's registers are free they load a later
// step, so the warp keeps its loads in flight while it computes.
template <class Operand, class StripAt>
DEVICE void cast_strips(const Matrix& matrix, const OpOperand* operands, int count, StripAt strip_at) {
    constexpr int SPAN = Operand::SCALE_SPAN, STEP_ROWS = BLOCKS_PER_WARP / SPAN, STEPS = STRIP_ROWS / STEP_ROWS;
    constexpr int DEPTH = RawBlock<Operand>::IN_FLIGHT;
    const int row_in_step = block_in_warp() / SPAN;
    const int block_in_span = block_in_warp() % SPAN;
    RawBlock<Operand> held[DEPTH];

    auto load = [&](Strip strip, int step) {
        const int row = min(strip.row + step * STEP_ROWS + row_in_step, strip.end_row - 1);
        held[step % DEPTH].load(matrix, row, strip.k_block + block_in_span);
    };

    Strip strip = strip_at(0);
    UNROLL for (int step = 0; step < DEPTH; ++step) load(strip, step);
    NO_UNROLL for (int next = 1; next <= count; ++next) {
        const Strip next_strip = strip_at(next);
        UNROLL for (int step = 0; step < STEPS; ++step) {
            const int row = strip.row + step * STEP_ROWS + row_in_step;
            const int k_block = strip.k_block + block_in_span;
            const Row real_row = {min(row, strip.end_row - 1), strip.expert};
            const EncodedBlock encoded = held[step % DEPTH].cast(operands, real_row, k_block);
            if (step + DEPTH < STEPS) load(strip, step + DEPTH);
            else if (next < count) load(next_strip, step + DEPTH - STEPS);

            encoded.store<Operand>(matrix, row, strip.end_row, k_block);
            const bool stores_scale = lane_index() % (BLOCK_LANES * SPAN) == 0 && row < strip.end_row;
            float* scales = advance(matrix.scales, Operand::scale_index(strip.k_block), matrix.scale_block_stride);
            store_if(stores_scale, scales + (u32)row, encoded.scale);
            store_block_sum<Operand>(matrix, row, strip.end_row, k_block, encoded.sum);
        }
        strip = next_strip;
    }
}

// One warp casts a row that has a single scale, with its four row blocks side by side. Unless the row fits in its
// registers, it reads it twice, the second time from L2.
template <class Operand> DEVICE void cast_whole_row(const Matrix& matrix, const OpOperand* operands, Row row) {
    constexpr int K_BLOCKS = Operand::k_blocks();
    constexpr int DEPTH = smaller(RawBlock<Operand>::IN_FLIGHT, ceil_div(K_BLOCKS, BLOCKS_PER_WARP));
    constexpr int HELD_BLOCKS = DEPTH * BLOCKS_PER_WARP;
    auto k_block_at = [](int first, int step) { return first + step * BLOCKS_PER_WARP + block_in_warp(); };

    RawBlock<Operand> held[DEPTH];
    UNROLL for (int step = 0; step < DEPTH; ++step) held[step].load(matrix, row.index, k_block_at(0, step));
    Magnitude amax = 0;
    NO_UNROLL for (int first = 0; first < K_BLOCKS; first += HELD_BLOCKS) {
        UNROLL for (int step = 0; step < DEPTH; ++step) {
            float unused = 0;
            amax = max(amax, held[step].after_prologue(operands, row, k_block_at(first, step), unused).amax());
            const int next = first + HELD_BLOCKS < K_BLOCKS ? first + HELD_BLOCKS : 0;
            if (K_BLOCKS > HELD_BLOCKS) held[step].load(matrix, row.index, k_block_at(next, step));
        }
    }

    const Scale scale = Scale::of<Operand>(largest_among<32>(amax));
    NO_UNROLL for (int first = 0; first < K_BLOCKS; first += HELD_BLOCKS) {
        UNROLL for (int step = 0; step < DEPTH; ++step) {
            const int k_block = k_block_at(first, step);
            float sum = 0;
            const auto encoded = EncodedBlock::of(held[step].after_prologue(operands, row, k_block, sum), scale);
            const int next = first + HELD_BLOCKS;
            if (next < K_BLOCKS) held[step].load(matrix, row.index, k_block_at(next, step));
            encoded.template store<Operand>(matrix, row.index, row.index + 1, k_block);
            store_block_sum<Operand>(matrix, row.index, row.index + 1, k_block, sum);
        }
    }
    store_if(lane_index() == 0, advance(matrix.scales, row.index, matrix.scale_row_stride), scale.value);
}
