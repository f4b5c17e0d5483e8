// Hopper's instructions, one thin wrapper each. NVRTC sees no toolkit header, so nothing else is included.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr u32 ALL_LANES = ~0u;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }

// Indices and strides are 32-bit and their product 64-bit, which is a single instruction.
template <class T> DEVICE T* step_by(T* base, u32 index, u32 stride) { return base + (u64)index * stride; }

// ---- Threads

DEVICE int lane_index() { return threadIdx.x % 32; }
// Tells the compiler that all lanes hold the same value. It, and what it steers, can then stay in uniform registers.
DEVICE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

// What is derived from this copy cannot be hoisted out of a loop, where it would hold registers.
DEVICE int fresh_lane_index() {
    int lane = lane_index();
    asm volatile("" : "+r"(lane));
    return lane;
}

DEVICE bool elect_one() {
    u32 chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
    return chosen;
}

// Joins the values of the lanes before this one. Zero must be neutral.
template <class Join> DEVICE int scan_earlier_lanes(int value, Join join) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const int other = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane_index() >= distance) value = join(value, other);
    }
    value = __shfl_up_sync(ALL_LANES, value, 1);
    return lane_index() ? value : 0;
}

DEVICE int sum_earlier_lanes(int value) { return scan_earlier_lanes(value, [](int a, int b) { return a + b; }); }

DEVICE void sync_warps(int barrier, int warps) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory"); }

// For warps that meet from different places in the code. `bar` is `barrier.aligned`, which forbids that.
DEVICE void sync_roles(int barrier, int warps) { asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory"); }
DEVICE void arrive_for_roles(int barrier, int warps) { asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory"); }

template <int COUNT> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// ---- Clusters and dependent launch

// A grid's rows are its clusters.
DEVICE u32 cluster_rank() { return blockIdx.x; }
DEVICE u32 cluster_index() { return blockIdx.y; }
DEVICE u32 cluster_count() { return gridDim.y; }
DEVICE u32 cta_index() { return blockIdx.y * gridDim.x + blockIdx.x; }
DEVICE u32 cta_count() { return gridDim.y * gridDim.x; }

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE u32 address_in_cta(const void* pointer, int rank) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
    return address;
}

// Otherwise it gives -0, which changes no bit of a sum.
DEVICE float4 load_from_cta_if(bool condition, const float* at, int rank) {
    float4 v = {-0.f, -0.f, -0.f, -0.f};
    asm volatile("{.reg .pred p; .reg .b32 at; setp.ne.b32 p, %4, 0; @p mapa.shared::cluster.u32 at, %5, %6; @p ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at];}"
                 : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w) : "r"((int)condition), "r"(shared_address(at)), "r"(rank));
    return v;
}

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// ---- Fences

// Orders this thread's ordinary accesses against those of TMA and wgmma, which go through the async proxy.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
// The same towards another CTA's TMA: one before `arrive_in_cta`, and the other after the wait that it ends.
DEVICE void fence_async_to_cluster() { asm volatile("fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;" ::: "memory"); }
DEVICE void fence_async_from_cluster() { asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory"); }
DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// ---- mbarrier

struct Barrier {
    u64 state;

    DEVICE void init(u32 arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory"); }
    DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    // It orders nothing by itself, so it follows a fence.
    DEVICE void arrive_in_cta(int rank) { asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(this, rank)) : "memory"); }

    DEVICE void arrive_and_expect(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    // Keeps the current phase open until this thread's earlier `copy_float` calls have landed.
    DEVICE void hold_for_copies() { asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory"); }

    DEVICE void wait(u32 parity) {
        asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
                     ::"r"(shared_address(this)), "r"(parity) : "memory");
    }

    DEVICE bool test(u32 parity) {
        u32 done;
        asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                     : "=r"(done) : "r"(shared_address(this)), "r"(parity) : "memory");
        return done;
    }

    // These two order shared memory across the cluster. Their fences leave global memory out, which makes them cheap.
    DEVICE void release_to_cluster(int ctas) {
        __syncwarp();
        asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
        if (lane_index() < ctas) arrive_in_cta(lane_index());
    }

    DEVICE void acquire_from_cluster(u32 parity) {
        asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%0], %1; @!p bra again;}"
                     "fence.acquire.sync_restrict::shared::cluster.cluster;" ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// ---- L2

DEVICE u64 eviction_policy(bool read_once) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return read_once ? first : normal;
}

DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// ---- TMA and other asynchronous copies

struct alignas(64) TensorMap { u64 opaque[16]; };

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void tma_prefetch(const TensorMap& map, int column, int row) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row));
}

// With TO_PAIR, one read of L2 lands at the same offset, and signals the same barrier, in both CTAs of a pair.
// It names no eviction policy. With one, even the normal one, data that many SMs read arrives at half the rate.
template <bool TO_PAIR> DEVICE void tma_load(void* to, const TensorMap& map, int column, int row, Barrier& landed) {
    if constexpr (TO_PAIR)
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], 3;"
                     ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&landed)) : "memory");
    else
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                     ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&landed)) : "memory");
}

// For data that no other SM wants, and that should not push anything out of L2.
DEVICE void tma_load_once(void* to, const TensorMap& map, int column, int row, Barrier& landed) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&landed)), "l"(eviction_policy(true)) : "memory");
}

DEVICE void tma_store(const TensorMap& map, int column, int row, const void* from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 ::"l"(&map), "r"(column), "r"(row), "r"(shared_address(from)) : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns when all but this thread's PENDING latest commits have left shared memory.
template <int PENDING> DEVICE void wait_for_store_reads() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

DEVICE void copy_float(float* to, const float* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Where byte `offset` of a tile lies once TMA's swizzle for rows of ROW_BYTES has permuted its 16-byte pieces.
template <int ROW_BYTES> DEVICE int swizzled(int offset) { return offset ^ (offset >> 7 & (ROW_BYTES / 16 - 1)) << 4; }

// Four 8x8 matrices of 16-bit values, from the accumulator's layout. Each lane names one row's address.
DEVICE void store_matrices(void* row, const u32 (&v)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(row)), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
}

// An `if` around these would be a branch, and the compiler does not interleave work across branches.
DEVICE void store_if(bool condition, u8* to, uint2 bytes) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3};}" ::"r"((int)condition), "l"(to), "r"(bytes.x), "r"(bytes.y) : "memory");
}

DEVICE void store_if(bool condition, float* to, float value) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"((int)condition), "l"(to), "f"(value) : "memory");
}

// ---- Counters in global memory

DEVICE u32 load_acquire(const u32* counter) {
    u32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

DEVICE void increment_release(u32* counter) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory"); }

DEVICE u32 increment_acquire_release(u32* counter) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
    return before;
}

// ---- wgmma

// An operand is named by a descriptor. Its low word holds the address in units of 16 bytes; its high word says
// that rows are 128 bytes, swizzled, and how far apart the groups of eight rows lie.
DEVICE u32 descriptor_address(const void* tile) { return (shared_address(tile) >> 4 & 0x3fff) | 1 << 16; }
DEVICE u64 descriptor(u32 address, u64 group_bytes) { return address | group_bytes / 16 << 32 | 1ull << 62; }

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving any use of these registers across this point.
template <int COUNT> DEVICE void pin(float (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}
