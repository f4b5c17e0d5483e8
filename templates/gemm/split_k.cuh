// Adds up a tile whose K was split over CTAs. It is the same whichever operand was A.
//
// A lane holds two tokens of each of its columns, so tokens travel in *pairs*. The pairs are packed into *parcels*,
// which are dealt out to the cluster's CTAs. Every CTA sends its partial sums straight from its registers to each
// parcel's owner, and the owner adds them in rank order. So the bits are the same on every run.
//
// A very long K is also cut into *slices*, one for each of several clusters. Those meet in global memory, where the
// last to arrive adds the slices in order. Nobody waits there, so the clusters need not be resident together.
#pragma once
#include "gemm/accumulator.cuh"

// A lane holds rows i and i + 8 of a wgmma. This numbering of the rows makes them neighbours.
DEVICE int interleaved(u32 row) { return row / 16 * 16 + row % 8 * 2 + row / 8 % 2; }
DEVICE int deinterleaved(u32 place) { return place / 16 * 16 + place % 2 * 8 + place / 2 % 8; }

DEVICE void operator+=(float2& sum, float2 more) {
    sum.x += more.x;
    sum.y += more.y;
}

// What a lane finishes at a time: four neighbouring columns of a pair. x is the first token, and y the second.
template <int HALVES> struct PairSums {
    float2 column[HALVES][4];  // a gated tile has up columns too
    float2 row_sum;

    DEVICE void operator+=(const PairSums& more) {
        UNROLL for (int half = 0; half < HALVES; ++half)
            UNROLL for (int i = 0; i < 4; ++i) column[half][i] += more.column[half][i];
        row_sum += more.row_sum;
    }
};

template <class G, class Consumers> struct SplitKReduction {
    using Sums = Accumulator<G, Consumers>;
    static constexpr int PAIRS = G::PARCEL_PAIRS, HALVES = G::Epilogue::GATED ? 2 : 1;
    using Finished = PairSums<HALVES>;

    // A float4 holds two columns of a pair. The row sums' spare room keeps parcels off each other's banks.
    struct Parcel {
        float4 sums[G::TILE_N / 2 * PAIRS];
        float2 row_sums[4 * PAIRS];

        // The swizzle spreads the reads of a warp, whose lanes are four columns apart, over all banks.
        DEVICE float2* at(u32 pair, int column) {
            const u32 place = G::SWAP_AB ? interleaved(column) : column;
            const u32 swizzle = PAIRS == 1 ? place / 16 % 4 : place / 8 % 8;
            return (float2*)(sums + ((place / 2 * PAIRS + pair % PAIRS) ^ swizzle)) + place % 2;
        }
    };
    static constexpr int PARCEL_BYTES = PAIRS * sizeof(float2) * (G::TILE_N + (G::SUMS_ROWS ? 1 : 0));

    const Context<G> context;
    const Consumers consumers;
    const Divisor& split = context.args.plan.split;
    const u32 rank = context.rank();
    Barrier &sent = context.shared.partials_sent[G::STEP], &read = context.shared.partials_read[G::STEP];
    u32 phase = 0;

    DEVICE static int place_of(int token) { return G::SWAP_AB ? token : interleaved(token); }
    DEVICE static int token_of(int pair, int second) {
        return G::SWAP_AB ? 2 * pair + second : deinterleaved(2 * pair + second);
    }

    // The pairs that this CTA is dealt, by their index among them.
    DEVICE int own_pair(u32 index) const {
        const int parcel = index / PAIRS * split.value + rank;
        return parcel * PAIRS + index % PAIRS;
    }

    DEVICE Parcel* parcels_here() const { return (Parcel*)context.shared.output; }

    // An owner keeps the parts of each of its parcels side by side, in rank order.
    DEVICE Parcel* parts_of(u32 parcel) const { return parcels_here() + parcel / split * split.value; }

    // ---- Within the cluster

    // Afterwards this CTA holds every part of its own parcels.
    DEVICE void exchange(const Sums& sums, int tokens, bool is_first_tile) {
        static_assert(G::OUTPUT_BYTES >= G::TILE_M / 2 / PAIRS * sizeof(Parcel));
        const int pairs = G::SWAP_AB ? ceil_div(tokens, 2) : tokens / 16 * 8 + min(tokens % 16, 8);
        const u32 parcels = ceil_div(pairs, PAIRS);
        if (split.value == 1) {
            if (!is_first_tile) consumers.sync();  // the last tile's sums have been read
            send<false>(sums, parcels);
            consumers.sync();
            return;
        }
        if (!is_first_tile) read.acquire_from_cluster(phase ^ 1);
        const u32 own_parcels = (parcels + split.value - 1 - rank) / split;
        if (consumers.thread() == 0) sent.arrive_and_expect(own_parcels * split.value * PARCEL_BYTES);
        send<true>(sums, parcels);
        sent.acquire_from_cluster(phase);
        phase ^= 1;
    }

    // Frees the parcels' room for the next tile. No CTA signals one that may have ended.
    DEVICE void release(bool is_last_tile) const {
        if (split.value > 1 && !is_last_tile) read.release_to_cluster(split.value, context.first_in_team());
    }

    template <bool CLUSTERED> DEVICE void send(const Sums& sums, u32 parcels) const {
        UNROLL for (int a = 0; a < Sums::MMAS_A; ++a) {
            UNROLL for (int b = 0; b < Sums::MMAS_B; ++b) {
                UNROLL for (int i = 0; i < Sums::ELEMENTS; i += 4) {
                    const int of_a = a * Consumers::MMA_M + fragment_row(consumers.warp, 0);
                    const int of_b = b * G::MMA_N + fragment_column(i);
                    const u32 pair = (u32)place_of(G::SWAP_AB ? of_b : of_a) / 2;
                    const float* v = sums.fragment[a][b] + i;
                    const float4 two_columns = {v[0], v[G::SWAP_AB ? 1 : 2], v[G::SWAP_AB ? 2 : 1], v[3]};
                    auto* to = (float4*)own_part<CLUSTERED>(pair).at(pair, G::SWAP_AB ? of_a : of_b);
                    store<CLUSTERED>(to, pair, parcels, two_columns);
                }
            }
        }
        if (G::SUMS_ROWS && Sums::owns_row_sum(consumers)) {
            const u32 place = place_of(Sums::summed_token(consumers));
            auto* to = (float*)own_part<CLUSTERED>(place / 2).row_sums + place % (2 * PAIRS);
            store<CLUSTERED>(to, place / 2, parcels, sums.row_sum);
        }
    }

    // Where this CTA's part of a pair goes, in the owner's memory.
    template <bool CLUSTERED> DEVICE Parcel& own_part(u32 pair) const {
        return CLUSTERED ? parts_of(pair / PAIRS)[rank] : parcels_here()[pair / PAIRS];
    }

    template <bool CLUSTERED, class T> DEVICE void store(T* to, u32 pair, u32 parcels, T value) const {
        const u32 parcel = pair / PAIRS;
        if (CLUSTERED) store_in_cta_if(parcel < parcels, to, context.first_in_team() + parcel % split, value, sent);
        else *to = value;
    }

    // Of own pairs, by their indices.
    template <int COUNT> DEVICE void add_ranks(const u32 (&indices)[COUNT], int column, Finished (&sums)[COUNT]) const {
        auto part_of = [&](u32 index, int sender) {
            Parcel& parcel = parcels_here()[index / PAIRS * split.value + sender];
            Finished part;
            UNROLL for (int half = 0; half < HALVES; ++half) {
                const int first = half * G::TILE_COLUMNS + column;
                UNROLL for (int i = 0; i < 4; ++i) part.column[half][i] = *parcel.at(index, first + i);
            }
            part.row_sum = G::SUMS_ROWS ? parcel.row_sums[index % PAIRS] : float2{};
            return part;
        };
        UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = part_of(indices[i], 0);
        NO_UNROLL for (int sender = 1; sender < split.value; ++sender)
            UNROLL for (int i = 0; i < COUNT; ++i) sums[i] += part_of(indices[i], sender);
    }

    // ---- Between the clusters of a tile, which are neighbours in the grid

    DEVICE Finished& in_slice(u32 slice, int pair, int column) const {
        constexpr int PER_PAIR = G::TILE_COLUMNS / 4, PER_SLICE = G::TILE_M / 2 * PER_PAIR;
        const Divisor& slices = context.args.plan.slices;
        const u32 cluster = cluster_index() / slices * slices.value + slice;
        return ((Finished*)context.args.slice_sums)[cluster * PER_SLICE + pair * PER_PAIR + column / 4];
    }

    DEVICE void store_slice(u32 index, int column) const {
        Finished sums[1];
        add_ranks({index}, column, sums);
        in_slice(cluster_index() % context.args.plan.slices, own_pair(index), column) = sums[0];
    }

    // The same warp of the same rank has the same items in every slice, so each warp counts for itself.
    DEVICE bool arrives_last() const {
        const Divisor& slices = context.args.plan.slices;
        const u32 cta = cluster_index() / slices * split.value + rank;
        u32* arrivals = context.args.counters->slice_arrivals + cta * Consumers::WARPS + consumers.warp;
        __syncwarp();  // every lane's stores, before one lane releases them
        const bool is_last = lane_index() == 0 && increment_acquire_release(arrivals) + 1 == slices.value;
        if (is_last) *arrivals = 0;
        __syncwarp();  // that lane's acquire, before the others' loads
        return __any_sync(ALL_LANES, is_last);
    }

    DEVICE Finished add_slices(u32 index, int column) const {
        const int pair = own_pair(index);
        Finished sum = in_slice(0, pair, column);
#pragma unroll (G::MATH_REGISTERS > 0 ? 4 : 1)
        for (int slice = 1; slice < context.args.plan.slices.value; ++slice) sum += in_slice(slice, pair, column);
        return sum;
    }
};
