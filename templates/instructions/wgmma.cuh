// Around wgmma. The instruction itself lists its registers one by one, so Jinja writes it.
#pragma once
#include "instructions/memory.cuh"

// An operand is named by a descriptor. Its low word holds the address in units of 16 bytes; its high word says
// that rows are 128 bytes, swizzled, and how far apart the groups of eight rows lie.
DEVICE u32 descriptor_address(const void* tile) { return ((shared_address(tile) >> 4) & 0x3fff) | (1 << 16); }
DEVICE u64 descriptor(u32 address, u64 group_bytes) { return address | (group_bytes / 16 << 32) | (1ull << 62); }

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving any use of these registers across this point.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
template <int COUNT> DEVICE void pin(float (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

// ptxas does not see those, and would move arithmetic out of a product's shadow. It moves none across this instruction,
// which does nothing but tick a counter for profilers.
DEVICE void pin_schedule() { asm volatile("pmevent 0;" ::: "memory"); }
