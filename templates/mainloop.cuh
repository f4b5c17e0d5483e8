// The math warps' loop along K.
//
// wgmma multiplies 64 rows of A by up to 256 rows of B. Tokens are A and weights B, unless SWAPPED: then a few
// tokens take B's narrow side, and no tensor-core work goes to padding.
//
// The tensor cores add FP8 products in about 14 bits, and every block has its own scales. So each block's product
// starts from zero, and is then scaled and added to an FP32 total. While one warpgroup does that, the other multiplies.
// A recipe may let a product run over two blocks, or leave the scaling to the end.
#pragma once
#include "stage_cast.cuh"

template <bool FIRST, class A, class B> struct Pick { using Type = A; };
template <class A, class B> struct Pick<false, A, B> { using Type = B; };
using SideA = Pick<SWAPPED, Weights, Tokens>::Type;
using SideB = Pick<SWAPPED, Tokens, Weights>::Type;

// A tile is PARTS_A x PARTS_B parts of 128 x PART_WIDTH. Warp w has rows 16w to 16w + 15 of each.
constexpr int PART_ROWS = 16 * MATH_WARPS;
constexpr int PARTS_A = SideA::TILE_ROWS / PART_ROWS, PARTS_B = SideB::TILE_ROWS / PART_WIDTH;

// A lane's share of a part. For each group g of eight columns, element 4g + 2h + e is at
// row lane / 4 + 8h and column 8g + 2 (lane % 4) + e.
constexpr int GROUPS = PART_WIDTH / 8;
using Fragment = float[4 * GROUPS];

DEVICE int fragment_row(int warp, int h) { return warp * 16 + lane_index() / 4 + 8 * h; }
DEVICE int fragment_column(int group) { return 8 * group + lane_index() % 4 * 2; }

struct Totals {
    Fragment part[PARTS_A][PARTS_B];
    float row_sum;  // for token `summed_token`
};

// Each thread adds up one token's row sums. Unswapped, it is a token of its own warp's rows.
DEVICE int summed_token(int warp) {
    return (SWAPPED ? threadIdx.x : lane_index() / 16 * PART_ROWS + warp * 16 + lane_index() % 16) % Tokens::TILE_ROWS;
}

// The scales of a lane's two rows and of its columns.
struct FragmentScales {
    static constexpr bool PER_COLUMN = SideB::ROWS_PER_SLOT == 1;
    static constexpr int COLUMNS = PER_COLUMN ? 2 * GROUPS : PART_WIDTH / SideB::ROWS_PER_SLOT;
    float row[2], column[COLUMNS];

    // Loads ahead of a product delay it, and those behind it queue behind wgmma. Many are fastest half and half.
    static constexpr int AHEAD = WEIGHT_GRADIENT && !SWAPPED ? COLUMNS / 4 * 2 : COLUMNS;

    DEVICE void load_rows(const Shared& shared, const Tile& tile, Ring ring, int warp, int a) {
        const float* rows = of_side<SWAPPED>(shared, tile, ring);
        UNROLL for (int h = 0; h < 2; ++h)
            row[h] = rows[(a * PART_ROWS + (SideA::ROWS_PER_SLOT == 1 ? fragment_row(warp, h) : warp * 16)) / SideA::ROWS_PER_SLOT];
    }

    DEVICE void load_columns(const Shared& shared, const Tile& tile, Ring ring, int b, int first, int end) {
        const float* columns = of_side<!SWAPPED>(shared, tile, ring);
        UNROLL for (int i = first; i < end; ++i)
            column[i] = columns[PER_COLUMN ? b * PART_WIDTH + fragment_column(i / 2) + i % 2 : b * COLUMNS + i];
    }

    DEVICE void load(const Shared& shared, const Tile& tile, Ring ring, int warp, int a, int b, int columns = COLUMNS) {
        load_rows(shared, tile, ring, warp, a);
        load_columns(shared, tile, ring, b, 0, columns);
    }

    template <bool WEIGHTS> DEVICE static const float* of_side(const Shared& shared, const Tile& tile, Ring ring) {
        return WEIGHTS ? shared.weight_scales[ring.count % SCALE_RING] : shared.token_scales[ring.stage] + tile.first_slot();
    }

    DEVICE float of(int element) const {
        const int group = element / 4;
        return row[element / 2 % 2] * column[PER_COLUMN ? 2 * group + element % 2 : 8 * group / SideB::ROWS_PER_SLOT];
    }
};

struct Mainloop {
    static constexpr int A_STAGE_BYTES = SWAPPED ? WEIGHT_STAGE_BYTES : TOKEN_STAGE_BYTES;
    static constexpr int B_STAGE_BYTES = SWAPPED ? TOKEN_STAGE_BYTES : WEIGHT_STAGE_BYTES;

    Shared& shared;
    const int warp;
    // wgmma wants its descriptors in uniform registers.
    const u32 first_a = uniform(descriptor_address((SWAPPED ? shared.weights[0] : shared.tokens[0]) + warp / 4 * 64 * BLOCK));
    const u32 first_b = uniform(descriptor_address(SWAPPED ? shared.tokens[0] : shared.weights[0]));
    Ring ring;

    DEVICE void start_product(Fragment& product, Ring ring, int a, int b, bool continues) const {
        const u64 rows = descriptor(first_a + (ring.stage * A_STAGE_BYTES + a * PART_ROWS * BLOCK) / 16, GROUP_ROWS * BLOCK);
        const u64 columns = descriptor(first_b + (ring.stage * B_STAGE_BYTES + b * PART_WIDTH * BLOCK) / 16, SWAPPED ? TOKEN_GROUP_BYTES : GROUP_ROWS * BLOCK);
        if (!continues) pin(product);
        wgmma_begin();
        UNROLL for (int k = 0; k < BLOCK; k += 32) wgmma(product, rows + k / 16, columns + k / 16, continues || k > 0);
        wgmma_commit();
    }

    // A last tile may have no row for a warpgroup, which then only passes the stages on, unless it has casts to make.
    DEVICE bool has_no_rows(const Tile& tile) const { return !SWAPPED && !CASTS_WEIGHTS && uniform(warp / 4 * 64 >= tile.tokens()); }

    DEVICE void skip(const Tile& tile) {
        Ring at = ring;
        NO_UNROLL for (int i = 0; i < tile.end_block + WHOLE_ROWS; ++i, at.advance()) at.wait_until_full(shared), __syncwarp(), at.release(shared);
        ring.advance_by(tile.end_block + WHOLE_ROWS);  // in one step, so that the compiler can still tell which stage a tile starts in
    }

    DEVICE void scale_whole_rows(const Tile& tile, Totals& totals) {
        ring.wait_until_full(shared);
        UNROLL for (int part = 0; part < PARTS_A * PARTS_B; ++part) {
            FragmentScales scales;
            scales.load(shared, tile, ring, warp, part / PARTS_B, part % PARTS_B);
            UNROLL for (int i = 0; i < 4 * GROUPS; ++i) totals.part[part / PARTS_B][part % PARTS_B][i] *= scales.of(i);
        }
        finish_reading();
        ring.release(shared);
        ring.advance();
    }

    // Without the fence a stage can be released, and refilled, while this warp's loads from it are still queued.
    DEVICE static void finish_reading() {
        if constexpr (PAIRED) fence_async_to_cluster();  // the partner refills it too
        else fence_async_shared();
        __syncwarp();
    }

    DEVICE void run(const Tile& tile, Totals& totals) {
        Fragment product;
        bool known_full = false;
#pragma unroll (CASTS_WEIGHTS ? 1 : 4 / SUM_BLOCKS)
        for (int block = tile.first_block; block < tile.end_block; block += SUM_BLOCKS) {
            if constexpr (CASTS_WEIGHTS) cast_weights_in_turn(shared, tile, block, ring, warp);
            if (!known_full) ring.wait_until_full(shared);
            if (CASTS_WEIGHTS) shared.weights_cast[ring.stage].wait(ring.lap);
            Ring second = ring;  // the product's last stage
            if (SUM_BLOCKS == 2) second.advance();
            Ring next = second;
            FragmentScales scales;
            UNROLL for (int part = 0; part < PARTS_A * PARTS_B; ++part) {
                const int a = part / PARTS_B, b = part % PARTS_B;
                const bool last = part == PARTS_A * PARTS_B - 1, has_columns = scales.AHEAD < scales.COLUMNS && a > 0;
                if (!WHOLE_ROWS) scales.load(shared, tile, ring, warp, a, b, has_columns ? 0 : scales.AHEAD);
                start_product(product, ring, a, b, false);
                if constexpr (SUM_BLOCKS == 2) {
                    if (part == 0) second.wait_until_full(shared);
                    start_product(product, second, a, b, true);
                }

                // Everything up to the wait runs in the tensor cores' shadow.
                if (!has_columns) scales.load_columns(shared, tile, ring, b, scales.AHEAD, scales.COLUMNS);
                if (last) next.advance();
                if (!CASTS_WEIGHTS && PARTS_A * PARTS_B == 1) known_full = next.is_full(shared);
                UNROLL for (int i = 0; i < SUM_BLOCKS && SUMS_ROWS && part == 0; ++i)
                    totals.row_sum += shared.row_sums[i ? second.stage : ring.stage][tile.first_slot() + summed_token(warp)];
                if (last) finish_reading();
                if (last && SUM_BLOCKS == 2) wgmma_wait<1>(), ring.release(shared);
                wgmma_wait<0>();
                pin(product);
                if (last) second.release(shared);

                Fragment& total = totals.part[a][b];
                UNROLL for (int i = 0; i < 4 * GROUPS; ++i) total[i] = WHOLE_ROWS ? total[i] + product[i] : fmaf(product[i], scales.of(i), total[i]);
                if (WHOLE_ROWS) pin(total);  // or the compiler puts the additions off, and runs out of registers
            }
            ring = next;
        }
        if constexpr (WHOLE_ROWS) scale_whole_rows(tile, totals);
    }
};
