"""Fills the cache on all cores. NVRTC releases the GIL, so threads will do."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from rich.console import Console
from rich.progress import track

from .cache import ensure_cached
from .render import Program


def compile_all(sources: Iterable[Program], *, workers: int | None = None, progress: bool = False) -> list[bool]:
    """For each distinct kernel, whether it had to be compiled."""
    distinct = list(dict.fromkeys(sources))
    with ThreadPoolExecutor(workers or os.cpu_count()) as pool:
        results = pool.map(ensure_cached, distinct)
        return list(
            track(results, "Compiling", total=len(distinct), console=Console(stderr=True), disable=not progress)
        )
