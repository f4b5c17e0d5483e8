"""A decoder block as a serving engine runs it at its best: joined weights, and fused small kernels around each GEMM."""

import ctypes
import functools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._formats.blocks import BLOCK, ceil_div
from .._formats.fp8_tensor import FP8Tensor
from .._functional.dense import quantize_weight
from .._jit.render import Program, render
from .._launch.steps import launch_once
from . import baselines
from .baselines import CastTokens
from .decoder import EPS, DecoderBlock, Shape, copy_queries

VALUES_PER_THREAD, ROWS_PER_THREAD = 8, 2
WARP_THREADS, CAST_THREADS, MAX_THREADS = 32, 128, 1024


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "residual", "gamma", "values", "scales")),
        *((name, ctypes.c_int) for name in ("rows", "width", "scale_stride")),
    )


def accepts(shape: Shape) -> bool:
    """The norm gives a row to a CTA of whole warps, and no block of a joined weight may hold rows of two."""
    whole_warps = shape.hidden % (WARP_THREADS * VALUES_PER_THREAD) == 0
    fits_a_cta = shape.hidden <= MAX_THREADS * VALUES_PER_THREAD
    return whole_warps and fits_a_cta and all(size % BLOCK == 0 for size in shape)


@functools.cache
def small_kernel(function: str) -> Program:
    return render("engine.cu.j2", f"engine_{function}", function=function, eps=EPS, rows_per_thread=ROWS_PER_THREAD)


def launch_cast(function: str, x: Tensor, residual: Tensor | None = None, gamma: Tensor | None = None) -> CastTokens:
    """A function of `engine.cu.j2`, on contiguous BF16."""
    rows, width = len(x), x.shape[1] // 2 if function == "swiglu_cast" else x.shape[1]
    cast, row_threads = CastTokens(rows, width), width // VALUES_PER_THREAD
    pointers = (0 if each is None else each.data_ptr() for each in (x, residual, gamma, cast.values, cast.scale))
    arguments = Arguments(*pointers, rows, width, cast.scale.stride(-1))
    if function == "add_norm_cast":
        ctas, threads = rows, row_threads
    else:
        ctas, threads = ceil_div(ceil_div(rows, ROWS_PER_THREAD) * row_threads, CAST_THREADS), CAST_THREADS
    launch_once(small_kernel(function), x.get_device(), [arguments], ctas, threads)
    return cast


def _joined(*layers: nn.Linear) -> FP8Tensor:
    return quantize_weight(torch.cat([layer.weight.detach() for layer in layers]))


class EngineBlock:
    """Its input is `x + residual`, and so is its output: it returns the next `x`, and changes `residual` in place."""

    def __init__(self, block: DecoderBlock, gemm: baselines.Gemm = baselines.run_deep_gemm) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.gemm, self.queries = gemm, attention.q_proj.out_features
        self.attention_norm, self.mlp_norm = block.input_layernorm.weight, block.post_attention_layernorm.weight
        self.qkv, self.out = _joined(attention.q_proj, attention.k_proj, attention.v_proj), _joined(attention.o_proj)
        self.gate_up, self.down = _joined(mlp.gate_proj, mlp.up_proj), _joined(mlp.down_proj)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        qkv = self._product(launch_cast("add_norm_cast", x, residual, self.attention_norm), self.qkv)
        x = self._product(launch_cast("cast", copy_queries(qkv[:, : self.queries])), self.out)
        gate_up = self._product(launch_cast("add_norm_cast", x, residual, self.mlp_norm), self.gate_up)
        return self._product(launch_cast("swiglu_cast", gate_up), self.down)

    def _product(self, x: CastTokens, weight: FP8Tensor) -> Tensor:
        out = x.values.new_empty(len(x.values), weight.shape[0], dtype=torch.bfloat16)
        self.gemm(x, weight, out)
        return out


def compile_deep_gemm(n: int, k: int, token_counts: Iterable[int]) -> None:
    """It compiles with nvcc, for several seconds a kernel, and keeps the result on disk."""
    weight = quantize_weight(torch.zeros(n, k, dtype=torch.bfloat16, device="cuda"))
    for m in token_counts:
        baselines.run_deep_gemm(CastTokens(m, k), weight, torch.empty(m, n, dtype=torch.bfloat16, device="cuda"))
    torch.cuda.synchronize()
