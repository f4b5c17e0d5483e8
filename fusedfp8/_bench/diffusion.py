"""Blocks of diffusion transformers, converted and compiled, with random weights."""

import copy
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._convert.convert import convert
from .decoder import EPS, Attention, RMSNorm, Shape
from .linear import random_bf16
from .llama import HEAD_WIDTH, TORCHAO_TUNING, cast_with_torchao, on_gpu
from .timing import Contender, Method, Row, race

DIT_CASES = (2304, 2, 3072), (1000, 3, 1536)  # each sample's tokens, the samples, and the width
FLUX_CASES = ((4096, 1, 3072),)  # FLUX.1 at 1024 x 1024
WAN_CASES = (8192, 1, 1536, 8960), (8192, 1, 5120, 13824)  # Wan 2.1 of 1.3B and 14B, and the feed-forward's width
TEXT_TOKENS = 512


class Twin(nn.Module):
    """A DiT block's GEMMs, with a plain RMSNorm and a plain residual."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(RMSNorm(hidden) for _ in range(2))
        self.attention = Attention(Shape(hidden, hidden, hidden, 4 * hidden))
        self.mlp = nn.Sequential(nn.Linear(hidden, 4 * hidden), nn.GELU("tanh"), nn.Linear(4 * hidden, hidden))

    def forward(self, x: Tensor, modulation: Tensor) -> Tensor:
        for norm, branch in zip(self.norms, (self.attention, self.mlp)):
            x = x + branch(norm(x))
        return x


class DiTBlock(Twin):
    """With LayerNorm, and a shift, a scale and a gate for each sample."""

    def forward(self, x: Tensor, modulation: Tensor) -> Tensor:
        for branch, of_branch in zip((self.attention, self.mlp), modulation.chunk(2, 1)):
            shift, scale, gate = of_branch.chunk(3, 1)
            x = x + gate * branch(functional.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift)
        return x


def _converted(block: nn.Module) -> nn.Module:
    convert(block := copy.deepcopy(block), freeze=True)
    return block


@torch.no_grad()
def _race(blocks: Mapping[str, nn.Module], inputs: tuple[Any, ...], case: tuple[int, ...], method: Method) -> Row:
    torch.compiler.reset()

    def compiled(name: str) -> Callable[..., Any]:
        options = TORCHAO_TUNING if name == "torchao" else None
        return torch.compile(blocks[name], fullgraph=True, dynamic=False, options=options)

    def step(run: Callable[..., Any]) -> Contender:
        return lambda _: run(*inputs)

    runs = {name: compiled(name) for name in blocks}
    # The last output is the image's stream. Against what the block adds to it, or the residual would hide an error.
    ours, exact = (torch.utils._pytree.tree_leaves(runs[name](*inputs))[-1].float() for name in ("FP8", "BF16"))
    notes = {"error": f"{(ours - exact).norm() / (exact - inputs[0]).norm():.1%}"}
    times = race({name: step(run) for name, run in runs.items()}, 1, method)
    ratios = {f"vs {name}": time / times["FP8"] for name, time in times.items() if name != "FP8"}
    return Row(case[0], case[1:], times, ratios, notes)


def _with_peers(block: nn.Module) -> dict[str, nn.Module]:
    blocks = {"FP8": _converted(block), "BF16": block}
    if importlib.util.find_spec("torchao"):
        blocks["torchao"] = copy.deepcopy(block)
        cast_with_torchao(blocks["torchao"])
    return blocks


def _rotation(*shape: int) -> tuple[Tensor, Tensor]:
    radians = 100 * torch.rand(*shape, HEAD_WIDTH // 2, device="cuda").repeat_interleave(2, -1)
    return radians.cos(), radians.sin()


def against_twin(tokens: int, samples: int, hidden: int, method: Method) -> Row:
    block, twin = on_gpu(lambda: DiTBlock(hidden)), on_gpu(lambda: Twin(hidden))
    blocks = {"FP8": _converted(block), "twin": _converted(twin), "BF16": block}
    inputs = random_bf16(samples, tokens, hidden), random_bf16(samples, 6, hidden) / 2
    return _race(blocks, inputs, (tokens, samples, hidden), method)


def flux_block(tokens: int, samples: int, hidden: int, method: Method) -> Row:
    """One with two streams, attention included."""
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    block = on_gpu(lambda: FluxTransformerBlock(hidden, hidden // HEAD_WIDTH, HEAD_WIDTH)).eval()
    streams = (random_bf16(samples, count, hidden) for count in (tokens, TEXT_TOKENS))
    inputs = *streams, random_bf16(samples, hidden), _rotation(tokens + TEXT_TOKENS)
    return _race(_with_peers(block), inputs, (tokens, samples, hidden), method)


def wan_block(tokens: int, samples: int, hidden: int, intermediate: int, method: Method) -> Row:
    """With both of its attentions."""
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    block = on_gpu(lambda: WanTransformerBlock(hidden, intermediate, hidden // HEAD_WIDTH, cross_attn_norm=True)).eval()
    streams = (random_bf16(samples, count, hidden) for count in (tokens, TEXT_TOKENS))
    inputs = *streams, random_bf16(samples, 6, hidden) / 2, _rotation(1, tokens, 1)
    return _race(_with_peers(block), inputs, (tokens, samples, hidden, intermediate), method)
