// TMA, and other asynchronous copies.
#pragma once
#include "instructions/barriers.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void tma_prefetch(const TensorMap& map, int column, int row) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row));
}

// With TO_PAIR, one read of L2 lands at the same offset, and signals the same barrier, in both CTAs of a pair.
// It names no eviction policy. With one, even the normal one, data that many SMs read arrives at half the rate.
template <bool TO_PAIR>
DEVICE void tma_load(void* to, const TensorMap& map, int column, int row, Barrier& landed) {
    if constexpr (TO_PAIR)
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".multicast::cluster [%0], [%1, {%2, %3}], [%4], 3;"
                     ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&landed))
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3}], [%4];"
                     ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&landed))
                     : "memory");
}

// For data that no other SM wants, and that should not push anything out of L2.
DEVICE void tma_load_once(void* to, const TensorMap& map, int column, int row, Barrier& landed) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&landed)),
                   "l"(eviction_policy(true)) : "memory");
}

DEVICE void tma_store(const TensorMap& map, int column, int row, const void* from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 ::"l"(&map), "r"(column), "r"(row), "r"(shared_address(from)) : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns when all but this thread's PENDING latest commits have left shared memory.
template <int PENDING>
DEVICE void wait_for_store_reads() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// Stores into another CTA of the cluster, and counts the bytes at that CTA's copy of the barrier.
DEVICE void store_in_cta_if(bool condition, float4* to, int rank, float4 v, Barrier& landed) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0;"
                 "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%1], {%3, %4, %5, %6}, [%2];}"
                 ::"r"((int)condition), "r"(address_in_cta(to, rank)), "r"(address_in_cta(&landed, rank)),
                   "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
}

DEVICE void store_in_cta_if(bool condition, float* to, int rank, float value, Barrier& landed) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0;"
                 "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%1], %3, [%2];}"
                 ::"r"((int)condition), "r"(address_in_cta(to, rank)), "r"(address_in_cta(&landed, rank)),
                   "f"(value) : "memory");
}

DEVICE void store_in_cta(u32* to, int rank, u32 value, Barrier& landed) {
    store_in_cta_if(true, (float*)to, rank, __uint_as_float(value), landed);
}

DEVICE void copy_float(float* to, const float* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// It reads `bytes` of them, and the rest become zeros. A miss also brings the next k-block's line into L2.
// It names no eviction policy: for SM90, ptxas can turn that form into an illegal instruction.
DEVICE void copy_16_bytes_if(bool condition, u8* to, const u8* from, int bytes) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global.L2::256B [%1], [%2], 16, %3;}"
                 ::"r"((int)condition), "r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Where byte `offset` of a tile lies once TMA's swizzle for rows of ROW_BYTES has permuted its 16-byte pieces.
template <int ROW_BYTES> DEVICE int swizzled(int offset) {
    const int row_bits = (offset >> 7) & (ROW_BYTES / 16 - 1);
    return offset ^ (row_bits << 4);
}
