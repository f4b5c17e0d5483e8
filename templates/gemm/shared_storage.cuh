// A CTA's shared memory. `layout_of` in `_planning/config.py` sizes it.
#pragma once
#include "experts/chosen.cuh"
#include "fp4/decode.cuh"
#include "gemm/traits.cuh"

// What a CTA is to cast in one turn: see `casters.cuh`.
enum class Job { NONE, TOKENS, WEIGHTS, END };

struct Turn {
    Job job;
    Coord blocks[2];  // of weights, one for each math warpgroup. The second may be missing: its row is then negative
    u32 first_slot;   // it counts on past the ring's end
};

constexpr int CASTER_TURNS_IN_FLIGHT = 3, REMEMBERED_TURNS = 8;

template <class G> struct Storage {
    // TMA writes to 128-byte boundaries.
    static constexpr int TOKEN_SCALES = ceil_div(G::TILE_M + (G::SCALES_START_EARLY ? 4 : 0), 32) * 32;
    static constexpr int WEIGHT_SCALE_ALIGNMENT = G::Weights::SCALES_BY_TMA ? 32 : G::WEIGHT_SCALES > 2 ? 4 : 1;
    static constexpr int WEIGHT_SCALES = ceil_div(G::WEIGHT_SCALES, WEIGHT_SCALE_ALIGNMENT) * WEIGHT_SCALE_ALIGNMENT;
    static constexpr int UNUSED_ROW_SUMS = G::Weights::SCALES_BY_TMA ? 32 : 4;  // only keeps what follows aligned
    static constexpr int WARPGROUPS = G::MATH_WARPS / WARPGROUP_WARPS;
    struct Nothing {};

    // The swizzle repeats every 1024 bytes, so tiles start on that boundary.
    u8 weights[G::STAGES][G::WEIGHT_STAGE_BYTES];
    u8 tokens[G::STAGES][G::TOKEN_STAGE_BYTES];
    u8 output[G::OUTPUT_BYTES];
    float token_scales[G::STAGES][TOKEN_SCALES];
    float row_sums[G::SUMS_ROWS ? G::STAGES : 1][G::SUMS_ROWS ? TOKEN_SCALES : UNUSED_ROW_SUMS];
    // These have more stages of their own, so that the loader can fetch them for many k-blocks at once.
    float weight_scales[G::WEIGHT_SCALE_STAGES][WEIGHT_SCALES];
    Magnitude warp_amax[G::MATH_WARPS];

    // `gemm/kernel.cuh` says who signals and who awaits each.
    Barrier full[G::STAGES], empty[G::STAGES];
    Barrier tokens_landed[G::HAS_CASTERS ? CASTER_TURNS_IN_FLIGHT : G::STAGES];
    Barrier weights_cast[G::CASTS_WEIGHTS_IN_STAGE ? G::STAGES : 1];
    Barrier partials_sent[G::STEPS], partials_read[G::STEPS];
    Barrier for_racecheck[WARPGROUPS];

    struct AmaxMailbox {  // see `register_epilogue.cuh`
        Barrier landed;
        u32 rows[8];
    };
    Conditional<G::SHARES_AMAX, AmaxMailbox[G::MATH_WARPS][2], Nothing> amax_mailboxes;

    int weight_ticket[WARPGROUPS], token_ticket;  // the last that the math warps drew
    float discarded;                              // the target of copies that are made only to fill L1
    struct ForCasters {
        Barrier place_landed, stages_returned;
        Turn turns[REMEMBERED_TURNS];
        u32 place;  // of this cluster
    };
    Conditional<G::HAS_CASTERS, ForCasters, Nothing> casters;
    using WithoutTable = Conditional<G::LISTS_EXPERTS, ChosenExperts<G::EXPERTS>, Nothing>;
    Conditional<G::HAS_EXPERT_TABLE, ExpertTable<G::EXPERTS, G::MASKED>, WithoutTable> experts;
    Conditional<G::DECODES_WEIGHTS, DecodeStorage<G::STAGES, G::WEIGHT_STAGE_ROWS, G::TILE_M>, Nothing> decode;

    // A warp sets barriers up one by one, however many of its lanes ask. So the warps share the work.
    DEVICE void init_barriers(int warp) {
        if (!elect_one()) return;
        constexpr int MATH_ARRIVALS = G::MATH_WARPS * ARRIVALS_PER_WARP;
        constexpr int CAST_ARRIVALS = G::CASTS_TOKENS_IN_STAGE ? G::CAST_WARPS * ARRIVALS_PER_WARP : 0;
        constexpr int GATHER_ARRIVALS = G::GATHERS_TOKENS ? G::CAST_WARPS * 32 : 0;
        if (warp == 0) token_ticket = 0;
        NO_UNROLL for (int stage = warp; stage < G::STAGES; stage += G::WARPS) {
            full[stage].init(1 + CAST_ARRIVALS + GATHER_ARRIVALS);
            empty[stage].init(G::PAIRED ? 2 * MATH_ARRIVALS : MATH_ARRIVALS);
            if (G::CASTS_TOKENS_IN_STAGE || G::CHAINED) tokens_landed[stage].init(1);
            if (G::CASTS_WEIGHTS_IN_STAGE) weights_cast[stage].init(WARPGROUP_WARPS * ARRIVALS_PER_WARP);
        }
        if constexpr (G::HAS_CASTERS) {
            if (warp >= G::WARPS - CASTER_TURNS_IN_FLIGHT) tokens_landed[G::WARPS - 1 - warp].init(1);
            if (G::PAIRED && warp == G::LOADER_WARP) casters.place_landed.init(1);
            if (G::PAIRED && warp == G::LOADER_WARP - 1) casters.stages_returned.init(2 * ARRIVALS_PER_WARP);
        }
        if constexpr (G::SHARES_AMAX) {
            UNROLL for (int i = 0; i < 2; ++i)
                if (warp < G::MATH_WARPS) amax_mailboxes[warp][i].landed.init(1);
        }
        if (FOR_RACECHECK && warp < WARPGROUPS) for_racecheck[warp].init(32 * WARPGROUP_WARPS);
        fence_barrier_init();  // before another CTA of the cluster can signal them
        fence_async_shared();  // and before TMA can
    }
};

// The steps of a chain share theirs. `chain.cu.j2` writes its sizes.
struct ChainSizes;
template <class G> using SharedStorage = Storage<Conditional<G::CHAINED, ChainSizes, G>>;

// What every role of one GEMM works from.
template <class G> struct Context {
    const typename G::Arguments& args;
    SharedStorage<G>& shared;

    DEVICE int k_blocks() const {
        if constexpr (G::SUMS_BY_EXPERT) return shared.experts.tile_rows.total();
        else return G::Tokens::k_blocks(G::GROUPING == Grouping::K ? args.plan.k : G::Tokens::K);
    }

    // By one warp, and then `fence_barrier_init`.
    DEVICE void init_split_barriers() const {
        if (!elect_one()) return;
        shared.partials_sent[G::STEP].init(1);
        shared.partials_read[G::STEP].init(G::MATH_WARPS * ARRIVALS_PER_WARP * args.plan.split.value);
    }

    DEVICE bool is_clustered() const { return G::PAIRED || (G::SPLIT_K && args.plan.split.value > 1); }

    // For the other CTAs' mbarriers to be set up. Every warp calls it once, as late as it can. A kernel with casters
    // signals them almost at once, so it has waited at its start.
    DEVICE void wait_for_cluster() const {
        if (!G::HAS_CASTERS && is_clustered()) cluster_wait();
    }

    // The CTAs that work on a tile together are a *team*. That is the whole cluster, except in a chain, whose steps
    // cut K in different ways.
    DEVICE u32 rank() const { return G::CHAINED ? cluster_rank() % args.plan.split : cluster_rank(); }
    DEVICE u32 first_in_team() const { return cluster_rank() - rank(); }
    DEVICE u32 teams() const { return G::CHAINED ? args.plan.step.teams : cluster_count(); }

    // This team's number, by which it gets its tiles.
    DEVICE u32 place() const {
        if constexpr (G::DRAWS_PLACES) return uniform(shared.casters.place);
        else if constexpr (G::CHAINED) return cta_index() / args.plan.split;
        else return cluster_index();
    }

    DEVICE bool copies_transposed() const { return G::MAY_COPY_TRANSPOSED && args.training.transposed_copy.values; }

    // The warpgroup of a math warp.
    DEVICE Warpgroup warpgroup_of(int warp) const {
        const int index = warp / WARPGROUP_WARPS;
        Magnitude* warp_amax = shared.warp_amax + index * WARPGROUP_WARPS;
        return {FIRST_WARPGROUP_BARRIER + index, warp % WARPGROUP_WARPS, warp_amax, shared.for_racecheck + index};
    }
};
