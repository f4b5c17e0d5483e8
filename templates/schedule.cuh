// Which tiles a persistent CTA computes. Every role walks the same list by itself.
#pragma once
#include "pipeline.cuh"

struct Tile {
    int token, column;  // its corner in the output
    int first_block, end_block;  // this CTA's share of K

    // The weight row behind row `index` of the stage.
    DEVICE int weight_row(int index) const { return column + index % TILE_COLUMNS + index / TILE_COLUMNS * Output::WIDTH; }
};

// A cluster takes one tile and splits its K, or, as a pair, takes two neighbours that share an operand.
// Clusters sweep a band of tokens across all columns before the next band. A wave of tiles then reads little
// memory, and needs the tokens in the order in which the shared pass casts them.
struct Schedule {
    static constexpr int CLUSTER_TOKENS = Tokens::TILE_ROWS * (1 + Weights::MULTICAST);
    static constexpr int CLUSTER_COLUMNS = TILE_COLUMNS * (1 + Tokens::MULTICAST);
    static constexpr u32 ACROSS = ceil_div(Output::WIDTH, CLUSTER_COLUMNS);

    const Arguments& args;
    u32 index;

    DEVICE explicit Schedule(const Arguments& args) : args(args), index(cluster_index()) {}

    DEVICE bool has_tile() const { return index < args.tiles.count; }
    DEVICE bool is_first() const { return index < cluster_count(); }
    DEVICE bool is_last() const { return index + cluster_count() >= args.tiles.count; }
    DEVICE void advance() { index += cluster_count(); }

    // The second tile of a pair may lie past the edge. It is computed from zeros and never stored.
    DEVICE Tile tile() const {
        const Bands::Cell cell = args.tiles.locate<ACROSS>(index);
        Tile tile = {int(cell.row * CLUSTER_TOKENS), int(cell.column * CLUSTER_COLUMNS), 0, K_BLOCKS};
        if (Weights::MULTICAST) tile.token += cluster_rank() * Tokens::TILE_ROWS;
        if (Tokens::MULTICAST) tile.column += cluster_rank() * TILE_COLUMNS;
        if (SWAPPED) tile.first_block = K_BLOCKS * cluster_rank() / args.split, tile.end_block = K_BLOCKS * (cluster_rank() + 1) / args.split;
        return tile;
    }
};
