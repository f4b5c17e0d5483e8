"""Counters for the shared pass. Kernels find them zeroed and leave them so.

Launches that can overlap must not share them. Launches on one stream cannot overlap, unless they were captured into
different graphs, so there is one slot for each stream and capture. The memory comes from the driver, since
torch.compile's graph pools refuse a tensor that outlives its call.
"""

import threading

from cuda.bindings import driver

from .._jit.driver import checked, outside_capture

# A slot, in 4-byte words: a line for departures, then each pass's line for tickets and its progress counters.
LINE = 32
TOKEN_COUNTERS, WEIGHT_COUNTERS = 1216, 736
TOKEN_PASS_OFFSET = 4 * LINE
WEIGHT_PASS_OFFSET = TOKEN_PASS_OFFSET + 4 * (LINE + TOKEN_COUNTERS)
SLOT_BYTES = WEIGHT_PASS_OFFSET + 4 * (LINE + WEIGHT_COUNTERS)
CHUNK_BYTES = 256 * SLOT_BYTES

_slots: dict[tuple[int, int, int], int] = {}
_unused: dict[int, list[int]] = {}
_lock = threading.Lock()


def slot_address(device: int, stream: int) -> int:
    """The device's context must be current."""
    info = driver.cuStreamGetCaptureInfo(stream)
    key = (device, stream, int(info[2]) if checked(info) else -1)
    if key not in _slots:
        with _lock:
            if key not in _slots:
                _unused[device] = _unused.get(device) or _zeroed_slots()
                _slots[key] = _unused[device].pop()
    return _slots[key]


def _zeroed_slots() -> list[int]:
    with outside_capture():
        chunk = int(checked(driver.cuMemAlloc(CHUNK_BYTES)))
        # A private stream, so that the memset is neither captured nor queued behind the caller's work.
        stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        checked(driver.cuMemsetD8Async(chunk, 0, CHUNK_BYTES, stream))
        checked(driver.cuStreamSynchronize(stream))
        checked(driver.cuStreamDestroy(stream))
    return list(range(chunk, chunk + CHUNK_BYTES, SLOT_BYTES))
