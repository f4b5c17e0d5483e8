// What every cast from floats to E4M3 is made of, so all agree bit for bit. The casts themselves are in
// cast_rows.cuh, cast_blocks.cuh and cast_columns.cuh.
//
// A *cell* is 1x128 values, held by eight lanes: each has eight neighbours of either half.
// A warp holds four cells at a time, one *step*. A *strip* is sixteen rows, one scale wide.
//
// `Operand` describes a matrix at compile time; `operand.j2` writes it. `recipe.j2` writes the recipe.
#pragma once
#include "op_operands.cuh"

constexpr int STEP_CELLS = 4, STRIP_ROWS = 16;

DEVICE int cell_in_step() { return lane_index() / 8; }
DEVICE Column cell_column(int block, int half) { return {block * BLOCK + lane_index() % 8 * 8, half * 64}; }

// ---- Scales

// Blocks along K that share a scale, short of a whole row. K is padded with zeros to whole sums.
constexpr int SCALE_SPAN = WHOLE_ROWS ? 1 : SUM_BLOCKS;
DEVICE constexpr int k_blocks_of(int width) { return ceil_div(width, SUM_BLOCKS * BLOCK) * SUM_BLOCKS; }
DEVICE constexpr u32 scale_of(u32 block) { return WHOLE_ROWS ? 0 : block / SCALE_SPAN; }
DEVICE constexpr int scales_in(int blocks) { return WHOLE_ROWS ? 1 : blocks / SCALE_SPAN; }

// Whether a cast can reach past a row's end.
template <int WIDTH> constexpr bool HAS_EDGE = WHOLE_ROWS || WIDTH % (SCALE_SPAN * BLOCK) != 0;

// Magnitudes are compared by their bits: that orders them as floats, with NaN above all, so a NaN is never lost.
using Magnitude = u32;
DEVICE Magnitude magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }

DEVICE float larger_magnitude(float a, float b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
    return larger;
}

// The same for the one or two values in a word. Their signs mean nothing afterwards.
template <class T> DEVICE u32 larger_in_word(u32 a, u32 b) {
    if constexpr (SAME<T, BF16>) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else if constexpr (SAME<T, FP16>) asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else a = __float_as_uint(larger_magnitude(__uint_as_float(a), __uint_as_float(b)));
    return a;
}

template <class T> DEVICE Magnitude magnitude_of_word(u32 word) {
    const Run<T, 4 / sizeof(T)> values = {word};
    return max(magnitude(values[0]), magnitude(values[4 / sizeof(T) - 1]));
}

template <int LANES> DEVICE Magnitude largest_among(Magnitude mine) {
    if constexpr (LANES == 32) return __reduce_max_sync(ALL_LANES, mine);
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) mine = max(mine, __shfl_xor_sync(ALL_LANES, mine, distance));
    return mine;
}

DEVICE u16 encode_pair(float first, float second, float inverse) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first * inverse), "f"(second * inverse));
    return pair;
}

template <class Eight> DEVICE uint2 encode_eight(const Eight& v, float inverse) {
    uint2 bytes;
    asm("mov.b32 %0, {%1, %2};" : "=r"(bytes.x) : "h"(encode_pair(v[0], v[1], inverse)), "h"(encode_pair(v[2], v[3], inverse)));
    asm("mov.b32 %0, {%1, %2};" : "=r"(bytes.y) : "h"(encode_pair(v[4], v[5], inverse)), "h"(encode_pair(v[6], v[7], inverse)));
    return bytes;
}

struct Scale {
    float value, inverse;

    DEVICE explicit Scale(Magnitude amax) {
        value = __uint_as_float(max(amax, magnitude(0x1p-100f))) * (1.f / 448.f);
        if (POWER_OF_TWO && value == value) value = __uint_as_float(__float_as_uint(value) + 0x7fffff & 0x7f800000);
        // One Newton step rounds the reciprocal correctly. It is `rcp.rn` without the branch for subnormals,
        // which no scale is.
        float estimate;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(value));
        inverse = estimate == 0 ? 0 : fmaf(estimate, fmaf(-value, estimate, 1), estimate);
    }

    DEVICE u16 encode(float first, float second) const { return encode_pair(first, second, inverse); }
};

// ---- Cells

// A lane's sixteen values.
template <class T> struct Cell {
    Run<T, 8> half[2];

    template <int WIDTH, bool READ_ONCE> DEVICE void load(const T* row, int block) {
        UNROLL for (int h = 0; h < 2; ++h) half[h] = stream_run<8, WIDTH, HAS_EDGE<WIDTH>, READ_ONCE>(row, cell_column(block, h));
    }

    DEVICE void load_staged(const u8* tile, int row) {
        UNROLL for (int h = 0; h < 2; ++h) half[h] = *(const Run<T, 8>*)cell_column(0, h).in((const T*)tile + row * BLOCK);
    }

    DEVICE u32 largest_word() const {
        constexpr int WORDS = Run<T, 8>::WORDS;
        u32 top = half[0].word[0];
        UNROLL for (int i = 1; i < 2 * WORDS; ++i) top = larger_in_word<T>(top, half[i / WORDS].word[i % WORDS]);
        return top;
    }

    DEVICE Magnitude amax() const { return magnitude_of_word<T>(largest_word()); }
};

// A lane's share of a cast cell.
struct Encoded {
    uint2 half[2];
    float scale, row_sum;

    Encoded() = default;
    template <class T> DEVICE Encoded(const Cell<T>& cell, Scale by, float sum = 0)
        : half{encode_eight(cell.half[0], by.inverse), encode_eight(cell.half[1], by.inverse)}, scale(by.value), row_sum(sum) {}

    template <int WIDTH> DEVICE void store_values(const Matrix& to, int row, int end, int block) const {
        UNROLL for (int h = 0; h < 2; ++h) {
            const Column column = cell_column(block, h);
            store_if(row < end && (!HAS_EDGE<WIDTH> || column < WIDTH), column.in(step_by(to.values, row, to.value_stride)), half[h]);
        }
    }

    // In the layout that wgmma reads.
    DEVICE void store_values(u8* tile, int row) const {
        UNROLL for (int h = 0; h < 2; ++h) *(uint2*)(tile + swizzled<BLOCK>(row * BLOCK + lane_index() % 8 * 8 + h * 64)) = half[h];
    }
};

// Rows past the end repeat the last one. They are never stored, and they cannot change a block's amax.
template <class Operand> DEVICE const typename Operand::Float* source_row(const Matrix& matrix, int row) {
    return step_by((const typename Operand::Float*)matrix.floats, min(row, matrix.rows - 1), matrix.float_stride);
}

// One weight of a stack.
template <class Operand> DEVICE Matrix weight_of(Matrix stack, int expert) {
    stack.floats = step_by((typename Operand::Float*)stack.floats, expert * stack.rows, stack.float_stride);
    stack.values = step_by(stack.values, expert * stack.rows, stack.value_stride);
    stack.scales = step_by(stack.scales, expert * ceil_div(stack.rows, Operand::SCALE_ROWS), stack.scale_row_stride);
    return stack;
}

template <class Operand> DEVICE const float* scale_at(const Matrix& matrix, int row, int block) {
    const u32 scale_row = (u32)min(row, matrix.rows - 1) / Operand::SCALE_ROWS;
    return step_by(step_by(matrix.scales, scale_of(block), matrix.scale_block_stride), scale_row, matrix.scale_row_stride);
}

// The corner of a strip or of a weight block.
struct Place { int row, block; };
