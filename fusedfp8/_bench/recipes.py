"""The recipes beside each other, and whole-row scales beside `torch._scaled_mm`."""

import torch

from .._formats.blocks import FP8
from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import Recipe
from .._functional.dense import linear, quantize_weight
from . import baselines
from .linear import random_bf16
from .timing import Contender, Method, Row, copies_for, race

RECIPES = {
    "block": Recipe(),
    "pow2": Recipe(power_of_two=True),
    "256": Recipe(block_k=256),
    "token": Recipe("token", "channel"),
    "token,256": Recipe("token", "channel", 256),
}
UNFUSED = "cast + _scaled_mm"


def unfused_whole_rows(x: torch.Tensor, weight: FP8Tensor) -> torch.Tensor:
    """Without `use_fast_accum`, it moves partial sums to FP32 as we do."""
    values, scale = x.new_empty(x.shape, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)
    baselines.cast_whole_rows(x, values, scale)
    return torch._scaled_mm(values, weight.data.T, scale, weight.scale.T, out_dtype=x.dtype, use_fast_accum=False)


def side_by_side(m: int, n: int, k: int, method: Method) -> Row:
    copies = copies_for((m + n) * k)
    x, w = ([random_bf16(rows, k) for _ in range(copies)] for rows in (m, n))
    frozen = {name: [quantize_weight(each, recipe) for each in w] for name, recipe in RECIPES.items()}

    def ours(name: str) -> Contender:
        return lambda i: linear(x[i], frozen[name][i])

    runs = {name: ours(name) for name in RECIPES}
    if n % 16 == 0 and baselines.fits_a_cta(k):
        runs[UNFUSED] = lambda i: unfused_whole_rows(x[i], frozen["token"][i])
    times = race(runs, copies, method)
    ratios = {f"{name} vs block": times["block"] / times[name] for name in list(RECIPES)[1:]}
    if UNFUSED in times:
        ratios["token vs unfused"] = times[UNFUSED] / times["token"]
    exact = x[0].float() @ w[0].float().T
    errors = {name: float((runs[name](0) - exact).norm() / exact.norm()) for name in RECIPES}  # type: ignore[operator]
    return Row(m, (n, k), times, ratios, {"errors, %": " ".join(f"{100 * error:.2f}" for error in errors.values())})
