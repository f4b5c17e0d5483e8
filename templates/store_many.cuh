// The end of an unswapped tile. Each warp finishes its own 16 rows in registers and sends them out through its own
// buffers, so no warp waits for another.
#pragma once
#include "output.cuh"

struct TileStore {
    // A chunk is one TMA store: 16 rows of CHUNK_BYTES.
    static constexpr int CHUNK_BYTES = Output::CHUNK_BYTES ? Output::CHUNK_BYTES : 16;
    static constexpr int CHUNK_COLUMNS = CHUNK_BYTES / sizeof(Output::Type), BUFFERS = OUTPUT_BYTES / MATH_WARPS / (16 * CHUNK_BYTES);
    static constexpr int OUTPUT_PARTS = Epilogue::GATED ? 1 : PARTS_B;

    const Arguments& args;
    Shared& shared;
    const int warp;
    u32 chunks = 0, lane = 0;

    DEVICE int row_in_warp(int h) const { return lane / 4 + 8 * h; }
    DEVICE int first_column() const { return lane % 4 * 2; }

    DEVICE void finish_part(const Tile& tile, Fragment& part, const Fragment& up, int token, int column, const float (&factor)[2]) const {
        UNROLL for (int i = 0; i < 4 * GROUPS; i += 2)
            finish_run<2>(args, tile.row(token + row_in_warp(i / 2 % 2)), {column + first_column(), i / 4 * 8}, factor[i / 2 % 2], part + i, up + i);
    }

    // TMA stops at the matrix's edge but not at an expert's, so the lanes copy a chunk that crosses one.
    DEVICE void copy_rows(const u8* buffer, int token, int rows, int column) const {
        constexpr int PIECES = CHUNK_BYTES / 16;
        NO_UNROLL for (int i = lane; i < rows * PIECES; i += 32) {
            const int at = column + i % PIECES * (CHUNK_COLUMNS / PIECES);
            Output::Type* row = step_by((Output::Type*)args.output.floats, token + i / PIECES, args.output.float_stride);
            if (at < Output::WIDTH) *(uint4*)(row + at) = *(const uint4*)(buffer + swizzled<CHUNK_BYTES>(i * 16));
        }
    }

    template <class Fill> DEVICE void store_chunk(const Tile& tile, int token, int column, Fill fill) {
        u8* buffer = shared.output + (warp * BUFFERS + chunks++ % BUFFERS) * 16 * CHUNK_BYTES;
        if (lane_index() == 0) wait_for_store_reads<BUFFERS - 1>();
        __syncwarp();
        fill(buffer);
        fence_async_shared();  // the fill, before TMA reads it
        __syncwarp();
        const bool whole = !GROUPED || token + 16 <= tile.token_end;
        if (!whole) copy_rows(buffer, token, tile.token_end - token, column);
        if (lane_index() == 0) {
            if (whole) tma_store(args.output_map, column, token, buffer);
            commit_stores();  // even if empty, since the wait above counts buffers by commits
        }
    }

    template <class T> DEVICE void store_part(const Tile& tile, const Fragment& part, int token, int column) {
        if constexpr (!Output::CHUNK_BYTES) {
            UNROLL for (int i = 0; i < 4 * GROUPS; i += 2)
                store_output<T, 2>(args, tile, token + row_in_warp(i / 2 % 2), {column + first_column(), i / 4 * 8}, part + i);
        } else if constexpr (SAME<T, E4M3>) {
            // Four lanes hold a whole 1x128 block of each of their two rows.
            float top[2] = {};
            UNROLL for (int i = 0; i < 4 * GROUPS; ++i) top[i / 2 % 2] = larger_magnitude(top[i / 2 % 2], part[i]);
            const Scale scale[2] = {Scale(largest_among<4>(magnitude(top[0]))), Scale(largest_among<4>(magnitude(top[1])))};
            UNROLL for (int h = 0; h < 2; ++h)
                if (lane_index() % 4 == 0) store_output_scale(args, tile, token + row_in_warp(h), column, scale[h]);
            store_chunk(tile, token, column, [&](u8* buffer) {
                UNROLL for (int i = 0; i < 4 * GROUPS; i += 2)
                    *(u16*)(buffer + swizzled<BLOCK>(row_in_warp(i / 2 % 2) * BLOCK + i / 4 * 8 + first_column())) = scale[i / 2 % 2].encode(part[i], part[i + 1]);
            });
        } else {
            UNROLL for (int first = 0; first < PART_WIDTH; first += CHUNK_COLUMNS)
                store_chunk(tile, token, column + first, [&](u8* buffer) {
                    UNROLL for (int offset = 0; offset < CHUNK_COLUMNS; offset += 16) {
                        const Run<T, 8> pairs = round_run<T, 8>(part + (first + offset) / 2);
                        const int at = lane % 16 * CHUNK_BYTES + (offset + lane / 16 * 8) * 2;
                        store_matrices(buffer + swizzled<CHUNK_BYTES>(at), pairs.word);
                    }
                });
        }
    }

    DEVICE void run(const Schedule&, const Tile& tile, Totals& totals) {
        lane = fresh_lane_index();
        store_bias_gradient(args, tile, tile.token + summed_token(warp), totals.row_sum);
        const float own_factor = row_factor(args, tile.row(tile.token + summed_token(warp)), totals.row_sum);
        UNROLL for (int a = 0; a < PARTS_A; ++a) {
            const int token = tile.token + a * PART_ROWS + warp * 16;
            float factor[2];
            UNROLL for (int h = 0; h < 2; ++h) factor[h] = HAS_ROW_FACTOR ? __shfl_sync(ALL_LANES, own_factor, 16 * a + row_in_warp(h)) : 1;
            UNROLL for (int b = 0; b < OUTPUT_PARTS; ++b) {
                finish_part(tile, totals.part[a][b], totals.part[a][PARTS_B - 1], token, tile.column + b * PART_WIDTH, factor);
                store_part<Output::Type>(tile, totals.part[a][b], token, tile.column + b * PART_WIDTH);
            }
        }
    }

    // Shared memory must outlive TMA's reads of it.
    DEVICE void drain() const { if (lane_index() == 0) wait_for_store_reads<0>(); }
};
