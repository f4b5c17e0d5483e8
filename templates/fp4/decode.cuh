// From MXFP4 to E4M3, by table look-up.
//
// 32 values are a *group*, and share an exponent. A block's largest exponent becomes its FP32 scale. Each group then
// lies some binades below that, its *depth*, and has a table of its eight magnitudes in E4M3. They are exact down to a
// depth of 14, and below that underflow as any E4M3 does. `_reference/decode.py` does the same.
#pragma once
#include "arguments.cuh"
#include "cast/scale.cuh"

constexpr int FP4_GROUP = 32, GROUPS_PER_BLOCK = BLOCK / FP4_GROUP;
constexpr int HEADROOM = 6;  // binades that the largest group is raised by: 6 * 2**6 still fits E4M3
constexpr int DEPTHS = 20;   // the last has only zeros
constexpr u32 NAN_EXPONENT = 255, LEAST_LARGEST_EXPONENT = HEADROOM + 1;  // which keeps the scale a normal number
constexpr u32 ONES = 0x01010101;

DEVICE float scale_of_largest(u32 exponent) { return __uint_as_float((exponent - HEADROOM) << 23); }

// `__byte_perm` would ignore each selector's top bit, which asks for the chosen byte's sign in all eight bits.
DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

struct alignas(8) DecodeTable {
    u32 low, high;  // the negative values

    DEVICE static DecodeTable at(int depth) {
        const float values[8] = {-0.f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
        const float factor = __uint_as_float((127 + HEADROOM - depth) << 23);
        return {encode_four(values, 0, factor), encode_four(values, 4, factor)};
    }

    // Of the low four nibbles. A multiplication clears the signs, since the look-ups keep the integer pipe busy.
    DEVICE u32 decode(u32 nibbles, u32 ones = ONES) const {
        const u32 are_positive = permute(ones, ones, nibbles);
        return permute(low, high, nibbles & 0x7777) - are_positive * 0x80;
    }
};

// What a stage holds for each row of its weights.
struct alignas(8) RowScale {
    u32 tables;  // a byte for each group: where its table lies among all depths'
    float scale;

    // From a byte for each group. They are handled two at a time, as halves of a word.
    DEVICE static RowScale of(u32 exponents) {
        constexpr u32 BOTH = 0x00010001;
        const u32 even = permute(exponents, 0, 0x4240), odd = permute(exponents, 0, 0x4341);
        const u32 larger = __vmaxu2(even, odd);
        const u32 largest = __vmaxu2(__vmaxu2(larger, permute(larger, 0, 0x1032)), LEAST_LARGEST_EXPONENT * BOTH);
        auto depths = [&](u32 two) { return __vminu2(largest - two, (DEPTHS - 1) * BOTH); };
        const float scale = largest == NAN_EXPONENT * BOTH ? __uint_as_float(0x7fffffff) : scale_of_largest(largest >> 16);
        return {(depths(even) + (depths(odd) << 8)) * (u32)sizeof(DecodeTable), scale};
    }
};

template <int STAGES, int ROWS> struct DecodeStorage {
    DecodeTable tables[DEPTHS];
    RowScale rows[STAGES][ROWS];

    // By one warp.
    DEVICE void init_tables() {
        if (lane_index() < DEPTHS) tables[lane_index()] = DecodeTable::at(lane_index());
    }

    DEVICE DecodeTable table_of(RowScale row, int group) const {
        return *(const DecodeTable*)((const u8*)tables + permute(row.tables, 0, 0x4440 + group));
    }
};
