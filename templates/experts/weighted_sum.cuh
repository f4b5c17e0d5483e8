// What a token's experts return, added up in FP32 and choice by choice, so the bits are the same on every run.
#pragma once
#include "instructions/vector.cuh"

// `row_of` gives a choice's row, or -1 if it names no expert. The loads of BATCH choices go out together.
template <int COUNT, int BATCH, int WIDTH, class T, class RowOf, class WeightOf>
DEVICE void store_weighted_sum(T* out, const T* rows, Column column, int top_k, RowOf row_of, WeightOf weight_of) {
    constexpr bool ALIGNED = is_aligned(WIDTH);
    float total[COUNT] = {};
    NO_UNROLL for (int first = 0; first < top_k; first += BATCH) {
        int row[BATCH];
        float weight[BATCH];
        Vector<T, COUNT> values[BATCH] = {};
        UNROLL for (int j = 0; j < BATCH; ++j) {
            const int choice = min(first + j, top_k - 1);
            const int its_row = row_of(choice);
            row[j] = first + j < top_k ? its_row : -1;
            weight[j] = weight_of(choice);
        }
        // Read once, so that they do not push the rows that were written last out of L2.
        UNROLL for (int j = 0; j < BATCH; ++j)
            if (row[j] >= 0) values[j] = stream_vector<COUNT, WIDTH, true, true>(advance(rows, row[j], WIDTH), column);
        // A choice of no expert adds zero even if its weight is not finite.
        UNROLL for (int j = 0; j < BATCH; ++j)
            UNROLL for (int i = 0; i < COUNT; ++i) total[i] += (row[j] >= 0 ? weight[j] : 0) * values[j][i];
    }
    store_vector<ALIGNED>(out, column, WIDTH, round_vector<T, COUNT>(total));
}
