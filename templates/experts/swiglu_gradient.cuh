// All that lies between the GEMMs of an expert layer's backward pass, for SwiGLU, in one trip through memory.
#pragma once
#include "instructions/vector.cuh"
#include "ops/math.cuh"

constexpr int GRADIENT_WARPS = 4;

// The matrices have a sorted row for each choice.
struct SwigluGradient {
    const BF16* sums;     // gate and up
    const BF16* d_inner;  // dy @ down, before the choice's weight
    const int* positions;
    const float* weights;
    BF16* d_sums;
    BF16* weighted_inner;  // the activation times the choice's weight
    float* d_weights;
    int choices;
};

// A warp takes one choice.
template <int WIDTH> DEVICE void swiglu_gradient(const SwigluGradient& args) {
    constexpr bool ALIGNED = is_aligned(WIDTH);
    const int choice = blockIdx.x * GRADIENT_WARPS + warp_index();
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (choice >= args.choices) return;
    const int row = args.positions[choice];
    const float weight = args.weights[choice];

    float d_weight = 0;
    for (int first = 8 * lane_index(); row >= 0 && first < WIDTH; first += 8 * 32) {
        const Column column = {first};
        const BF16* sums = advance(args.sums, row, 2 * WIDTH);
        const auto gate = load_vector<8, ALIGNED>(sums, column, WIDTH);
        const auto up = load_vector<8, ALIGNED>(sums + WIDTH, column, WIDTH);
        const auto d_inner = load_vector<8, ALIGNED>(advance(args.d_inner, row, WIDTH), column, WIDTH);
        float d_gate[8], d_up[8], weighted[8];
        UNROLL for (int i = 0; i < 8; ++i) {
            const float sigmoid = fast_sigmoid(gate[i]);
            const float silu = gate[i] * sigmoid;
            const float inner = silu * up[i];
            const float gradient = d_inner[i] * weight;
            d_gate[i] = gradient * up[i] * (sigmoid + silu * (1 - sigmoid));
            d_up[i] = gradient * silu;
            weighted[i] = inner * weight;
            d_weight += d_inner[i] * inner;
        }
        BF16* d_sums = advance(args.d_sums, row, 2 * WIDTH);
        store_vector<ALIGNED>(d_sums, column, WIDTH, round_vector<BF16, 8>(d_gate));
        store_vector<ALIGNED>(d_sums + WIDTH, column, WIDTH, round_vector<BF16, 8>(d_up));
        store_vector<ALIGNED>(advance(args.weighted_inner, row, WIDTH), column, WIDTH, round_vector<BF16, 8>(weighted));
    }
    UNROLL for (int distance = 1; distance < 32; distance *= 2)
        d_weight += __shfl_xor_sync(ALL_LANES, d_weight, distance);
    if (lane_index() == 0) args.d_weights[choice] = d_weight;
}
