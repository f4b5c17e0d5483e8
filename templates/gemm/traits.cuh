// All that a GEMM knows at compile time. The core is a template on this one type, which it calls G.
#pragma once
#include "cast/blocks.cuh"

// Which dimension is cut into groups whose sizes are known only at run time.
enum class Grouping {
    NONE,
    M,  // each expert has a run of rows
    K,  // a weight gradient sums over a run of tokens, or each expert's over its own
};

// Named barrier 0 is `__syncthreads`.
enum NamedBarrier { CONSUMER_BARRIER = 1, DEPARTURE_BARRIER = 2, FIRST_WARPGROUP_BARRIER = 3, FIRST_TURN_BARRIER = 5 };

// Math warps that work on one tile together. Each holds 16 rows of every wgmma.
template <int FIRST_WARP, int WARP_COUNT, int BARRIER> struct ConsumerGroup {
    static constexpr int WARPS = WARP_COUNT, THREADS = 32 * WARPS, MMA_M = 16 * WARPS;
    int warp;  // within the group

    DEVICE static u32 thread() { return threadIdx.x - 32 * FIRST_WARP; }
    DEVICE static void sync() { sync_warps(BARRIER, WARPS); }
    DEVICE int warpgroup() const { return warp / WARPGROUP_WARPS; }
};

// `description.j2` writes the description.
template <class Description> struct GemmTraits : Description {
    using D = Description;
    using Tokens = typename D::Tokens;
    using Weights = typename D::Weights;
    using Prologue = typename Tokens::Prologue;
    using Epilogue = typename D::Epilogue;
    static constexpr int PRODUCT_MAPS = D::PRODUCTS + (D::STAGES_OPERAND ? 1 : 0);
    using Arguments = GemmArguments<D::CASTER_MAPS, D::WEIGHTS, PRODUCT_MAPS, D::OPERANDS ? D::OPERANDS : 1>;

    // ---- Roles: the math warps, then the loader, then the cast warps, then any scale warps

    static constexpr bool DECODES_WEIGHTS = Weights::SOURCE == Source::FP4;
    static constexpr int MATH_WARPS = 8, LOADER_WARP = MATH_WARPS, FIRST_SCALE_WARP = MATH_WARPS + 1 + D::CAST_WARPS;
    static constexpr int SCALE_WARPS = DECODES_WEIGHTS ? WARPGROUP_WARPS : 0, WARPS = FIRST_SCALE_WARP + SCALE_WARPS;
    using Consumers = ConsumerGroup<0, MATH_WARPS, CONSUMER_BARRIER>;

    static constexpr bool HAS_EXPERTS = D::GROUPING == Grouping::M;
    static constexpr bool SUMS_BY_EXPERT = D::GROUPING == Grouping::K && D::EXPERTS > 0;
    static constexpr bool LISTS_EXPERTS = D::SHARES_TOKENS || D::COMBINES;  // see `experts/chosen.cuh`
    static constexpr bool HAS_EXPERT_TABLE = D::EXPERTS > 0 && !LISTS_EXPERTS;
    static constexpr bool GATHERS_TOKENS = Tokens::GATHERED;
    static constexpr bool HAS_SHARED_PASS =
        Tokens::SOURCE == Source::SHARED_PASS || Weights::SOURCE == Source::SHARED_PASS;
    // Any cluster can be a caster. With a split K there are too few tiles to share out, so all are.
    static constexpr bool HAS_CASTERS = Tokens::BOTH_WAYS, DRAWS_PLACES = HAS_CASTERS && !D::SPLIT_K;
    static constexpr bool CASTS_TOKENS_IN_STAGE = Tokens::SOURCE == Source::IN_STAGE;
    static constexpr bool CASTS_WEIGHTS_IN_STAGE = Weights::SOURCE == Source::IN_STAGE;

    static constexpr bool CHAINED = D::STEPS > 1;  // see `chain.cuh`

    // ---- Tiles

    static constexpr int TILE_M = Tokens::TILE_ROWS, TILE_N = Weights::TILE_ROWS;
    // A gated tile holds as many up rows as gate rows, and yields one column for each pair.
    static constexpr int TILE_COLUMNS = Epilogue::GATED ? TILE_N / 2 : TILE_N;
    // They alternate in runs, so that one thread has both halves of an output. Where the weights are wgmma's B, it has
    // them in one fragment.
    static constexpr int FRAGMENT_COLUMNS = Epilogue::GATED ? D::MMA_N / 2 : D::MMA_N;
    static constexpr int WEIGHT_RUN = Epilogue::GATED && !D::SWAP_AB ? FRAGMENT_COLUMNS : TILE_COLUMNS;
    // A pair's two tiles then make one block of an FP8 output.
    static constexpr bool SHARES_AMAX = SAME<typename D::Out, E4M3> && TILE_COLUMNS < BLOCK;

    // A pair of CTAs takes two neighbouring tiles, and each loads half of the operand that they share.
    static constexpr bool PAIRED = Tokens::MULTICAST || Weights::MULTICAST;
    static constexpr int CLUSTER_TOKENS = Weights::MULTICAST ? 2 * TILE_M : TILE_M;
    static constexpr int CLUSTER_COLUMNS = Tokens::MULTICAST ? 2 * TILE_COLUMNS : TILE_COLUMNS;

    // ---- Weights and products. Each weight has a product, unless a gate makes one of two halves or of two weights.

    static constexpr bool HALVES_IN_ONE_WEIGHT = Epilogue::GATED && D::WEIGHTS == 1;

    DEVICE static constexpr int width(int product) {
        return HALVES_IN_ONE_WEIGHT ? D::height(0) / 2 : D::height(product);
    }

    // The products' tiles lie side by side. This counts clusters' tiles, up to a product's first.
    DEVICE static constexpr int clusters_before(int product) {
        int clusters = 0;
        for (int i = 0; i < product; ++i) clusters += ceil_div(width(i), CLUSTER_COLUMNS);
        return clusters;
    }

    DEVICE static constexpr int rows_before(int weight) {
        int rows = 0;
        for (int i = 0; i < D::WEIGHTS; ++i)
            if (i < weight) rows += D::height(i);
        return rows;
    }

    // The shared pass numbers the weights' rows one after another, each padded to whole blocks.
    DEVICE static constexpr int padded_rows_before(int weight) {
        int rows = 0;
        for (int i = 0; i < D::WEIGHTS; ++i)
            if (i < weight) rows += ceil_div(D::height(i), BLOCK) * BLOCK;
        return rows;
    }

    // For casters it takes a gate's blocks and its up blocks by turns instead, as a tile needs them.
    static constexpr bool INTERLEAVES_HALVES = HAS_CASTERS && Epilogue::GATED && width(0) % BLOCK == 0;

    DEVICE static constexpr bool products_are_aligned() {
        bool aligned = true;
        for (int i = 0; i < D::PRODUCTS; ++i) aligned = aligned && is_aligned(width(i));
        return aligned;
    }

    // ---- K

    static constexpr bool WHOLE_ROWS = Tokens::WHOLE_ROWS;
    static constexpr int PROMOTION_BLOCKS = Tokens::PROMOTION_BLOCKS;

    // Sums along K travel through the stages, for a prologue or for a bias gradient.
    static constexpr bool HAS_ROW_FACTOR = Prologue::SUMS_ROWS;
    static constexpr bool MAKES_BIAS_GRADIENT = !SAME<typename D::BiasGradient, void>;
    static constexpr bool SUMS_ROWS = HAS_ROW_FACTOR || MAKES_BIAS_GRADIENT;

    // ---- Stages

    // All steps of a chain have the same stages. So there a gated tile passes along K twice, once for each half.
    static constexpr int PASSES = CHAINED && Epilogue::GATED ? 2 : 1, WEIGHT_STAGE_ROWS = TILE_N / PASSES;
    static constexpr int WEIGHT_STAGE_BYTES = Weights::TILE_BYTES / PASSES;
    static constexpr int TOKEN_INPUTS = CASTS_TOKENS_IN_STAGE && Prologue::GATED ? 2 : 1;
    static constexpr int TOKEN_STAGE_BYTES = TOKEN_INPUTS * Tokens::TILE_BYTES;
    static constexpr int WEIGHT_SCALES = WEIGHT_STAGE_ROWS / Weights::ROWS_PER_SCALE;  // of a stage

    // TMA reads from 16-byte boundaries. An expert's rows start anywhere, so up to three earlier scales come along.
    static constexpr bool SCALES_START_EARLY = HAS_EXPERTS && !CASTS_TOKENS_IN_STAGE;
};
