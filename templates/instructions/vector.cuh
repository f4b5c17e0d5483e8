// The element types, and short vectors of them moving between memory and FP32 registers.
#pragma once
#include "instructions/memory.cuh"

struct BF16 { u16 bits; };
struct FP16 { u16 bits; };
struct FP32 { u32 bits; };
struct E4M3 { u8 bits; };
struct E2M1x2 { u8 bits; };

// COUNT neighbours of one row, as memory holds them.
template <class T, int COUNT> struct alignas(smaller(16, COUNT * sizeof(T))) Vector {
    static constexpr int WORDS = COUNT * sizeof(T) / 4;
    u32 word[WORDS];

    DEVICE float operator[](int i) const {
        if constexpr (SAME<T, FP32>) {
            return __uint_as_float(word[i]);
        } else if constexpr (SAME<T, BF16>) {
            return __uint_as_float(i % 2 ? word[i / 2] & 0xffff0000 : word[i / 2] << 16);
        } else {
            float value;
            asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)(word[i / 2] >> (i % 2 * 16))));
            return value;
        }
    }
};

template <class T, int COUNT> DEVICE Vector<T, COUNT> round_vector(const float* v) {
    Vector<T, COUNT> vector;
    UNROLL for (int i = 0; i < vector.WORDS; ++i) {
        u32& word = vector.word[i];
        if constexpr (SAME<T, FP32>)
            word = __float_as_uint(v[i]);
        else if constexpr (SAME<T, BF16>)
            asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(v[2 * i]), "f"(v[2 * i + 1]));
        else
            asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(v[2 * i]), "f"(v[2 * i + 1]));
    }
    return vector;
}

// The same bits, as another type of that size.
template <class T, class From, int COUNT> DEVICE Vector<T, COUNT> reinterpret(const Vector<From, COUNT>& from) {
    Vector<T, COUNT> vector;
    UNROLL for (int i = 0; i < vector.WORDS; ++i) vector.word[i] = from.word[i];
    return vector;
}

template <class T> DEVICE float load_one(const T* at) { return Vector<T, 2>{at->bits}[0]; }

template <class T> DEVICE void store_one(T* at, float value) {
    const float pair[2] = {value};
    at->bits = round_vector<T, 2>(pair).word[0];
}

// A column, as a run-time base and a constant offset. Kept apart, the offset costs no instruction in an address.
struct Column {
    int base, offset = 0;

    DEVICE Column operator+(int more) const { return {base, offset + more}; }
    DEVICE bool operator<(int end) const { return base < end - offset; }
    template <class T> DEVICE T* in(T* row) const { return row + (u32)base + offset; }
};

// The host puts rows on 16-byte boundaries whenever their width is a multiple of eight.
DEVICE constexpr bool is_aligned(int width) { return width % 8 == 0; }

// Reads as zero past `width`.
template <int COUNT, bool ALIGNED, class T>
DEVICE Vector<T, COUNT> load_vector(const T* row, Column column, int width) {
    Vector<T, COUNT> vector = {};
    if constexpr (ALIGNED) {
        if (column < width) vector = *(const Vector<T, COUNT>*)column.in(row);
    } else {
        constexpr int PER_WORD = 4 / sizeof(T), BITS = 8 * sizeof(T);
        UNROLL for (int i = 0; i < COUNT; ++i)
            if (column + i < width) vector.word[i / PER_WORD] |= (u32)column.in(row)[i].bits << (i % PER_WORD * BITS);
    }
    return vector;
}

template <bool ALIGNED, class T, int COUNT>
DEVICE void store_vector(T* row, Column column, int width, const Vector<T, COUNT>& vector) {
    if constexpr (ALIGNED) {
        if (column < width) *(Vector<T, COUNT>*)column.in(row) = vector;
    } else {
        constexpr int PER_WORD = 4 / sizeof(T), BITS = 8 * sizeof(T);
        UNROLL for (int i = 0; i < COUNT; ++i)
            if (column + i < width) column.in(row)[i].bits = vector.word[i / PER_WORD] >> (i % PER_WORD * BITS);
    }
}

// As `load_vector`, for data that this SM will not read again and that would only crowd L1.
template <int COUNT, int WIDTH, bool MAY_PASS_EDGE, bool READ_ONCE, class T>
DEVICE Vector<T, COUNT> stream_vector(const T* row, Column column) {
    if constexpr (!is_aligned(WIDTH) || sizeof(Vector<T, COUNT>) < 16) {
        return load_vector<COUNT, is_aligned(WIDTH)>(row, column, WIDTH);
    } else {
        Vector<T, COUNT> vector = {};
        if (!MAY_PASS_EDGE || column < WIDTH) {
            u32* word = vector.word;
            UNROLL for (int i = 0; i < vector.WORDS; i += 4)
                asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                             : "=r"(word[i]), "=r"(word[i + 1]), "=r"(word[i + 2]), "=r"(word[i + 3])
                             : "l"((const u32*)column.in(row) + i), "l"(eviction_policy(READ_ONCE)));
        }
        return vector;
    }
}
