// A prologue whose result a training step needs cast both ways: along its rows for one GEMM, and along its tokens for
// the weight gradient. The prologue is usually an epilogue's derivative, and too long to run twice. So eight warps
// hold a 128x128 block of its result, rounded to BF16, and make both casts from their registers.
//
//   column              0        64
//   rows  0 to  31    | warp 0 | warp 1 |    each holds a patch; they meet once, to share their rows' and columns' amax
//   rows 32 to  63    | warp 2 | warp 3 |    and so on
#pragma once
#include "cast/transposed.cuh"
#include "ops/operands.cuh"

constexpr int BOTH_WAYS_WARPS = 8, PATCHES_DOWN = BLOCK / PATCH_ROWS, PATCHES_ACROSS = 2;

// What the patches of one block tell each other, in shared memory.
struct BlockExchange {
    Vector<FP32, 8> row_amax[PATCHES_ACROSS][BLOCK / 8];
    Vector<BF16, 8> column_amax[PATCHES_DOWN][BLOCK / 8];
    Vector<FP32, 8> column_sums[PATCHES_DOWN][BLOCK / 8];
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

    // The steps are load, share and store. The eight warps must meet before they store, and before they share again.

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
    }

    // With one CTA on an SM, nothing would hide those loads. So the next block's inputs can wait in shared memory,
    // where each thread reads only what it has asked for.
    static constexpr bool CAN_REQUEST = sizeof(Float) == 2 && INPUTS == 1 && is_aligned(WIDTH);
    using Requested = Vector<BF16, 8>[8][1 + Prologue::HELD][BOTH_WAYS_WARPS * 32];

    DEVICE void request(Coord block, Requested& to) const {
        const Column first = !HAS_EDGE || column(block) < WIDTH ? column(block) : Column{0};
        const int thread = 32 * warp + lane_index();
        UNROLL for (int r = 0; r < 8; ++r) {
            copy_16_bytes(&to[r][0][thread], first.in(Operand::float_row(tokens, first_row(block) + r)));
            UNROLL for (int i = 0; i < Prologue::HELD; ++i)
                copy_16_bytes(&to[r][1 + i][thread], first.in(held_row(i, first_row(block) + r)));
        }
    }

    DEVICE void receive(const Requested& from) {
        const int thread = 32 * warp + lane_index();
        wait_for_copies();
        UNROLL for (int r = 0; r < 8; ++r) {
            inputs[r][0] = reinterpret<Float>(from[r][0][thread]);
            UNROLL for (int i = 0; i < Prologue::HELD; ++i) held[r][i] = from[r][1 + i][thread];
        }
    }

    DEVICE void share(Coord block) {
        UNROLL for (int r = 0; r < 8; ++r) evaluate(block, r);
        UNROLL for (int i = 0; i < RESULTS; ++i) share(results[i], exchange[i]);
    }

    DEVICE void store(Coord block) const {
        UNROLL for (int i = 0; i < RESULTS; ++i) {
            const Coord in_result = {block.row, block.k_block + i * BLOCKS_ACROSS};
            if constexpr (CASTS_ROWS) store_rows(results[i], exchange[i], in_result);
            if (copy.values) store_columns(results[i], exchange[i], in_result);
        }
    }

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

    // One of the lane's rows. Zeros lie past the edges, whatever the prologue makes of them.
    DEVICE void evaluate(Coord block, int r) {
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
        const u32 mask = first_row(block) + r < tokens.rows ? ~0u : 0;
        UNROLL for (int i = 0; i < RESULTS; ++i) {
            results[i].row[r] = round_vector<BF16, 8>(i == 0 ? x : second);
            UNROLL for (int w = 0; w < 4; ++w) results[i].row[r].word[w] &= mask;
        }
    }

    DEVICE void share(const Result& result, BlockExchange& to) const {
        if constexpr (CASTS_ROWS) {
            Vector<FP32, 8> amax;
            UNROLL for (int r = 0; r < 8; ++r) {
                u32 largest = result.row[r].word[0];
                UNROLL for (int w = 1; w < 4; ++w) largest = larger_in_word<BF16>(largest, result.row[r].word[w]);
                amax.word[r] = largest_among<8>(magnitude_of_word<BF16>(largest));
            }
            if (lane_index() % 8 == 0) to.row_amax[warp % PATCHES_ACROSS][row_group()] = amax;
        }

        Vector<BF16, 8> amax = {};
        result.update_column_amax(amax);
        Result::share_column_amax(amax);
        if (lane_index() < 8) to.column_amax[warp / PATCHES_ACROSS][column_group()] = amax;
        if (sums_columns) {
            float sums[8] = {};
            result.update_column_sums(sums);
            Result::share_column_sums(sums);
            if (lane_index() < 8) to.column_sums[warp / PATCHES_ACROSS][column_group()] = round_vector<FP32, 8>(sums);
        }
    }

    DEVICE void store_rows(const Result& result, const BlockExchange& from, Coord block) const {
        const Vector<FP32, 8> of_left = from.row_amax[0][row_group()], of_right = from.row_amax[1][row_group()];
        u8* values = column(block).in(advance(tokens.values, first_row(block), tokens.value_stride));
        float* scales = advance(tokens.scales, block.k_block, tokens.scale_block_stride) + first_row(block);
        UNROLL for (int r = 0; r < 8; ++r) {
            const Scale scale = Scale::of<Operand>(max(of_left.word[r], of_right.word[r]));
            const bool is_real = first_row(block) + r < tokens.rows;
            const uint2 bytes = encode_eight(result.row[r], scale.inverse);
            store_if(is_real && (!HAS_EDGE || column(block) < WIDTH), advance(values, r, tokens.value_stride), bytes);
            store_if(is_real && column_group() == 0, scales + r, scale.value);
        }
    }

    DEVICE void store_columns(const Result& result, const BlockExchange& from, Coord block) const {
        Vector<BF16, 8> amax = from.column_amax[0][column_group()];
        UNROLL for (int patch = 1; patch < PATCHES_DOWN; ++patch) {
            const Vector<BF16, 8> of_patch = from.column_amax[patch][column_group()];
            UNROLL for (int w = 0; w < 4; ++w) amax.word[w] = larger_in_word<BF16>(amax.word[w], of_patch.word[w]);
        }
        float scales[8], inverses[8];
        Result::template scales_of<Operand>(amax, scales, inverses);
        result.store(copy, tokens.rows, top(block), left(block), [&](int i) { return inverses[i]; });

        if (warp >= PATCHES_ACROSS) return;
        const int token_block = block.row / BLOCK;
        Result::store_for_columns(copy, token_block, left(block), scales);
        if (sums_columns) {
            float sums[8] = {};
            UNROLL for (int patch = 0; patch < PATCHES_DOWN; ++patch) {
                const Vector<FP32, 8> of_patch = from.column_sums[patch][column_group()];
                UNROLL for (int i = 0; i < 8; ++i) sums[i] += of_patch[i];
            }
            Result::store_for_columns(copy, ceil_div(tokens.rows, BLOCK) + token_block, left(block), sums);
        }
    }
};
