// How floats reach a caster's math warps. TMA brings each block into a ring of *slots* in the idle stages, up to two
// turns ahead, so those warps neither wait for memory nor work out addresses.
#pragma once
#include "cast/both_ways.cuh"
#include "gemm/shared_pass.cuh"

template <class G> struct CasterInputs {
    using Cast = BothWays<typename G::Tokens, true>;
    using Weights = typename G::Weights;
    static constexpr u32 LEAD = CASTER_TURNS_IN_FLIGHT - 1;  // a turn is known this many turns early

    // Floats that TMA cannot bring, or that are wider than a slot, are loaded in the ordinary way.
    static constexpr int TOKEN_SLOTS = G::CASTERS_STAGE_TOKENS ? Cast::INPUTS + G::Prologue::HELD : 0;
    static constexpr int FIRST_WEIGHT_MAP = G::CASTERS_STAGE_TOKENS ? 1 + G::Prologue::HELD : 0;

    static constexpr int STAGE_BYTES = G::STAGES * (G::WEIGHT_STAGE_BYTES + G::TOKEN_STAGE_BYTES);
    // Other CTAs may send the sums of a split K at any time.
    static constexpr int FREE_BYTES = STAGE_BYTES + (G::SPLIT_K ? 0 : G::OUTPUT_BYTES);
    static constexpr u32 SLOTS = (FREE_BYTES - Cast::RESULTS * sizeof(BlockExchange)) / sizeof(StagedBlock);
    static_assert(SLOTS >= TOKEN_SLOTS && SLOTS >= 2);

    struct Borrowed {
        StagedBlock slots[SLOTS];
        BlockExchange exchange[Cast::RESULTS];
    };

    const Context<G> context;
    Borrowed& borrowed = *(Borrowed*)&context.shared;

    DEVICE Turn& turn_at(u32 index) const { return context.shared.casters.turns[index % REMEMBERED_TURNS]; }
    DEVICE StagedBlock& slot_of(const Turn& turn, u32 i) const { return borrowed.slots[(turn.first_slot + i) % SLOTS]; }
    DEVICE Barrier& landed(u32 index) const { return context.shared.tokens_landed[index % (LEAD + 1)]; }
    DEVICE void wait_for(u32 index) const { landed(index).wait((index - LEAD) / (LEAD + 1) % 2); }

    DEVICE static u32 slots_in(const Turn& turn) {
        if (turn.job == Job::WEIGHTS && G::CASTERS_STAGE_WEIGHTS) return turn.blocks[1].row < 0 ? 1 : 2;
        return turn.job == Job::TOKENS ? TOKEN_SLOTS : 0;
    }

    // ---- The loader's side

    u32 loading = LEAD;  // the first turn that has not asked for all its floats
    u32 filled = 0;      // slots, so far

    // For the turns before `end`, as far as there are slots. Those before `first_held` have been read.
    DEVICE void load(u32 end, u32 first_held) {
        NO_UNROLL for (; loading < end; ++loading) {
            const Turn turn = turn_at(loading);
            if (turn.job == Job::END) return;
            const u32 count = slots_in(turn);
            NO_UNROLL for (; filled != turn.first_slot + count; ++filled) {
                if (filled - first_held == SLOTS) return;
                if constexpr (G::CASTER_MAPS > 0) load_slot(turn, filled - turn.first_slot);
            }
            // Bytes may land before they are announced.
            if (elect_one()) landed(loading).arrive_and_expect(count * sizeof(StagedBlock));
        }
    }

    DEVICE void load_slot(const Turn& turn, u32 i) const {
        with_box(turn, i, [&](const TensorMap& map, int column, int row) {
            if (elect_one()) tma_load_once(&slot_of(turn, i), map, column, row, landed(loading));
        });
    }

    // Calls `use` with the map and the corner of what a turn's slot is to hold.
    template <class Use> DEVICE void with_box(const Turn& turn, u32 i, Use use) const {
        const TensorMap* maps = context.args.caster_maps;
        if (turn.job == Job::TOKENS) {
            // A gated input's halves share a map.
            const bool is_input = i < Cast::INPUTS;
            const int column = turn.blocks[0].k_block * BLOCK + (is_input ? i * Cast::WIDTH : 0);
            use(maps[is_input ? 0 : i + 1 - Cast::INPUTS], column, turn.blocks[0].row);
        } else if constexpr (G::CASTERS_STAGE_WEIGHTS) {
            const WeightUnit unit = weight_unit(context, i == 0 ? turn.blocks[0] : turn.blocks[1]);
            const int along_k = (unit.coord.k_block - unit.first_k_block) * BLOCK;
            const int column = Weights::TRANSPOSED ? unit.coord.row : along_k;
            const int row = Weights::TRANSPOSED ? along_k : unit.coord.row;
            use(maps[FIRST_WEIGHT_MAP + unit.index], column, row);
        }
    }
};
