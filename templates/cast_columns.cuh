// Casts that transpose. FP8 wgmma sums only along rows, and a gradient sums down the columns of x, dy or the weight.
//
// A warp loads a *patch*: 32 rows of one 128-byte line. L1 sets a whole line aside for each one in flight, so narrower
// reads would only leave fewer bytes in flight. A lane holds eight rows of 16 bytes. Each of its columns is then eight
// neighbours in a row of the result, so no value has to change lanes.
//
// In these functions a Matrix describes the result, and its `floats` are the source.
#pragma once
#include "cast.cuh"

constexpr int PATCH_ROWS = 32, SLICE_COLUMNS = 64;

// The source is `height` x WIDTH, and reads as zero past its edges.
template <class T, int WIDTH> struct Patch {
    static constexpr int LANE_COLUMNS = 16 / sizeof(T), COLUMNS = 8 * LANE_COLUMNS;
    Run<T, LANE_COLUMNS> row[8];

    DEVICE static int my_top(int top) { return top + lane_index() / 8 * 8; }
    DEVICE static int my_left(int left) { return left + lane_index() % 8 * LANE_COLUMNS; }

    template <bool READ_ONCE> DEVICE void load(const Matrix& matrix, int height, int top, int left) {
        constexpr int READABLE = SAME<T, E4M3> ? ceil_div(WIDTH, 16) * 16 : WIDTH;  // FP8 rows are padded for TMA
        const T* first = step_by((const T*)matrix.floats, my_top(top), matrix.float_stride);
        UNROLL for (int i = 0; i < 8; ++i) {
            row[i] = {};
            if (my_top(top) + i < height) row[i] = stream_run<LANE_COLUMNS, READABLE, WIDTH % BLOCK != 0, READ_ONCE>(step_by(first, i, matrix.float_stride), {my_left(left)});
        }
    }

    DEVICE void raise(Run<T, LANE_COLUMNS>& largest) const {
        UNROLL for (int i = 0; i < 8; ++i)
            UNROLL for (int w = 0; w < largest.WORDS; ++w) largest.word[w] = larger_in_word<T>(largest.word[w], row[i].word[w]);
    }

    DEVICE uint2 encode_column(int column, float inverse) const {
        if constexpr (SAME<T, E4M3>) {
            auto two = [&](int i) { return __byte_perm(row[i].word[column / 4], row[i + 1].word[column / 4], column % 4 < 2 ? 0x5140 : 0x7362); };
            auto four = [&](int i) { return __byte_perm(two(i), two(i + 2), column % 2 ? 0x7632 : 0x5410); };
            return {four(0), four(4)};
        } else {
            float values[8];
            UNROLL for (int i = 0; i < 8; ++i) values[i] = row[i][column];
            return encode_eight(values, inverse);
        }
    }

    // The result's rows are padded to 16 bytes, with zeros.
    template <class InverseOf> DEVICE void store(const Matrix& matrix, int height, int top, int left, InverseOf inverse_of) const {
        u8* first = step_by(matrix.values, my_left(left), matrix.value_stride) + my_top(top);
        UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) {
            const bool real = my_top(top) / 16 * 16 < height && (WIDTH % BLOCK == 0 || my_left(left) + i < WIDTH);
            store_if(real, step_by(first, i, matrix.value_stride), encode_column(i, inverse_of(i)));
        }
    }
};

// One warp casts a *slice*, 128 rows by 64 columns, with a scale for each column. `at` is its corner in the result.
// It can also add up each column, for the bias gradient. Three of its four patches are read twice, again from L2.
template <class T, int WIDTH> DEVICE void cast_slice(const Matrix& matrix, int height, Place at, bool with_sums) {
    using Piece = Patch<T, WIDTH>;
    constexpr int COLUMNS = Piece::LANE_COLUMNS;
    const int top = at.block * BLOCK, end = min(top + BLOCK, height);
    NO_UNROLL for (int left = at.row; left < at.row + SLICE_COLUMNS; left += Piece::COLUMNS) {
        Piece patch;
        Run<T, COLUMNS> largest = {};
        float sums[COLUMNS] = {}, inverses[COLUMNS];
        int row = top - PATCH_ROWS;
        NO_UNROLL do {
            patch.template load<false>(matrix, height, row += PATCH_ROWS, left);
            patch.raise(largest);
            if (with_sums) {
                UNROLL for (int i = 0; i < 8 * COLUMNS; ++i) sums[i % COLUMNS] += patch.row[i / COLUMNS][i % COLUMNS];
            }
        } while (row + PATCH_ROWS < end);

        UNROLL for (int distance = 8; distance < 32; distance *= 2) {
            UNROLL for (int w = 0; w < largest.WORDS; ++w) largest.word[w] = larger_in_word<T>(largest.word[w], __shfl_xor_sync(ALL_LANES, largest.word[w], distance));
            if (with_sums) {
                UNROLL for (int i = 0; i < COLUMNS; ++i) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
            }
        }
        auto store_plane = [&](int plane, const float (&values)[COLUMNS]) {
            // Planes are padded to four columns.
            float* first = step_by(matrix.scales, plane, matrix.scale_block_stride) + Piece::my_left(left);
            UNROLL for (int i = 0; i < COLUMNS; i += 4)
                if (lane_index() < 8 && Piece::my_left(left) + i < WIDTH) *(float4*)(first + i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
        };
        if (with_sums) store_plane(ceil_div(height, BLOCK) + at.block, sums);
        float scales[COLUMNS];
        UNROLL for (int i = 0; i < COLUMNS; ++i) {
            const Scale scale(magnitude(largest[i]));
            scales[i] = scale.value, inverses[i] = scale.inverse;
        }
        store_plane(at.block, scales);

        NO_UNROLL while (true) {
            patch.store(matrix, height, row, left, [&](int i) { return inverses[i]; });
            if (row == top) break;
            patch.template load<true>(matrix, height, row -= PATCH_ROWS, left);
        }
    }
}

// The slices of a whole matrix, dealt out to `warps` warps.
template <class T, int WIDTH> DEVICE void cast_slices(const Matrix& matrix, int height, u32 warp, u32 warps, bool with_sums) {
    constexpr u32 ACROSS = ceil_div(WIDTH + !WIDTH, SLICE_COLUMNS);
    NO_UNROLL for (u32 slice = warp; slice / ACROSS * BLOCK < height; slice += warps)
        cast_slice<T, WIDTH>(matrix, height, {int(slice % ACROSS * SLICE_COLUMNS), int(slice / ACROSS)}, with_sums);
}
