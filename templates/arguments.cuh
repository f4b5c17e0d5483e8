// What a launch passes at run time. `_kernels/arguments.py` mirrors these structs field by field.
#pragma once
#include "ptx.cuh"

// The side of a scale block, and the slice of K that one pipeline stage holds.
constexpr int BLOCK = 128;

// How an operand reaches the tensor cores.
enum class Source {
    FP8,          // it is FP8 already
    SHARED_PASS,  // the whole grid casts it once, into a workspace
    IN_STAGE,     // each CTA casts what it consumes, in shared memory
};

// The tokens, the weights or the output. Strides count elements.
struct Matrix {
    void* floats;
    u8* values;       // E4M3
    float* scales;    // in a workspace, followed by a sum over each cell if any is wanted, laid out alike
    u32 float_stride, value_stride, scale_row_stride, scale_block_stride;
    int rows;         // of a stack of weights, each one's
    const int* sources;  // for gathered tokens: the row of `floats` behind each row
};

// Offsets, counts or expert ids. The host never sees their values, so they are clamped as they are read.
struct Integers {
    const void* data;
    int are_64_bit;

    DEVICE int clamped(int index, int low, int high) const {
        const long long value = are_64_bit ? ((const long long*)data)[index] : ((const int*)data)[index];
        return min(max(value, (long long)low), (long long)high);
    }
};

// A GPU divides in thirty dependent instructions, which a short kernel cannot spare. So the host works out a
// multiplier. It is exact below 2**31.
struct Divisor { u32 value, multiplier, shift; };
DEVICE u32 operator/(u32 n, const Divisor& by) { return (__umulhi(n, by.multiplier) + n) >> by.shift; }

// Numbers the cells of a grid band by band from the top, and column by column within a band.
struct Bands {
    Divisor height, last_height;
    u32 last, count;  // the last band's index; the number of cells

    struct Cell { u32 row, column; };

    DEVICE Cell locate(u32 index, u32 columns) const {
        const u32 band = index / columns / height, top = band * height.value, rest = index - top * columns;
        const Divisor rows = band == last ? last_height : height;
        return {top + rest - rest / rows * rows.value, rest / rows};
    }

    // The same bands over a grid whose size only the device knows.
    DEVICE Bands over(u32 rows, u32 columns) const {
        const u32 full = (max(rows, 1) - 1) / height, rest = max(rows, 1) - full * height.value, shift = 32 - __clz(rest - 1);
        return {height, {rest, u32((u64((1u << shift) - rest) << 32) / rest + 1), shift}, full, rows * columns};
    }
};

// The shared pass over one operand.
struct PassPlan {
    u32* counters;
    Bands units;
    int counter_shift;  // log2 of the units along K that share a counter
    int batch;          // tickets that a cast warp draws at once
    int first_help;     // tickets for tokens that a CTA's math warps take before their first tile
    int later_help;     // and before each later one
    int prefetch;       // tickets whose input is prefetched while the previous kernel ends
};

// An operand of a prologue or an epilogue: a tensor, or a number.
struct OpOperand {
    const void* data;
    u32 row_stride;  // for one value per column, the stride between experts
    float number;
};

// When the next kernel may take the room that this one leaves free. A kernel that fills half an SM invites it
// only after its own last load, or the two would compete for memory.
enum class NextKernel { AT_END, AT_START, AFTER_LOADS };

struct Arguments {
    TensorMap token_map, token_scale_map, weight_map, weight_scale_map, output_map;
    Matrix tokens, weights, output;
    Matrix token_columns; // has no values unless they are wanted
    void* bias_gradient;
    int sums_columns;
    int k;                // for a weight gradient, whose K is a token count
    PassPlan token_pass, weight_pass;
    u32* departures;      // counts the CTAs that are done with the counters
    Bands tiles;
    Divisor split;        // CTAs that divide one tile's K
    int prefetch_blocks;  // of the first tile's weights, while the previous kernel ends
    NextKernel next_may_start;
    int token_bytes;      // that TMA brings for each stage
    int token_scales_by_tma;
    int weights_read_once;  // and so need not stay in L2
    Integers bounds;        // of the experts' rows: where each run ends or, masked, how long it is
    int rows_per_expert;    // masked
    int clears_unused_rows; // those past the last expert's
    OpOperand operands[16];
};
