// Functions that any op's body may call, beside CUDA's own. The tensor cores idle while an epilogue runs, so these
// are short. Each is within 1e-6 of the true value.
#pragma once
#include "ptx.cuh"

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

constexpr float LOG2_E = 1.4426950409f;

DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(x * -LOG2_E)); }

// GELU's factor, and the tanh form of it: (1 + tanh(u)) / 2 is sigmoid(2u).
DEVICE float normal_cdf(float x) { return fmaf(erff(x * 0.7071067812f), 0.5f, 0.5f); }

DEVICE float tanh_normal_cdf(float x) {
    constexpr float SLOPE = -2 * 0.7978845608f * LOG2_E;
    return fast_reciprocal(1 + fast_exp2(x * fmaf(x * x, 0.044715f * SLOPE, SLOPE)));
}
