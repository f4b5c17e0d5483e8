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

    DEVICE explicit Schedule(const Arguments& args) : args(args), index(blockIdx.x / cluster_size()) {}

    DEVICE u32 cluster_size() const { return SWAPPED ? args.split : 1 + PAIRED; }
    DEVICE int rank() const { return blockIdx.x % cluster_size(); }
    DEVICE u32 down() const { return ceil_div(args.tokens.rows, CLUSTER_TOKENS); }
    DEVICE bool has_tile() const { return index < down() * ACROSS; }
    DEVICE bool is_first() const { return index < gridDim.x / cluster_size(); }
    DEVICE bool is_last() const { return index + gridDim.x / cluster_size() >= down() * ACROSS; }
    DEVICE void advance() { index += gridDim.x / cluster_size(); }

    // The second tile of a pair may lie past the edge. It is computed from zeros and never stored.
    DEVICE Tile tile() const {
        const u32 band_height = args.token_pass.band_rows / CLUSTER_TOKENS, band = index / ACROSS / band_height;
        const u32 rest = index - band * band_height * ACROSS, height = min(band_height, down() - band * band_height);
        Tile tile = {int((band * band_height + rest % height) * CLUSTER_TOKENS), int(rest / height * CLUSTER_COLUMNS), 0, K_BLOCKS};
        if (Weights::MULTICAST) tile.token += rank() * Tokens::TILE_ROWS;
        if (Tokens::MULTICAST) tile.column += rank() * TILE_COLUMNS;
        if (SWAPPED) tile.first_block = K_BLOCKS * rank() / cluster_size(), tile.end_block = K_BLOCKS * (rank() + 1) / cluster_size();
        return tile;
    }
};
