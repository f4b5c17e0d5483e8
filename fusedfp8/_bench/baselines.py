"""The GEMMs that fusedfp8 is measured against, and the small kernels that cast for them."""

import ctypes
import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType

import torch

from .._formats.blocks import BLOCK, FP8, ceil_div, round_up
from .._formats.fp8_tensor import FP8Tensor
from .._formats.operand_format import Format
from .._formats.recipe import DEFAULT
from .._jit.render import Program, render
from .._launch.quantize import cast_tokens
from .._launch.steps import launch_once
from .._planning.arguments import Matrix
from .._planning.config import Source
from .._planning.source import Operand

BLOCK_LANES, CTA_THREADS = 8, 128


@functools.cache
def deep_gemm() -> ModuleType | None:
    if importlib.util.find_spec("deep_gemm") is None:
        return None
    module = importlib.import_module("deep_gemm")
    module.set_pdl(True)
    return module


class CastTokens:
    """FP8 tokens in the layout that both libraries take without a further kernel."""

    def __init__(self, m: int, k: int, experts: int = 0) -> None:
        """With `experts`, it is a stack for DeepGEMM's masked kernel."""
        stack = (experts,) if experts else ()
        self.values = torch.empty(*stack, m, k, dtype=FP8, device="cuda")
        self.scale = torch.empty(*stack, k // BLOCK, round_up(m, 4), device="cuda").mT[..., :m, :]

    def fill(self, x: torch.Tensor) -> "CastTokens":
        """One bandwidth-bound kernel, with dependent launch."""
        if x.ndim == 2:
            cast_tokens(x, self.values, self.scale)
        else:
            launch_small_kernel("cast_rows", x, None, self)
        return self


@functools.cache
def _small_kernel(function: str, width: int, stacked_rows: int) -> Program:
    operand = Operand(Format(torch.bfloat16), Source.SHARED_PASS, width)
    values = {"function": function, "width": width, "stacked_rows": stacked_rows, "recipe": DEFAULT, "operand": operand}
    return render("baseline.cu.j2", f"baseline_{function}_{width}", **values)


def launch_small_kernel(
    function: str,
    floats: torch.Tensor,
    other: torch.Tensor | None,
    cast: CastTokens,
    tokens: torch.Tensor | None = None,
) -> None:
    """A function of `baseline.cu.j2`, on all of `cast`'s rows, or on one for each of `tokens`."""
    *stack, m, width = cast.values.shape
    rows = cast.values.numel() // width if tokens is None else len(tokens)
    pointers = (tensor.data_ptr() for tensor in (floats, cast.values, cast.scale))
    matrix = Matrix(*pointers, value_stride=width, scale_block_stride=cast.scale.stride(-1), rows=rows)
    matrix.sources = 0 if tokens is None else tokens.data_ptr()
    row_threads = width // BLOCK * BLOCK_LANES
    threads = row_threads if function == "norm_and_cast" else CTA_THREADS
    parameters = [matrix, ctypes.c_void_p(0 if other is None else other.data_ptr())]
    source = _small_kernel(function, width, m if stack else 0)
    launch_once(source, floats.get_device(), parameters, ceil_div(rows * row_threads, threads), threads)


def fits_a_cta(width: int) -> bool:
    """The small kernels give a warp four whole row blocks, and some give a CTA a whole row."""
    return width % (4 * BLOCK) == 0 and width <= 128 * BLOCK


def cast_whole_rows(x: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    rows, width = x.shape
    matrix = Matrix(x.data_ptr(), values.data_ptr(), scale.data_ptr(), value_stride=width)
    source = _small_kernel("cast_whole_row", width, 0)
    launch_once(source, x.get_device(), [matrix, ctypes.c_void_p()], rows, width // BLOCK * BLOCK_LANES)


Gemm = Callable[[CastTokens, FP8Tensor, torch.Tensor], None]


def deep_gemm_accepts(n: int, k: int) -> bool:
    return deep_gemm() is not None and k % BLOCK == 0 and n % 8 == 0


def _call_deep_gemm(function: str, x: CastTokens, weight: FP8Tensor, *rest: object) -> None:
    getattr(deep_gemm(), function)((x.values, x.scale), (weight.data, weight.scale), *rest, compiled_dims="nk")


run_deep_gemm = functools.partial(_call_deep_gemm, "fp8_gemm_nt")
run_deep_gemm_sorted = functools.partial(_call_deep_gemm, "m_grouped_fp8_gemm_nt_contiguous")
run_deep_gemm_masked = functools.partial(_call_deep_gemm, "fp8_m_grouped_gemm_nt_masked")


def cublaslt_accepts(m: int, n: int, k: int) -> bool:
    return m % 4 == 0 and n % 16 == 0 and k % (4 * BLOCK) == 0


def run_cublaslt(x: CastTokens, weight: FP8Tensor, out: torch.Tensor) -> None:
    torch._scaled_mm(x.values, weight.data.T, x.scale, weight.scale.T, out_dtype=out.dtype, out=out)
