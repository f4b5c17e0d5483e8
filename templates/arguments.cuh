// What a launch passes at run time. `_planning/arguments.py` mirrors these structs field by field.
#pragma once
#include "instructions/tma.cuh"

// The side of a scale block. A pipeline stage holds one block of K, a *k-block*.
constexpr int BLOCK = 128;

// The tokens, a weight or a product. Strides count elements.
struct Matrix {
    void* floats;
    u8* values;     // E4M3
    float* scales;  // in a workspace, they are followed by each block's sum if any is wanted, laid out alike
    u32 float_stride, value_stride, scale_row_stride, scale_block_stride;
    int rows;            // of a stack of weights, each one's
    const int* sources;  // for gathered tokens: the stored row behind each row
};

struct Input {
    TensorMap map, scale_map;
    Matrix matrix;
    int stage_bytes;    // that TMA brings of the tokens for each stage
    int scales_by_tma;  // whether the tokens' scales lie so that TMA can read them
};

struct Product {
    TensorMap map;
    Matrix matrix;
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
struct Divisor {
    u32 value, multiplier, shift;

    DEVICE static Divisor of(u32 value) {
        const u32 shift = 32 - __clz(value - 1);
        const u64 excess = (1u << shift) - value;
        return {value, u32((excess << 32) / value + 1), shift};
    }
};

DEVICE u32 operator/(u32 n, const Divisor& by) { return (__umulhi(n, by.multiplier) + n) >> by.shift; }
DEVICE u32 operator%(u32 n, const Divisor& by) { return n - n / by * by.value; }

// Numbers the positions of a grid in raster groups: a few rows across all columns, column by column, then the next few.
struct Raster {
    Divisor group_rows, last_group_rows;
    u32 last_group;
    u32 count;  // of positions

    struct Position { u32 row, column; };

    DEVICE Position locate(u32 index, u32 columns) const {
        const u32 group = index / columns / group_rows;
        const u32 first_row = group * group_rows.value;
        const u32 within = index - first_row * columns;
        const Divisor rows = group == last_group ? last_group_rows : group_rows;
        const u32 column = within / rows;
        return {first_row + within - column * rows.value, column};
    }

    // The same groups over a grid whose size only the device knows.
    DEVICE Raster over(u32 rows, u32 columns) const {
        const u32 last = (max(rows, 1) - 1) / group_rows;
        return {group_rows, Divisor::of(max(rows, 1) - last * group_rows.value), last, rows * columns};
    }
};

// The shared pass over one operand.
struct PassPlan {
    Raster units;
    int counter_shift;  // log2 of the units along K that share a counter
    int batch;          // tickets that a cast warp draws at once
    int first_help;     // tickets for tokens that a CTA's math warps take before their first tile
    int later_help;     // and before each later one
    int prefetch;       // tickets whose input is prefetched while the previous kernel ends
};

// Clusters that cast before they take tiles: see `gemm/casters.cuh`.
struct CasterPlan {
    u32 first;            // the place of the first, and so the number of other clusters
    u32 tiles_before;     // that those others take by themselves, in whole waves
    u32 turns_of_others;  // for which each of their CTAs casts too; one at the least
    float waves_per_token_group;  // a raster group of weights lasts for one wave
};

// When the next kernel may take the room that this one leaves free. A kernel that fills half an SM invites it
// only after its own last load, or the two would compete for memory.
enum class NextKernel { AT_END, AT_START, AFTER_LOADS };

// One step of a chain: see `gemm/chain.cuh`.
struct StepPlan {
    u32 teams;           // that take its tiles. Each has a CTA for each part of K
    u32 writers;         // the CTAs that cast its tokens
    u32 window;          // the stages of weights that a CTA may have in flight
    u32 waiting_window;  // the same, until its tokens have come
};

// All that follows from the token count.
struct Plan {
    Raster tiles;
    Divisor split;    // CTAs of a cluster that divide one tile's K
    Divisor slices;   // clusters that divide it further
    Divisor k_parts;  // the product of those two
    PassPlan token_pass, weight_pass;
    CasterPlan casters;
    StepPlan step;
    int prefetch_blocks;  // of the first tile's weights, while the previous kernel ends
    NextKernel next_may_start;
    int weights_read_once;  // and so need not stay in L2
    int k;                  // for when it is a token count
    int rows_per_expert;    // masked
};

// The tickets have a 128-byte line to themselves, so that polling does not slow the draws.
template <int COUNT> struct PassCounters {
    u32 tickets, padding[31];
    u32 progress[COUNT];
};

struct Counters {
    u32 arrivals;    // the clusters that have taken a place
    u32 departures;  // the CTAs that are done with these counters
    u32 padding[30];
    PassCounters<1216> tokens;
    PassCounters<736> weights;
    u32 slice_arrivals[640];  // see `split_k.cuh`
    u32 hand_overs[4][32];    // for each step of a chain, in a line of its own
};

enum class FloatType { BF16, FP16, FP32 };

// Of an expert layer for a few tokens, whose GEMMs read the routing themselves.
struct Choices {
    const void* weights;
    void* combined;  // the layer's output
    FloatType weight_type;
    int tokens, top_k;
};

struct ExpertRows {
    Integers bounds;         // where each expert's rows end; masked, how many it has; for a few tokens, their ids
    int clears_unused_rows;  // those past the last expert's
    Choices choices;
};

// An input gradient sums over the rows of all the weights that shared the input. This is one after the first.
struct StackedWeight {
    void* stored;
    u32 stride;
    int first_k_block;  // 0 if there is none
};

struct TrainingStep {
    Matrix transposed_copy;  // of the tokens. It has no values unless they are wanted
    void* bias_gradient;
    void* kept_sums;
    int sums_columns;  // whether a transposing cast also adds up each column
    StackedWeight stacked[3];
};

// An operand of a prologue or an epilogue: a tensor, or a number.
struct OpOperand {
    const void* data;
    u32 row_stride;  // for one value per column, the stride between experts
    union {
        float number;
        u32 sample_tokens;  // that share a row, for one row per sample
    };
};

// Of the floats that casters read: the tokens, their held operands, and each weight. An empty base takes no room.
template <int COUNT> struct CasterMaps { TensorMap caster_maps[COUNT]; };
template <> struct CasterMaps<0> {};

template <int CASTER_MAPS, int WEIGHTS, int PRODUCTS, int OPERANDS> struct GemmArguments : CasterMaps<CASTER_MAPS> {
    Input tokens;
    Input weights[WEIGHTS];
    Product products[PRODUCTS];  // and then an operand of their shape, if it is staged
    Plan plan;
    Counters* counters;
    void* slice_sums;
    ExpertRows expert_rows;
    TrainingStep training;
    OpOperand operands[OPERANDS];  // the ops', and then the biases of several weights
};
