// Shared memory, and the ring of stages that carries operands from the producers to the math warps.
#pragma once
#include "cast.cuh"

constexpr int K_BLOCKS = ceil_div(Tokens::WIDTH, BLOCK);
constexpr int MATH_WARPS = 8, LOADER_WARP = MATH_WARPS, WARPS = MATH_WARPS + 1 + CAST_WARPS;
constexpr bool PAIRED = Tokens::MULTICAST || Weights::MULTICAST;
constexpr bool SUMS_ROWS = Tokens::Prologue::SUMS_ROWS;

// A gated tile holds as many up rows as gate rows, and yields one output column for each pair.
constexpr int TILE_COLUMNS = Weights::TILE_ROWS / (1 + Epilogue::GATED);
constexpr int STRIPS_PER_STAGE = ceil_div(Tokens::TILE_ROWS, STRIP_ROWS);

// Hardware barriers; 0 is `__syncthreads`.
enum { MATH_BARRIER = 1, DEPARTURE_BARRIER = 2, FIRST_WARPGROUP_BARRIER = 3 };

// Weights that are cast in their stage land there as floats, and their FP8 overwrites the front.
constexpr int WEIGHT_STAGE_BYTES = Weights::TILE_ROWS * BLOCK * (Weights::SOURCE == Source::IN_STAGE ? sizeof(Weights::Float) : 1);
constexpr int TOKEN_STAGE_BYTES = Tokens::TILE_ROWS * BLOCK;

struct alignas(16) StageScales {
    float tokens[Tokens::TILE_ROWS];
    float row_sums[SUMS_ROWS ? Tokens::TILE_ROWS : 4];
    float weights[ceil_div(Weights::TILE_ROWS / Weights::ROWS_PER_SLOT, 4) * 4];
    Magnitude board[MATH_WARPS];  // for the amax of weights that are cast in the stage
};

struct Shared {
    // The swizzle repeats every 1024 bytes, so tiles start on that boundary.
    u8 weights[STAGES][WEIGHT_STAGE_BYTES];
    u8 tokens[STAGES][TOKEN_STAGE_BYTES];
    u8 output[OUTPUT_BYTES];
    StageScales scales[STAGES];
    Barrier full[STAGES], empty[STAGES];
    Barrier sums_landed, sums_read;
    Magnitude board[MATH_WARPS];
    int tickets[4];

    DEVICE void init_barriers(int split) {
        constexpr int LOADER_ARRIVALS = 1 + 32;  // one for the TMA bytes, and each lane's for its scales
        for (int stage = 0; stage < STAGES; ++stage) {
            full[stage].init(LOADER_ARRIVALS + (Tokens::SOURCE == Source::IN_STAGE ? STRIPS_PER_STAGE : 0));
            empty[stage].init(MATH_WARPS * (1 + PAIRED));
        }
        sums_landed.init(1);
        sums_read.init(MATH_WARPS * split);
        fence_barrier_init();  // before another CTA of the cluster can signal them
    }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's count of shared memory is short");

// A position in the ring. Each role keeps its own, and all visit the stages in the same order.
struct Ring {
    u32 stage = 0, lap = 0;

    DEVICE void advance() { if (++stage == STAGES) stage = 0, lap ^= 1; }
    DEVICE void wait_until_full(Shared& shared) const { shared.full[stage].wait(lap); }
    // A new barrier counts as having finished the phase before its first, so the first lap does not wait.
    DEVICE void wait_until_empty(Shared& shared) const { shared.empty[stage].wait(lap ^ 1); }

    // Each CTA of a pair writes into both, so each hears from the math warps of both.
    DEVICE void release(Shared& shared) const {
        if (PAIRED && lane_index() < 2) shared.empty[stage].arrive_in_cta(lane_index());
        if (!PAIRED && lane_index() == 0) shared.empty[stage].arrive();
    }
};
