// A *row block* is 1x128 values. Eight lanes hold one, so a warp holds four at a time:
//
//   column   0    8    16        56   64   72   80        120
//   lane   | 0  | 1  | 2  | .. | 7  | 0  | 1  | 2  | .. | 7  |    lanes 8 to 15 hold a second block, and so on
//            ------- half 0 -------   ------- half 1 -------
#pragma once
#include "cast/operand.cuh"
#include "cast/scale.cuh"

constexpr int BLOCK_LANES = 8, BLOCKS_PER_WARP = 32 / BLOCK_LANES;

DEVICE int block_in_warp() { return lane_index() / BLOCK_LANES; }
DEVICE int lane_in_block() { return lane_index() % BLOCK_LANES; }
DEVICE Column lane_column(int k_block, int half) { return {k_block * BLOCK + lane_in_block() * 8, half * 64}; }

// A lane's sixteen values.
template <class T> struct RowBlock {
    Vector<T, 8> half[2];

    template <class Operand, bool READ_ONCE> DEVICE void load(const T* row, int k_block) {
        UNROLL for (int h = 0; h < 2; ++h)
            half[h] = stream_vector<8, Operand::K, Operand::HAS_EDGE, READ_ONCE>(row, lane_column(k_block, h));
    }

    DEVICE void load_staged(const u8* tile, int row) {
        UNROLL for (int h = 0; h < 2; ++h)
            half[h] = *(const Vector<T, 8>*)lane_column(0, h).in((const T*)tile + row * BLOCK);
    }

    DEVICE u32 largest_word() const {
        constexpr int WORDS = Vector<T, 8>::WORDS;
        u32 top = half[0].word[0];
        UNROLL for (int i = 1; i < 2 * WORDS; ++i) top = larger_in_word<T>(top, half[i / WORDS].word[i % WORDS]);
        return top;
    }

    DEVICE Magnitude amax() const { return magnitude_of_word<T>(largest_word()); }
};

// The same values after their cast.
struct EncodedBlock {
    uint2 half[2];
    float scale, sum;

    template <class T> DEVICE static EncodedBlock of(const RowBlock<T>& block, Scale by, float sum = 0) {
        return {{encode_eight(block.half[0], by.inverse), encode_eight(block.half[1], by.inverse)}, by.value, sum};
    }

    template <class Operand> DEVICE void store(const Matrix& to, int row, int end_row, int k_block) const {
        UNROLL for (int h = 0; h < 2; ++h) {
            const Column column = lane_column(k_block, h);
            const bool is_real = row < end_row && (!Operand::HAS_EDGE || column < Operand::K);
            store_if(is_real, column.in(advance(to.values, row, to.value_stride)), half[h]);
        }
    }

    // In the layout that wgmma reads.
    DEVICE void store_staged(u8* tile, int row) const {
        UNROLL for (int h = 0; h < 2; ++h)
            *(uint2*)(tile + swizzled<BLOCK>(row * BLOCK + lane_in_block() * 8 + h * 64)) = half[h];
    }
};
