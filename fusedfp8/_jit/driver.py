"""The CUDA driver: contexts, loading and launching. Nothing here runs at import, so a process may fork first."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from .cache import cubin_for_launch
from .render import Source


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {driver.CUresult(result[0]).name}")
    return result[1] if len(result) > 1 else None


def current_stream(device: int) -> int:
    # `torch.cuda.current_stream` builds an object, which takes a tenth of a whole call's host time.
    return torch._C._cuda_getCurrentRawStream(device)


@functools.cache
def primary_context(device: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))


def is_current(context: Any) -> bool:
    return bool(driver.cuCtxGetCurrent()[1] == context)


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """The tensor's device need not be the current one, and a new thread has no context at all."""
    checked(driver.cuCtxPushCurrent(primary_context(device)))
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent())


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
def _kernel(source: Source) -> Any:
    library = checked(driver.cuLibraryLoadData(cubin_for_launch(source), [], [], 0, [], [], 0))
    return checked(driver.cuLibraryGetKernel(library, source.name.encode()))


@functools.cache
def load(source: Source, device: int, shared_bytes: int) -> Any:
    with on_device(device), outside_capture():
        function = checked(driver.cuKernelGetFunction(_kernel(source)))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
        return function


class Launcher:
    """A launch that can be repeated. It reads `parameters` each time, so it belongs to one thread."""

    def __init__(
        self,
        source: Source,
        device: int,
        parameters: Sequence[Any],
        *,
        grid: tuple[int, int],
        threads: int,
        shared_bytes: int = 0,
        clustered: bool = False,
    ) -> None:
        self.function = load(source, device, shared_bytes)
        self.parameters = parameters
        self.addresses = (ctypes.c_void_p * len(parameters))(*map(ctypes.addressof, parameters))
        self.address = ctypes.addressof(self.addresses)
        self.stream = 0

        # Every kernel waits for its predecessor before it touches memory, so it may always start early.
        attributes = [driver.CUlaunchAttribute()]
        attributes[0].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[0].value.programmaticStreamSerializationAllowed = 1
        if clustered:
            attributes.append(driver.CUlaunchAttribute())
            attributes[1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = attributes[1].value.clusterDim
            size.x, size.y, size.z = grid[0], 1, 1
        self.config = driver.CUlaunchConfig()
        self.config.gridDimX, self.config.gridDimY, self.config.gridDimZ = *grid, 1
        self.config.blockDimX, self.config.blockDimY, self.config.blockDimZ = threads, 1, 1
        self.config.sharedMemBytes = shared_bytes
        self.config.attrs, self.config.numAttrs = attributes, len(attributes)

    def __call__(self, stream: int) -> None:
        if stream != self.stream:
            self.config.hStream, self.stream = driver.CUstream(stream), stream
        checked(driver.cuLaunchKernelEx(self.config, self.function, self.address, 0))


def launch_once(source: Source, device: int, parameters: Sequence[Any], ctas: int, threads: int) -> None:
    with on_device(device):
        Launcher(source, device, parameters, grid=(ctas, 1), threads=threads)(current_stream(device))
