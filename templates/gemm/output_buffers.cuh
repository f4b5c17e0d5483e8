// The shared memory through which a tile's output leaves by TMA.
//
// A *chunk* is one TMA store: a warp's 16 rows of CHUNK_BYTES. A *buffer* holds a chunk of every math warp.
// The buffers are normally a short ring.
//
// A residual, or another operand of the output's shape, is slow to load in the accumulator's layout. So an *operand
// stage* follows the tile in the pipeline, and TMA brings the operand's whole tile into that stage and the ring. The
// output then takes its place, and the math warps keep the stage into the next tile, whose products hide the stores.
#pragma once
#include "gemm/scheduler.cuh"

template <class G> struct OutputBuffers {
    static constexpr int CHUNK_BYTES = G::CHUNK_BYTES > 0 ? G::CHUNK_BYTES : 16;
    static constexpr int CHUNK_COLUMNS = CHUNK_BYTES / sizeof(typename G::Out);
    static constexpr int ROWS = G::Consumers::MMA_M, BYTES = ROWS * CHUNK_BYTES;
    // A tile fills them row by row.
    static constexpr int ACROSS = G::TILE_COLUMNS / CHUNK_COLUMNS, PER_TILE = G::TILE_M / ROWS * ACROSS;

    static constexpr int OWN = G::CHUNK_BYTES > 0 ? G::OUTPUT_BYTES / BYTES : 1;  // without chunks, none is used
    static constexpr int IN_WEIGHTS = G::WEIGHT_STAGE_BYTES / BYTES, IN_TOKENS = G::TOKEN_STAGE_BYTES / BYTES;
    static_assert(!G::STAGES_OPERAND || PER_TILE <= IN_WEIGHTS + IN_TOKENS + OWN);

    DEVICE static u8* of_tile(SharedStorage<G>& shared, int stage, int index) {
        if (index < IN_WEIGHTS) return shared.weights[stage] + index * BYTES;
        if (index < IN_WEIGHTS + IN_TOKENS) return shared.tokens[stage] + (index - IN_WEIGHTS) * BYTES;
        return shared.output + (index - IN_WEIGHTS - IN_TOKENS) * BYTES;
    }
};
