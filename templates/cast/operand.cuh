// An operand's traits, and how its rows and scales are addressed. `cast/operand.j2` writes the description.
#pragma once
#include "arguments.cuh"
#include "instructions/vector.cuh"

// How an operand reaches the tensor cores.
enum class Source {
    FP8,          // it is FP8 already
    SHARED_PASS,  // the whole grid casts it once, into a workspace
    IN_STAGE,     // each CTA casts what it consumes, in shared memory
    FP4,          // it is MXFP4, which the math warps decode in their registers
};

// A *strip* is what one warp casts at a time: a few rows of the result, one scale wide.
constexpr int STRIP_ROWS = 16, TRANSPOSED_STRIP_ROWS = 64;

// The corner of a strip or of a weight's block.
struct Coord { int row, k_block; };

// A block of any 16-bit floats, as TMA lays it in shared memory. Zeros lie past the matrix's edges.
struct StagedBlock { Vector<BF16, 8> rows[BLOCK][BLOCK / 8]; };

template <class Description> struct OperandTraits : Description {
    using D = Description;

    // The k-blocks that share a scale, short of a whole row.
    static constexpr int SCALE_SPAN = D::WHOLE_ROWS ? 1 : D::PROMOTION_BLOCKS;
    // Whether a cast can reach past a row's end.
    static constexpr bool HAS_EDGE = D::WHOLE_ROWS || D::K % (SCALE_SPAN * BLOCK) != 0;

    // What one ticket of a shared pass casts: a block, a whole row, or a strip.
    static constexpr int UNIT_ROWS = D::SCALE_ROWS > 1 || D::BOTH_WAYS ? BLOCK
                                     : D::WHOLE_ROWS                   ? 1
                                     : D::TRANSPOSED                   ? TRANSPOSED_STRIP_ROWS
                                                                       : STRIP_ROWS;

    // An operand that is cast in its stage lands there as floats, and is overwritten by its FP8.
    static constexpr int STAGED_ROW_BYTES = D::SOURCE == Source::IN_STAGE ? BLOCK * sizeof(typename D::Float)
                                            : D::SOURCE == Source::FP4    ? BLOCK / 2
                                                                          : BLOCK;
    static constexpr int TILE_BYTES = D::TILE_ROWS * STAGED_ROW_BYTES;

    // K is padded with zeros to whole promotions.
    DEVICE static constexpr int k_blocks(int k = D::K) {
        return ceil_div(k, D::PROMOTION_BLOCKS * BLOCK) * D::PROMOTION_BLOCKS;
    }

    DEVICE static constexpr int scales_in(int k_blocks) { return D::WHOLE_ROWS ? 1 : k_blocks / SCALE_SPAN; }
    DEVICE static constexpr u32 scale_index(u32 k_block) { return D::WHOLE_ROWS ? 0 : k_block / SCALE_SPAN; }

    // Rows past the end repeat the last one. They are never stored, and they cannot change a block's amax.
    DEVICE static const typename D::Float* float_row(const Matrix& matrix, int row) {
        return advance((const typename D::Float*)matrix.floats, min(row, matrix.rows - 1), matrix.float_stride);
    }

    DEVICE static const float* scale_at(const Matrix& matrix, int row, int k_block) {
        const u32 scale_row = (u32)min(row, matrix.rows - 1) / D::SCALE_ROWS;
        const float* of_block = advance(matrix.scales, scale_index(k_block), matrix.scale_block_stride);
        return advance(of_block, scale_row, matrix.scale_row_stride);
    }

    // One weight of a stack.
    DEVICE static Matrix of_expert(Matrix stack, int expert) {
        const int stored_rows = D::TRANSPOSED ? D::K : stack.rows;
        stack.floats = advance((typename D::Stored*)stack.floats, expert * stored_rows, stack.float_stride);
        stack.values = advance(stack.values, expert * stack.rows, stack.value_stride);
        stack.scales = advance(stack.scales, expert * ceil_div(stack.rows, D::SCALE_ROWS), stack.scale_row_stride);
        return stack;
    }
};
