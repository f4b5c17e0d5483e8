"""An expert layer's forward and backward pass, beside compiled BF16 and separate casts around DeepGEMM."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._formats.blocks import BLOCK
from .._functional.experts import moe
from .._launch.routing import combine, swiglu_gradient
from . import baselines
from .baselines import CastTokens, launch_small_kernel
from .experts import TOP_K, Layout, random_routing
from .linear import random_bf16
from .timing import Contender, Method, Row, race
from .warming import Job

STANDARD_STEPS = ((16384, 128, 2048, 768), (16384, 32, 7168, 2048))
UNFUSED = "casts + DeepGEMM"

# Takes x, gate_up, down, the routing weights and dy. Gives the output, and the gradients of the first four.
Step = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]


def _by_autograd(layer: Callable[..., Tensor], *inputs: Tensor) -> Sequence[Tensor]:
    leaves = [each.detach().requires_grad_() for each in inputs[:-1]]
    out = layer(*leaves)
    return out, *torch.autograd.grad(out, leaves, inputs[-1])


def fused(ids: Tensor) -> Step:
    return functools.partial(_by_autograd, lambda x, gate_up, down, scores: moe(x, gate_up, down, ids, scores))


class _Rows(torch.autograd.Function):
    """`x[sources]`, whose gradient gathers too: indexing's own would add by atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, uses: Tensor) -> Tensor:
        ctx.save_for_backward(uses)
        return x[sources]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[ctx.saved_tensors[0]].sum(1), None, None


def in_bf16(ids: Tensor, experts: int) -> Step:
    layout = Layout.of(ids, experts)
    positions, offsets = layout.positions, layout.counts.cumsum(0).int()
    choices = positions.flatten().argsort()
    sources = layout.tokens[choices]

    def layer(x: Tensor, gate_up: Tensor, down: Tensor, scores: Tensor) -> Tensor:
        gate, up = torch._grouped_mm(_Rows.apply(x, sources, positions), gate_up.mT, offsets).chunk(2, -1)
        rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, offsets)
        of_choices: Tensor = _Rows.apply(rows, positions.flatten(), choices[:, None]).unflatten(0, scores.shape)
        return (of_choices * scores[..., None]).sum(1).to(x.dtype)

    return functools.partial(_by_autograd, torch.compile(layer, fullgraph=True, dynamic=False))


class Unfused:
    """Each tensor is cast both ways by one kernel. DeepGEMM can only add its weight gradients to FP32 buffers, and
    those are neither cleared nor rounded on the clock."""

    def __init__(self, ids: Tensor, gate_up: Tensor, down: Tensor) -> None:
        from .triton_expert_casts import Runs  # only CUDA builds of torch bring Triton

        self.layout = layout = Layout.of(ids, len(down), multiple=BLOCK)
        self.lengths = (layout.counts + BLOCK - 1) // BLOCK * BLOCK
        self.runs, self.listed_lengths = Runs.of(self.lengths), self.lengths.tolist()
        self.weight_runs = [Runs.of(torch.full_like(self.lengths, each.shape[1])) for each in (gate_up, down)]
        places = layout.positions.flatten().long()
        self.of_tokens, self.in_place = (
            places.new_full((layout.rows,), -1).index_put_((places,), each) for each in (layout.tokens.long(), places)
        )
        self.gradients = [torch.zeros_like(each, dtype=torch.float32) for each in (gate_up, down)]

    def __call__(self, x: Tensor, gate_up: Tensor, down: Tensor, scores: Tensor, dy: Tensor) -> Sequence[Tensor]:
        from .triton_expert_casts import Cast, cast_rows, cast_stack

        deep_gemm, layout, positions = baselines.deep_gemm(), self.layout, self.layout.positions
        assert deep_gemm is not None

        def product(rows: Cast, stack: Cast) -> Tensor:
            out = x.new_empty(layout.rows, stack[0].shape[1])
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, stack, out, layout.row_experts, compiled_dims="nk")
            return out

        def add_gradient(dy_t: Cast, x_t: Cast, into: Tensor) -> None:
            deep_gemm.k_grouped_fp8_gemm_nt_contiguous(dy_t, x_t, into, self.listed_lengths, self.lengths, into)

        (first, first_t), (second, second_t) = map(cast_stack, (gate_up, down), self.weight_runs)
        x_rows, x_t = cast_rows(x, self.of_tokens, self.runs)
        sums, inner = product(x_rows, first), CastTokens(layout.rows, down.shape[2])
        launch_small_kernel("swiglu_and_cast", sums, positions, inner, layout.tokens)
        out = combine(product((inner.values, inner.scale), second), positions, scores)

        dy_rows, dy_t = cast_rows(dy, self.of_tokens, self.runs)
        d_sums, weighted_inner, d_scores = swiglu_gradient(sums, product(dy_rows, second_t), positions, scores)
        add_gradient(dy_t, cast_rows(weighted_inner, self.in_place, self.runs, along_rows=False)[1], self.gradients[1])
        d_sums_rows, d_sums_t = cast_rows(d_sums, self.in_place, self.runs)
        add_gradient(d_sums_t, x_t, self.gradients[0])
        dx = combine(product(d_sums_rows, first_t), positions, torch.ones_like(scores))
        return out, dx, *self.gradients, d_scores


def random_step(tokens: int, experts: int, hidden: int, intermediate: int) -> tuple[Tensor, list[Tensor]]:
    """The ids, and a step's inputs."""
    ids, scores = random_routing(tokens, experts, TOP_K, skewed=False)
    stacks = (random_bf16(experts, *shape) / 64 for shape in ((2 * intermediate, hidden), (hidden, intermediate)))
    return ids, [random_bf16(tokens, hidden), *stacks, scores, random_bf16(tokens, hidden)]


def _steps(ids: Tensor, gate_up: Tensor, down: Tensor) -> dict[str, Callable[[], Step]]:
    """What makes each contender."""
    steps: dict[str, Callable[[], Step]] = {"fused": lambda: fused(ids), "BF16": lambda: in_bf16(ids, len(down))}
    if baselines.deep_gemm() is not None and down.shape[1] % BLOCK == down.shape[2] % BLOCK == 0:
        steps[UNFUSED] = lambda: Unfused(ids, gate_up, down)
    return steps


def _compile_step(name: str, *case: int) -> None:
    ids, inputs = random_step(*case)
    if make := _steps(ids, *inputs[1:3]).get(name):
        make()(*inputs)
    torch.cuda.synchronize()


def compile_jobs(cases: Iterable[tuple[int, ...]]) -> list[Job]:
    return [functools.partial(_compile_step, name, *case) for case in cases for name in ("fused", "BF16", UNFUSED)]


def against_bf16(tokens: int, experts: int, hidden: int, intermediate: int, method: Method) -> Row:
    """One set of operands serves every call: the standard ones are many times the size of L2."""
    ids, inputs = random_step(tokens, experts, hidden, intermediate)
    steps = {name: make() for name, make in _steps(ids, *inputs[1:3]).items()}

    def contender(step: Step) -> Contender:
        return lambda _: step(*inputs)

    times = race({name: contender(step) for name, step in steps.items()}, 1, method)
    ratios = {f"vs {name}": time / times["fused"] for name, time in times.items() if name != "fused"}
    return Row(tokens, (experts, hidden, intermediate), times, ratios)
