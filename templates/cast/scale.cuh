// From a block's largest magnitude to its scale, and from floats to E4M3. Every cast is made of these, so all agree
// bit for bit.
#pragma once
#include "instructions/vector.cuh"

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
    constexpr int COUNT = 4 / sizeof(T);
    const Vector<T, COUNT> values = {word};
    return max(magnitude(values[0]), magnitude(values[COUNT - 1]));
}

// Over each group of LANES neighbouring lanes.
template <int LANES> DEVICE Magnitude largest_among(Magnitude mine) {
    if constexpr (LANES == 32) return __reduce_max_sync(ALL_LANES, mine);
    UNROLL for (int distance = 1; distance < LANES; distance *= 2)
        mine = max(mine, __shfl_xor_sync(ALL_LANES, mine, distance));
    return mine;
}

struct Scale {
    float value, inverse;

    template <class Operand> DEVICE static Scale of(Magnitude amax) {
        float value = __uint_as_float(max(amax, magnitude(0x1p-100f))) * (1.f / 448.f);
        const bool is_nan = value != value;
        if (Operand::POWER_OF_TWO && !is_nan) value = __uint_as_float((__float_as_uint(value) + 0x7fffff) & 0x7f800000);
        // One Newton step rounds the reciprocal correctly. It is `rcp.rn` without the branch for subnormals,
        // which no scale is.
        float estimate;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(value));
        return {value, estimate == 0 ? 0 : fmaf(estimate, fmaf(-value, estimate, 1), estimate)};
    }
};

DEVICE u16 encode_pair(float first, float second, float inverse) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first * inverse), "f"(second * inverse));
    return pair;
}

template <class Values> DEVICE u32 encode_four(const Values& v, int first, float inverse) {
    const u16 low = encode_pair(v[first], v[first + 1], inverse);
    const u16 high = encode_pair(v[first + 2], v[first + 3], inverse);
    u32 bytes;
    asm("mov.b32 %0, {%1, %2};" : "=r"(bytes) : "h"(low), "h"(high));
    return bytes;
}

DEVICE Vector<FP16, 8> decode_eight(uint2 bytes) {
    Vector<FP16, 8> values;
    UNROLL for (int i = 0; i < 4; ++i) {
        const u16 pair = (i < 2 ? bytes.x : bytes.y) >> (i % 2 * 16);
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(values.word[i]) : "h"(pair));
    }
    return values;
}

template <class Values> DEVICE uint2 encode_eight(const Values& v, float inverse) {
    return {encode_four(v, 0, inverse), encode_four(v, 4, inverse)};
}
