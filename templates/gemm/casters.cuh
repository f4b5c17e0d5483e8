// The shared pass of a training step. Its tokens are cast both ways and its weights are floats, which is too much for
// the cast warps. If every SM cast first, all would wait for memory, though fewer than half can keep it busy. So the
// first clusters to arrive become *casters*. Their math warps cast both operands, in the order in which tiles need
// them. The other clusters help for a few turns, and then multiply.
//
//   casters   | cast . . . . . . . . . . . . . | tile | tile |
//   others    | cast | tile | tile | tile | tile | tile | tile |
//
// In each *turn* a CTA casts one block of tokens, or two of weights. Its warps meet once in a turn:
//
//   loader        draws the tickets, two turns ahead, and asks TMA for their floats: `caster_inputs.cuh`
//   math warps    read the turn's floats, meet, and store its FP8
//   cast warps    one comes to each meeting, and publishes the turn before. They rotate, as a release takes long
//
// A caster waits for no other cluster until all tickets are drawn, and the others exist only once every caster runs.
// So the launch ends however few of its CTAs are resident.
#pragma once
#include "gemm/caster_inputs.cuh"

template <class G> struct Caster {
    using Inputs = CasterInputs<G>;
    using Cast = typename Inputs::Cast;
    using Weights = typename G::Weights;
    static constexpr bool CASTS_WEIGHTS = Weights::SOURCE == Source::SHARED_PASS;
    static constexpr u32 LEAD = Inputs::LEAD, PUBLISHERS = G::CAST_WARPS;
    static constexpr float NEVER = 1e30f;
    static_assert(G::MATH_WARPS == BOTH_WAYS_WARPS && !G::HAS_ROW_FACTOR);
    // A turn is written early, and may be read until the next turn's publisher comes to a meeting again.
    static_assert(LEAD + 1 + PUBLISHERS < REMEMBERED_TURNS);

    const Context<G> context;
    const CasterPlan& plan = context.args.plan.casters;
    const SharedPass<G, typename G::Tokens> tokens = {context};
    const SharedPass<G, Weights> weights = {context};
    Inputs inputs = {context};

    // The first LEAD meetings have no turn. After the last turn, there is one more for each publisher.
    DEVICE static void meet(u32 index) { sync_roles(FIRST_TURN_BARRIER + index % PUBLISHERS, G::MATH_WARPS + 2); }

    // ---- The loader

    // While the previous kernel ends. This CTA may draw other tickets, but some CTA will draw these.
    DEVICE void prefetch() const {
        if (!elect_one()) return;
        if constexpr (G::CASTER_MAPS > 0) {
            auto into_l2 = [](const TensorMap& map, int column, int row) { tma_prefetch(map, column, row); };
            if (cta_index() < tokens.units()) {
                const Turn turn = {Job::TOKENS, {tokens.locate(cta_index())}};
                UNROLL for (int i = 0; i < Inputs::TOKEN_SLOTS; ++i) inputs.with_box(turn, i, into_l2);
            }
            if (G::CASTERS_STAGE_WEIGHTS && cta_index() < weights.units())
                inputs.with_box({Job::WEIGHTS, {weights.locate(cta_index())}}, 0, into_l2);
        }
    }

    // When tiles will need each operand's last ticket, in waves. Half of the CTAs start with the weights.
    float tokens_due = -1, weights_due = CASTS_WEIGHTS ? -1.f - cta_index() % 2 : NEVER;

    // Only lane 0 has the ticket, and nothing waits for it until the next turn.
    struct Draw { Job job; int ticket; };

    // Every CTA draws for the operand that is due sooner, which keeps the two passes in step.
    DEVICE Draw draw() const {
        if (tokens_due == NEVER && weights_due == NEVER) return {Job::END};
        const bool of_tokens = !CASTS_WEIGHTS || tokens_due <= weights_due;
        int ticket = 0;
        if (lane_index() == 0) ticket = of_tokens ? tokens.draw(1) : weights.draw(2);
        return {of_tokens ? Job::TOKENS : Job::WEIGHTS, ticket};
    }

    // A raster group is needed along K, from the first wave that reaches it.
    template <class Pass> DEVICE static float due(const Pass& pass, Coord block, float waves_per_group) {
        return floorf(pass.group_of(block.row) * waves_per_group) + block.k_block * (1.f / G::Tokens::k_blocks());
    }

    DEVICE Turn turn_for(Draw drawn) {
        const int ticket = uniform(drawn.ticket);
        if (drawn.job == Job::TOKENS) {
            tokens_due = NEVER;
            if (ticket >= tokens.units()) return {Job::NONE};
            const Coord block = tokens.locate(ticket);
            tokens_due = due(tokens, block, plan.waves_per_token_group);
            return {Job::TOKENS, {block}};
        }
        if (CASTS_WEIGHTS && drawn.job == Job::WEIGHTS) {
            weights_due = NEVER;
            if (ticket >= weights.units()) return {Job::NONE};
            const Coord block = weights.locate(ticket);
            weights_due = due(weights, block, 1);
            return {Job::WEIGHTS, {block, ticket + 1 < weights.units() ? weights.locate(ticket + 1) : Coord{-1}}};
        }
        return {Job::END};
    }

    // The scheduler numbers clusters by their place, and casters have the last. Other warps learn it at a meeting.
    DEVICE void take_place() const {
        auto& shared = context.shared.casters;
        if (lane_index() == 0 && cluster_rank() == 0) {
            const u32 place = cluster_count() - 1 - atomicAdd(&context.args.counters->arrivals, 1);
            shared.place = place;
            if constexpr (G::PAIRED) store_in_cta(&shared.place, 1, place, shared.place_landed);
        }
        if (G::PAIRED && cluster_rank() == 1) {
            if (lane_index() == 0) shared.place_landed.arrive_and_expect(sizeof(shared.place));
            shared.place_landed.acquire_from_cluster(0);
        }
        __syncwarp();
    }

    DEVICE void draw_turns() {
        Draw drawn = draw();  // before the place is known, so that the two trips to L2 overlap
        if constexpr (G::DRAWS_PLACES) take_place();
        const u32 turns = context.place() >= plan.first ? ~0u : plan.turns_of_others;
        u32 slots = 0, first_held = 0;
        NO_UNROLL for (u32 index = 0, ends = 0; ends < LEAD + PUBLISHERS; ++index) {
            Turn turn = turn_for(drawn);
            drawn = index + 1 < turns ? draw() : Draw{Job::END};
            turn.first_slot = slots;
            slots += Inputs::slots_in(turn);
            if (turn.job == Job::END) ++ends;
            if (lane_index() == 0) inputs.turn_at(index + LEAD) = turn;
            __syncwarp();
            inputs.load(index + LEAD + 1, first_held);

            meet(index);
            if (index >= LEAD) first_held = inputs.turn_at(index + 1).first_slot;
            fence_async_shared();  // the math warps' reads of their slots, before TMA fills them again
            inputs.load(index + LEAD + 1, first_held);
        }
        if constexpr (G::PAIRED) {  // each fills the other's stages too
            context.shared.casters.stages_returned.release_to_cluster(2);
            context.shared.casters.stages_returned.acquire_from_cluster(0);
        }
    }

    // ---- The math warps

    template <class Consumers> DEVICE void cast_turns(Consumers consumers) const {
        u32 index = 0;
        for (; index < LEAD; ++index) meet(index);
        NO_UNROLL for (Turn turn = inputs.turn_at(index); turn.job != Job::END; ++index) {
            const Turn next = inputs.turn_at(index + 1);  // now, or it would queue behind this turn's stores
            inputs.wait_for(index);
            const Coord block = consumers.warpgroup() == 0 ? turn.blocks[0] : turn.blocks[1];
            if (turn.job == Job::TOKENS) cast_tokens(consumers, turn, index);
            else if (turn.job == Job::WEIGHTS && block.row >= 0) cast_weights(consumers, turn, block, index);
            else meet(index);
            turn = next;
        }
        Pipeline<G>::consumer_finish_loads();  // the accesses to the stages, before the GEMM's TMA
        for (u32 i = 0; i < PUBLISHERS; ++i) meet(index + i);
    }

    template <class Consumers> DEVICE void cast_tokens(Consumers consumers, const Turn& turn, u32 index) const {
        const auto& args = context.args;
        const bool sums_columns = args.training.sums_columns;
        Cast cast = {args.tokens.matrix, args.training.transposed_copy, args.operands, sums_columns,
                     inputs.borrowed.exchange, consumers.warp};
        const Coord block = turn.blocks[0];
        if constexpr (G::CASTERS_STAGE_TOKENS) cast.load_staged(block, [&](int i) { return &inputs.slot_of(turn, i); });
        else cast.load(block);
        cast.share(block);
        meet(index);
        cast.scale(block);
        consumers.sync();
        cast.store(block);
    }

    template <class Consumers>
    DEVICE void cast_weights(Consumers consumers, const Turn& turn, Coord block, u32 index) const {
        const WeightUnit unit = weight_unit(context, block);
        const Warpgroup warpgroup = context.warpgroup_of(consumers.warp);
        if constexpr (G::CASTERS_STAGE_WEIGHTS) {
            BlockQuarter<Weights> quarter;
            quarter.load_staged(inputs.slot_of(turn, consumers.warpgroup()), warpgroup.warp);
            meet(index);
            const Scale scale = Scale::of<Weights>(warpgroup.largest(quarter.amax()));
            quarter.store(unit.weight, unit.coord, warpgroup.warp, scale);
            store_block_scale<Weights>(unit.weight, unit.coord, warpgroup.warp, scale);
        } else if constexpr (CASTS_WEIGHTS) {
            cast_block<Weights>(unit.weight, unit.coord, warpgroup, [&] { meet(index); });
        }
    }

    // ---- The cast warps

    DEVICE void publish_turns(int cast_warp) const {
        NO_UNROLL for (u32 index = cast_warp;; index += PUBLISHERS) {
            meet(index);
            if (index > LEAD) {
                const Turn& stored = inputs.turn_at(index - 1);
                const Coord block = stored.blocks[lane_index() % 2];
                if (stored.job == Job::TOKENS && lane_index() == 0) tokens.publish(block);
                if (stored.job == Job::WEIGHTS && lane_index() < 2 && block.row >= 0) weights.publish(block);
            }
            if (index >= LEAD && inputs.turn_at(index).job == Job::END) return;
        }
    }
};
