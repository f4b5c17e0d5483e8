// The end of a tile whose rows are tokens, and whose K is whole. Each warp finishes its own 16 rows in registers and
// sends them out through its own buffers, so no warp waits for another.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/kept_sums.cuh"
#include "gemm/output_buffers.cuh"

template <class G, class Consumers> struct RegisterEpilogue {
    using Out = typename G::Out;
    using Sums = Accumulator<G, Consumers>;
    using Fragment = typename Sums::Fragment;
    using Buffers = OutputBuffers<G>;
    static constexpr bool STORES_BY_TMA = G::CHUNK_BYTES > 0;
    static constexpr int CHUNK_BYTES = Buffers::CHUNK_BYTES, CHUNK_COLUMNS = Buffers::CHUNK_COLUMNS;

    const Context<G> context;
    const Consumers consumers;
    u32 chunks = 0;  // stored so far; with an operand stage, of this tile
    int stage = 0;
    u32 lane = 0;

    DEVICE void run(const Tile<G>& tile, Sums& sums, int operand_stage) {
        static_assert(!G::SWAP_AB);
        // A gated tile's second product holds its up columns.
        constexpr int OUTPUT_MMAS = G::Epilogue::GATED ? 1 : Sums::MMAS_B;
        lane = fresh_lane_index();
        stage = operand_stage;
        if (G::STAGES_OPERAND) chunks = 0;
        const int summed_token = tile.token + Sums::summed_token(consumers);
        store_bias_gradient(context, tile, summed_token, sums.row_sum);
        const float own_factor = row_factor(context, tile.row(summed_token), sums.row_sum);

        UNROLL for (int a = 0; a < Sums::MMAS_A; ++a) {
            const int token = tile.token + a * Consumers::MMA_M + consumers.warp * 16;
            float factor[2];
            UNROLL for (int half = 0; half < 2; ++half)
                factor[half] = G::HAS_ROW_FACTOR ? __shfl_sync(ALL_LANES, own_factor, 16 * a + row_in_warp(half)) : 1;
            if constexpr (G::KEEPS_SUMS) keep_sums(context, tile, sums.fragment[a], token, factor);
            UNROLL for (int b = 0; b < OUTPUT_MMAS; ++b) {
                const int column = tile.column + b * G::MMA_N;
                finish(tile, sums.fragment[a][b], sums.fragment[a][Sums::MMAS_B - 1], token, column, factor);
                if constexpr (!STORES_BY_TMA) store_directly(tile, sums.fragment[a][b], token, column);
                else if constexpr (SAME<Out, E4M3>) store_fp8(tile, sums.fragment[a][b], token, column);
                else store_16_bit(tile, sums.fragment[a][b], token, column);
            }
        }
    }

    // Shared memory must outlive TMA's reads of it.
    DEVICE void drain() const {
        if (lane_index() == 0) wait_for_store_reads<0>();
    }

    // In what follows, `token` and `column` are the corner of the warp's 16 rows of one fragment.

    DEVICE int row_in_warp(int half) const { return lane / 4 + 8 * half; }
    DEVICE Column pair_column(int column, int element) const { return {int(column + lane % 4 * 2), element / 4 * 8}; }

    DEVICE void finish(const Tile<G>& tile, Fragment& x, const Fragment& up, int token, int column,
                       const float (&factor)[2]) const {
        u32 staged[4] = {};
        UNROLL for (int i = 0; i < Sums::ELEMENTS; i += 2) {
            if (G::STAGES_OPERAND && i % 8 == 0)
                load_matrices(matrix_row(chunk_buffer(chunks + 2 * i / CHUNK_COLUMNS), 2 * i % CHUNK_COLUMNS), staged);
            const int half = half_of(i);
            apply_epilogue<2>(context, tile, token + row_in_warp(half), pair_column(column, i), factor[half], x + i,
                              up + i, staged[i / 2 % 4]);
        }
    }

    DEVICE u8* chunk_buffer(u32 chunk) const {
        auto& shared = context.shared;
        u8* of_all_warps = G::STAGES_OPERAND ? Buffers::of_tile(shared, stage, chunk) : Buffers::in_ring(shared, chunk);
        return of_all_warps + consumers.warp * 16 * CHUNK_BYTES;
    }

    // The address that this lane gives, for the 16 x 16 values from a column of a chunk on.
    DEVICE u8* matrix_row(u8* buffer, int column) const {
        return buffer + swizzled<CHUNK_BYTES>(lane % 16 * CHUNK_BYTES + (column + lane / 16 * 8) * 2);
    }

    DEVICE void store_directly(const Tile<G>& tile, const Fragment& x, int token, int column) const {
        UNROLL for (int i = 0; i < Sums::ELEMENTS; i += 2)
            store_output<2>(context, tile, token + row_in_warp(half_of(i)), pair_column(column, i), x + i);
    }

    DEVICE void store_16_bit(const Tile<G>& tile, const Fragment& x, int token, int column) {
        UNROLL for (int first = 0; first < G::MMA_N; first += CHUNK_COLUMNS) {
            store_chunk(tile, token, column + first, [&](u8* buffer) {
                UNROLL for (int offset = 0; offset < CHUNK_COLUMNS; offset += 16) {
                    const Vector<Out, 8> pairs = round_vector<Out, 8>(x + (first + offset) / 2);
                    store_matrices(matrix_row(buffer, offset), pairs.word);
                }
            });
        }
    }

    // Four lanes hold a whole 1x128 block of each of their two rows.
    DEVICE void store_fp8(const Tile<G>& tile, const Fragment& x, int token, int column) {
        float amax[2] = {};
        UNROLL for (int i = 0; i < Sums::ELEMENTS; ++i) amax[half_of(i)] = larger_magnitude(amax[half_of(i)], x[i]);
        Scale scale[2];
        UNROLL for (int half = 0; half < 2; ++half)
            scale[half] = Scale::of<typename G::Tokens>(largest_among<4>(magnitude(amax[half])));
        UNROLL for (int half = 0; half < 2; ++half) {
            const int row = token + row_in_warp(half);
            if (lane_index() % 4 == 0) store_output_scale(context, tile, row, column, scale[half]);
        }
        store_chunk(tile, token, column, [&](u8* buffer) {
            UNROLL for (int i = 0; i < Sums::ELEMENTS; i += 2) {
                const int at = row_in_warp(half_of(i)) * BLOCK + i / 4 * 8 + int(lane % 4 * 2);
                *(u16*)(buffer + swizzled<BLOCK>(at)) = encode_pair(x[i], x[i + 1], scale[half_of(i)].inverse);
            }
        });
    }

    template <class Fill> DEVICE void store_chunk(const Tile<G>& tile, int token, int column, Fill fill) {
        u8* buffer = chunk_buffer(chunks++);
        if constexpr (!G::STAGES_OPERAND) {
            if (lane_index() == 0) wait_for_store_reads<Buffers::OWN - 1>();
        }
        __syncwarp();
        fill(buffer);
        fence_async_shared();  // the fill, before TMA reads it
        __syncwarp();
        // TMA stops at the matrix's edge but not at an expert's, so the lanes copy a chunk that crosses one.
        const bool is_whole = G::EXPERTS == 0 || token + 16 <= tile.token_end;
        if (!is_whole) copy_rows(buffer, token, tile.token_end - token, column);
        if (lane_index() == 0) {
            if (is_whole) tma_store(context.args.products[tile.product].map, column, token, buffer);
            commit_stores();  // even if empty, since the wait above counts buffers by commits
        }
    }

    DEVICE void copy_rows(const u8* buffer, int token, int rows, int column) const {
        constexpr int VECTORS = CHUNK_BYTES / 16;  // in a row
        const Matrix& product = context.args.products[0].matrix;
        NO_UNROLL for (int i = lane; i < rows * VECTORS; i += 32) {
            const int at = column + i % VECTORS * (CHUNK_COLUMNS / VECTORS);
            Out* row = advance((Out*)product.floats, token + i / VECTORS, product.float_stride);
            if (at < G::width(0)) *(uint4*)(row + at) = *(const uint4*)(buffer + swizzled<CHUNK_BYTES>(i * 16));
        }
    }
};
