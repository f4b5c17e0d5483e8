// The element types, and runs of them moving between memory and FP32 registers.
#pragma once
#include "ptx.cuh"

struct BF16 { u16 bits; };
struct FP16 { u16 bits; };
struct FP32 { u32 bits; };
struct E4M3 { u8 bits; };

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

// COUNT neighbours of one row, as memory holds them.
template <class T, int COUNT> struct alignas(smaller(16, COUNT * sizeof(T))) Run {
    static constexpr int WORDS = COUNT * sizeof(T) / 4;
    u32 word[WORDS];

    DEVICE float operator[](int i) const {
        if constexpr (SAME<T, FP32>) return __uint_as_float(word[i]);
        else if constexpr (SAME<T, BF16>) return __uint_as_float(i % 2 ? word[i / 2] & 0xffff0000 : word[i / 2] << 16);
        else {
            float value;
            asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)(word[i / 2] >> i % 2 * 16)));
            return value;
        }
    }
};

template <class T, int COUNT> DEVICE Run<T, COUNT> round_run(const float* v) {
    Run<T, COUNT> run;
    UNROLL for (int i = 0; i < run.WORDS; ++i) {
        if constexpr (SAME<T, FP32>) run.word[i] = __float_as_uint(v[i]);
        else if constexpr (SAME<T, BF16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(run.word[i]) : "f"(v[2 * i]), "f"(v[2 * i + 1]));
        else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(run.word[i]) : "f"(v[2 * i]), "f"(v[2 * i + 1]));
    }
    return run;
}

template <class T> DEVICE float load_one(const T* at) { return Run<T, 2>{at->bits}[0]; }

template <class T> DEVICE void store_one(T* at, float value) {
    const float pair[2] = {value};
    at->bits = round_run<T, 2>(pair).word[0];
}

// A column, as a run-time base and a constant offset. Kept apart, the offset costs no instruction in an address.
struct Column {
    int base, offset = 0;

    DEVICE Column operator+(int more) const { return {base, offset + more}; }
    DEVICE bool operator<(int end) const { return base < end - offset; }
    template <class T> DEVICE T* in(T* row) const { return row + (u32)base + offset; }
};

// Reads as zero past WIDTH. The host aligns rows to 16 bytes whenever WIDTH is a multiple of eight.
template <int COUNT, int WIDTH, class T> DEVICE Run<T, COUNT> load_run(const T* row, Column column) {
    Run<T, COUNT> run = {};
    if constexpr (WIDTH % 8 == 0) {
        if (column < WIDTH) run = *(const Run<T, COUNT>*)column.in(row);
    } else {
        constexpr int PER_WORD = 4 / sizeof(T);
        UNROLL for (int i = 0; i < COUNT; ++i)
            if (column + i < WIDTH) run.word[i / PER_WORD] |= (u32)column.in(row)[i].bits << i % PER_WORD * 8 * sizeof(T);
    }
    return run;
}

template <int WIDTH, class T, int COUNT> DEVICE void store_run(T* row, Column column, const Run<T, COUNT>& run) {
    if constexpr (WIDTH % 8 == 0) {
        if (column < WIDTH) *(Run<T, COUNT>*)column.in(row) = run;
    } else {
        constexpr int PER_WORD = 4 / sizeof(T);
        UNROLL for (int i = 0; i < COUNT; ++i)
            if (column + i < WIDTH) column.in(row)[i].bits = run.word[i / PER_WORD] >> i % PER_WORD * 16;
    }
}

// As `load_run`, for data that this SM will not read again and that would only crowd L1.
template <int COUNT, int WIDTH, bool MAY_PASS_EDGE, bool READ_ONCE, class T> DEVICE Run<T, COUNT> stream_run(const T* row, Column column) {
    if constexpr (WIDTH % 8 || sizeof(Run<T, COUNT>) < 16) {
        return load_run<COUNT, WIDTH>(row, column);
    } else {
        Run<T, COUNT> run = {};
        if (!MAY_PASS_EDGE || column < WIDTH) {
            UNROLL for (int i = 0; i < run.WORDS; i += 4)
                asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                             : "=r"(run.word[i]), "=r"(run.word[i + 1]), "=r"(run.word[i + 2]), "=r"(run.word[i + 3])
                             : "l"((const u32*)column.in(row) + i), "l"(eviction_policy(READ_ONCE)));
        }
        return run;
    }
}
