// From MXFP4 to E4M3, by table look-up.
//
// 32 values are a *group*, and share an exponent. A block's largest exponent becomes its FP32 scale. Each group then
// lies some binades below that, its *depth*, and has a table of its eight magnitudes in E4M3. They are exact down to a
// depth of 14, and below that underflow as any E4M3 does. `_reference/decode.py` does the same.
#pragma once
#include "cast/blocks.cuh"

constexpr int FP4_GROUP = 32, GROUPS_PER_BLOCK = BLOCK / FP4_GROUP;
constexpr int HEADROOM = 6;  // binades that the largest group is raised by: 6 * 2**6 still fits E4M3
constexpr u32 NAN_EXPONENT = 255, LEAST_LARGEST_EXPONENT = HEADROOM + 1;  // which keeps the scale a normal number

// NaN's exponent is infinity's in FP32, and the product with zero makes that NaN again.
DEVICE float scale_of_largest(u32 exponent) {
    const float power = __uint_as_float(exponent << 23);
    return fmaf(power, 1.f / (1 << HEADROOM), power * 0);
}

// `__byte_perm` would ignore each selector's top bit, which asks for the chosen byte's sign in all eight bits.
DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

// The high half in both, by an FP16 instruction. So it must be neither negative nor NaN.
DEVICE u32 high_half(u32 word) {
    u32 both;
    asm("{.reg .b16 low, high; .reg .b32 twice; mov.b32 {low, high}, %1; mov.b32 twice, {high, high};"
        "abs.f16x2 %0, twice;}" : "=r"(both) : "r"(word));
    return both;
}

struct alignas(8) DecodeTable {
    u32 low, high;

    DEVICE static DecodeTable at(int depth) {
        const float values[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
        const float factor = __uint_as_float(max(127 + HEADROOM - depth, 0) << 23);
        return {encode_four(values, 0, factor), encode_four(values, 4, factor)};
    }

    // Eight nibbles. The look-ups keep the integer pipe busy, so the rest goes to the others where it can.
    DEVICE uint2 decode(u32 nibbles) const {
        constexpr u32 INVERSE_OF_255 = 0xfefefeff, TO_SIGNS = 0x80 * INVERSE_OF_255;  // makes 0x80 of each 0xff
        const u32 magnitudes = nibbles & 0x77777777, even = nibbles * 16;
        return {permute(low, high, magnitudes) + permute(even, nibbles, 0xd9c8) * TO_SIGNS,
                permute(low, high, high_half(magnitudes)) + permute(even, nibbles, 0xfbea) * TO_SIGNS};
    }
};

// What a stage holds for each row of its weights.
struct alignas(8) RowScale {
    u32 depths;  // a byte for each group
    float scale;

    // From a byte for each group. A comparison goes by its top byte, whatever lies below that.
    DEVICE static RowScale of(u32 exponents) {
        const u32 of_pairs = __vmaxu2(exponents, exponents << 8);
        const u32 largest = max(max(of_pairs, of_pairs << 16), LEAST_LARGEST_EXPONENT << 24) >> 24;
        return {largest * 0x01010101 - exponents, scale_of_largest(largest)};
    }
};

template <int STAGES, int ROWS, int TOKENS> struct DecodeStorage {
    static constexpr int DEPTHS = 256;
    struct alignas(16) TwoRows { RowScale half[2]; };  // of a fragment: i and i + 8

    TwoRows rows[STAGES][ROWS / 2];
    float2 token_scales[STAGES][TOKENS / 2];
    DecodeTable tables[DEPTHS];
    Barrier prepared[STAGES];

    // By all threads.
    DEVICE void init() {
        const u32 stage = threadIdx.x - DEPTHS - 32;  // for the first cast warp
        if (threadIdx.x < DEPTHS) tables[threadIdx.x] = DecodeTable::at(threadIdx.x);
        else if (stage < STAGES) prepared[stage].init(WARPGROUP_WARPS * ARRIVALS_PER_WARP);
    }

    DEVICE DecodeTable table_of(RowScale row, u32 group) const {
        return tables[permute(row.depths, 0, 0x4440 + group)];
    }
};
