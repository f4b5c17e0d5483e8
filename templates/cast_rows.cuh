// The casts in which each row has scales of its own: tokens, and weights with a scale for each channel.
#pragma once
#include "cast.cuh"

// A cell as loaded, before the prologue. A gated prologue reads a second one, WIDTH columns to the right.
template <class Operand> struct RawCell {
    using Prologue = typename Operand::Prologue;
    Cell<typename Operand::Float> part[1 + Prologue::GATED];

    // How many a cast warp's registers hold, less the room that a prologue's FP32 values take.
    static constexpr int BYTES_IN_FLIGHT = Operand::WIDTH % 8 ? 0 : Prologue::EMPTY ? 128 : 64;
    static constexpr int IN_FLIGHT = BYTES_IN_FLIGHT < sizeof(part) ? 1 : BYTES_IN_FLIGHT / sizeof(part);

    DEVICE void load(const Matrix& matrix, int row, int block) {
        const auto* floats = step_by((const typename Operand::Float*)matrix.floats, row, matrix.float_stride);
        UNROLL for (int p = 0; p <= Prologue::GATED; ++p) part[p].template load<Operand::WIDTH, Operand::READ_ONCE>(floats + p * Operand::WIDTH, block);
    }

    // Adds the cell's terms to `sum`, if the prologue has any.
    DEVICE auto after_prologue(const OpOperand* operands, Row row, int block, float& sum) const {
        if constexpr (Prologue::EMPTY) {
            return part[0];
        } else {
            Cell<FP32> cell;
            UNROLL for (int h = 0; h < 2; ++h) {
                const Column column = cell_column(block, h);
                float x[8], up[8], term[8];
                UNROLL for (int i = 0; i < 8; ++i) x[i] = part[0].half[h][i], up[i] = part[Prologue::GATED].half[h][i];
                Prologue::apply(operands, row, column, x, up, term);
                UNROLL for (int i = 0; i < 8; ++i) {
                    // An op need not map the padding's zero to zero.
                    const bool real = !HAS_EDGE<Operand::WIDTH> || column + i < Operand::WIDTH;
                    cell.half[h].word[i] = __float_as_uint(real ? x[i] : 0);
                    if (Prologue::SUMS_ROWS && real) sum += term[i];
                }
            }
            if constexpr (Prologue::SUMS_ROWS) {
                UNROLL for (int distance = 1; distance < 8; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
            }
            return cell;
        }
    }

    DEVICE Encoded cast(const OpOperand* operands, Row row, int block) const {
        float sum = 0;
        const auto cell = after_prologue(operands, row, block, sum);
        return Encoded(cell, Scale(largest_among<8 * SCALE_SPAN>(cell.amax())), sum);
    }
};

template <class Operand> DEVICE void store_row_sum(const Matrix& matrix, int row, int end, int block, float sum) {
    constexpr int BLOCKS = k_blocks_of(Operand::WIDTH);
    if (Operand::Prologue::SUMS_ROWS)
        store_if(lane_index() % 8 == 0 && row < end && (!WHOLE_ROWS || block < BLOCKS),
                 step_by(matrix.scales, scales_in(BLOCKS) + block, matrix.scale_block_stride) + (u32)row, sum);
}

// Its rows from `end` on belong to another expert, or to nobody.
struct Strip : Place { int end, expert; };

// One warp casts `count` strips. As soon as a step's registers are free they load a later step,
// so the warp keeps its loads in flight while it computes.
template <class Operand, class StripAt> DEVICE void cast_strips(const Matrix& matrix, const OpOperand* operands, int count, StripAt strip_at) {
    // Cells that share a scale lie in the same step.
    constexpr int ROWS = STEP_CELLS / SCALE_SPAN, STEPS = STRIP_ROWS / ROWS, DEPTH = RawCell<Operand>::IN_FLIGHT;
    const int down = cell_in_step() / SCALE_SPAN, across = cell_in_step() % SCALE_SPAN;

    RawCell<Operand> held[DEPTH];
    // Gathered, each lane looks up one row of a strip, well before the loads that need it.
    auto look_up = [&](Strip strip) { return Operand::GATHERED ? matrix.sources[min(strip.row + lane_index() % STRIP_ROWS, strip.end - 1)] : 0; };
    auto load = [&](Strip strip, int sources, int step) {
        const int row = step * ROWS + down;
        held[step % DEPTH].load(matrix, Operand::GATHERED ? __shfl_sync(ALL_LANES, sources, row) : min(strip.row + row, strip.end - 1), strip.block + across);
    };

    Strip strip = strip_at(0);
    int sources = look_up(strip);
    UNROLL for (int step = 0; step < DEPTH; ++step) load(strip, sources, step);
    NO_UNROLL for (int next = 1; next <= count; ++next) {
        const Strip ahead = strip_at(next);
        const int sources_ahead = next < count ? look_up(ahead) : 0;
        UNROLL for (int step = 0; step < STEPS; ++step) {
            const int row = strip.row + step * ROWS + down, block = strip.block + across;
            const Encoded encoded = held[step % DEPTH].cast(operands, {min(row, strip.end - 1), strip.expert}, block);
            if (step + DEPTH < STEPS) load(strip, sources, step + DEPTH);
            else if (next < count) load(ahead, sources_ahead, step + DEPTH - STEPS);

            encoded.store_values<Operand::WIDTH>(matrix, row, strip.end, block);
            store_if(lane_index() % (8 * SCALE_SPAN) == 0 && row < strip.end,
                     step_by(matrix.scales, scale_of(strip.block), matrix.scale_block_stride) + (u32)row, encoded.scale);
            store_row_sum<Operand>(matrix, row, strip.end, block, encoded.row_sum);
        }
        strip = ahead, sources = sources_ahead;
    }
}

// One warp casts a row that has a single scale. Unless the row fits in its registers, it reads it twice, the second
// time from L2. A step's cells lie side by side.
template <class Operand> DEVICE void cast_whole_row(const Matrix& matrix, const OpOperand* operands, Row row) {
    constexpr int BLOCKS = k_blocks_of(Operand::WIDTH), DEPTH = smaller(RawCell<Operand>::IN_FLIGHT, ceil_div(BLOCKS + !BLOCKS, STEP_CELLS));
    constexpr int ROUND = DEPTH * STEP_CELLS;
    const int source = Operand::GATHERED ? matrix.sources[row.index] : row.index;
    auto block_at = [](int first, int step) { return first + step * STEP_CELLS + cell_in_step(); };

    RawCell<Operand> held[DEPTH];
    UNROLL for (int step = 0; step < DEPTH; ++step) held[step].load(matrix, source, block_at(0, step));
    Magnitude amax = 0;
    NO_UNROLL for (int first = 0; first < BLOCKS; first += ROUND) {
        UNROLL for (int step = 0; step < DEPTH; ++step) {
            float unused = 0;
            amax = max(amax, held[step].after_prologue(operands, row, block_at(first, step), unused).amax());
            if (BLOCKS > ROUND) held[step].load(matrix, source, block_at(first + ROUND < BLOCKS ? first + ROUND : 0, step));
        }
    }

    const Scale scale(largest_among<32>(amax));
    NO_UNROLL for (int first = 0; first < BLOCKS; first += ROUND) {
        UNROLL for (int step = 0; step < DEPTH; ++step) {
            float sum = 0;
            const Encoded encoded(held[step].after_prologue(operands, row, block_at(first, step), sum), scale);
            if (first + ROUND < BLOCKS) held[step].load(matrix, source, block_at(first + ROUND, step));
            encoded.store_values<Operand::WIDTH>(matrix, row.index, row.index + 1, block_at(first, step));
            store_row_sum<Operand>(matrix, row.index, row.index + 1, block_at(first, step), sum);
        }
    }
    store_if(lane_index() == 0, step_by(matrix.scales, row.index, matrix.scale_row_stride), scale.value);
}
