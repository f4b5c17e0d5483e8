"""Expert layers and grouped GEMMs, beside BF16 and separate casts around DeepGEMM."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from .._formats.blocks import BLOCK, ceil_div, round_up
from .._formats.fp8_tensor import FP8Tensor
from .._functional.dense import quantize_weight
from .._functional.experts import grouped_linear, masked_linear, moe
from .._launch.routing import combine
from . import baselines
from .baselines import CastTokens, launch_small_kernel
from .linear import random_bf16
from .timing import Contender, Method, Row, copies_for, race
from .warming import Job

# Tokens, experts, hidden, intermediate: Qwen3-30B-A3B, and an eighth of DeepSeek-V3's experts.
STANDARD_LAYERS = (
    *((tokens, 128, 2048, 768) for tokens in (1, 32, 4096)),
    *((tokens, 32, 7168, 2048) for tokens in (32, 4096)),
)
# What tensor parallelism leaves of large experts. The ninth choice is the shared one.
THIN_LAYERS, THIN_TOP_K = tuple((tokens, 256, 6144, 256) for tokens in (1, 8, 1024, 4096)), 9
# DeepGEMM's own tables: rows for each expert, experts, N, K.
_TABLE_WEIGHTS = ((4096, 7168), (7168, 2048))
SORTED_TABLE = tuple((*group, *shape) for group in ((8192, 4), (4096, 8)) for shape in _TABLE_WEIGHTS)
MASKED_TABLE = tuple((*group, *shape) for group in ((1024, 1), (512, 2), (256, 4)) for shape in _TABLE_WEIGHTS)
TOP_K = 8
DECODE_TOKENS = 128  # up to here the masked kernel is raced too


class Layout(NamedTuple):
    """Where a baseline keeps each choice's row. It is worked out before the clock starts."""

    rows: int
    positions: torch.Tensor
    tokens: torch.Tensor  # of each choice
    counts: torch.Tensor
    row_experts: torch.Tensor  # -1 in the padding

    @classmethod
    def of(cls, ids: torch.Tensor, experts: int, *, multiple: int = 1, max_m: int = 0) -> "Layout":
        """Each expert gets `max_m` rows, or as many as it needs in whole multiples."""
        flat = ids.flatten()
        counts = flat.bincount(minlength=experts)
        room = torch.full_like(counts, max_m) if max_m else (counts + multiple - 1) // multiple * multiple
        padding = room - counts
        positions = flat.argsort(stable=True).argsort() + (padding.cumsum(0) - padding)[flat]
        row_experts = flat.new_full((int(room.sum()),), -1).index_put_((positions,), flat)
        tokens = torch.arange(len(flat), device=ids.device) // ids.shape[1]
        return cls(len(row_experts), positions.view_as(ids).int(), tokens.int(), counts.int(), row_experts.int())


def unfused_layer(
    x: torch.Tensor, weights: list[FP8Tensor], layout: Layout, scores: torch.Tensor, masked: bool = False
) -> torch.Tensor:
    """Gather and cast, GEMM, SwiGLU and cast, GEMM, combine. The casts skip the padding."""
    for function, weight in zip(("cast_rows", "swiglu_and_cast"), weights):
        experts, n, k = weight.shape
        cast = CastTokens(layout.rows // experts, k, experts) if masked else CastTokens(layout.rows, k)
        launch_small_kernel(function, x, layout.positions, cast, layout.tokens)
        x = x.new_empty(*cast.values.shape[:-1], n)
        if masked:
            baselines.run_deep_gemm_masked(cast, weight, x, layout.counts, ceil_div(layout.positions.numel(), experts))
        else:
            baselines.run_deep_gemm_sorted(cast, weight, x, layout.row_experts)
    return combine(x, layout.positions, scores)


def layer_in_bf16(
    x: torch.Tensor, weights: list[torch.Tensor], layout: Layout, scores: torch.Tensor
) -> functools.partial[torch.Tensor]:
    sources, offsets = layout.tokens[layout.positions.flatten().argsort()], layout.counts.cumsum(0).int()

    def run(gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
        gate, up = torch._grouped_mm(x[sources], gate_up.mT, offsets).chunk(2, -1)
        return combine(torch._grouped_mm(functional.silu(gate) * up, down.mT, offsets), layout.positions, scores)

    return functools.partial(run, *weights)


def random_routing(tokens: int, experts: int, top_k: int, skewed: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Skewed, an expert's popularity falls as 1 / rank."""
    popularity = torch.arange(1, experts + 1, device="cuda") ** -float(skewed)
    ids = popularity.expand(tokens, -1).multinomial(min(top_k, experts))
    return ids, torch.rand(ids.shape, device="cuda").softmax(-1)


def _warm_layers(
    tokens: int, experts: int, hidden: int, intermediate: int, skewed: bool, top_k: int
) -> list[dict[str, functools.partial[torch.Tensor]]]:
    """Every contender, on each set of operands."""
    expert_bytes, shapes = 3 * hidden * intermediate, ((2 * intermediate, hidden), (hidden, intermediate))
    stacks = [
        [random_bf16(experts, *shape) / 64 for shape in shapes] for _ in range(copies_for(experts * expert_bytes))
    ]
    frozen_stacks = [[quantize_weight(each) for each in stack] for stack in stacks]
    races = baselines.deep_gemm() is not None and hidden % BLOCK == intermediate % BLOCK == 0

    def pipelines(index: int) -> dict[str, functools.partial[torch.Tensor]]:
        x, (ids, scores) = random_bf16(tokens, hidden), random_routing(tokens, experts, top_k, skewed)
        floats, frozen = stacks[index % len(stacks)], frozen_stacks[index % len(stacks)]
        runs = {
            "fused": functools.partial(moe, x, frozen[0], frozen[1], ids, scores),
            "BF16": layer_in_bf16(x, floats, Layout.of(ids, experts), scores),
        }
        if races:
            layout = Layout.of(ids, experts, multiple=BLOCK)
            runs["casts + DeepGEMM"] = functools.partial(unfused_layer, x, frozen, layout, scores)
        if races and tokens <= DECODE_TOKENS:
            layout = Layout.of(ids, experts, max_m=round_up(tokens, BLOCK))
            runs["casts + DeepGEMM masked"] = functools.partial(unfused_layer, x, frozen, layout, scores, True)
        return runs

    copies = [pipelines(i) for i in range(copies_for(min(experts, tokens * top_k) * expert_bytes))]
    for each in copies:  # another routing can need another of DeepGEMM's kernels
        for run in each.values():
            run()
    torch.cuda.synchronize()
    return copies


def _compile_layer(*case: Any) -> None:
    _warm_layers(*case)


def compile_jobs(cases: Iterable[tuple[int, ...]], skewed: bool = False, top_k: int = TOP_K) -> list[Job]:
    return [functools.partial(_compile_layer, *case, skewed, top_k) for case in cases]


def layer_against_unfused(
    tokens: int, experts: int, hidden: int, intermediate: int, method: Method, skewed: bool = False, top_k: int = TOP_K
) -> Row:
    copies = _warm_layers(tokens, experts, hidden, intermediate, skewed, top_k)

    def contender(name: str) -> Contender:
        return lambda i: copies[i][name]()

    times = race({name: contender(name) for name in copies[0]}, len(copies), method)
    return Row(tokens, (experts, hidden, intermediate), times, _against("fused", times))


def gemm_against_unfused(rows: int, experts: int, n: int, k: int, method: Method, masked: bool = False) -> Row:
    """Every expert has `rows` rows."""
    copies = range(copies_for(experts * (rows + n) * k))
    leading = (experts, rows) if masked else (experts * rows,)
    x, weights = (
        [random_bf16(*leading, k) for _ in copies],
        [quantize_weight(random_bf16(experts, n, k)) for _ in copies],
    )
    counts = torch.full((experts,), rows, dtype=torch.int32, device="cuda")
    offsets, row_experts = counts.cumsum(0).int(), torch.repeat_interleave(counts)
    runs: dict[str, Contender] = {
        "fused": lambda i: (
            masked_linear(x[i], weights[i], counts) if masked else grouped_linear(x[i], weights[i], offsets)
        )
    }
    if baselines.deep_gemm_accepts(n, k) and rows % BLOCK == 0:
        out = random_bf16(*leading, n)
        scratch, *already_cast = (CastTokens(leading[-1], k, experts * masked).fill(each) for each in (x[0], *x))

        def gemm(cast: CastTokens, weight: FP8Tensor) -> None:
            if masked:
                baselines.run_deep_gemm_masked(cast, weight, out, counts, rows)
            else:
                baselines.run_deep_gemm_sorted(cast, weight, out, row_experts)

        runs["cast + DeepGEMM"] = lambda i: gemm(scratch.fill(x[i]), weights[i])
        runs["DeepGEMM alone"] = lambda i: gemm(already_cast[i], weights[i])
    times = race(runs, len(copies), method)
    return Row(rows, (experts, n, k), times, _against("fused", times))


def _against(ours: str, times: dict[str, float]) -> dict[str, float]:
    return {f"vs {name}": time / times[ours] for name, time in times.items() if name != ours}
