// Which tiles a persistent CTA computes. Every role walks the same list by itself.
#pragma once
#include "gemm/pipeline.cuh"
#include "ops/operands.cuh"

// A row of one of a launch's weights; in a stack, it counts from its expert's first.
struct WeightRow { int weight, row; };

template <class G> struct Tile {
    int token, column;               // its corner in its product
    int first_k_block, end_k_block;  // this CTA's share of K
    int token_end, expert;           // where its expert's rows end
    int padded_token;                // its first row in the shared pass's numbering
    int product;
    int pass = 0;                    // see `PASSES`

    DEVICE int tokens() const { return min(G::TILE_M, token_end - token); }
    DEVICE int product_width() const { return G::width(product); }
    // Where its first token's scale lies among a stage's.
    DEVICE int first_scale() const { return G::SCALES_START_EARLY ? token % 4 : 0; }
    // Ops are run on rows past the end too, with the last row's operands.
    DEVICE Row row(int index) const { return {min(index, token_end - 1), expert}; }

    // The experts' weight gradients lie one below another.
    DEVICE Tile in_product() const {
        Tile moved = *this;
        if constexpr (G::SUMS_BY_EXPERT) {
            moved.token += expert * G::Tokens::ROWS;
            moved.token_end += expert * G::Tokens::ROWS;
        }
        return moved;
    }

    // What row `index` of a stage's weights holds. See `WEIGHT_RUN`.
    DEVICE WeightRow weight_row(int index) const {
        const u32 run = (u32)index / G::WEIGHT_RUN;
        const int half = pass + run % 2;
        const int row = column + run / 2 * G::WEIGHT_RUN + (u32)index % G::WEIGHT_RUN;
        if (G::Epilogue::INTERLEAVED) return {0, 2 * row + half};
        if (G::HALVES_IN_ONE_WEIGHT) return {0, row + half * G::width(0)};
        return {G::Epilogue::GATED ? half : product, row};
    }
};

// The first parts are one longer than the rest.
DEVICE u32 start_of_part(u32 length, u32 part, const Divisor& parts) {
    return length / parts * part + min(part, length % parts);
}

// A cluster takes one tile and splits its K, or, as a pair, takes two neighbours that share an operand.
// Clusters sweep a raster group of tokens across all columns before the next. A wave of tiles then reads little
// memory, and needs the tokens in the order in which the shared pass casts them.
template <class G> struct Scheduler {
    static constexpr int CLUSTERS_ACROSS = G::clusters_before(G::PRODUCTS);
    // The experts' weight gradients follow each other, each with the whole raster.
    static constexpr u32 CLUSTERS_PER_EXPERT = ceil_div(G::Tokens::ROWS, G::CLUSTER_TOKENS) * CLUSTERS_ACROSS;
    const Context<G> context;
    u32 index = first_index();

    // Casters sit the first waves out.
    DEVICE u32 first_index() const {
        const Plan& plan = context.args.plan;
        const u32 place = context.place();
        if (G::DRAWS_PLACES && place >= plan.casters.first) return plan.casters.tiles_before + place;
        if (G::CHAINED && place >= context.teams()) return tiles().count;
        return G::MAY_SLICE_K ? place / plan.slices : place;
    }

    DEVICE u32 next_index() const {
        const CasterPlan& casters = context.args.plan.casters;
        return index + (G::DRAWS_PLACES && index < casters.tiles_before ? casters.first : context.teams());
    }

    DEVICE const Raster& tiles() const {
        if constexpr (G::HAS_EXPERTS) return context.shared.experts.tiles;
        else return context.args.plan.tiles;
    }

    DEVICE bool has_tile() const { return index < tiles().count; }
    DEVICE bool is_first() const { return index < context.teams(); }
    DEVICE bool is_last() const { return next_index() >= tiles().count; }
    DEVICE void advance() { index = next_index(); }

    DEVICE Raster::Position locate(u32 in_raster) const {
        if constexpr (G::LISTS_EXPERTS) return {in_raster / CLUSTERS_ACROSS, in_raster % CLUSTERS_ACROSS};
        else return tiles().locate(in_raster, CLUSTERS_ACROSS);
    }

    // The second tile of a pair may lie past an edge. It is loaded like any other, and never stored.
    DEVICE Tile<G> tile() const {
        u32 in_raster = index;
        if constexpr (G::SUMS_BY_EXPERT) in_raster %= CLUSTERS_PER_EXPERT;
        const Raster::Position position = locate(in_raster);
        Tile<G> tile;
        tile.padded_token = position.row * G::CLUSTER_TOKENS;
        const Rows rows = rows_from(context, tile.padded_token);
        tile.token = rows.first;
        tile.token_end = rows.end;
        tile.expert = rows.expert;

        tile.product = 0;
        tile.column = position.column * G::CLUSTER_COLUMNS;
        UNROLL for (int product = 1; product < G::PRODUCTS; ++product) {
            if (position.column >= G::clusters_before(product)) {
                tile.product = product;
                tile.column = (position.column - G::clusters_before(product)) * G::CLUSTER_COLUMNS;
            }
        }

        if (G::Weights::MULTICAST) tile.token += cluster_rank() * G::TILE_M;
        if (G::Tokens::MULTICAST) tile.column += cluster_rank() * G::TILE_COLUMNS;
        tile.first_k_block = G::SPLIT_K ? k_blocks_before(k_part()) : 0;
        tile.end_k_block = G::SPLIT_K ? k_blocks_before(k_part() + 1) : context.k_blocks();
        if constexpr (G::SUMS_BY_EXPERT) {
            const auto& k_blocks = context.shared.experts.tile_rows;
            tile.expert = index / CLUSTERS_PER_EXPERT;
            tile.first_k_block = uniform(k_blocks.before(tile.expert));
            tile.end_k_block = uniform(k_blocks.ends[tile.expert]);
        }
        return tile;
    }

    DEVICE u32 k_part() const {
        const Plan& plan = context.args.plan;
        const u32 slice = G::MAY_SLICE_K ? cluster_index() % plan.slices : 0;
        return slice * plan.split.value + context.rank();
    }

    DEVICE int k_blocks_before(u32 part) const {
        const u32 promotions = context.k_blocks() / G::PROMOTION_BLOCKS;
        return start_of_part(promotions, part, context.args.plan.k_parts) * G::PROMOTION_BLOCKS;
    }

    // The real rows from a padded row on.
    DEVICE static Rows rows_from(Context<G> context, int padded_row) {
        if constexpr (G::LISTS_EXPERTS) {
            return context.shared.experts.rows_of((u32)padded_row / G::TILE_M, context.args.expert_rows.choices.tokens);
        } else if constexpr (G::HAS_EXPERTS) {
            const int rows_per_expert = context.args.plan.rows_per_expert;
            return context.shared.experts.template rows_from<G::CLUSTER_TOKENS>(padded_row, rows_per_expert);
        } else {
            return {padded_row, context.args.tokens.matrix.rows, 0};
        }
    }
};

// By one warp, once the previous kernel has written the bounds.
template <class G> DEVICE void schedule_experts(Context<G> context) {
    const Plan& plan = context.args.plan;
    auto& table = context.shared.experts;
    const int limit = G::MASKED ? plan.rows_per_expert : context.args.products[0].matrix.rows;
    table.template count<G::CLUSTER_TOKENS>(context.args.expert_rows.bounds, limit);
    __syncwarp();  // the last lane's totals, before the others read them

    // Three lanes cut a raster each, so that their divisions run side by side.
    Raster planned = plan.tiles;
    Raster* cut = &table.tiles;
    int rows = table.tile_rows.total();
    int columns = Scheduler<G>::CLUSTERS_ACROSS;
    if (lane_index() == 1) {
        planned = plan.token_pass.units;
        cut = &table.token_units;
        rows *= G::CLUSTER_TOKENS / G::Tokens::UNIT_ROWS;
    }
    if (lane_index() == 2) {
        planned = plan.weight_pass.units;
        cut = &table.weight_units;
        rows = table.live_experts.total() * (G::padded_rows_before(1) / G::Weights::UNIT_ROWS);
    }
    if (lane_index() > 0) columns = G::Tokens::scales_in(context.k_blocks());
    if (lane_index() < 3) *cut = planned.over(rows, columns);
}
