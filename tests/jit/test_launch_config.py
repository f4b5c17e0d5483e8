import ctypes
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from fusedfp8._jit import driver


def test_attributes_outlive_a_first_launch_from_two_threads(monkeypatch):
    # No other launch has such a cluster, so both threads miss the cache.
    grid, both_missed = driver.Grid((99, 1), 32, clustered=True), threading.Barrier(2, timeout=60)
    create, alive = ctypes.create_string_buffer, weakref.WeakValueDictionary()

    def create_together(content):
        both_missed.wait()
        buffer = create(content)
        alive[ctypes.addressof(buffer)] = buffer
        return buffer

    monkeypatch.setattr(ctypes, "create_string_buffer", create_together)
    with ThreadPoolExecutor(2) as pool:
        configs = list(pool.map(driver._launch_config, [grid] * 2, [0] * 2))
    assert all(ctypes.c_void_p.from_buffer_copy(config, 40).value in alive for config in configs)
