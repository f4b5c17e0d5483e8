// The end of a tile whose rows are tokens, and whose K is whole. Each warp finishes its own 16 rows in registers, one
// fragment at a time, and sends them out through its own buffers, so no warp waits for another.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/kept_sums.cuh"
#include "gemm/output_buffers.cuh"
#include "instructions/wgmma.cuh"

template <class G, class Consumers> struct RegisterEpilogue {
    using Out = typename G::Out;
    using Sums = Accumulator<G, Consumers>;
    using Fragment = typename Sums::Fragment;
    using Buffers = OutputBuffers<G>;
    static constexpr bool STORES_BY_TMA = G::CHUNK_BYTES > 0, CASTS = SAME<Out, E4M3>;
    static constexpr int CHUNK_BYTES = Buffers::CHUNK_BYTES, CHUNK_COLUMNS = Buffers::CHUNK_COLUMNS;
    static constexpr int COLUMNS = G::FRAGMENT_COLUMNS, OUTPUTS = COLUMNS / 2;  // a lane's. Up elements follow them
    // A fence is slow, so one serves a *batch* of a fragment's chunks: as many as there are buffers for.
    static constexpr int CHUNKS = ceil_div(COLUMNS, CHUNK_COLUMNS);
    static constexpr int BATCH = G::STAGES_OPERAND ? CHUNKS : smaller(CHUNKS, Buffers::OWN);
    static constexpr int BATCHES_IN_RING = Buffers::OWN / BATCH, LAST_BATCH_START = (CHUNKS - 1) / BATCH * BATCH;

    const Context<G> context;
    const Consumers consumers;
    Tile<G> tile;
    float own_factor;  // of `summed_token`
    int stage;         // that holds an operand
    u32 batches = 0;   // sent so far
    u32 lane;
    u32 rounded[CHUNK_COLUMNS / 4];  // the pairs of outputs that wait for their block's scale

    DEVICE void run(const Tile<G>& finished, Sums& sums, int operand_stage) {
        stage = operand_stage;
        start(finished, sums.row_sum);
        finish_and_send<0>(sums);
        if constexpr (Sums::MMAS_A * Sums::MMAS_B == 2) finish_and_send<1>(sums);
    }

    // Shared memory must outlive TMA's reads of it.
    DEVICE static void drain() { wait_for_store_reads<0>(); }

    // ---- The steps of `run`, which `tile_ends.cuh` spreads out

    DEVICE void start(const Tile<G>& finished, float row_sum) {
        static_assert(!G::SWAP_AB);
        tile = finished;
        const int summed_token = tile.token + Sums::summed_token(consumers);
        store_bias_gradient(context, tile, summed_token, row_sum);
        own_factor = row_factor(context, tile.row(summed_token), row_sum);
    }

    // It leaves the last batch for `send`.
    template <int MMA> DEVICE void finish(Sums& sums) {
        Fragment& x = sums.fragment[MMA / Sums::MMAS_B][MMA % Sums::MMAS_B];
        if (G::OVERLAPS_ENDS) pin(x);
        lane = fresh_lane_index();
        float factor[2] = {1, 1};
        if constexpr (G::HAS_ROW_FACTOR) {
            UNROLL for (int half = 0; half < 2; ++half)
                factor[half] = __shfl_sync(ALL_LANES, own_factor, MMA / Sums::MMAS_B * 16 + row_in_warp(half));
        }
        if constexpr (G::KEEPS_SUMS) keep_sums(context, tile, x, token_of(MMA), column_of(MMA), factor);
        apply_ops<MMA>(x, factor);
        if constexpr (!STORES_BY_TMA) store_directly<MMA>(x);
        else if constexpr (CASTS) fill_with_fp8<MMA>(x);
        else fill_with_16_bits<MMA>(x);
    }

    template <int MMA> DEVICE void send() {
        if constexpr (STORES_BY_TMA && ends_chunk(MMA)) send_batch<MMA>(LAST_BATCH_START, CHUNKS);
    }

    template <int MMA> DEVICE void finish_and_send(Sums& sums) {
        finish<MMA>(sums);
        send<MMA>();
    }

    // ---- Places

    // The corner of the warp's 16 rows of a fragment.
    DEVICE int token_of(int mma) const {
        return tile.token + mma / Sums::MMAS_B * Consumers::MMA_M + consumers.warp * 16;
    }
    DEVICE int column_of(int mma) const { return tile.column + mma % Sums::MMAS_B * COLUMNS; }
    DEVICE int row_in_warp(int half) const { return lane / 4 + 8 * half; }
    DEVICE Column pair_column(int mma, int i) const { return {int(column_of(mma) + lane % 4 * 2), i / 4 * 8}; }

    // Two gated fragments make one chunk of FP8.
    DEVICE static constexpr int start_in_chunk(int mma) { return mma % Sums::MMAS_B * COLUMNS % CHUNK_COLUMNS; }
    DEVICE static constexpr bool ends_chunk(int mma) { return (start_in_chunk(mma) + COLUMNS) % CHUNK_COLUMNS == 0; }

    DEVICE u8* buffer_of(int mma, int chunk) const {
        u8* of_all_warps = context.shared.output;
        if constexpr (G::STAGES_OPERAND) of_all_warps = Buffers::of_tile(context.shared, stage, mma * CHUNKS + chunk);
        else of_all_warps += (batches % BATCHES_IN_RING * BATCH + chunk % BATCH) * Buffers::BYTES;
        return of_all_warps + consumers.warp * 16 * CHUNK_BYTES;
    }

    // The address that this lane gives, for the 16 x 16 values from a column of a fragment on.
    DEVICE u8* matrix_row(int mma, int column) const {
        const u32 in_first = swizzled<CHUNK_BYTES>(lane % 16 * CHUNK_BYTES + lane / 16 * 16);
        return buffer_of(mma, column / CHUNK_COLUMNS) + (in_first ^ column % CHUNK_COLUMNS * 2);
    }

    // ---- From sums to outputs

    template <int MMA> DEVICE void apply_ops(Fragment& x, const float (&factor)[2]) const {
        const float* up = x + Sums::ELEMENTS - OUTPUTS;
        u32 staged[4] = {};
        UNROLL for (int i = 0; i < OUTPUTS; i += 2) {
            if (G::STAGES_OPERAND && i % 8 == 0) load_matrices(matrix_row(MMA, 2 * i), staged);
            const int token = token_of(MMA) + row_in_warp(half_of(i));
            apply_epilogue<2>(context, tile, token, pair_column(MMA, i), factor[half_of(i)], x + i, up + i,
                              staged[i / 2 % 4]);
        }
    }

    template <int MMA> DEVICE void store_directly(const Fragment& x) const {
        UNROLL for (int i = 0; i < OUTPUTS; i += 2)
            store_output<2>(context, tile, token_of(MMA) + row_in_warp(half_of(i)), pair_column(MMA, i), x + i);
    }

    template <int MMA> DEVICE void fill_with_16_bits(const Fragment& x) {
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            if (chunk % BATCH == 0 && chunk > 0) send_batch<MMA>(chunk - BATCH, chunk);
            if (chunk % BATCH == 0) wait_for_buffers();
            UNROLL for (int offset = 0; offset < CHUNK_COLUMNS; offset += 16) {
                const int column = chunk * CHUNK_COLUMNS + offset;
                store_matrices(matrix_row(MMA, column), round_vector<Out, 8>(x + column / 2).word);
            }
        }
    }

    // An FP8 output is the cast of the BF16 one. Four lanes hold a chunk's share of a 1x128 block of two rows.
    template <int MMA> DEVICE void fill_with_fp8(const Fragment& x) {
        UNROLL for (int i = 0; i < OUTPUTS; i += 2) {
            u32& pair = rounded[start_in_chunk(MMA) / 4 + i / 2];
            pair = round_vector<BF16, 2>(x + i).word[0];
            if (!ends_chunk(MMA)) pin(pair);
        }
        if (!ends_chunk(MMA)) return;

        u32 largest[2] = {};
        UNROLL for (int i = 0; i < CHUNK_COLUMNS / 4; ++i)
            largest[i % 2] = larger_in_word<BF16>(largest[i % 2], rounded[i]);
        Magnitude amax[2];
        UNROLL for (int half = 0; half < 2; ++half)
            amax[half] = largest_among<4>(magnitude_of_word<BF16>(largest[half]));
        if constexpr (G::SHARES_AMAX) share_with_partner(amax);
        Scale scale[2];
        UNROLL for (int half = 0; half < 2; ++half) scale[half] = Scale::of<typename G::Tokens>(amax[half]);
        store_scales(token_of(MMA), column_of(MMA), scale);

        wait_for_buffers();
        const u32 in_first = swizzled<CHUNK_BYTES>(row_in_warp(0) * CHUNK_BYTES + lane % 4 * 2);
        UNROLL for (int i = 0; i < CHUNK_COLUMNS / 4; ++i) {
            const Vector<BF16, 2> pair = {rounded[i]};
            u8* at = buffer_of(MMA, 0) + (in_first ^ i / 4 * 16) + i % 2 * 8 * CHUNK_BYTES + i / 2 % 2 * 8;
            *(u16*)at = encode_pair(pair[0], pair[1], scale[i % 2].inverse);
        }
    }

    // The first two of every four lanes store one each.
    DEVICE void store_scales(int token, int column, const Scale (&scale)[2]) const {
        const Matrix& product = context.args.products[0].matrix;
        const int row = token + row_in_warp(lane % 2);
        const bool is_mine = lane % 4 < 2 && (!G::SHARES_AMAX || cluster_rank() == 0);
        const bool is_real = row < tile.token_end && column / BLOCK < ceil_div(G::width(0), BLOCK);
        float* at = advance(product.scales, (u32)column / BLOCK, product.scale_block_stride) + row;
        store_if(is_mine && is_real, at, lane % 2 ? scale[1].value : scale[0].value);
    }

    // The same warp of the pair's other CTA has the other half of these blocks. Neither can be two chunks ahead, so
    // two mailboxes do. A BF16's magnitude fits in half a word.
    DEVICE void share_with_partner(Magnitude (&amax)[2]) const {
        auto& mailbox = context.shared.amax_mailboxes[consumers.warp][batches % 2];
        if (lane == 0) mailbox.landed.arrive_and_expect(sizeof(mailbox.rows));
        if (lane % 4 == 0)
            store_in_cta(mailbox.rows + lane / 4, cluster_rank() ^ 1, amax[0] >> 16 | amax[1], mailbox.landed);
        mailbox.landed.acquire_from_cluster(batches / 2 % 2);
        const Vector<BF16, 2> others = {mailbox.rows[lane / 4]};
        UNROLL for (int half = 0; half < 2; ++half) amax[half] = max(amax[half], magnitude(others[half]));
    }

    // ---- From the buffers to the product

    DEVICE static void wait_for_buffers() {
        if constexpr (!G::STAGES_OPERAND) wait_for_store_reads<BATCHES_IN_RING - 1>();
        __syncwarp();
    }

    template <int MMA> DEVICE void send_batch(int first, int end) {
        const int token = token_of(MMA);
        const int column = column_of(MMA) - start_in_chunk(MMA);
        fence_async_shared();  // the fill, before TMA reads it
        __syncwarp();
        // TMA stops at the matrix's edge but not at an expert's, so the lanes copy a chunk that crosses one.
        if (G::EXPERTS > 0 && token + 16 > tile.token_end) {
            UNROLL for (int i = first; i < end; ++i)
                copy_rows(buffer_of(MMA, i), token, tile.token_end - token, column + i * CHUNK_COLUMNS);
        } else if (elect_one()) {
            const TensorMap& map = context.args.products[tile.product].map;
            UNROLL for (int i = first; i < end; ++i)
                tma_store(map, column + i * CHUNK_COLUMNS, token, buffer_of(MMA, i));
        }
        commit_stores();  // even if empty, since `wait_for_buffers` counts batches by commits
        ++batches;
    }

    DEVICE void copy_rows(const u8* buffer, int token, int rows, int column) const {
        constexpr int VECTORS = CHUNK_BYTES / 16;  // in a row
        const Matrix& product = context.args.products[0].matrix;
        NO_UNROLL for (int i = lane_index(); i < rows * VECTORS; i += 32) {
            const int at = column + i % VECTORS * (CHUNK_COLUMNS / VECTORS);
            Out* row = advance((Out*)product.floats, token + i / VECTORS, product.float_stride);
            if (at < G::width(0)) *(uint4*)(row + at) = *(const uint4*)(buffer + swizzled<CHUNK_BYTES>(i * 16));
        }
    }
};
