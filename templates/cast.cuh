// The cast from floats to E4M3 with scales. Every kernel uses these functions, so all agree bit for bit.
//
// A *cell* is 1x128 values, held by eight lanes: each has eight neighbours of either half.
// A warp holds four cells at a time, one *step*. Four steps down the rows make a *strip*, 16x128.
//
// `Operand` describes a matrix at compile time; `operand.j2` writes it.
#pragma once
#include "op_operands.cuh"

constexpr int STEP_ROWS = 4, STRIP_ROWS = 16;

DEVICE int row_in_step() { return lane_index() / 8; }
DEVICE Column cell_column(int block, int half) { return {block * BLOCK + lane_index() % 8 * 8, half * 64}; }

// ---- Scales

// Magnitudes are compared by their bits: that orders them as floats, with NaN above all, so a NaN is never lost.
using Magnitude = u32;
DEVICE Magnitude magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }

DEVICE float larger_magnitude(float a, float b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
    return larger;
}

template <int LANES> DEVICE Magnitude largest_among(Magnitude mine) {
    if constexpr (LANES == 32) return __reduce_max_sync(ALL_LANES, mine);
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) mine = max(mine, __shfl_xor_sync(ALL_LANES, mine, distance));
    return mine;
}

struct Scale {
    float value, inverse;

    DEVICE explicit Scale(Magnitude amax) {
        value = __uint_as_float(max(amax, magnitude(0x1p-100f))) * (1.f / 448.f);
        // One Newton step rounds the reciprocal correctly. It is `rcp.rn` without the branch for subnormals,
        // which no scale is.
        float estimate;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(value));
        inverse = estimate == 0 ? 0 : fmaf(estimate, fmaf(-value, estimate, 1), estimate);
    }

    DEVICE u16 encode(float first, float second) const {
        u16 pair;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first * inverse), "f"(second * inverse));
        return pair;
    }

    template <class Eight> DEVICE uint2 encode(const Eight& v) const {
        uint2 bytes;
        asm("mov.b32 %0, {%1, %2};" : "=r"(bytes.x) : "h"(encode(v[0], v[1])), "h"(encode(v[2], v[3])));
        asm("mov.b32 %0, {%1, %2};" : "=r"(bytes.y) : "h"(encode(v[4], v[5])), "h"(encode(v[6], v[7])));
        return bytes;
    }
};

// ---- Cells

// A lane's sixteen values.
template <class T> struct Cell {
    Run<T, 8> half[2];

    template <int WIDTH, bool READ_ONCE> DEVICE void load(const T* row, int block) {
        UNROLL for (int h = 0; h < 2; ++h) half[h] = stream_run<WIDTH, READ_ONCE>(row, cell_column(block, h));
    }

    DEVICE void load_staged(const u8* tile, int row) {
        UNROLL for (int h = 0; h < 2; ++h) half[h] = *(const Run<T, 8>*)cell_column(0, h).in((const T*)tile + row * BLOCK);
    }

    DEVICE Magnitude amax() const {
        if constexpr (SAME<T, FP32>) {
            float top = half[0][0];
            UNROLL for (int i = 1; i < 16; ++i) top = larger_magnitude(top, half[i / 8][i % 8]);
            return magnitude(top);
        } else {
            Run<T, 2> top = {half[0].word[0]};
            UNROLL for (int i = 1; i < 8; ++i)
                if constexpr (SAME<T, BF16>) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(top.word[0]) : "r"(half[i / 4].word[i % 4]));
                else asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(top.word[0]) : "r"(half[i / 4].word[i % 4]));
            return max(magnitude(top[0]), magnitude(top[1]));
        }
    }
};

// A lane's share of a cast cell.
struct Encoded {
    uint2 half[2];
    float scale, row_sum;

    Encoded() = default;
    template <class T> DEVICE Encoded(const Cell<T>& cell, Scale by, float sum = 0)
        : half{by.encode(cell.half[0]), by.encode(cell.half[1])}, scale(by.value), row_sum(sum) {}

    template <int WIDTH> DEVICE void store_values(const Matrix& to, int row, int end, int block) const {
        UNROLL for (int h = 0; h < 2; ++h) {
            const Column column = cell_column(block, h);
            store_if(row < end && (WIDTH % BLOCK == 0 || column < WIDTH), column.in(step_by(to.values, row, to.value_stride)), half[h]);
        }
    }

    // In the layout that wgmma reads.
    DEVICE void store_values(u8* tile, int row) const {
        UNROLL for (int h = 0; h < 2; ++h) *(uint2*)(tile + swizzled<BLOCK>(row * BLOCK + lane_index() % 8 * 8 + h * 64)) = half[h];
    }
};

// Rows past the end repeat the last one. They are never stored, and they cannot change a block's amax.
template <class Operand> DEVICE const typename Operand::Float* source_row(const Matrix& matrix, int row) {
    return step_by((const typename Operand::Float*)matrix.floats, min(row, matrix.rows - 1), matrix.float_stride);
}

// One weight of a stack.
template <class Operand> DEVICE Matrix weight_of(Matrix stack, int expert) {
    stack.floats = step_by((typename Operand::Float*)stack.floats, expert * stack.rows, stack.float_stride);
    stack.values = step_by(stack.values, expert * stack.rows, stack.value_stride);
    stack.scales = step_by(stack.scales, expert * ceil_div(stack.rows, BLOCK), stack.scale_row_stride);
    return stack;
}

template <class Operand> DEVICE const float* scale_at(const Matrix& matrix, int row, int block) {
    const u32 scale_row = (u32)min(row, matrix.rows - 1) / Operand::SCALE_ROWS;
    return step_by(step_by(matrix.scales, block, matrix.scale_block_stride), scale_row, matrix.scale_row_stride);
}

// ---- One scale for each cell: the tokens

// A cell as loaded, before the prologue. A gated prologue reads a second one, WIDTH columns to the right.
template <class Operand> struct RawCell {
    using Prologue = typename Operand::Prologue;
    Cell<typename Operand::Float> part[1 + Prologue::GATED];

    DEVICE void load(const Matrix& matrix, int row, int block) {
        const auto* floats = step_by((const typename Operand::Float*)matrix.floats, row, matrix.float_stride);
        UNROLL for (int p = 0; p <= Prologue::GATED; ++p) part[p].template load<Operand::WIDTH, Operand::READ_ONCE>(floats + p * Operand::WIDTH, block);
    }

    DEVICE Encoded cast(const OpOperand* operands, Row row, int block) const {
        if constexpr (Prologue::EMPTY) return Encoded(part[0], Scale(largest_among<8>(part[0].amax())));
        Cell<FP32> cell;
        float sum = 0;
        UNROLL for (int h = 0; h < 2; ++h) {
            const Column column = cell_column(block, h);
            float x[8], up[8], term[8];
            UNROLL for (int i = 0; i < 8; ++i) x[i] = part[0].half[h][i], up[i] = part[Prologue::GATED].half[h][i];
            Prologue::apply(operands, row, column, x, up, term);
            UNROLL for (int i = 0; i < 8; ++i) {
                // An op need not map the padding's zero to zero.
                const bool real = Operand::WIDTH % BLOCK == 0 || column + i < Operand::WIDTH;
                cell.half[h].word[i] = __float_as_uint(real ? x[i] : 0);
                if (Prologue::SUMS_ROWS && real) sum += term[i];
            }
        }
        if constexpr (Prologue::SUMS_ROWS) {
            UNROLL for (int distance = 1; distance < 8; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        }
        return Encoded(cell, Scale(largest_among<8>(cell.amax())), sum);
    }
};

// The corner of a strip or of a weight block.
struct Place { int row, block; };

// Its rows from `end` on belong to another expert, or to nobody.
struct Strip : Place { int end, expert; };

// One warp casts `count` strips. As soon as a step's registers are free they load a later step,
// so the warp keeps its loads in flight while it computes.
template <class Operand, class StripAt> DEVICE void cast_strips(const Matrix& matrix, const OpOperand* operands, int count, StripAt strip_at) {
    constexpr int STEPS = STRIP_ROWS / STEP_ROWS;
    // What a cast warp's registers hold, less the room that a prologue's FP32 values take.
    constexpr int BYTES_IN_FLIGHT = Operand::WIDTH % 8 ? 0 : Operand::Prologue::EMPTY ? 128 : 64;
    constexpr int FITTING = BYTES_IN_FLIGHT / sizeof(RawCell<Operand>), DEPTH = smaller(STEPS, FITTING ? FITTING : 1);

    RawCell<Operand> held[DEPTH];
    // Gathered, each lane looks up one row of a strip, well before the loads that need it.
    auto look_up = [&](Strip strip) { return Operand::GATHERED ? matrix.sources[min(strip.row + lane_index() % STRIP_ROWS, strip.end - 1)] : 0; };
    auto load = [&](Strip strip, int sources, int step) {
        const int row = step * STEP_ROWS + row_in_step();
        held[step % DEPTH].load(matrix, Operand::GATHERED ? __shfl_sync(ALL_LANES, sources, row) : min(strip.row + row, strip.end - 1), strip.block);
    };

    Strip strip = strip_at(0);
    int sources = look_up(strip);
    UNROLL for (int step = 0; step < DEPTH; ++step) load(strip, sources, step);
    NO_UNROLL for (int next = 1; next <= count; ++next) {
        const Strip ahead = strip_at(next);
        const int sources_ahead = next < count ? look_up(ahead) : 0;
        UNROLL for (int step = 0; step < STEPS; ++step) {
            const int row = strip.row + step * STEP_ROWS + row_in_step();
            const Encoded encoded = held[step % DEPTH].cast(operands, {min(row, strip.end - 1), strip.expert}, strip.block);
            if (step + DEPTH < STEPS) load(strip, sources, step + DEPTH);
            else if (next < count) load(ahead, sources_ahead, step + DEPTH - STEPS);

            encoded.store_values<Operand::WIDTH>(matrix, row, strip.end, strip.block);
            const bool stores = lane_index() % 8 == 0 && row < strip.end;
            store_if(stores, step_by(matrix.scales, strip.block, matrix.scale_block_stride) + (u32)row, encoded.scale);
            if (Operand::Prologue::SUMS_ROWS)
                store_if(stores, step_by(matrix.scales, ceil_div(Operand::WIDTH, BLOCK) + strip.block, matrix.scale_block_stride) + (u32)row, encoded.row_sum);
        }
        strip = ahead, sources = sources_ahead;
    }
}

// ---- One scale for 128x128: the weights

// A warp's share of a block.
template <class Operand, int STEPS> struct Slab {
    Cell<typename Operand::Float> cell[STEPS];

    template <bool READ_ONCE> DEVICE void load(const Matrix& matrix, Place at) {
        UNROLL for (int step = 0; step < STEPS; ++step)
            cell[step].template load<Operand::WIDTH, READ_ONCE>(source_row<Operand>(matrix, at.row + step * STEP_ROWS + row_in_step()), at.block);
    }

    DEVICE Magnitude amax() const {
        Magnitude top = 0;
        UNROLL for (int step = 0; step < STEPS; ++step) top = max(top, cell[step].amax());
        return largest_among<32>(top);
    }

    DEVICE void store(const Matrix& matrix, Place at, Scale scale) const {
        UNROLL for (int step = 0; step < STEPS; ++step)
            Encoded(cell[step], scale).store_values<Operand::WIDTH>(matrix, at.row + step * STEP_ROWS + row_in_step(), matrix.rows, at.block);
        if (lane_index() == 0 && at.row % BLOCK == 0) step_by(matrix.scales, at.row / BLOCK, matrix.scale_row_stride)[at.block] = scale.value;
    }
};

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

template <class Operand, int WARPS> DEVICE void cast_block_as_team(const Matrix& matrix, Place block, Team<WARPS> team, Magnitude* board) {
    const Place mine = {block.row + team.member * (BLOCK / WARPS), block.block};
    Slab<Operand, BLOCK / WARPS / STEP_ROWS> slab;
    slab.template load<Operand::READ_ONCE>(matrix, mine);
    slab.store(matrix, mine, Scale(team.largest(slab.amax(), board)));
}

// A block does not fit in one warp's registers, so it is read twice, the second time from L2.
template <class Operand> DEVICE void cast_block_alone(const Matrix& matrix, Place block) {
    constexpr int STEPS = Operand::WIDTH % 8 ? 1 : 8 / sizeof(typename Operand::Float);
    Slab<Operand, STEPS> slab;
    Magnitude amax = 0;
    NO_UNROLL for (int row = block.row; row < block.row + BLOCK; row += STEPS * STEP_ROWS) {
        slab.template load<false>(matrix, {row, block.block});
        amax = max(amax, slab.amax());
    }
    const Scale scale(amax);
    NO_UNROLL for (int row = block.row; row < block.row + BLOCK; row += STEPS * STEP_ROWS) {
        slab.template load<Operand::READ_ONCE>(matrix, {row, block.block});
        slab.store(matrix, {row, block.block}, scale);
    }
}
