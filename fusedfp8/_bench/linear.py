"""One linear layer: fusedfp8 beside BF16 and the unfused FP8 pipelines."""

import torch

from .._base.fp8_tensor import FP8Tensor
from .._torch.functional import linear, quantize_weight
from . import baselines
from .baselines import CastTokens
from .timing import Contender, Method, copies_for, race

STANDARD_WEIGHTS = ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048))
STANDARD_TOKENS = (1, 16, 64, 128, 512, 4096)


def random_bf16(*shape: int) -> torch.Tensor:
    # Zeros would draw less power, and so run at higher clocks.
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def frozen_copies(weight: torch.Tensor, copies: int) -> list[FP8Tensor]:
    return [quantize_weight(weight) for _ in range(copies)]


def contenders(m: int, n: int, k: int) -> tuple[dict[str, Contender], int]:
    copies = copies_for((m + n) * k)
    x, w = ([random_bf16(rows, k) for _ in range(copies)] for rows in (m, n))
    frozen = [quantize_weight(each) for each in w]
    out, scratch = torch.empty(m, n, dtype=torch.bfloat16, device="cuda"), CastTokens(m, k)

    runs: dict[str, Contender] = {
        "frozen": lambda i: linear(x[i], frozen[i]),
        "unfrozen": lambda i: linear(x[i], w[i]),
        "BF16": lambda i: torch.mm(x[i], w[i].T, out=out),
    }
    if baselines.cublaslt_accepts(m, n, k):
        runs["cast + cuBLASLt"] = lambda i: baselines.run_cublaslt(scratch.fill(x[i]), frozen[i], out)
    if baselines.deep_gemm_accepts(n, k):
        already_cast = [CastTokens(m, k).fill(each) for each in x]
        runs["cast + DeepGEMM"] = lambda i: baselines.run_deep_gemm(scratch.fill(x[i]), frozen[i], out)
        runs["DeepGEMM alone"] = lambda i: baselines.run_deep_gemm(already_cast[i], frozen[i], out)
    return runs, copies


def measure(m: int, n: int, k: int, method: Method) -> tuple[dict[str, float], dict[str, float]]:
    """Microseconds, and speed-ups."""
    times = race(*contenders(m, n, k), method)
    unfused = [time for name, time in times.items() if name.startswith("cast +")]
    ratios = {"vs unfused": min(unfused) / times["frozen"]} if unfused else {}
    return times, ratios | {"vs BF16": times["BF16"] / times["frozen"], "unfrozen vs BF16": times["BF16"] / times["unfrozen"]}
