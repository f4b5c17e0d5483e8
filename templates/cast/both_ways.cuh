// Tokens that a training step needs cast both ways: along their rows for one GEMM, and along their columns for the
// weight gradient. Their prologue is usually an epilogue's derivative, and too long to run twice. So eight warps hold a
// 128x128 block of its result, rounded to BF16, and make both casts from their registers.
//
//   column              0        64
//   rows  0 to  31    | warp 0 | warp 1 |    each holds a patch, and each of its lanes 8x8 values
//   rows 32 to  63    | warp 2 | warp 3 |    and so on
//
// The block has 256 scales, and each thread works out one.
#pragma once
#include "cast/transposed.cuh"
#include "ops/operands.cuh"

constexpr int BOTH_WAYS_WARPS = 8, PATCHES_ACROSS = 2;
constexpr int EIGHTS = BLOCK / 8;  // lanes that share a row of a block, or a column

// What the lanes of one block tell each other, in shared memory.
struct BlockExchange {
    enum Side { COLUMNS, ROWS };
    Vector<BF16, 8> amax[2][EIGHTS][EIGHTS + 1];  // by side, and then by lane along it; padded against bank conflicts
    Vector<FP32, 8> column_sums[EIGHTS][EIGHTS];
    Vector<FP32, 8> inverses[2][EIGHTS];
};

// One warp's part of it. `tokens` has the input and, with CASTS_ROWS, takes the cast along the rows.
// `copy` takes the other, unless it has no values.
template <class Operand, bool CASTS_ROWS> struct BothWays {
    using Prologue = typename Operand::Prologue;
    using Float = typename Operand::Float;
    using Result = Patch<BF16, Operand::K>;
    // A doubling prologue gives two results for each input, and they lie side by side.
    static constexpr int RESULTS = Prologue::DOUBLES ? 2 : 1, WIDTH = Operand::K / RESULTS;
    static constexpr int INPUTS = Prologue::GATED ? 2 : 1, BLOCKS_ACROSS = ceil_div(WIDTH, BLOCK);
    static constexpr bool IS_FP8 = SAME<typename Operand::Stored, E4M3>, HAS_EDGE = WIDTH % BLOCK != 0;
    static_assert(RESULTS == 1 || !HAS_EDGE);

    const Matrix &tokens, &copy;
    const OpOperand* const operands;
    const bool sums_columns;
    BlockExchange* const exchange;  // one for each result
    const int warp;

    Vector<Float, 8> inputs[8][INPUTS];
    Vector<BF16, 8> held[8][1 + Prologue::HELD];  // only their bits; an array cannot be empty
    Result results[RESULTS];

    // The steps are load, share, scale and store. The eight warps must meet before they scale, and before they store.

    DEVICE const BF16* held_row(int i, int row) const {
        const OpOperand& operand = operands[Prologue::held_slot(i)];
        return advance((const BF16*)operand.data, real_row(row).index, operand.row_stride);
    }

    DEVICE void load(Coord block) {
        UNROLL for (int r = 0; r < (IS_FP8 ? 0 : 8); ++r) {
            const Float* floats = Operand::float_row(tokens, first_row(block) + r);
            UNROLL for (int half = 0; half < INPUTS; ++half)
                inputs[r][half] = stream_vector<8, WIDTH, HAS_EDGE, true>(floats + half * WIDTH, column(block));
            UNROLL for (int i = 0; i < Prologue::HELD; ++i)
                held[r][i] = stream_vector<8, WIDTH, HAS_EDGE, true>(held_row(i, first_row(block) + r), column(block));
        }
        UNROLL for (int r = 0; r < 8; ++r) evaluate(block, r);
    }

    // The same, if TMA has brought the inputs and then the held operands. `staged(i)` points to each.
    template <class Staged> DEVICE void load_staged(Coord block, Staged staged) {
        UNROLL for (int r = 0; r < 8; ++r) {
            auto eight_of = [&](int i) { return staged(i)->rows[8 * row_group() + r][column_group()]; };
            UNROLL for (int half = 0; half < INPUTS; ++half) inputs[r][half] = reinterpret<Float>(eight_of(half));
            UNROLL for (int i = 0; i < Prologue::HELD; ++i) held[r][i] = eight_of(INPUTS + i);
            evaluate(block, r);
        }
    }

    DEVICE void share(Coord block) {
        if (block.row + BLOCK > tokens.rows) clear_rows_past_the_end(block);
        UNROLL for (int i = 0; i < RESULTS; ++i) share(results[i], exchange[i]);
    }

    DEVICE void scale(Coord block) const {
        UNROLL for (int i = 0; i < RESULTS; ++i) scale(exchange[i], in_result(block, i));
    }

    DEVICE void store(Coord block) const {
        // All at once, since a load from shared memory would queue behind the stores.
        Vector<FP32, 8> of_columns[RESULTS], of_rows[RESULTS];
        UNROLL for (int i = 0; i < RESULTS; ++i) {
            of_columns[i] = exchange[i].inverses[BlockExchange::COLUMNS][column_group()];
            if (CASTS_ROWS) of_rows[i] = exchange[i].inverses[BlockExchange::ROWS][row_group()];
        }
        // The transposed stores are the slowest, so they drain while the rows are encoded.
        UNROLL for (int i = 0; i < RESULTS; ++i) {
            const Coord at = in_result(block, i);
            auto inverse_of = [&](int column) { return of_columns[i][column]; };
            if (copy.values) results[i].store(copy, tokens.rows, top(at), left(at), inverse_of);
            if constexpr (CASTS_ROWS) store_rows(results[i], of_rows[i], at);
        }
    }

    DEVICE static Coord in_result(Coord block, int i) { return {block.row, block.k_block + i * BLOCKS_ACROSS}; }

    // The corner of the warp's patch in a block, and of the lane's 8x8 values.
    DEVICE int top(Coord block) const { return block.row + warp / PATCHES_ACROSS * PATCH_ROWS; }
    DEVICE int left(Coord block) const { return block.k_block * BLOCK + warp % PATCHES_ACROSS * Result::COLUMNS; }
    DEVICE int first_row(Coord block) const { return Result::lane_top(top(block)); }
    DEVICE Column column(Coord block) const { return {Result::lane_left(left(block))}; }
    // Which eight of a block's rows, and of its columns, those are.
    DEVICE int row_group() const { return Result::lane_top(top({0, 0})) / 8; }
    DEVICE int column_group() const { return Result::lane_left(left({0, 0})) / 8; }
    DEVICE Row real_row(int row) const { return {min(row, tokens.rows - 1), 0}; }

    DEVICE void dequantize(Coord block, Row row, float (&x)[8]) const {
        const u8* values = advance(tokens.values, row.index, tokens.value_stride);
        const uint2 bytes = *(const uint2*)(!HAS_EDGE || column(block) < WIDTH ? column(block).in(values) : values);
        const float scale = *Operand::scale_at(tokens, row.index, block.k_block);
        const Vector<FP16, 8> decoded = decode_eight(bytes);
        UNROLL for (int i = 0; i < 8; ++i) x[i] = decoded[i] * scale;
    }

    // One of the lane's rows. Zeros lie past its end, whatever the prologue makes of them.
    DEVICE void evaluate(Coord block, int r) {
        if constexpr (Prologue::EMPTY && SAME<typename Operand::Stored, BF16> && !HAS_EDGE) {
            results[0].row[r] = inputs[r][0];
            return;
        }
        if constexpr (!HAS_EDGE) __builtin_assume(column(block) < WIDTH);
        const Row row = real_row(first_row(block) + r);
        float x[8], second[8], unused[8];
        if constexpr (IS_FP8) {
            dequantize(block, row, x);
        } else {
            UNROLL for (int i = 0; i < 8; ++i) {
                x[i] = inputs[r][0][i];
                second[i] = inputs[r][INPUTS - 1][i];
            }
        }
        Prologue::apply(operands, row, column(block), x, second, unused, held[r]);
        UNROLL for (int i = 0; i < 8; ++i)
            if (HAS_EDGE && !(column(block) + i < WIDTH)) x[i] = 0;
        UNROLL for (int i = 0; i < RESULTS; ++i) results[i].row[r] = round_vector<BF16, 8>(i == 0 ? x : second);
    }

    DEVICE void clear_rows_past_the_end(Coord block) {
        __syncwarp();  // keeps this a branch, which whole blocks skip
        UNROLL for (int r = 0; r < 8; ++r)
            UNROLL for (int i = 0; i < RESULTS; ++i)
                if (first_row(block) + r >= tokens.rows) results[i].row[r] = {};
    }

    DEVICE void share(const Result& result, BlockExchange& to) const {
        if constexpr (CASTS_ROWS) to.amax[to.ROWS][column_group()][row_group()] = row_amax(result);
        Vector<BF16, 8> amax = {};
        result.update_column_amax(amax);
        to.amax[to.COLUMNS][row_group()][column_group()] = amax;
        if (sums_columns) {
            float sums[8] = {};
            result.update_column_sums(sums);
            to.column_sums[row_group()][column_group()] = round_vector<FP32, 8>(sums);
        }
    }

    DEVICE static Vector<BF16, 8> row_amax(const Result& result) {
        auto of_row = [&](int r) {
            u32 largest = result.row[r].word[0];
            UNROLL for (int w = 1; w < 4; ++w) largest = larger_in_word<BF16>(largest, result.row[r].word[w]);
            return largest;
        };
        Vector<BF16, 8> amax;
        UNROLL for (int r = 0; r < 8; r += 2) {
            const u32 upper = of_row(r), lower = of_row(r + 1);
            const u32 even_columns = __byte_perm(upper, lower, 0x5410), odd_columns = __byte_perm(upper, lower, 0x7632);
            amax.word[r / 2] = larger_in_word<BF16>(even_columns, odd_columns);
        }
        return amax;
    }

    DEVICE void scale(BlockExchange& shared, Coord block) const {
        const int side = warp / (BLOCK / 32), index = threadIdx.x % BLOCK;
        if (!CASTS_ROWS && side == shared.ROWS) return;
        u32 amax[4] = {};  // four chains, as each step waits for the last
        UNROLL for (int i = 0; i < EIGHTS; ++i)
            amax[i % 4] = larger_in_word<BF16>(amax[i % 4], ((const u16*)shared.amax[side][i])[index]);
        UNROLL for (int i = 1; i < 4; ++i) amax[0] = larger_in_word<BF16>(amax[0], amax[i]);
        const Scale scale = Scale::of<Operand>(magnitude_of_word<BF16>(amax[0]));
        ((float*)shared.inverses[side])[index] = scale.inverse;

        const int row = block.row + index, column = block.k_block * BLOCK + index, token_block = (u32)block.row / BLOCK;
        if (side == shared.ROWS) {
            if (row < tokens.rows) advance(tokens.scales, block.k_block, tokens.scale_block_stride)[row] = scale.value;
        } else if (copy.values && (!HAS_EDGE || column < ceil_div(WIDTH, 4) * 4)) {  // see `store_for_columns`
            advance(copy.scales, token_block, copy.scale_block_stride)[column] = scale.value;
            float* sums = advance(copy.scales, ceil_div(tokens.rows, BLOCK) + token_block, copy.scale_block_stride);
            if (sums_columns) sums[column] = column_sum(shared, index);
        }
    }

    // In the order of `cast_transposed_strip`, so that every kernel gives the same bias gradient.
    DEVICE static float column_sum(const BlockExchange& shared, int index) {
        float sums[4] = {};
        UNROLL for (int i = 0; i < EIGHTS; ++i) sums[i % 4] += ((const float*)shared.column_sums[i])[index];
        return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }

    DEVICE void store_rows(const Result& result, const Vector<FP32, 8>& inverses, Coord block) const {
        u8* values = column(block).in(advance(tokens.values, first_row(block), tokens.value_stride));
        UNROLL for (int r = 0; r < 8; ++r) {
            const bool is_real = first_row(block) + r < tokens.rows && (!HAS_EDGE || column(block) < WIDTH);
            store_if(is_real, advance(values, r, tokens.value_stride), encode_eight(result.row[r], inverses[r]));
        }
    }
};
