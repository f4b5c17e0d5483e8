// An MXFP4 weight as FP8 in 128x128 blocks, which an input gradient can transpose. A CTA decodes one block, and a
// thread one group. The matrix's `floats` are the packed values, and its `sources` their contiguous exponents.
#pragma once
#include "fp4/decode.cuh"

template <int K> DEVICE void decode_weight(const Matrix& matrix) {
    constexpr int GROUPS = K / FP4_GROUP, K_BLOCKS = ceil_div(K, BLOCK), WARPS = BLOCK * GROUPS_PER_BLOCK / 32;
    __shared__ u32 of_warps[WARPS];
    const u32 block_row = cta_index() / K_BLOCKS, down = ceil_div(matrix.rows, BLOCK);
    const u32 in_weight = block_row % down * BLOCK + threadIdx.x / GROUPS_PER_BLOCK;
    const u32 row = block_row / down * matrix.rows + in_weight;
    const u32 group = cta_index() % K_BLOCKS * GROUPS_PER_BLOCK + threadIdx.x % GROUPS_PER_BLOCK;
    const bool is_real = in_weight < matrix.rows && group < GROUPS;
    wait_for_previous_kernel();

    const u32 exponent = is_real ? advance((const u8*)matrix.sources, row, GROUPS)[group] : 0;
    const uint4* groups = (const uint4*)advance((const u8*)matrix.floats, row, matrix.float_stride);
    const uint4 packed = is_real ? groups[group] : uint4{};
    const bool is_nan = exponent == NAN_EXPONENT;
    const u32 of_warp = __reduce_max_sync(ALL_LANES, is_nan ? 0 : exponent);
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = max(of_warp, LEAST_LARGEST_EXPONENT);
    __syncthreads();
    const u32 largest = __reduce_max_sync(ALL_LANES, of_warps[lane_index() % WARPS]);
    if (threadIdx.x == 0) matrix.scales[cta_index()] = scale_of_largest(largest);
    if (!is_real) return;

    const DecodeTable table = is_nan ? DecodeTable{0x7f7f7f7f, 0x7f7f7f7f} : DecodeTable::at(largest - exponent);
    auto sixteen = [&](u32 first, u32 second) {
        const uint2 low = table.decode(first), high = table.decode(second);
        return uint4{low.x, low.y, high.x, high.y};
    };
    uint4* values = (uint4*)advance(matrix.values, row, matrix.value_stride) + 2 * group;
    values[0] = sixteen(packed.x, packed.y);
    values[1] = sixteen(packed.z, packed.w);
}
