// The cast in which 128 rows share a scale: the weights.
#pragma once
#include "cast_columns.cuh"

// One of a block's SHARES equal shares, held by a warp.
template <class Operand, int SHARES, bool TRANSPOSED = Operand::TRANSPOSED> struct Slab {
    static constexpr int STEPS = BLOCK / SHARES / STEP_CELLS;
    Cell<typename Operand::Float> cell[STEPS];

    DEVICE static int row(Place block, int share, int step) { return block.row + (share * STEPS + step) * STEP_CELLS + cell_in_step(); }

    template <bool READ_ONCE> DEVICE void load(const Matrix& matrix, Place block, int share) {
        UNROLL for (int step = 0; step < STEPS; ++step)
            cell[step].template load<Operand::WIDTH, READ_ONCE>(source_row<Operand>(matrix, row(block, share, step)), block.block);
    }

    DEVICE Magnitude amax() const {
        u32 top = cell[0].largest_word();
        UNROLL for (int step = 1; step < STEPS; ++step) top = larger_in_word<typename Operand::Float>(top, cell[step].largest_word());
        return largest_among<32>(magnitude_of_word<typename Operand::Float>(top));
    }

    DEVICE void store(const Matrix& matrix, Place block, int share, Scale scale) const {
        UNROLL for (int step = 0; step < STEPS; ++step)
            Encoded(cell[step], scale).store_values<Operand::WIDTH>(matrix, row(block, share, step), matrix.rows, block.block);
    }
};

// The same, from a weight that is stored the other way round. If that is FP8 already, its bytes only move.
template <class Operand, int SHARES> struct Slab<Operand, SHARES, true> {
    using Piece = Patch<typename Operand::Stored, Operand::ROWS>;
    static constexpr u32 DOWN = BLOCK / PATCH_ROWS, COUNT = DOWN * BLOCK / Piece::COLUMNS / SHARES;
    Piece patch[COUNT];

    DEVICE static int top(Place block, int share, int i) { return block.block * BLOCK + (share * COUNT + i) % DOWN * PATCH_ROWS; }
    DEVICE static int left(Place block, int share, int i) { return block.row + (share * COUNT + i) / DOWN * Piece::COLUMNS; }

    template <bool READ_ONCE> DEVICE void load(const Matrix& matrix, Place block, int share) {
        UNROLL for (int i = 0; i < COUNT; ++i) patch[i].template load<READ_ONCE>(matrix, Operand::WIDTH, top(block, share, i), left(block, share, i));
    }

    DEVICE Magnitude amax() const {
        Magnitude top = 0;
        if constexpr (!SAME<typename Operand::Stored, E4M3>) {
            Run<typename Operand::Stored, Piece::LANE_COLUMNS> largest = {};
            UNROLL for (int i = 0; i < COUNT; ++i) patch[i].raise(largest);
            UNROLL for (int i = 0; i < Piece::LANE_COLUMNS; ++i) top = max(top, magnitude(largest[i]));
        }
        return largest_among<32>(top);
    }

    DEVICE void store(const Matrix& matrix, Place block, int share, Scale scale) const {
        UNROLL for (int i = 0; i < COUNT; ++i)
            patch[i].store(matrix, Operand::WIDTH, top(block, share, i), left(block, share, i), [&](int) { return scale.inverse; });
    }
};

template <class Operand> DEVICE void store_block_scale(const Matrix& matrix, Place block, Scale scale) {
    if (!SAME<typename Operand::Stored, E4M3> && lane_index() == 0)
        step_by(matrix.scales, block.row / BLOCK, matrix.scale_row_stride)[scale_of(block.block)] = scale.value;
}

// WARPS warps that hold one block between them.
template <int WARPS> struct Team {
    int barrier, member;

    // `board` must not be used again until the team has met at another barrier.
    DEVICE Magnitude largest(Magnitude mine, Magnitude* board) const {
        if (lane_index() == 0) board[member] = mine;
        sync_warps(barrier, WARPS);
        UNROLL for (int i = 0; i < WARPS; ++i) mine = max(mine, board[i]);
        return mine;
    }
};

// Of two blocks that share a scale, the first is read twice.
template <class Operand, int WARPS> DEVICE void cast_block_as_team(const Matrix& matrix, Place block, Team<WARPS> team, Magnitude* board) {
    Slab<Operand, WARPS> slab;
    Magnitude amax = 0;
    NO_UNROLL for (int i = 0; i < SCALE_SPAN; ++i) {
        slab.template load<Operand::READ_ONCE && SCALE_SPAN == 1>(matrix, {block.row, block.block + i}, team.member);
        amax = max(amax, slab.amax());
    }
    const Scale scale(team.largest(amax, board));
    NO_UNROLL for (int i = SCALE_SPAN - 1; i >= 0; --i) {
        slab.store(matrix, {block.row, block.block + i}, team.member, scale);
        if (i) slab.template load<Operand::READ_ONCE>(matrix, {block.row, block.block + i - 1}, team.member);
    }
    if (team.member == 0) store_block_scale<Operand>(matrix, block, scale);
}
