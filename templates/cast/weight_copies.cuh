// Casts a weight ahead of several training steps: one read gives its FP8 values, their transposed copy, and a checksum
// of the floats. A CTA, which is one warpgroup, takes one block.
#pragma once
#include "cast/blocks.cuh"

// Every step can be undone, so a change to one word always shows, and any other change all but always.
DEVICE u32 mix(u32 checksum, u32 word) {
    const u32 product = (checksum ^ word) * 0x9e3779b1;
    return product ^ (product >> 15);
}

template <class Operand> DEVICE u32 warp_checksum(const BlockQuarter<Operand>& quarter) {
    using Quarter = BlockQuarter<Operand>;
    u32 checksum = mix(1, lane_index() * 2);  // so that values which change lanes show too
    UNROLL for (int i = 0; i < Quarter::PATCHES; ++i)
        UNROLL for (int row = 0; row < 8; ++row)
            UNROLL for (int w = 0; w < Quarter::SourcePatch::LaneRow::WORDS; ++w)
                checksum = mix(checksum, quarter.patch[i].row[row].word[w]);
    return __reduce_add_sync(ALL_LANES, mix(checksum, 0));
}

// The block's values as the floats lie. A lane's last columns may fall into a row's padding.
template <class Operand>
DEVICE void store_untransposed(const BlockQuarter<Operand>& quarter, const Matrix& to, Coord block, Scale scale) {
    using Quarter = BlockQuarter<Operand>;
    using SourcePatch = typename Quarter::SourcePatch;
    const int warp = warp_index();
    UNROLL for (int i = 0; i < Quarter::PATCHES; ++i) {
        const int top = SourcePatch::lane_top(Quarter::top(block, warp, i));
        const int left = SourcePatch::lane_left(Quarter::left(block, warp, i));
        UNROLL for (int row = 0; row < 8; ++row) {
            const auto& floats = quarter.patch[i].row[row];
            u8* values = advance(to.values, top + row, to.value_stride) + left;
            if (top + row < Operand::K && left < Operand::ROWS) {
                if constexpr (SourcePatch::LANE_COLUMNS == 8) *(uint2*)values = encode_eight(floats, scale.inverse);
                else *(u32*)values = encode_four(floats, 0, scale.inverse);
            }
        }
    }
}

// `Operand` describes the transposed copy, so the weight is Operand::K x Operand::ROWS. The floats are `transposed`'s
// and the scales `weight`'s. Each warp writes one checksum; unless it CASTS, that is all it writes.
template <class Operand, bool CASTS>
DEVICE void cast_weight_copies(const Matrix& weight, const Matrix& transposed, u32* checksums) {
    constexpr u32 BLOCKS_ACROSS = ceil_div(Operand::ROWS, BLOCK);
    const Coord block = {int(blockIdx.x % BLOCKS_ACROSS * BLOCK), int(blockIdx.x / BLOCKS_ACROSS)};
    const int warp = warp_index();
    let_next_kernel_start();
    wait_for_previous_kernel();

    BlockQuarter<Operand> quarter;
    quarter.template load<true>(transposed, block, warp);
    const u32 checksum = warp_checksum(quarter);
    if (lane_index() == 0) advance(checksums, blockIdx.x, WARPGROUP_WARPS)[warp] = checksum;

    if constexpr (CASTS) {
        __shared__ Magnitude warp_amax[WARPGROUP_WARPS];
        const Warpgroup warpgroup = {0, warp, warp_amax};
        const Scale scale = Scale::of<Operand>(warpgroup.largest(quarter.amax()));
        store_untransposed(quarter, weight, block, scale);
        quarter.store(transposed, block, warp, scale);
        if (threadIdx.x == 0) weight.scales[blockIdx.x] = scale.value;
    }
}
