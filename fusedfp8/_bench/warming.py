"""Compiling takes far longer than timing, so other processes first fill the compilers' disk caches side by side."""

import multiprocessing
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

from rich.console import Console
from rich.progress import track

Job = Callable[[], object]


def _compile_in_this_process() -> None:
    from torch._inductor import config

    config.compile_threads = 1  # or each process would start a pool of its own


def run_in_processes(jobs: Sequence[Job]) -> None:
    """A job that fails only warns: the benchmark itself compiles what is missing, and meets any real error."""
    if not jobs:
        return
    workers = min(len(jobs), os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _compile_in_this_process) as pool:
        futures = [pool.submit(job) for job in jobs]
        for future in track(futures, "Compiling", console=Console(stderr=True)):
            if error := future.exception():
                warnings.warn(f"compiling ahead failed: {error!r}", stacklevel=1)
