// Casts that transpose. FP8 wgmma sums only along rows, and a gradient sums down the columns of x, dy or the weight.
//
// A lane loads a *patch*, eight rows of 16 bytes or less. Each of its columns is then eight neighbours in a row of
// the result, so no value has to change lanes.
//
// In these functions a Matrix describes the result, and its `floats` are the source.
#pragma once
#include "cast.cuh"

template <class T> struct Patch {
    static constexpr int ROWS = 8, COLUMNS = smaller(8, 16 / sizeof(T));
    Run<T, COLUMNS> row[ROWS];

    // The source is `height` x WIDTH, and reads as zero past its edges.
    template <int WIDTH, bool READ_ONCE> DEVICE void load(const Matrix& matrix, int height, int top, int left) {
        const T* first = step_by((const T*)matrix.floats, top, matrix.float_stride);
        UNROLL for (int i = 0; i < ROWS; ++i) {
            row[i] = {};
            if (top + i < height) row[i] = stream_run<COLUMNS, WIDTH, true, READ_ONCE>(step_by(first, i, matrix.float_stride), {left});
        }
    }

    // Of each column.
    DEVICE Run<T, COLUMNS> largest() const {
        Run<T, COLUMNS> top = row[0];
        UNROLL for (int i = 1; i < ROWS; ++i)
            UNROLL for (int w = 0; w < top.WORDS; ++w) top.word[w] = larger_in_word<T>(top.word[w], row[i].word[w]);
        return top;
    }

    DEVICE uint2 encode_column(int column, float inverse) const {
        if constexpr (SAME<T, E4M3>) {
            auto two = [&](int i) { return __byte_perm(row[i].word[column / 4], row[i + 1].word[column / 4], column % 4 < 2 ? 0x5140 : 0x7362); };
            auto four = [&](int i) { return __byte_perm(two(i), two(i + 2), column % 2 ? 0x7632 : 0x5410); };
            return {four(0), four(4)};
        } else {
            float values[ROWS];
            UNROLL for (int i = 0; i < ROWS; ++i) values[i] = row[i][column];
            return encode_eight(values, inverse);
        }
    }

    // The result's rows are padded to 16 bytes, with zeros.
    template <int WIDTH, class InverseOf> DEVICE void store(const Matrix& matrix, int height, int top, int left, InverseOf inverse_of) const {
        u8* first = step_by(matrix.values, left, matrix.value_stride) + top;
        UNROLL for (int i = 0; i < COLUMNS; ++i)
            store_if(top / 16 * 16 < height && left + (WIDTH % COLUMNS ? i : 0) < WIDTH, step_by(first, i, matrix.value_stride), encode_column(i, inverse_of(i)));
    }
};

// Joins each column over the sixteen lanes of the same parity, and leaves column `lane / 2 % COUNT` in each lane.
// Every round halves what a lane keeps, so this takes a quarter of the shuffles of COUNT reductions.
template <class Value, int COUNT, class Join> DEVICE Value join_columns(Value (&values)[COUNT], Join join) {
    UNROLL for (int round = 1; round <= 4; ++round) {
        const bool odd = lane_index() >> round & 1;
        if (COUNT >> round == 0) values[0] = join(values[0], __shfl_xor_sync(ALL_LANES, values[0], 1 << round));
        UNROLL for (int i = 0; i < COUNT >> round; ++i) {
            const Value kept = odd ? values[2 * i + 1] : values[2 * i], given = odd ? values[2 * i] : values[2 * i + 1];
            values[i] = join(kept, __shfl_xor_sync(ALL_LANES, given, 1 << round));
        }
    }
    return values[0];
}

// One warp casts a *slice*, 128 rows by 16 columns, into a strip of the result. It can also add up each
// column, for the bias gradient.
template <class T, int WIDTH> DEVICE void cast_slice(const Matrix& matrix, int height, Place strip, bool with_sums) {
    constexpr int COLUMNS = Patch<T>::COLUMNS;
    const int lane = lane_index(), top = strip.block * BLOCK + lane / 2 * Patch<T>::ROWS;
    NO_UNROLL for (int first = 0; first < STRIP_ROWS; first += 2 * COLUMNS) {
        const int left = strip.row + first + lane % 2 * COLUMNS, mine = left + lane / 2;
        const bool stores = lane / 2 < COLUMNS && mine < WIDTH;
        Patch<T> patch;
        patch.template load<WIDTH, true>(matrix, height, top, left);

        if (with_sums) {
            float sums[COLUMNS];
            UNROLL for (int i = 0; i < COLUMNS; ++i) {
                sums[i] = patch.row[0][i];
                UNROLL for (int row = 1; row < patch.ROWS; ++row) sums[i] += patch.row[row][i];
            }
            float* plane = step_by(matrix.scales, ceil_div(height, BLOCK) + strip.block, matrix.scale_block_stride);
            store_if(stores, plane + mine, join_columns(sums, [](float a, float b) { return a + b; }));
        }

        const Run<T, COLUMNS> largest = patch.largest();
        Magnitude amax[COLUMNS];
        UNROLL for (int i = 0; i < COLUMNS; ++i) amax[i] = magnitude(largest[i]);
        const Scale scale(join_columns(amax, [](Magnitude a, Magnitude b) { return max(a, b); }));
        store_if(stores, step_by(matrix.scales, strip.block, matrix.scale_block_stride) + mine, scale.value);
        patch.template store<WIDTH>(matrix, height, top, left, [&](int i) { return __shfl_sync(ALL_LANES, scale.inverse, 2 * i + lane % 2); });
    }
}

// The slices of a whole matrix, dealt out to `warps` warps.
template <class T, int WIDTH> DEVICE void cast_slices(const Matrix& matrix, int height, u32 warp, u32 warps, bool with_sums) {
    constexpr u32 ACROSS = ceil_div(WIDTH + !WIDTH, STRIP_ROWS);
    NO_UNROLL for (u32 slice = warp; slice / ACROSS * BLOCK < height; slice += warps)
        cast_slice<T, WIDTH>(matrix, height, {int(slice % ACROSS * STRIP_ROWS), int(slice / ACROSS)}, with_sums);
}
