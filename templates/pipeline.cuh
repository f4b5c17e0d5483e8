// Shared memory, and the ring of stages that carries operands from the producers to the math warps.
#pragma once
#include "cast_blocks.cuh"
#include "cast_rows.cuh"
#include "experts.cuh"

// A weight gradient sums over tokens, so its K is known only at run time.
constexpr bool WEIGHT_GRADIENT = Tokens::WIDTH == 0;
DEVICE int k_blocks(const Arguments& args) { return k_blocks_of(WEIGHT_GRADIENT ? args.k : Tokens::WIDTH); }

DEVICE bool keeps_columns(const Arguments& args) { return MAY_KEEP_COLUMNS && args.token_columns.values; }

constexpr int MATH_WARPS = 8, LOADER_WARP = MATH_WARPS, WARPS = MATH_WARPS + 1 + CAST_WARPS;
constexpr bool PAIRED = Tokens::MULTICAST || Weights::MULTICAST, CASTS_WEIGHTS = Weights::SOURCE == Source::IN_STAGE;

// Sums along K travel through the stages for a prologue, or for a bias gradient.
constexpr bool HAS_ROW_FACTOR = Tokens::Prologue::SUMS_ROWS, SUMS_ROWS = HAS_ROW_FACTOR || MAKES_BIAS_GRADIENT;

// What one ticket of a shared pass casts: a weight block, a whole row, a slice or a strip.
template <class Operand> constexpr int UNIT_ROWS = Operand::SCALE_ROWS > 1 ? BLOCK : WHOLE_ROWS ? 1 : Operand::TRANSPOSED ? SLICE_COLUMNS : STRIP_ROWS;

// A gated tile holds as many up rows as gate rows, and yields one output column for each pair.
constexpr int TILE_COLUMNS = Weights::TILE_ROWS / (1 + Epilogue::GATED);

// A pair of CTAs takes two neighbouring tiles.
constexpr int CLUSTER_TOKENS = Tokens::TILE_ROWS * (1 + Weights::MULTICAST), CLUSTER_COLUMNS = TILE_COLUMNS * (1 + Tokens::MULTICAST);
constexpr int CLUSTERS_ACROSS = ceil_div(Output::WIDTH, CLUSTER_COLUMNS);

// A weight's rows; and its rows of blocks.
constexpr int WEIGHT_ROWS = Output::WIDTH * (1 + Epilogue::GATED), N_BLOCKS = ceil_div(WEIGHT_ROWS, BLOCK);

// Hardware barriers; 0 is `__syncthreads`.
enum { MATH_BARRIER = 1, DEPARTURE_BARRIER = 2, FIRST_WARPGROUP_BARRIER = 3 };

// An operand that is cast in its stage lands there as floats, and is overwritten by its FP8.
template <class Operand> constexpr int STAGED_ROW_BYTES = BLOCK * (Operand::SOURCE == Source::IN_STAGE ? sizeof(typename Operand::Float) : 1);
constexpr int WEIGHT_STAGE_BYTES = Weights::TILE_ROWS * STAGED_ROW_BYTES<Weights>;
constexpr int TOKEN_TILE_BYTES = Tokens::TILE_ROWS * STAGED_ROW_BYTES<Tokens>;
constexpr int TOKEN_STAGE_BYTES = TOKEN_TILE_BYTES * (Tokens::SOURCE == Source::IN_STAGE && Tokens::Prologue::GATED ? 2 : 1);

// The weights' scales have a longer ring of their own, which the loader fills a run of blocks at a time.
// A weight gradient has one for each row, and those come by TMA with each stage.
constexpr int WEIGHT_SLOTS = Weights::TILE_ROWS / Weights::ROWS_PER_SLOT, SCALE_RUN = SCALE_RING - STAGES + 1;
constexpr int SLOT_ALIGNMENT = WEIGHT_GRADIENT ? 32 : WEIGHT_SLOTS > 2 ? 4 : 1;

// TMA reads from 16-byte boundaries and writes to 128-byte ones. An expert's rows start anywhere, so up to three
// earlier tokens' scales come along.
constexpr bool SCALES_START_EARLY = GROUPED && Tokens::SOURCE != Source::IN_STAGE;
constexpr int TOKEN_SLOTS = ceil_div(Tokens::TILE_ROWS + 4 * SCALES_START_EARLY, 32) * 32;

struct Shared {
    // The swizzle repeats every 1024 bytes, so tiles start on that boundary.
    u8 weights[STAGES][WEIGHT_STAGE_BYTES];
    u8 tokens[STAGES][TOKEN_STAGE_BYTES];
    u8 output[OUTPUT_BYTES];
    float token_scales[STAGES][TOKEN_SLOTS];
    float row_sums[SUMS_ROWS ? STAGES : 1][SUMS_ROWS ? TOKEN_SLOTS : WEIGHT_GRADIENT ? 32 : 4];
    float weight_scales[SCALE_RING][ceil_div(WEIGHT_SLOTS, SLOT_ALIGNMENT) * SLOT_ALIGNMENT];
    Magnitude board[MATH_WARPS];
    Barrier full[STAGES], empty[STAGES], floats_landed[STAGES], weights_cast[CASTS_WEIGHTS ? STAGES : 1];
    Barrier sums_written, sums_read;
    int tickets[3];  // the last that each warpgroup drew for weights, and that both did for tokens
    float discarded;  // the target of copies that are made only to fill L1

    // A warp sets barriers up one by one, however many of its lanes ask. So the warps share the work.
    DEVICE void init_barriers(int warp, int split) {
        if (!elect_one()) return;
        if (warp == 0) tickets[2] = 0;
        NO_UNROLL for (int stage = warp; stage < STAGES; stage += WARPS) {
            full[stage].init(1 + (Tokens::SOURCE == Source::IN_STAGE ? CAST_WARPS : 0));
            empty[stage].init(MATH_WARPS * (1 + PAIRED));
            if (Tokens::SOURCE == Source::IN_STAGE) floats_landed[stage].init(1);
            if (CASTS_WEIGHTS) weights_cast[stage].init(4);
        }
        if (SWAPPED && warp == WARPS - 1) sums_written.init(MATH_WARPS * split), sums_read.init(MATH_WARPS * split);
        fence_barrier_init();  // before another CTA of the cluster can signal them
        fence_async_shared();  // and before TMA can
    }
};
static_assert(sizeof(Shared) + GROUPED * sizeof(ExpertTable) <= SHARED_BYTES, "the host's count of shared memory is short");

// A position in the ring. Each role keeps its own, and all visit the stages in the same order.
struct Ring {
    u32 stage = 0, lap = 0, count = 0;

    DEVICE void advance() {
        ++count;
        if (++stage == STAGES) stage = 0, lap ^= 1;
    }

    DEVICE void advance_by(u32 stages) { count += stages, lap ^= (stage + stages) / STAGES % 2, stage = (stage + stages) % STAGES; }
    DEVICE bool is_full(Shared& shared) const { return shared.full[stage].test(lap); }
    DEVICE void wait_until_full(Shared& shared) const { shared.full[stage].wait(lap); }
    // A new barrier counts as having finished the phase before its first, so the first lap does not wait.
    DEVICE void wait_until_empty(Shared& shared) const {
        if constexpr (PAIRED) shared.empty[stage].acquire_from_cluster(lap ^ 1), fence_async_from_cluster();
        else shared.empty[stage].wait(lap ^ 1);
    }

    // Each CTA of a pair writes into both, so each hears from the math warps of both.
    DEVICE void release(Shared& shared) const {
        if (PAIRED && lane_index() < 2) shared.empty[stage].arrive_in_cta(lane_index());
        if (!PAIRED && lane_index() == 0) shared.empty[stage].arrive();
    }
};
