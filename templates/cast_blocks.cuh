// The cast in which 128 rows share a scale: the weights.
#pragma once
#include "cast_columns.cuh"

// A warp's share of a block: ROWS rows of it.
template <class Operand, int ROWS, bool TRANSPOSED = Operand::TRANSPOSED> struct Slab {
    static constexpr int STEPS = ROWS / STEP_CELLS;
    Cell<typename Operand::Float> cell[STEPS];

    template <bool READ_ONCE> DEVICE void load(const Matrix& matrix, Place at) {
        UNROLL for (int step = 0; step < STEPS; ++step)
            cell[step].template load<Operand::WIDTH, READ_ONCE>(source_row<Operand>(matrix, at.row + step * STEP_CELLS + cell_in_step()), at.block);
    }

    DEVICE Magnitude amax() const {
        Magnitude top = 0;
        UNROLL for (int step = 0; step < STEPS; ++step) top = max(top, cell[step].amax());
        return largest_among<32>(top);
    }

    DEVICE void store(const Matrix& matrix, Place at, Scale scale) const {
        UNROLL for (int step = 0; step < STEPS; ++step)
            Encoded(cell[step], scale).store_values<Operand::WIDTH>(matrix, at.row + step * STEP_CELLS + cell_in_step(), matrix.rows, at.block);
    }
};

// The same, from a weight that is stored the other way round. If that is FP8 already, its bytes only move.
template <class Operand, int ROWS> struct Slab<Operand, ROWS, true> {
    using Piece = Patch<typename Operand::Stored>;
    // Four lanes side by side read 64 bytes of a row, and the eight below each other write as many.
    static constexpr int ACROSS = smaller(4, ROWS / Piece::COLUMNS), DOWN = ACROSS / 2, COUNT = ROWS / Piece::COLUMNS / 2;
    Piece patch[COUNT];

    DEVICE static int top(Place at, int i) { return at.block * BLOCK + i % DOWN * (BLOCK / DOWN) + lane_index() / ACROSS * Piece::ROWS; }
    DEVICE static int left(Place at, int i) { return at.row + (i / DOWN * ACROSS + lane_index() % ACROSS) * Piece::COLUMNS; }

    template <bool READ_ONCE> DEVICE void load(const Matrix& matrix, Place at) {
        UNROLL for (int i = 0; i < COUNT; ++i) patch[i].template load<Operand::ROWS, READ_ONCE>(matrix, Operand::WIDTH, top(at, i), left(at, i));
    }

    DEVICE Magnitude amax() const {
        Magnitude top = 0;
        if constexpr (!SAME<typename Operand::Stored, E4M3>) {
            UNROLL for (int i = 0; i < COUNT; ++i) {
                const auto largest = patch[i].largest();
                UNROLL for (int column = 0; column < Piece::COLUMNS; ++column) top = max(top, magnitude(largest[column]));
            }
        }
        return largest_among<32>(top);
    }

    DEVICE void store(const Matrix& matrix, Place at, Scale scale) const {
        UNROLL for (int i = 0; i < COUNT; ++i)
            patch[i].template store<Operand::ROWS>(matrix, Operand::WIDTH, top(at, i), left(at, i), [&](int) { return scale.inverse; });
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
    const int row = block.row + team.member * (BLOCK / WARPS);
    Slab<Operand, BLOCK / WARPS> slab;
    Magnitude amax = 0;
    NO_UNROLL for (int i = 0; i < SCALE_SPAN; ++i) {
        slab.template load<Operand::READ_ONCE && SCALE_SPAN == 1>(matrix, {row, block.block + i});
        amax = max(amax, slab.amax());
    }
    const Scale scale(team.largest(amax, board));
    NO_UNROLL for (int i = SCALE_SPAN - 1; i >= 0; --i) {
        slab.store(matrix, {row, block.block + i}, scale);
        if (i) slab.template load<Operand::READ_ONCE>(matrix, {row, block.block + i - 1});
    }
    if (team.member == 0) store_block_scale<Operand>(matrix, block, scale);
}

// A block does not fit in one warp's registers, so it is read twice, the second time from L2.
template <class Operand> DEVICE void cast_block_alone(const Matrix& matrix, Place block) {
    constexpr int ROWS = Operand::WIDTH % 8 && !Operand::TRANSPOSED ? STEP_CELLS : 32 / sizeof(typename Operand::Stored), SLABS = BLOCK / ROWS;
    auto place = [&](u32 i) { return Place{block.row + int(i % SLABS * ROWS), block.block + (SCALE_SPAN > 1 ? int(i / SLABS) : 0)}; };
    Slab<Operand, ROWS> slab;
    Magnitude amax = 0;
    NO_UNROLL for (int i = 0; i < SLABS * SCALE_SPAN && !SAME<typename Operand::Stored, E4M3>; ++i) {
        slab.template load<false>(matrix, place(i));
        amax = max(amax, slab.amax());
    }
    const Scale scale(amax);
    NO_UNROLL for (int i = 0; i < SLABS * SCALE_SPAN; ++i) {
        slab.template load<Operand::READ_ONCE>(matrix, place(i));
        slab.store(matrix, place(i), scale);
    }
    store_block_scale<Operand>(matrix, block, scale);
}
