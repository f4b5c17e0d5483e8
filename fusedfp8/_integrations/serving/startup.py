"""Compiles kernels on all cores while an engine starts, so that no request waits for one.

A layer's kernels are queued when it is built, and a fused launch's when the graph pass makes it. They compile while
the engine loads weights and compiles its graphs. An engine runs its model before it serves it, and the first call of
each GEMM waits for the queue. That call queues its own menu too: a graph from the engine's cache has met no pass.
"""

import os
import random
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from ..._jit.cache import cubin_for_launch
from ..._jit.render import Program
from ..._launch import planner
from ..._planning.cast_apart import programs_of
from ..._planning.problem import Problem


class Queue:
    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "fusedfp8-compile")
        self.jobs: dict[Program, Future[None]] = {}
        self.listed: set[Hashable] = set()

    def add(self, programs: Iterable[Program]) -> None:
        new = [each for each in dict.fromkeys(programs) if each not in self.jobs]
        # Ranks share the cache. In different orders, each finds most of its kernels compiled by the others.
        random.SystemRandom().shuffle(new)
        self.jobs |= {program: self.pool.submit(_compile, program) for program in new}

    def add_once(self, key: Hashable, list_programs: Callable[[], Iterable[Program]]) -> None:
        """A model repeats its layers, and listing a layer's kernels takes a while."""
        if key not in self.listed:
            self.add(list_programs())
            self.listed.add(key)

    def wait_for(self, problem: Problem) -> None:
        self.add_once(problem, lambda: programs_of(problem, in_fused_model=True))
        for job in list(self.jobs.values()):
            job.result()


def _compile(program: Program) -> None:
    cubin_for_launch(program)


_queue: Queue | None = None


def start(device_type: str) -> None:
    """Until then, and on a CPU, nothing is compiled ahead."""
    global _queue
    if _queue is None and device_type == "cuda":
        _queue = Queue()
        planner.before_first_call.append(_queue.wait_for)


def compile_ahead(key: Hashable, list_programs: Callable[[], Iterable[Program]]) -> None:
    if _queue is not None:
        _queue.add_once(key, list_programs)
