"""`FusedFP8MLP` beside the five launches that serving engines run."""

import functools

import torch
from torch.nn import functional

from .._formats.blocks import BLOCK
from .._formats.fp8_tensor import FP8Tensor
from .._modules.mlp import FusedFP8MLP
from . import baselines
from .baselines import CastTokens, launch_small_kernel
from .linear import random_bf16
from .timing import Contender, Method, Row, copies_for, race

STANDARD_MLPS = ((4096, 14336), (7168, 2048))


class UnfusedMLP:
    """Norm and cast, GEMM, SwiGLU and cast, GEMM, add."""

    def __init__(self, m: int, hidden: int, intermediate: int, gemm: baselines.Gemm) -> None:
        self.gemm = gemm
        self.normed, self.gated = CastTokens(m, hidden), CastTokens(m, intermediate)
        self.gate_up, self.out = random_bf16(m, 2 * intermediate), random_bf16(m, hidden)

    def __call__(self, x: torch.Tensor, mlp: FusedFP8MLP) -> torch.Tensor:
        gate_up, down = (
            FP8Tensor(getattr(mlp, name), getattr(mlp, f"{name}_scale_inv")) for name in ("gate_up", "down")
        )
        launch_small_kernel("norm_and_cast", x, mlp.norm_weight, self.normed)
        self.gemm(self.normed, gate_up, self.gate_up)
        launch_small_kernel("swiglu_and_cast", self.gate_up, None, self.gated)
        self.gemm(self.gated, down, self.out)
        launch_small_kernel("add_in_place", self.out, x, self.normed)
        return self.out


def in_bf16(x: torch.Tensor, mlp: FusedFP8MLP) -> torch.Tensor:
    normed = functional.rms_norm(x, x.shape[-1:], mlp.norm_weight, mlp.eps)
    gate, up = functional.linear(normed, mlp.gate_up).chunk(2, -1)
    return torch.addmm(x, functional.silu(gate) * up, mlp.down.T)


def against_unfused(m: int, hidden: int, intermediate: int, method: Method) -> Row:
    copies = copies_for(3 * hidden * intermediate)
    x = [random_bf16(m, hidden) for _ in range(copies)]
    new = functools.partial(FusedFP8MLP, hidden, intermediate, device="cuda", dtype=torch.bfloat16)
    floats, frozen = [new() for _ in range(copies)], [new().freeze() for _ in range(copies)]

    def unfused(gemm: baselines.Gemm) -> Contender:
        pipeline = UnfusedMLP(m, hidden, intermediate, gemm)
        return lambda i: pipeline(x[i], frozen[i])

    runs: dict[str, Contender] = {"fused": lambda i: frozen[i](x[i]), "BF16": lambda i: in_bf16(x[i], floats[i])}
    if baselines.fits_a_cta(hidden) and intermediate % (4 * BLOCK) == 0:
        if baselines.cublaslt_accepts(m, hidden, intermediate):
            runs["unfused, cuBLASLt"] = unfused(baselines.run_cublaslt)
        if baselines.deep_gemm_accepts(hidden, intermediate):
            runs["unfused, DeepGEMM"] = unfused(baselines.run_deep_gemm)
    with torch.no_grad():
        times = race(runs, copies, method)
    pipelines = [time for name, time in times.items() if name.startswith("unfused")]
    ratios = {"vs unfused": min(pipelines) / times["fused"]} if pipelines else {}
    return Row(m, (hidden, intermediate), times, ratios | {"vs BF16": times["BF16"] / times["fused"]})
