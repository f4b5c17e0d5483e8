// The two ends of an expert layer: sorting the tokens' choices by expert, and adding up what the experts return.
#pragma once
#include "arguments.cuh"
#include "experts/weighted_sum.cuh"

constexpr int SORT_THREADS = 1024, COMBINE_THREADS = 128;

struct Routing {
    Integers ids;    // each token's choices of expert
    int* offsets;    // where each expert's rows end
    int* sources;    // for each row, its token
    int* positions;  // for each choice, its row; -1 if it names no expert
    int choices, top_k;
};

// A counting sort. Every CTA counts all choices, so none waits for another, and then places its own share.
// It is stable, since a weight gradient's bits depend on the order of its expert's rows.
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
    wait_for_previous_kernel();
    let_next_kernel_start();  // not sooner: the tokens' cast follows, and does not wait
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

    NO_UNROLL for (int first = begin; first < end; first += SORT_THREADS) {
        const int at = first + threadIdx.x;
        const u32 id = at < end ? routing.ids.clamped(at, -1, EXPERTS) : EXPERTS;
        const u32 alike = __match_any_sync(ALL_LANES, id);
        int row = -1;
        // The warps take their rows in turn, and within one the lanes that share an expert take theirs in order.
        NO_UNROLL for (int turn = 0; turn < ceil_div(min(end - first, SORT_THREADS), 32); ++turn) {
            if (turn == warp) {
                if (id < EXPERTS) row = earlier[id] + __popc(alike & ((1u << lane_index()) - 1));
                __syncwarp();
                if (id < EXPERTS && alike >> lane_index() == 1) earlier[id] = row + 1;
            }
            __syncthreads();
        }
        if (at < end) routing.positions[at] = row;
        if (row >= 0) routing.sources[row] = at / routing.top_k;
    }
}

struct Combination {
    const void *rows, *weights;
    const int* positions;
    void* out;
    int top_k;
};

// A thread adds eight columns of one token.
template <class T, class Weight, int WIDTH> DEVICE void combine(const Combination& args) {
    constexpr int CTAS_PER_TOKEN = ceil_div(WIDTH, 8 * COMBINE_THREADS);
    const int token = blockIdx.x / CTAS_PER_TOKEN;
    const Column column = {int(blockIdx.x % CTAS_PER_TOKEN * COMBINE_THREADS + threadIdx.x) * 8};
    let_next_kernel_start();
    wait_for_previous_kernel();

    auto row_of = [&](int choice) { return args.positions[token * args.top_k + choice]; };
    auto weight_of = [&](int choice) { return load_one((const Weight*)args.weights + token * args.top_k + choice); };
    T* out = advance((T*)args.out, token, WIDTH);
    store_weighted_sum<8, 8, WIDTH>(out, (const T*)args.rows, column, args.top_k, row_of, weight_of);
}
