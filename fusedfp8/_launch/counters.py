"""Counters for the shared pass. Kernels find them zeroed and leave them so.

Launches that can overlap must not share them. Launches on one stream cannot overlap, unless they were captured into
different graphs, so there is one set for each stream and capture. The memory comes from the driver, since
torch.compile's graph pools refuse a tensor that outlives its call.
"""

import collections
import ctypes
import threading
from collections.abc import Hashable

from cuda.bindings import driver as cuda

from .._jit import driver
from .._planning.arguments import Counters

CHUNK_BYTES = 256 * ctypes.sizeof(Counters)

_taken: dict[Hashable, int] = {}
_unused: dict[int, list[int]] = collections.defaultdict(list)


def counters_for(device: int, stream: int) -> int:
    """Their address. The device must be current."""
    key = device, _identity(stream)
    while (address := _taken.get(key)) is None:
        # Each step is atomic, so another thread, or an interrupt, can at worst waste a set.
        try:
            _taken.setdefault(key, _unused[device].pop())
        except IndexError:
            _unused[device].extend(_zeroed_counters())
    return address


def _identity(stream: int) -> Hashable:
    """A handle does not name a stream: the default ones have the same handle in every thread and context."""
    number = ctypes.c_uint64()
    # A stream that is being captured has no id to give. The legacy stream cannot be captured.
    if stream and (driver.function("cuStreamIsCapturing")(stream, capturing := ctypes.c_int()) or capturing.value):
        driver.checked((driver.function("cuStreamGetCaptureInfo")(stream, capturing, number, None, None, None),))
        return number.value, stream, threading.get_ident()
    if status := driver.function("cuStreamGetId")(stream, number):
        driver.checked((status,))
    return number.value


def _zeroed_counters() -> range:
    with driver.outside_capture():
        chunk = int(driver.checked(cuda.cuMemAlloc(CHUNK_BYTES)))
        # A private stream, so that the memset is neither captured nor queued behind the caller's work.
        stream = driver.checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        driver.checked(cuda.cuMemsetD8Async(chunk, 0, CHUNK_BYTES, stream))
        driver.checked(cuda.cuStreamSynchronize(stream))
        driver.checked(cuda.cuStreamDestroy(stream))
    return range(chunk, chunk + CHUNK_BYTES, ctypes.sizeof(Counters))
