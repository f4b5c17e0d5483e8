// Which tiles a persistent CTA computes. Every role walks the same list by itself.
#pragma once
#include "pipeline.cuh"

struct Tile {
    int token, column;           // its corner in the output
    int first_block, end_block;  // this CTA's share of K
    int token_end, expert;       // where its expert's rows end
    int padded_token;            // its first row in the shared pass's numbering

    DEVICE int tokens() const { return min(Tokens::TILE_ROWS, token_end - token); }
    DEVICE int first_slot() const { return SCALES_START_EARLY ? token % 4 : 0; }  // of a stage's token scales
    // Ops are run on rows past the end too, with the last row's operands.
    DEVICE Row row(int index) const { return {min(index, token_end - 1), expert}; }

    // The weight row behind row `index` of the stage: within its expert, and within the stack.
    DEVICE int weight_row(int index) const { return column + index % TILE_COLUMNS + index / TILE_COLUMNS * Output::WIDTH; }
    DEVICE int stack_row(int index) const { return expert * WEIGHT_ROWS + weight_row(index); }
};

// A cluster takes one tile and splits its K, or, as a pair, takes two neighbours that share an operand.
// Clusters sweep a band of tokens across all columns before the next band. A wave of tiles then reads little
// memory, and needs the tokens in the order in which the shared pass casts them.
struct Schedule {
    const Arguments& args;
    const Bands& tiles = GROUPED ? expert_table().tiles : args.tiles;
    u32 index = cluster_index();

    DEVICE explicit Schedule(const Arguments& args) : args(args) {}

    DEVICE bool has_tile() const { return index < tiles.count; }
    DEVICE bool is_first() const { return index < cluster_count(); }
    DEVICE bool is_last() const { return index + cluster_count() >= tiles.count; }
    DEVICE void advance() { index += cluster_count(); }

    // The second tile of a pair may lie past an edge. It is loaded like any other, and never stored.
    DEVICE Tile tile() const {
        const Bands::Cell cell = tiles.locate(index, CLUSTERS_ACROSS);
        const int padded_token = cell.row * CLUSTER_TOKENS;
        const Rows rows = GROUPED ? expert_table().rows_from<CLUSTER_TOKENS>(args, padded_token) : Rows{padded_token, args.tokens.rows, 0};
        Tile tile = {rows.first, int(cell.column * CLUSTER_COLUMNS), 0, k_blocks(args), rows.end, rows.expert, padded_token};
        if (Weights::MULTICAST) tile.token += cluster_rank() * Tokens::TILE_ROWS;
        if (Tokens::MULTICAST) tile.column += cluster_rank() * TILE_COLUMNS;
        auto share = [&](u32 ranks) { return k_blocks(args) / SUM_BLOCKS * ranks / args.split * SUM_BLOCKS; };
        if (SWAPPED) tile.first_block = share(cluster_rank()), tile.end_block = share(cluster_rank() + 1);
        return tile;
    }
};

// By one warp, once the previous kernel has written the bounds.
DEVICE void schedule_experts(const Arguments& args) {
    ExpertTable& table = expert_table();
    table.count<CLUSTER_TOKENS>(args);
    __syncwarp();  // the last lane's totals, before the others read them
    const int down = table.total(table.tile_end), lane = lane_index();
    // Three lanes, so that their divisions run side by side.
    const Bands planned = lane == 0 ? args.tiles : lane == 1 ? args.token_pass.units : args.weight_pass.units;
    const int rows = lane == 0 ? down : lane == 1 ? down * (CLUSTER_TOKENS / UNIT_ROWS<Tokens>) : table.total(table.live_end) * (N_BLOCKS * BLOCK / UNIT_ROWS<Weights>);
    const Bands cut = planned.over(rows, lane == 0 ? CLUSTERS_ACROSS : scales_in(k_blocks(args)));
    if (lane < 3) (lane == 0 ? table.tiles : lane == 1 ? table.token_units : table.weight_units) = cut;
}
