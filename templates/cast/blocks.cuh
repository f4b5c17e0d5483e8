// The cast in which 128 rows share a scale: the weights. A warpgroup holds a block in its registers, 32 rows a warp.
#pragma once
#include "cast/row_block.cuh"
#include "cast/transposed.cuh"

constexpr int WARPGROUP_WARPS = 4;

// Four warps that find a block's amax together.
struct Warpgroup {
    int named_barrier;
    int warp;               // within the warpgroup
    Magnitude* warp_amax;   // in shared memory, one for each warp
    Barrier* for_racecheck = nullptr;

    DEVICE void sync() const {
        if (FOR_RACECHECK && for_racecheck) for_racecheck->arrive_and_wait();
        else sync_warps(named_barrier, WARPGROUP_WARPS);
    }

    // The warpgroup must meet at another barrier before it calls this again.
    DEVICE Magnitude largest(Magnitude mine) const {
        if (lane_index() == 0) warp_amax[warp] = mine;
        sync();
        UNROLL for (int i = 0; i < WARPGROUP_WARPS; ++i) mine = max(mine, warp_amax[i]);
        return mine;
    }
};

// One warp's quarter of a block.
template <class Operand, bool TRANSPOSED = Operand::TRANSPOSED> struct BlockQuarter {
    using Float = typename Operand::Float;
    static constexpr int STEPS = BLOCK / WARPGROUP_WARPS / BLOCKS_PER_WARP;
    RowBlock<Float> rows[STEPS];

    DEVICE static int row(Coord block, int warp, int step) {
        return block.row + (warp * STEPS + step) * BLOCKS_PER_WARP + block_in_warp();
    }

    template <bool READ_ONCE> DEVICE void load(const Matrix& matrix, Coord block, int warp) {
        UNROLL for (int step = 0; step < STEPS; ++step) {
            const Float* floats = Operand::float_row(matrix, row(block, warp, step));
            rows[step].template load<Operand, READ_ONCE>(floats, block.k_block);
        }
    }

    DEVICE void load_staged(const StagedBlock& staged, int warp) {
        UNROLL for (int step = 0; step < STEPS; ++step) rows[step].load_staged((const u8*)&staged, row({}, warp, step));
    }

    DEVICE Magnitude amax() const {
        u32 top = rows[0].largest_word();
        UNROLL for (int step = 1; step < STEPS; ++step) top = larger_in_word<Float>(top, rows[step].largest_word());
        return largest_among<32>(magnitude_of_word<Float>(top));
    }

    DEVICE void store(const Matrix& matrix, Coord block, int warp, Scale scale) const {
        UNROLL for (int step = 0; step < STEPS; ++step) {
            const EncodedBlock encoded = EncodedBlock::of(rows[step], scale);
            encoded.store<Operand>(matrix, row(block, warp, step), matrix.rows, block.k_block);
        }
    }
};

// The same, from a weight that is stored the other way round.
template <class Operand> struct BlockQuarter<Operand, true> {
    using SourcePatch = Patch<typename Operand::Stored, Operand::ROWS>;
    static constexpr u32 PATCHES_DOWN = BLOCK / PATCH_ROWS;
    static constexpr u32 PATCHES = PATCHES_DOWN * BLOCK / SourcePatch::COLUMNS / WARPGROUP_WARPS;
    SourcePatch patch[PATCHES];

    DEVICE static int top(Coord block, int warp, int i) {
        return block.k_block * BLOCK + (warp * PATCHES + i) % PATCHES_DOWN * PATCH_ROWS;
    }

    DEVICE static int left(Coord block, int warp, int i) {
        return block.row + (warp * PATCHES + i) / PATCHES_DOWN * SourcePatch::COLUMNS;
    }

    template <bool READ_ONCE> DEVICE void load(const Matrix& matrix, Coord block, int warp) {
        UNROLL for (int i = 0; i < PATCHES; ++i)
            patch[i].template load<READ_ONCE>(matrix, Operand::K, top(block, warp, i), left(block, warp, i));
    }

    DEVICE void load_staged(const StagedBlock& staged, int warp) {
        UNROLL for (int i = 0; i < PATCHES; ++i) patch[i].load_staged(staged, top({}, warp, i), left({}, warp, i));
    }

    DEVICE Magnitude amax() const {
        Magnitude largest = 0;
        if constexpr (!SAME<typename Operand::Stored, E4M3>) {
            typename SourcePatch::LaneRow of_columns = {};
            UNROLL for (int i = 0; i < PATCHES; ++i) patch[i].update_column_amax(of_columns);
            UNROLL for (int i = 0; i < SourcePatch::LANE_COLUMNS; ++i) largest = max(largest, magnitude(of_columns[i]));
        }
        return largest_among<32>(largest);
    }

    DEVICE void store(const Matrix& matrix, Coord block, int warp, Scale scale) const {
        auto inverse_of = [&](int) { return scale.inverse; };
        UNROLL for (int i = 0; i < PATCHES; ++i)
            patch[i].store(matrix, Operand::K, top(block, warp, i), left(block, warp, i), inverse_of);
    }
};

// A weight that is only transposed keeps the scales that it has.
template <class Operand> DEVICE void store_block_scale(const Matrix& matrix, Coord block, int warp, Scale scale) {
    if (SAME<typename Operand::Stored, E4M3> || warp != 0 || lane_index() != 0) return;
    float* scales = advance(matrix.scales, block.row / BLOCK, matrix.scale_row_stride);
    scales[Operand::scale_index(block.k_block)] = scale.value;
}

// Of two blocks that share a scale, the first is read twice. `meanwhile` runs as the first loads are in flight.
template <class Operand, class Meanwhile>
DEVICE void cast_block(const Matrix& matrix, Coord block, Warpgroup warpgroup, Meanwhile meanwhile) {
    constexpr int SPAN = Operand::SCALE_SPAN;
    const int warp = warpgroup.warp;
    BlockQuarter<Operand> quarter;
    Magnitude amax = 0;
    NO_UNROLL for (int i = 0; i < SPAN; ++i) {
        quarter.template load<Operand::READ_ONCE && SPAN == 1>(matrix, {block.row, block.k_block + i}, warp);
        if (i == 0) meanwhile();
        amax = max(amax, quarter.amax());
    }
    const Scale scale = Scale::of<Operand>(warpgroup.largest(amax));
    NO_UNROLL for (int i = SPAN - 1; i >= 0; --i) {
        quarter.store(matrix, {block.row, block.k_block + i}, warp, scale);
        if (i > 0) quarter.template load<Operand::READ_ONCE>(matrix, {block.row, block.k_block + i - 1}, warp);
    }
    store_block_scale<Operand>(matrix, block, warp, scale);
}
