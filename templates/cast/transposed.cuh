// Casts that transpose. FP8 wgmma sums only along rows, and a gradient sums down the columns of x, dy or the weight.
//
// A warp loads a *patch*: 32 rows of one 128-byte line. L1 sets a whole line aside for each one in flight, so narrower
// reads would only leave fewer bytes in flight. A lane holds eight rows of 16 bytes. Each of its columns is then eight
// neighbours in a row of the result, so no value has to change lanes.
//
//   byte             0    16        112
//   rows  0 to  7  | 0  | 1  | .. | 7  |    the lane that holds them
//   rows  8 to 15  | 8  | 9  | .. | 15 |    and so on
//
// In these functions a Matrix describes the result, and its `floats` are the source.
#pragma once
#include "cast/operand.cuh"
#include "cast/scale.cuh"

constexpr int PATCH_ROWS = 32;

// The source is `height` x WIDTH, and reads as zero past its edges.
template <class T, int WIDTH> struct Patch {
    static constexpr int LANE_COLUMNS = 16 / sizeof(T), COLUMNS = 8 * LANE_COLUMNS;
    static constexpr bool HAS_EDGE = WIDTH % BLOCK != 0;
    using LaneRow = Vector<T, LANE_COLUMNS>;
    LaneRow row[8];

    DEVICE static int lane_top(int top) { return top + lane_index() / 8 * 8; }
    DEVICE static int lane_left(int left) { return left + lane_index() % 8 * LANE_COLUMNS; }

    template <bool READ_ONCE> DEVICE void load(const Matrix& matrix, int height, int top, int left) {
        constexpr int READABLE = SAME<T, E4M3> ? ceil_div(WIDTH, 16) * 16 : WIDTH;  // FP8 rows are padded for TMA
        const T* first = advance((const T*)matrix.floats, lane_top(top), matrix.float_stride);
        UNROLL for (int i = 0; i < 8; ++i) {
            row[i] = {};
            if (lane_top(top) + i < height) {
                const T* source = advance(first, i, matrix.float_stride);
                row[i] = stream_vector<LANE_COLUMNS, READABLE, HAS_EDGE, READ_ONCE>(source, {lane_left(left)});
            }
        }
    }

    DEVICE void load_staged(const StagedBlock& staged, int top, int left) {
        UNROLL for (int i = 0; i < 8; ++i) row[i] = reinterpret<T>(staged.rows[lane_top(top) + i][lane_left(left) / 8]);
    }

    DEVICE void update_column_amax(LaneRow& amax) const {
        UNROLL for (int i = 0; i < 8; ++i)
            UNROLL for (int w = 0; w < LaneRow::WORDS; ++w)
                amax.word[w] = larger_in_word<T>(amax.word[w], row[i].word[w]);
    }

    DEVICE void update_column_sums(float (&sums)[LANE_COLUMNS]) const {
        UNROLL for (int column = 0; column < LANE_COLUMNS; ++column) {
            float sum = row[0][column];
            UNROLL for (int i = 1; i < 8; ++i) sum += row[i][column];
            sums[column] += sum;
        }
    }

    // Lanes eight apart hold the same columns.
    DEVICE static void share_column_amax(LaneRow& amax) {
        UNROLL for (int distance = 8; distance < 32; distance *= 2)
            UNROLL for (int w = 0; w < LaneRow::WORDS; ++w)
                amax.word[w] = larger_in_word<T>(amax.word[w], __shfl_xor_sync(ALL_LANES, amax.word[w], distance));
    }

    DEVICE static void share_column_sums(float (&sums)[LANE_COLUMNS]) {
        UNROLL for (int distance = 8; distance < 32; distance *= 2)
            UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
    }

    template <class Operand>
    DEVICE static void scales_of(const LaneRow& amax, float (&scales)[LANE_COLUMNS], float (&inverses)[LANE_COLUMNS]) {
        UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) {
            const Scale scale = Scale::of<Operand>(magnitude(amax[i]));
            scales[i] = scale.value;
            inverses[i] = scale.inverse;
        }
    }

    // Scales or sums, for one block of tokens. They are padded to four columns, and the sums follow all the scales.
    DEVICE static void store_for_columns(const Matrix& matrix, int block, int left, const float (&v)[LANE_COLUMNS]) {
        float* first = advance(matrix.scales, block, matrix.scale_block_stride) + lane_left(left);
        UNROLL for (int i = 0; i < LANE_COLUMNS; i += 4)
            if (lane_index() < 8 && lane_left(left) + i < WIDTH)
                *(float4*)(first + i) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
    }

    // If the source is FP8 already, its bytes only move.
    DEVICE uint2 encode_column(int column, float inverse) const {
        if constexpr (SAME<T, E4M3>) {
            auto two_rows = [&](int i) {
                const u32 interleave = column % 4 < 2 ? 0x5140 : 0x7362;
                return __byte_perm(row[i].word[column / 4], row[i + 1].word[column / 4], interleave);
            };
            auto four_rows = [&](int i) {
                return __byte_perm(two_rows(i), two_rows(i + 2), column % 2 ? 0x7632 : 0x5410);
            };
            return {four_rows(0), four_rows(4)};
        } else {
            float values[8];
            UNROLL for (int i = 0; i < 8; ++i) values[i] = row[i][column];
            return encode_eight(values, inverse);
        }
    }

    // The result's rows are padded to 16 bytes, with zeros.
    template <class InverseOf>
    DEVICE void store(const Matrix& matrix, int height, int top, int left, InverseOf inverse_of) const {
        u8* first = advance(matrix.values, lane_left(left), matrix.value_stride) + lane_top(top);
        UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) {
            const bool is_real = lane_top(top) / 16 * 16 < height && (!HAS_EDGE || lane_left(left) + i < WIDTH);
            store_if(is_real, advance(first, i, matrix.value_stride), encode_column(i, inverse_of(i)));
        }
    }
};

// One warp casts 128 rows by 64 columns of the source, with a scale for each column. `at` is their corner in the
// result. It can also add up each column, for the bias gradient. Three of four patches are read twice, again from L2.
template <class Operand, int WIDTH>
DEVICE void cast_transposed_strip(const Matrix& matrix, int height, Coord at, bool with_sums) {
    using T = typename Operand::Float;
    using SourcePatch = Patch<T, WIDTH>;
    constexpr int COLUMNS = SourcePatch::LANE_COLUMNS;
    const int top = at.k_block * BLOCK;
    const int end = min(top + BLOCK, height);

    NO_UNROLL for (int left = at.row; left < at.row + TRANSPOSED_STRIP_ROWS; left += SourcePatch::COLUMNS) {
        SourcePatch patch;
        Vector<T, COLUMNS> amax = {};
        float sums[COLUMNS] = {};
        int row = top - PATCH_ROWS;
        NO_UNROLL do {
            row += PATCH_ROWS;
            patch.template load<false>(matrix, height, row, left);
            patch.update_column_amax(amax);
            if (with_sums) patch.update_column_sums(sums);
        } while (row + PATCH_ROWS < end);

        SourcePatch::share_column_amax(amax);
        if (with_sums) {
            SourcePatch::share_column_sums(sums);
            SourcePatch::store_for_columns(matrix, ceil_div(height, BLOCK) + at.k_block, left, sums);
        }
        float scales[COLUMNS], inverses[COLUMNS];
        SourcePatch::template scales_of<Operand>(amax, scales, inverses);
        SourcePatch::store_for_columns(matrix, at.k_block, left, scales);

        NO_UNROLL while (true) {
            patch.store(matrix, height, row, left, [&](int i) { return inverses[i]; });
            if (row == top) break;
            row -= PATCH_ROWS;
            patch.template load<true>(matrix, height, row, left);
        }
    }
}

// A whole matrix, whose strips are dealt out to `warps` warps.
template <class Operand, int WIDTH>
DEVICE void cast_transposed(const Matrix& matrix, int height, u32 warp, u32 warps, bool with_sums) {
    constexpr u32 ACROSS = ceil_div(WIDTH, TRANSPOSED_STRIP_ROWS);
    NO_UNROLL for (u32 strip = warp; strip / ACROSS * BLOCK < height; strip += warps) {
        const Coord at = {int(strip % ACROSS * TRANSPOSED_STRIP_ROWS), int(strip / ACROSS)};
        cast_transposed_strip<Operand, WIDTH>(matrix, height, at, with_sums);
    }
}
