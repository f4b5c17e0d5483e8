"""One small call of every kind, for the hazards that apply to all of them.

Sizes are ragged, tile counts odd, and routings hold empty experts and values out of range.
"""

from collections.abc import Callable
from typing import NamedTuple

import oracle
import torch

import fusedfp8
from fusedfp8 import Recipe, epilogues, linear, prologues, quantize_weight

N, K, FP4_K, EXPERTS = 648, 712, 736, 5


class Workload(NamedTuple):
    x: torch.Tensor  # `run` reads it afresh on every call
    run: Callable[[], list[torch.Tensor]]  # the first result has a row for each of x's
    gradient: str = ""  # names the GEMM whose kernels `on_every_kernel` should vary


def dense(m, device, frozen=True, recipe=None):
    x, w = oracle.tokens(m, K, device), oracle.weights(N, K, device)
    w = quantize_weight(w, recipe) if frozen else w
    return Workload(x, lambda: [linear(x, w, recipe=recipe)])


def fp8_tokens(m, device):
    x, w = oracle.tokens(m, K, device), quantize_weight(oracle.weights(N, K, device))
    return Workload(x, lambda: [linear(fusedfp8.quantize(x), w)])


def gated(m, device):
    x, w, gamma = (
        oracle.tokens(m, K, device),
        quantize_weight(oracle.weights(768, K, device)),
        torch.rand(K, device=device),
    )
    ops = {"prologue": prologues.rms_norm(gamma), "epilogue": epilogues.swiglu(), "out_dtype": oracle.FP8}
    return Workload(x, lambda: [linear(x, w, **ops).dequantize()])


def joint(m, device, frozen=True, recipe=None):
    x, ws = oracle.tokens(m, K, device), [oracle.weights(n, K, device) for n in (N, 72, 264)]
    ws = [quantize_weight(w, recipe) for w in ws] if frozen else ws
    biases = [torch.randn(N, device=device), None, torch.randn(264, device=device)]
    return Workload(x, lambda: list(linear(x, ws, biases, recipe=recipe)))


def training(m, device, gradient, wanted=slice(3)):
    x, w, dy = oracle.tokens(m, K, device), oracle.weights(N, K, device), oracle.tokens(m, N, device)

    def run():
        inputs = [each.detach() for each in (x, w, dy[0])]
        leaves = [each.requires_grad_() for each in inputs[wanted]]
        out = linear(*inputs)
        return [out.detach(), *torch.autograd.grad(out, leaves, dy)]

    return Workload(x, run, gradient)


def gated_training(m, device):
    x, dy = oracle.tokens(m, K, device), oracle.tokens(m, 256, device)
    weights, norm = [oracle.weights(256, K, device) for _ in range(2)], prologues.channel_scale(x.new_ones(K))

    def run():
        leaves = [each.detach().requires_grad_() for each in (x, *weights)]
        out = linear(leaves[0], leaves[1:], prologue=norm, epilogue=epilogues.swiglu())
        return [out.detach(), *torch.autograd.grad(out, leaves, dy)]

    return Workload(x, run, "input")


def grouped(m, device, frozen=True, recipe=None):
    x, w = oracle.tokens(m, K, device), oracle.stack(EXPERTS, N, K, device)
    w = quantize_weight(w, recipe) if frozen else w
    offsets = torch.tensor([-3, m // 3, m // 4, m - 1, m + 99], device=device)
    return Workload(x, lambda: [fusedfp8.grouped_linear(x, w, offsets, recipe=recipe)])


def masked(m, device):
    most = -(-m // EXPERTS)
    x, w = oracle.tokens(EXPERTS * most, K, device), quantize_weight(oracle.stack(EXPERTS, N, K, device))
    counts = torch.tensor([most + 7, most, 0, most // 2, -1], device=device)

    def run():
        out = x.new_zeros(EXPERTS, most, N)
        return [fusedfp8.masked_linear(x.view(EXPERTS, most, K), w, counts, out=out).flatten(0, 1)]

    return Workload(x, run)


def moe(m, device):
    x, ids = oracle.tokens(m, K, device), torch.randint(-1, EXPERTS + 1, (m, 3), device=device)
    ids[:, 0], scores = 1, torch.rand(m, 3, device=device)
    weights = [quantize_weight(oracle.stack(EXPERTS, *shape, device)) for shape in ((512, K), (K, 256))]
    return Workload(x, lambda: [fusedfp8.moe(x, *weights, ids, scores)])


def moe_training(m, device):
    x, dy, ids = oracle.tokens(m, K, device), oracle.tokens(m, K, device), torch.randint(-1, EXPERTS + 1, (m, 3))
    ids[:, 0], scores = 1, torch.rand(m, 3, device=device)
    ids, weights = ids.to(device), [oracle.stack(EXPERTS, *shape, device) for shape in ((512, K), (K, 256))]

    def run():
        leaves = [each.detach().requires_grad_() for each in (x, *weights, scores)]
        out = fusedfp8.moe(*leaves[:3], ids, leaves[3])
        return [out.detach(), *torch.autograd.grad(out, leaves, dy)]

    return Workload(x, run, "input")


def fp4(m, device):
    x, w = oracle.tokens(m, FP4_K, device), oracle.fp4(N, FP4_K, device=device)
    return Workload(x, lambda: [linear(x, w)])


def fp4_moe(m, device):
    x, ids = oracle.tokens(m, FP4_K, device), torch.randint(-1, EXPERTS + 1, (m, 3), device=device)
    ids[:, 0], scores, bias = 1, torch.rand(m, 3, device=device), torch.randn(EXPERTS, 576, device=device)
    gate_up = oracle.fp4(EXPERTS, 576, FP4_K, device=device, interleaved=True)
    down = oracle.fp4(EXPERTS, FP4_K, 288, device=device)
    return Workload(x, lambda: [fusedfp8.moe(x, gate_up, down, ids, scores, gate_up_bias=bias)])


WHOLE_ROWS, WIDE = Recipe("token", "channel"), Recipe(block_k=256)
# Each takes a token count and a device.
WORKLOADS = {
    "frozen": dense,
    "float": lambda *given: dense(*given, frozen=False),
    "fp8_tokens": fp8_tokens,
    "gated": gated,
    "joint": joint,
    "joint_float": lambda *given: joint(*given, frozen=False),
    "whole_rows": lambda *given: dense(*given, frozen=False, recipe=WHOLE_ROWS),
    "wide_blocks": lambda *given: dense(*given, frozen=False, recipe=WIDE),
    "input_gradient": lambda *given: training(*given, "input"),
    "weight_gradient": lambda *given: training(*given, "weight"),
    "weight_gradient_alone": lambda *given: training(*given, "weight", slice(1, 3)),
    "gated_training": gated_training,
    "grouped": grouped,
    "grouped_float": lambda *given: grouped(*given, frozen=False),
    "grouped_whole_rows": lambda *given: grouped(*given, recipe=WHOLE_ROWS),
    "masked": masked,
    "moe": moe,
    "moe_training": moe_training,
    "fp4": fp4,
    "fp4_moe": fp4_moe,
}


def differing(results, expected):
    """Counted on the device, with no host sync."""
    return sum((a != b).sum() for a, b in zip(results, expected, strict=True))
