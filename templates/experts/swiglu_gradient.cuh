// All that lies between the GEMMs of an expert layer's backward pass, for SwiGLU, in one trip through memory.
#pragma once
#include "arguments.cuh"
#include "cast/scale.cuh"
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
    u8* values;  // the cast of `d_sums`, if the kernel makes one
    float* scales;
    int choices, scale_block_stride;
};

// Half a warp holds a row block.
template <int WIDTH, class Cast>
DEVICE void store_cast(const SwigluGradient& args, int row, int column, const Vector<BF16, 8>& floats) {
    u32 top = floats.word[0];
    UNROLL for (int i = 1; i < floats.WORDS; ++i) top = larger_in_word<BF16>(top, floats.word[i]);
    Magnitude amax = magnitude_of_word<BF16>(top);
    const u32 lanes = WIDTH % (2 * BLOCK) == 0 ? ALL_LANES : 0xffffu << (lane_index() & 16);
    UNROLL for (int distance = 1; distance < 16; distance *= 2) amax = max(amax, __shfl_xor_sync(lanes, amax, distance));
    const Scale scale = Scale::of<Cast>(amax);
    *(uint2*)(advance(args.values, row, 2 * WIDTH) + column) = encode_eight(floats, scale.inverse);
    store_if(lane_index() % 16 == 0, advance(args.scales, column / BLOCK, args.scale_block_stride) + row, scale.value);
}

// A warp takes one choice. `Cast` is void for none.
template <int WIDTH, class Cast> DEVICE void swiglu_gradient(const SwigluGradient& args) {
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
        UNROLL for (int half = 0; half < 2; ++half) {
            const Vector<BF16, 8> rounded = round_vector<BF16, 8>(half ? d_up : d_gate);
            store_vector<ALIGNED>(d_sums + half * WIDTH, column, WIDTH, rounded);
            if constexpr (!SAME<Cast, void>) store_cast<WIDTH, Cast>(args, row, half * WIDTH + first, rounded);
        }
        store_vector<ALIGNED>(advance(args.weighted_inner, row, WIDTH), column, WIDTH, round_vector<BF16, 8>(weighted));
    }
    UNROLL for (int distance = 1; distance < 32; distance *= 2)
        d_weight += __shfl_xor_sync(ALL_LANES, d_weight, distance);
    if (lane_index() == 0) args.d_weights[choice] = d_weight;
}
