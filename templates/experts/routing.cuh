// The two ends of an expert layer: sorting the tokens' choices by expert, and adding up what the experts return.
#pragma once
#include "arguments.cuh"
#include "instructions/vector.cuh"

constexpr int SORT_THREADS = 1024, COMBINE_THREADS = 128;

struct Routing {
    Integers ids;    // each token's choices of expert
    int* offsets;    // where each expert's rows end
    int* sources;    // for each row, its token
    int* positions;  // for each choice, its row; -1 if it names no expert
    int choices, top_k;
};

// A counting sort. Every CTA counts all choices, so none waits for another, and then places its own share.
// The order within an expert varies from run to run, but a row's result does not depend on where it lies.
template <int EXPERTS> DEVICE void sort_by_expert(const Routing& routing) {
    static_assert(EXPERTS <= SORT_THREADS);
    __shared__ int earlier[SORT_THREADS], later[SORT_THREADS], warp_totals[32];
    const int expert = threadIdx.x;
    const int warp = warp_index();
    const int share = ceil_div(routing.choices, gridDim.x);
    const int begin = min(blockIdx.x * share, routing.choices);
    const int end = min(begin + share, routing.choices);
    earlier[expert] = 0;  // choices before this CTA's share
    later[expert] = 0;
    let_next_kernel_start();
    wait_for_previous_kernel();
    __syncthreads();

    // A thread's loads go out together, since each would otherwise wait for the atomic before it.
    constexpr int BATCH = 8;
    NO_UNROLL for (int first = threadIdx.x; first < routing.choices; first += BATCH * SORT_THREADS) {
        u32 id[BATCH];
        UNROLL for (int i = 0; i < BATCH; ++i)
            id[i] = routing.ids.clamped(min(first + i * SORT_THREADS, routing.choices - 1), -1, EXPERTS);
        UNROLL for (int i = 0; i < BATCH; ++i) {
            const int at = first + i * SORT_THREADS;
            if (at < routing.choices && id[i] < EXPERTS) atomicAdd((at < begin ? earlier : later) + id[i], 1);
        }
    }
    __syncthreads();

    const int rows = earlier[expert] + later[expert];
    const int within_warp = sum_earlier_lanes(rows);
    if (lane_index() == 31) warp_totals[warp] = within_warp + rows;
    __syncthreads();
    const int of_earlier_warps = __reduce_add_sync(ALL_LANES, lane_index() < warp ? warp_totals[lane_index()] : 0);
    const int first_row = of_earlier_warps + within_warp;
    if (blockIdx.x == 0 && expert < EXPERTS) routing.offsets[expert] = first_row + rows;
    earlier[expert] += first_row;  // now the next free row
    __syncthreads();

    for (int at = begin + threadIdx.x; at < end; at += SORT_THREADS) {
        const u32 id = routing.ids.clamped(at, -1, EXPERTS);
        const int row = id < EXPERTS ? atomicAdd(earlier + id, 1) : -1;
        routing.positions[at] = row;
        if (row >= 0) routing.sources[row] = at / routing.top_k;
    }
}

struct Combination {
    const void *rows, *weights;
    const int* positions;
    void* out;
    int top_k;
};

// A thread adds eight columns of one token in FP32, choice by choice, so the bits are the same on every run.
template <class T, class Weight, int WIDTH> DEVICE void combine(const Combination& args) {
    constexpr int BATCH = 8, CTAS_PER_TOKEN = ceil_div(WIDTH, 8 * COMBINE_THREADS);
    constexpr bool ALIGNED = is_aligned(WIDTH);
    const int token = blockIdx.x / CTAS_PER_TOKEN;
    const Column column = {int(blockIdx.x % CTAS_PER_TOKEN * COMBINE_THREADS + threadIdx.x) * 8};
    let_next_kernel_start();
    wait_for_previous_kernel();

    float total[8] = {};
    NO_UNROLL for (int first = 0; first < args.top_k; first += BATCH) {
        int row[BATCH];
        float weight[BATCH];
        Vector<T, 8> values[BATCH] = {};
        UNROLL for (int j = 0; j < BATCH; ++j) {
            const int choice = token * args.top_k + min(first + j, args.top_k - 1);
            row[j] = first + j < args.top_k ? args.positions[choice] : -1;
            weight[j] = load_one((const Weight*)args.weights + choice);
        }
        UNROLL for (int j = 0; j < BATCH; ++j)
            if (row[j] >= 0)
                values[j] = load_vector<8, ALIGNED>(advance((const T*)args.rows, row[j], WIDTH), column, WIDTH);
        // A choice of no expert adds zero even if its weight is not finite.
        UNROLL for (int j = 0; j < BATCH; ++j)
            UNROLL for (int i = 0; i < 8; ++i) total[i] += (row[j] >= 0 ? weight[j] : 0) * values[j][i];
    }
    store_vector<ALIGNED>(advance((T*)args.out, token, WIDTH), column, WIDTH, round_vector<T, 8>(total));
}
