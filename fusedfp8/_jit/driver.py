"""The CUDA driver: contexts, loading and launching. Nothing here runs at import, so a process may fork first."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import c_int, c_void_p
from typing import Any, NamedTuple, TypeVar

import torch
from cuda.bindings import driver
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from .cache import cubin_for_launch
from .render import Program

Result = TypeVar("Result")
Handle = c_void_p

SHARED_BYTES_LIMIT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
MOST_SHARED_BYTES = 227 * 1024
# The driver tells what fits only of a kernel. It assembles this one itself, so no cache need hold it.
EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"
# `CUlaunchConfig` and `CUlaunchAttribute`. The binding takes longer to fill them in than a launch does.
_pack_config, _pack_attribute = struct.Struct("7I2PI0P").pack, struct.Struct("i4x3I52x").pack


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {driver.CUresult(result[0]).name}")
    return result[1] if len(result) > 1 else None


# The binding builds objects around every argument and result, which takes longer than these calls do.
# It also cannot align a tensor map.
_PARAMETERS: dict[str, list[Any]] = {
    "cuStreamGetCaptureInfo": [c_void_p, ctypes.POINTER(c_int), ctypes.POINTER(ctypes.c_uint64), *[c_void_p] * 3],
    "cuStreamIsCapturing": [c_void_p, ctypes.POINTER(c_int)],
    "cuStreamGetId": [c_void_p, ctypes.POINTER(ctypes.c_uint64)],
    # Converting arguments would double the time of these. So an int is a C int, and an address must be a ctypes object.
    "cuCtxGetDevice": [],
    "cuLaunchKernelEx": [],
    "cuTensorMapEncodeTiled": [],
}


@functools.cache
def function(name: str) -> Any:
    """A driver function as CUDA 12.0 declares it, which returns its status."""
    address = checked(driver.cuGetProcAddress(name.encode(), 12000, 0))
    return ctypes.CFUNCTYPE(c_int, *_PARAMETERS[name])(int(address))


def current_stream(device: int) -> int:
    # `torch.cuda.current_stream` builds an object, which takes a tenth of a whole call's host time.
    return torch._C._cuda_getCurrentRawStream(device)


def empty(device: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """As Inductor's code allocates, in a third of the time of `torch.empty`. That serves only torch's own device."""
    if torch._C._cuda_getDevice() == device:
        return _empty_strided_cuda(shape, strides, dtype)  # type: ignore[no-any-return]
    return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", device))


def is_current(device: int) -> bool:
    """Whether this thread has a context on the device. Any will do, so a green context keeps its launches."""
    current = c_int()
    return not function("cuCtxGetDevice")(ctypes.byref(current)) and current.value == device


@functools.cache
def _primary_context(device: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))


def on_device(device: int, run: Callable[..., Result], *arguments: Any) -> Result:
    """A tensor's device need not be the current one, and a new thread has no context at all."""
    if is_current(device):
        return run(*arguments)
    before = checked(driver.cuCtxGetCurrent())
    try:
        checked(driver.cuCtxSetCurrent(_primary_context(device)))
        return run(*arguments)
    finally:
        checked(driver.cuCtxSetCurrent(before))


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Lets this thread load and allocate while a CUDA graph is being captured."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        checked(driver.cuThreadExchangeStreamCaptureMode(before))


@functools.cache
def _kernel(program: Program) -> Any:
    library = checked(driver.cuLibraryLoadData(cubin_for_launch(program), [], [], 0, [], [], 0))
    return checked(driver.cuLibraryGetKernel(library, program.name.encode()))


@functools.cache
def load(program: Program, device: int, shared_bytes: int) -> Handle:
    """The kernel's handle. It belongs to no context, so a launch runs in its stream's. The device must be current."""
    with outside_capture():
        kernel = _kernel(program)
        checked(
            driver.cuKernelSetAttribute(SHARED_BYTES_LIMIT, shared_bytes, kernel, checked(driver.cuDeviceGet(device)))
        )
        checked(driver.cuKernelGetFunction(kernel))  # loads it now, and not in a launch that is being captured
        return Handle(int(kernel))


class Grid(NamedTuple):
    ctas: tuple[int, int]
    threads: int
    shared_bytes: int = 0
    clustered: bool = False  # each row of CTAs is a cluster
    cooperative: bool = False  # it starts only once all its CTAs can, so they may wait for each other


# Configs point into these for good. A cache cannot own them: of two threads that miss it together, it keeps one result.
_attribute_buffers: dict[bytes, Any] = {}


@functools.cache
def _attributes(cluster: int, cooperative: bool) -> tuple[int, int]:
    """Their address and their number."""
    names = driver.CUlaunchAttributeID
    # Every kernel waits for its predecessor before it touches what that one uses, so it may always start early.
    attributes = [_pack_attribute(names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)]
    if cluster:
        attributes.append(_pack_attribute(names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster, 1, 1))
    if cooperative:
        attributes.append(_pack_attribute(names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1, 0, 0))
    packed = b"".join(attributes)
    return ctypes.addressof(_attribute_buffers.setdefault(packed, ctypes.create_string_buffer(packed))), len(attributes)


def _launch_config(grid: Grid, stream: int) -> bytes:
    (across, down), threads, shared_bytes, clustered, cooperative = grid
    attributes, count = _attributes(clustered and across, cooperative)
    return _pack_config(across, down, 1, threads, 1, 1, shared_bytes, stream, attributes, count)


def resident_clusters(device: int, sizes: Iterable[int]) -> tuple[int, ...]:
    """For each size, how many clusters the card holds at once if each CTA fills an SM."""
    before = checked(driver.cuCtxGetCurrent())
    try:
        checked(driver.cuCtxSetCurrent(_primary_context(device)))  # the current one may be green
        with outside_capture():
            kernel = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(EMPTY_KERNEL)), b"empty"))
            checked(driver.cuFuncSetAttribute(kernel, SHARED_BYTES_LIMIT, MOST_SHARED_BYTES))
            return tuple(_active_clusters(kernel, Grid((size, 1), 32, MOST_SHARED_BYTES, True)) for size in sizes)
    finally:
        checked(driver.cuCtxSetCurrent(before))


def _active_clusters(kernel: Any, grid: Grid) -> int:
    packed = ctypes.create_string_buffer(_launch_config(grid, 0))
    config = driver.CUlaunchConfig(_ptr=ctypes.addressof(packed))
    return int(checked(driver.cuOccupancyMaxActiveClusters(kernel, config)))


def is_green(stream: int) -> bool:
    """Whether its launches run in a green context, which has only some of the SMs."""
    return bool(int(checked(driver.cuStreamGetGreenCtx(stream))))


def launch(kernel: Handle, grid: Grid, stream: int, parameters: Sequence[bytes]) -> None:
    """The device must be current."""
    count = len(parameters)  # a GEMM has one, and an array takes three times as long to make
    pointers = ctypes.byref(ctypes.c_char_p(parameters[0])) if count == 1 else (ctypes.c_char_p * count)(*parameters)
    if status := function("cuLaunchKernelEx")(_launch_config(grid, stream), kernel, pointers, None):
        checked((status,))


def prepare(kernel: Handle, grid: Grid, device: int) -> Callable[[bytes], None]:
    """Launches on torch's stream of that moment, given the kernel's only parameter. The device must then be current."""
    launch_kernel, config_for = function("cuLaunchKernelEx"), functools.cache(functools.partial(_launch_config, grid))

    def start(parameter: bytes) -> None:
        config = config_for(current_stream(device))
        if status := launch_kernel(config, kernel, ctypes.byref(ctypes.c_char_p(parameter)), None):
            checked((status,))

    return start
