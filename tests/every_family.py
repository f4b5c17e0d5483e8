"""Launches every kernel family once, for compute-sanitizer. It takes workloads' names, and by default runs all.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --kernel-name kns=fusedfp8_ \\
        python tests/every_family.py
"""

import sys

import torch
from forcing import on_every_kernel, one_of_each_family
from workloads import WORKLOADS

import fusedfp8

if __name__ == "__main__":
    fusedfp8.set_sm_limit(8)  # so that CTAs take several tiles
    for name in sys.argv[1:] or WORKLOADS:
        _, run, gradient = WORKLOADS[name](135, "cuda")
        count = sum(1 for _ in on_every_kernel(run, one_of_each_family, gradient))
        torch.cuda.synchronize()
        print(f"{name}: {count} kernels and splits", flush=True)
