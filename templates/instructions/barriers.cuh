// Fences, named barriers and mbarriers.
#pragma once
#include "instructions/memory.cuh"

// ---- Fences

// Orders this thread's ordinary accesses against those of TMA and wgmma, which go through the async proxy.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
// The same towards another CTA's TMA: one before `arrive_as_warp_in`, and the other after the wait that it ends.
DEVICE void fence_async_to_cluster() {
    asm volatile("fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}
DEVICE void fence_async_from_cluster() {
    asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}
// Makes an acquire of an earlier `load_relaxed`.
DEVICE void fence_acquire() { asm volatile("fence.acquire.gpu;" ::: "memory"); }
DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// ---- Named barriers

DEVICE void sync_warps(int barrier, int warps) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

// For warps that meet from different places in the code. `bar` is `barrier.aligned`, which forbids that.
DEVICE void sync_roles(int barrier, int warps) {
    asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}
DEVICE void arrive_for_roles(int barrier, int warps) {
    asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

// ---- mbarrier

// A warp signals by `__syncwarp` and then one lane's arrival. racecheck follows only arrivals by every lane.
constexpr int ARRIVALS_PER_WARP = FOR_RACECHECK ? 32 : 1;

struct Barrier {
    u64 state;

    DEVICE u32 address() const { return shared_address(this); }

    DEVICE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    }

    DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

    DEVICE void arrive_and_expect(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    }

    // The warp must have met at a `__syncwarp` since the accesses that this is to order.
    DEVICE void arrive_as_warp() {
        if (lane_index() < ARRIVALS_PER_WARP) arrive();
    }

    // The same, at this barrier in a run of the cluster's CTAs. It orders nothing itself, so it follows a fence.
    DEVICE void arrive_as_warp_in(int ctas, int first = 0) {
        if constexpr (FOR_RACECHECK) {
            for (int rank = 0; rank < ctas; ++rank)
                asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];"
                             ::"r"(address_in_cta(this, first + rank)) : "memory");
        } else if (lane_index() < ctas) {
            asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];"
                         ::"r"(address_in_cta(this, first + lane_index())) : "memory");
        }
    }

    // Keeps the current phase open until this thread's earlier `copy_float` calls have landed.
    // synccheck takes the raised pending count for an overflow.
    DEVICE void hold_for_copies() {
        if constexpr (FOR_SYNCCHECK) asm volatile("cp.async.wait_all;" ::: "memory");
        else asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
    }

    // One of the arrivals that the barrier counts on, made once this thread's earlier copies have landed.
    DEVICE void arrive_after_copies() {
        if constexpr (FOR_SYNCCHECK || FOR_RACECHECK) {
            asm volatile("cp.async.wait_all;" ::: "memory");
            arrive();
        } else {
            asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
        }
    }

    DEVICE void wait(u32 phase) {
        asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
                     ::"r"(address()), "r"(phase) : "memory");
    }

    DEVICE bool test(u32 phase) {
        u32 done;
        asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                     : "=r"(done) : "r"(address()), "r"(phase) : "memory");
        return done;
    }

    // Only for racecheck, which does not follow a warpgroup's named barrier.
    DEVICE void arrive_and_wait() {
        asm volatile("{.reg .pred p; .reg .b64 phase; mbarrier.arrive.shared::cta.b64 phase, [%0];"
                     "again: mbarrier.try_wait.shared::cta.b64 p, [%0], phase; @!p bra again;}"
                     ::"r"(address()) : "memory");
    }

    // These two order shared memory across the cluster. Their fences leave global memory out, which makes them cheap.
    DEVICE void release_to_cluster(int ctas, int first = 0) {
        __syncwarp();
        asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
        arrive_as_warp_in(ctas, first);
    }

    DEVICE void acquire_from_cluster(u32 phase) {
        if constexpr (FOR_RACECHECK)
            asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1;"
                         "@!p bra again;}" ::"r"(address()), "r"(phase) : "memory");
        else
            asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%0], %1;"
                         "@!p bra again;}" ::"r"(address()), "r"(phase) : "memory");
        asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
    }
};
