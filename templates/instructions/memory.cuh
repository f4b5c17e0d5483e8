// Ordinary accesses: to shared memory, here and in another CTA, to L2, and to counters in global memory.
#pragma once
#include "instructions/threads.cuh"

// ---- Shared memory

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE u32 address_in_cta(const void* pointer, int rank) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
    return address;
}

// Four 8x8 matrices of 16-bit values, from the accumulator's layout. Each lane names one row's address.
DEVICE void store_matrices(void* row, const u32 (&v)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(row)), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
}

DEVICE void load_matrices(const void* row, u32 (&v)[4]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(shared_address(row)) : "memory");
}

// ---- Global memory

DEVICE u64 eviction_policy(bool read_once) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return read_once ? first : normal;
}

DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// An `if` around these would be a branch, and the compiler does not interleave work across branches.
DEVICE void store_if(bool condition, u8* to, uint2 bytes) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3};}"
                 ::"r"((int)condition), "l"(to), "r"(bytes.x), "r"(bytes.y) : "memory");
}

DEVICE void store_if(bool condition, u8* to, u32 bytes) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u32 [%1], %2;}"
                 ::"r"((int)condition), "l"(to), "r"(bytes) : "memory");
}

DEVICE void store_if(bool condition, float* to, float value) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}"
                 ::"r"((int)condition), "l"(to), "f"(value) : "memory");
}

// ---- Counters in global memory

DEVICE u32 load_acquire(const u32* counter) {
    u32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

// Unlike an acquire, it leaves L1 as it is.
DEVICE u32 load_relaxed(const u32* counter) {
    u32 value;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

// From `last`, it goes back to zero.
DEVICE void increment_wrapping(u32* counter, u32 last) {
    asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"(last) : "memory");
}

DEVICE void increment_release(u32* counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

DEVICE u32 increment_acquire_release(u32* counter) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
    return before;
}
