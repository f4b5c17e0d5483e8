"""Launches every kernel family once, for compute-sanitizer. docs/kernel.md has the commands."""

import argparse

import forcing
import torch
from workloads import WORKLOADS

import fusedfp8
from fusedfp8._jit import render

SYNC_WARPS = "DEVICE void sync_warps(int barrier, int warps) {"
SYNC_BY_MEETING = "\n#ifdef MEETS\nif (barrier > 2) return meet(barrier - 3);\n#endif\n"
MEET = """DEVICE void meet(int team) {
    extern __shared__ __align__(1024) u8 shared_bytes[];
    asm volatile("{.reg .pred p; .reg .b64 phase; mbarrier.arrive.shared::cta.b64 phase, [%0];"
                 "again: mbarrier.try_wait.shared::cta.b64 p, [%0], phase; @!p bra again;}"
                 ::"r"(shared_address(((Shared*)shared_bytes)->teams + team)) : "memory");
}
"""
# Slower ways to the same ordering, where a tool does not follow ours.
FORMS = {
    # It takes the pending count that a copy adds for an overflow, and ends the kernel.
    "synccheck": [("ptx.cuh", "cp.async.mbarrier.arrive.shared::cta.b64 [%0];", "cp.async.wait_all; // %0\\n")],
    # It follows neither `__syncwarp` and then one lane's arrival, nor a fence beside a relaxed one.
    "racecheck": [
        ("pipeline.cuh", "? CAST_WARPS : 0", "? 32 * CAST_WARPS : 0"),
        ("stage_cast.cuh", "if (lane_index() == 0) shared.full", "shared.full"),
        ("pipeline.cuh", "init(MATH_WARPS *", "init(32 * MATH_WARPS *"),
        ("pipeline.cuh", "if (!PAIRED && lane_index() == 0)", "if (!PAIRED)"),
        ("pipeline.cuh", "if (PAIRED && lane_index() < 2)", "for (int cta = 0; cta < 2 * PAIRED; ++cta)"),
        ("pipeline.cuh", "arrive_in_cta(lane_index())", "arrive_in_cta(cta)"),
        ("ptx.cuh", "if (lane_index() < ctas) arrive_in_cta(lane_index())", "while (ctas--) arrive_in_cta(ctas)"),
        ("ptx.cuh", "mbarrier.arrive.relaxed.cluster", "mbarrier.arrive.release.cluster"),
        ("ptx.cuh", "try_wait.parity.relaxed.cluster", "try_wait.parity.acquire.cluster"),
        ("pipeline.cuh", "weights_cast[stage].init(4)", "weights_cast[stage].init(128)"),
        ("stage_cast.cuh", "if (lane_index() == 0) shared.weights_cast", "shared.weights_cast"),
        # It reports accesses that a warpgroup's hardware barrier orders, but follows an mbarrier of the same threads.
        ("ptx.cuh", SYNC_WARPS, "DEVICE void meet(int team); " + SYNC_WARPS + SYNC_BY_MEETING),
        ("gemm.cu.j2", '#include "op_math.cuh"', '#define MEETS\n#include "op_math.cuh"'),
        ("pipeline.cuh", "Barrier sums_written,", "Barrier teams[2], sums_written,"),
        ("pipeline.cuh", "tickets[2] = 0;", "tickets[2] = 0, teams[0].init(128), teams[1].init(128);"),
        ("pipeline.cuh", "struct Ring {", MEET + "struct Ring {"),
        # These copies do race, for a word that nothing reads.
        ("stage_cast.cuh", "Tokens::Prologue::warm(args.operands, {column}, &shared.discarded)", ""),
        # Only a cluster barrier tells it that a CTA has outlived its neighbours' reads.
        ("gemm.cu.j2", "gemm(args);", 'gemm(args); asm volatile("barrier.cluster.arrive; barrier.cluster.wait;");'),
    ],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--forms", choices=FORMS, help="synchronize in the forms that this tool follows")
    parser.add_argument("--unsplit", action="store_true", help="never split K over a cluster")
    options = parser.parse_args()
    for file, ours, theirs in FORMS.get(options.forms, []):
        assert ours in render._files()[file]
        render._files()[file] = render._files()[file].replace(ours, theirs)
    if options.unsplit:
        fusedfp8.set_batch_invariant(True)
        forcing.splits_of = lambda *_: [1]

    fusedfp8.set_sm_limit(8)  # so that CTAs take several tiles
    for name in options.workloads:
        _, run, gradient = WORKLOADS[name](135, "cuda")
        for config, split, _ in forcing.on_every_kernel(run, forcing.one_of_each_family, gradient):
            torch.cuda.synchronize()
            print(f"{name}: {config.name}, split {split}", flush=True)
        print(f"{name} is done", flush=True)
