"""A layer's forward and backward pass, beside BF16 and the unfused FP8 step."""

from typing import TYPE_CHECKING

import torch

from .._autograd.cast_weights import CastWeight
from .._formats.blocks import BLOCK
from .._formats.recipe import DEFAULT, key_of
from .._functional.dense import linear
from .._modules.cast_once import sample_of
from .._torch_ops import dispatch
from . import baselines
from .linear import random_bf16
from .timing import Contender, Method, Row, copies_for, race

if TYPE_CHECKING:
    from .triton_casts import Cast

STANDARD_STEPS = ((8192, 4096, 4096), (8192, 14336, 4096), (4096, 4096, 7168), (4096, 7168, 2048))
MICRO_BATCHES = 4

Step = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # x, the weight and dy; or y and the two gradients


def fused(x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor) -> Step:
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = linear(*leaves)
    assert isinstance(y, torch.Tensor)
    dx, dw = torch.autograd.grad(y, leaves, dy)
    return y, dx, dw


def casting_once(x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor) -> None:
    """The launches of several micro-batches within `cast_once`, which itself refuses to be captured."""
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    values, scale, transposed, _ = dispatch.weight_copies(weight.detach(), DEFAULT)
    vars(weight)["fp8_cast"] = CastWeight(values, scale, transposed, key_of(DEFAULT))
    for _ in range(MICRO_BATCHES):
        torch.autograd.grad(linear(x, weight), (x, weight), dy)
        sample_of(weight)
    dispatch.checksums(weight.detach())


def in_bf16(x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor) -> Step:
    return x @ weight.T, dy @ weight, dy.T @ x


def casts(x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor) -> list["Cast"]:
    from .triton_casts import cast_both_ways  # only CUDA builds of torch bring Triton

    return [*cast_both_ways(x), *cast_both_ways(weight, is_weight=True), *cast_both_ways(dy)]


def gemms(operands: list["Cast"]) -> Step:
    """DeepGEMM writes a weight gradient in FP32 only, so that one is cuBLASLt's. Without DeepGEMM all three are."""
    x, x_t, weight, weight_t, dy, dy_t = operands

    def product(a: "Cast", b: "Cast", by_deep_gemm: bool) -> torch.Tensor:
        out = a[0].new_empty(len(a[0]), len(b[0]), dtype=torch.bfloat16)
        if by_deep_gemm and (deep_gemm := baselines.deep_gemm()):
            deep_gemm.fp8_gemm_nt(a, b, out, compiled_dims="nk")
            return out
        return torch._scaled_mm(a[0], b[0].T, a[1], b[1].T, out_dtype=out.dtype, out=out)

    return product(x, weight, True), product(dy, weight_t, True), product(dy_t, x_t, False)


def against_unfused(m: int, n: int, k: int, method: Method) -> Row:
    copies = copies_for(m * k + n * k + m * n)
    steps = [(random_bf16(m, k), random_bf16(n, k), random_bf16(m, n)) for _ in range(copies)]
    runs: dict[str, Contender] = {"fused": lambda i: fused(*steps[i]), "BF16": lambda i: in_bf16(*steps[i])}
    if all(size % (4 * BLOCK) == 0 for size in (m, n, k)):
        already_cast = [casts(*step) for step in steps]
        runs["casts + GEMMs"] = lambda i: gemms(casts(*steps[i]))
        runs["GEMMs alone"] = lambda i: gemms(already_cast[i])
    times = race(runs, copies, method)
    # Apart, since its longer burst would leave the card slower for the next contender.
    times["cast once"] = race({"": lambda i: casting_once(*steps[i])}, copies, method)[""] / MICRO_BATCHES
    ratios = {f"vs {name}": times[name] / times["fused"] for name in ("casts + GEMMs", "BF16") if name in times}
    return Row(m, (n, k), times, ratios)
