"""The GEMMs that fusedfp8 is measured against, and the buffers a separate cast fills for them."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType

import torch

from .._base.blocks import BLOCK, FP8, round_up
from .._base.fp8_tensor import FP8Tensor
from .._kernels.quantize import cast_tokens


@functools.cache
def deep_gemm() -> ModuleType | None:
    if importlib.util.find_spec("deep_gemm") is None:
        return None
    module = importlib.import_module("deep_gemm")
    module.set_pdl(True)
    return module


class CastTokens:
    """FP8 tokens in the layout that both libraries take without a further kernel."""

    def __init__(self, m: int, k: int) -> None:
        self.values = torch.empty(m, k, dtype=FP8, device="cuda")
        self.scale = torch.empty(k // BLOCK, round_up(m, 4), device="cuda").T[:m]

    def fill(self, x: torch.Tensor) -> "CastTokens":
        """One bandwidth-bound kernel, with dependent launch."""
        cast_tokens(x, self.values, self.scale)
        return self


Gemm = Callable[[CastTokens, FP8Tensor, torch.Tensor], None]


def deep_gemm_accepts(n: int, k: int) -> bool:
    return deep_gemm() is not None and k % BLOCK == 0 and n % 8 == 0


def run_deep_gemm(x: CastTokens, weight: FP8Tensor, out: torch.Tensor) -> None:
    module = deep_gemm()
    assert module
    module.fp8_gemm_nt((x.values, x.scale), (weight.data, weight.scale), out, compiled_dims="nk")


def cublaslt_accepts(m: int, n: int, k: int) -> bool:
    return m % 4 == 0 and n % 16 == 0 and k % (4 * BLOCK) == 0


def run_cublaslt(x: CastTokens, weight: FP8Tensor, out: torch.Tensor) -> None:
    torch._scaled_mm(x.values, weight.data.T, x.scale, weight.scale.T, out_dtype=out.dtype, out=out)
