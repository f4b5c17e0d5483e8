// Adds up a tile whose K was split over a cluster. It is the same whichever operand was A.
//
// Every CTA lays its partial sums in its own shared memory, token by token. The tokens are then dealt out to the CTAs,
// and each adds up its own in rank order, so the bits are the same on every run.
#pragma once
#include "gemm/accumulator.cuh"

template <class G, class Consumers> struct SplitKReduction {
    using Sums = Accumulator<G, Consumers>;
    // Four spare floats keep transposing stores off each other's banks. The first holds the token's row sum.
    static constexpr int ROW_SUM_AT = G::TILE_N, ROW_FLOATS = ROW_SUM_AT + 4;

    const Context<G> context;
    const Consumers consumers;
    const int split = context.args.plan.split.value;
    u32 phase = 0;

    DEVICE float* row_of(int token) const { return (float*)context.shared.output + token * ROW_FLOATS; }
    // The tokens that this CTA is dealt, by their index among them.
    DEVICE u32 own_token(u32 index) const { return cluster_rank() + index * split; }

    // Afterwards `row_of` holds the whole sums of this CTA's own tokens.
    DEVICE void run(const Sums& sums, int tokens, bool is_first_tile) {
        static_assert(G::OUTPUT_BYTES >= G::TILE_M * ROW_FLOATS * sizeof(float));
        auto& shared = context.shared;
        if (!is_first_tile) {  // the last tile's sums must have been read, here and by the other CTAs
            consumers.sync();
            drain();
        }
        store_partials(sums);
        if (split > 1) {
            shared.partials_written.release_to_cluster(split);
            shared.partials_written.acquire_from_cluster(phase);
            phase ^= 1;
            if (split == 2) add_partials<2>(tokens);
            else if (split <= 4) add_partials<4>(tokens);
            else add_partials<8>(tokens);
            // The release covers only this CTA's memory, but each remote load has fed a store to it.
            shared.partials_read.release_to_cluster(split);
        }
        consumers.sync();
    }

    // A CTA must outlive the others' reads of its sums.
    DEVICE void drain() const { context.shared.partials_read.acquire_from_cluster(phase ^ 1); }

    DEVICE void store_partials(const Sums& sums) const {
        UNROLL for (int a = 0; a < Sums::MMAS_A; ++a) {
            UNROLL for (int b = 0; b < Sums::MMAS_B; ++b) {
                UNROLL for (int i = 0; i < Sums::ELEMENTS; ++i) {
                    const int of_a = a * Consumers::MMA_M + fragment_row(consumers.warp, half_of(i));
                    const int of_b = b * G::MMA_N + fragment_column(i);
                    if (G::SWAP_AB) row_of(of_b)[of_a] = sums.fragment[a][b][i];
                    else row_of(of_a)[of_b] = sums.fragment[a][b][i];
                }
            }
        }
        if (G::SUMS_ROWS && Sums::owns_row_sum(consumers))
            row_of(Sums::summed_token(consumers))[ROW_SUM_AT] = sums.row_sum;
    }

    // Each load is a trip to another SM, so a thread makes up to eight at once.
    template <int MOST_CTAS> DEVICE void add_partials(int tokens) const {
        constexpr int VECTORS = G::TILE_N / 4 + (G::SUMS_ROWS ? 1 : 0);  // of four floats, in a token's row
        constexpr int THREADS = Consumers::THREADS, FEWEST_CTAS = MOST_CTAS / 2 + 1;
        constexpr int BATCH = smaller(8 / MOST_CTAS, ceil_div(G::TILE_M * VECTORS, THREADS * FEWEST_CTAS));
        auto is_real = [&](u32 vector) { return own_token(vector / VECTORS) < tokens; };

        NO_UNROLL for (u32 first = consumers.thread(); is_real(first); first += BATCH * THREADS) {
            float* at[BATCH];
            float4 partial[BATCH][MOST_CTAS];
            UNROLL for (int i = 0; i < BATCH; ++i) {
                const u32 vector = first + i * THREADS;
                at[i] = row_of(own_token(vector / VECTORS)) + vector % VECTORS * 4;
                UNROLL for (int rank = 0; rank < MOST_CTAS; ++rank)
                    partial[i][rank] = load_from_cta_if(rank < split && is_real(vector), at[i], rank);
            }
            UNROLL for (int i = 0; i < BATCH; ++i) {
                float4 sum = partial[i][0];
                UNROLL for (int rank = 1; rank < MOST_CTAS; ++rank) {
                    const float4 more = partial[i][rank];
                    sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
                }
                if (is_real(first + i * THREADS)) *(float4*)at[i] = sum;
            }
        }
    }
};
