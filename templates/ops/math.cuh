// Functions that any op's body may call, beside CUDA's own. An epilogue's instructions take the tensor cores' time,
// so these are short. Each is within 1e-6 of the true value.
#pragma once
#include "instructions/base.cuh"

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

// GELU's factor. The logarithm of its tail is nearly a parabola, so a short minimax polynomial fits it.
DEVICE float normal_cdf(float x) {
    const float a = fabsf(x), high = fmaf(fmaf(-0.000502885116f, a, 0.00730075414f), a, -0.0523881916f);
    const float tail = fast_exp2(fmaf(fmaf(fmaf(high, a, -0.459368105f), a, -1.15107018f), a, -1));
    return x > 0 ? 1 - tail : tail;
}

// The tanh form of it: (1 + tanh(u)) / 2 is sigmoid(2u).
DEVICE float tanh_normal_cdf(float x) {
    constexpr float SLOPE = -2 * 0.7978845608f * LOG2_E;
    return fast_reciprocal(1 + fast_exp2(x * fmaf(x * x, 0.044715f * SLOPE, SLOPE)));
}
