// Loads the operands of prologues and epilogues, so that an op's body sees plain floats.
#pragma once
#include "arguments.cuh"
#include "instructions/vector.cuh"

struct Row { int index, expert; };

// Where a vector of values lies. Ahead of a gated op, `half` is 0 for the gate and 1 for the up half.
struct Position {
    Row row;
    Column column;
    int half;

    // Where both halves' values start, if they are interleaved.
    DEVICE Position in_pairs() const { return {row, {2 * column.base, 2 * column.offset}, 0}; }
};

template <class Pairs> struct EveryOther {
    Pairs pairs;
    int half;
    DEVICE float operator[](int i) const { return pairs[2 * i + half]; }
};

template <class Pairs> DEVICE EveryOther<Pairs> every_other(Pairs pairs, int half) { return {pairs, half}; }

// Indexes like a Vector, for an operand that is the same along a row.
struct Constant {
    float value;
    DEVICE float operator[](int) const { return value; }
};

DEVICE Constant load_number(const OpOperand& operand) { return {operand.number}; }

template <class T> DEVICE Constant load_per_row(const OpOperand& operand, Row row) {
    return {load_one(advance((const T*)operand.data, row.index, operand.row_stride))};
}

// Results past the edge are dropped, so any value will do there. With no branch, the compiler can issue the loads
// together, and share them between rows.
template <int COUNT, int WIDTH, class T> DEVICE Vector<T, COUNT> load_columns(const T* row, Column column) {
    if constexpr (is_aligned(WIDTH)) return *(const Vector<T, COUNT>*)(column < WIDTH ? column.in(row) : row);
    else return load_vector<COUNT, false>(row, column, WIDTH);
}

template <class T, int COUNT, int WIDTH>
DEVICE Vector<T, COUNT> load_per_column(const OpOperand& operand, Position at) {
    const T* row = advance((const T*)operand.data, at.row.expert, operand.row_stride);
    return load_columns<COUNT, WIDTH>(row + at.half * WIDTH, at.column);
}

template <class T, int COUNT, int WIDTH>
DEVICE Vector<T, COUNT> load_per_element(const OpOperand& operand, Position at) {
    const T* row = advance((const T*)operand.data, at.row.index, operand.row_stride);
    return load_columns<COUNT, WIDTH>(row + at.half * WIDTH, at.column);
}

template <class T, int COUNT, int WIDTH>
DEVICE Vector<T, COUNT> load_per_batch(const OpOperand& operand, Position at) {
    const T* row = advance((const T*)operand.data, at.row.index / operand.sample_tokens, operand.row_stride);
    return load_columns<COUNT, WIDTH>(row + at.half * WIDTH, at.column);
}

template <class T, int COUNT, int WIDTH> DEVICE void prefetch_per_element(const OpOperand& operand, Position at) {
    const T* row = advance((const T*)operand.data, at.row.index, operand.row_stride);
    UNROLL for (int i = 0; i < COUNT; i += 128 / sizeof(T))
        prefetch_line(row + at.half * WIDTH + min(at.column.base + i, WIDTH - 1));
}

// A copy is the one access that fills L1 and that nothing waits for. It needs an aligned address.
template <class T, int WIDTH> DEVICE void warm(const OpOperand& operand, Position at, float* discarded) {
    const T* row = advance((const T*)operand.data, at.row.index, operand.row_stride) + at.half * WIDTH;
    if (is_aligned(WIDTH) && at.column < WIDTH) copy_float(discarded, (const float*)at.column.in(row));
}
