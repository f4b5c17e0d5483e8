// Lanes, warps, clusters and dependent launch.
#pragma once
#include "instructions/base.cuh"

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

DEVICE u32 mask_of_lower_lanes() {
    u32 mask;
    asm("mov.u32 %0, %%lanemask_lt;" : "=r"(mask));
    return mask;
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

DEVICE int sum_earlier_lanes(int value) {
    return scan_earlier_lanes(value, [](int a, int b) { return a + b; });
}

template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// ---- Clusters and dependent launch

// A grid's rows are its clusters.
DEVICE u32 cluster_rank() { return blockIdx.x; }
DEVICE u32 cluster_index() { return blockIdx.y; }
DEVICE u32 cluster_count() { return gridDim.y; }
DEVICE u32 cta_index() { return blockIdx.y * gridDim.x + blockIdx.x; }
DEVICE u32 cta_count() { return gridDim.y * gridDim.x; }

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
