"""NVRTC. It needs neither a GPU nor the CUDA toolkit."""

import functools
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from .render import Program, headers

OPTIONS = (
    "-arch=sm_90a",
    "-std=c++17",
    "--fmad=false",  # contraction is left to the source, or two kernels could round one op differently
    "--diag-suppress=128",  # unreachable code, which an early return on a constant is meant to produce
    "--diag-error=117,940",  # a bare `return`, and a path with none: the function's value would be undefined
    "--ptxas-options=-v",
)
# NVRTC's own cache calls `cuInit`, after which a forked child cannot use the GPU. Older versions refuse `--no-cache`.
FIRST_WITH_A_CACHE = (12, 9)
OLDEST = (12, 8)  # the first whose PTX has relaxed barrier operations and `sync_restrict` fences


class CompileError(RuntimeError):
    """A kernel did not compile, or strict mode forbade compiling it."""


class Compiled(NamedTuple):
    cubin: bytes
    log: str
    ptx: bytes = b""


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {status.name}")
    return values[0] if len(values) == 1 else values


@functools.cache
def nvrtc_version() -> str:
    try:
        major, minor = _checked(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise CompileError("NVRTC was not found: install a CUDA build of torch, or fusedfp8's `nvrtc` extra") from error
    return f"{major}.{minor}"


def _options() -> list[bytes]:
    version = tuple(map(int, nvrtc_version().split(".")))
    if version < OLDEST:
        raise CompileError(
            f"the kernels need NVRTC 12.8 or later, not {nvrtc_version()}: install a torch built for a newer CUDA"
        )
    options = (*OPTIONS, "--no-cache") if version >= FIRST_WITH_A_CACHE else OPTIONS
    return [option.encode() for option in options]


def _output(program: Any, get_size: Any, get: Any) -> bytes:
    output = bytearray(_checked(get_size(program)))
    _checked(get(program, output))
    return bytes(output)


def compile_source(source: Program) -> Compiled:
    options = _options()
    names, texts = ([text.encode() for text in column] for column in zip(*headers().items()))
    program = _checked(
        nvrtc.nvrtcCreateProgram(source.text.encode(), f"{source.name}.cu".encode(), len(names), texts, names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        report = (
            _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            .rstrip(b"\0")
            .decode(errors="replace")
        )
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{source.name} did not compile:\n{report}")
        cubin = _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(cubin, report, _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
