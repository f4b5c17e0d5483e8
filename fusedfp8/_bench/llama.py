"""Llama-3's architecture with random weights, compiled, in BF16 and after `convert`."""

import copy
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._convert.convert import convert
from .timing import Contender, Method, Row, race

HEAD_WIDTH, QUERIES_PER_KEY, LAYERS, VOCABULARY = 128, 4, 32, 128256
LLAMA_8B = (4096, 14336)
DECODE_CONTEXT = 1024  # cached tokens in each sequence
MOST_DECODED = 256  # a larger token count is one sequence's prefill
# What it recommends. Given as options, it applies to one compile alone, not to the process.
TORCHAO_TUNING: dict[str, Any] = {"coordinate_descent_tuning": True, "coordinate_descent_check_all_directions": True}


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    """Its projections are separate, as transformers has them."""

    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(hidden, 1e-5) for _ in range(2))
        self.q, self.o = (nn.Linear(hidden, hidden, False) for _ in range(2))
        self.k, self.v = (nn.Linear(hidden, hidden // QUERIES_PER_KEY, False) for _ in range(2))
        self.gate, self.up = (nn.Linear(hidden, intermediate, False) for _ in range(2))
        self.down = nn.Linear(intermediate, hidden, False)

    def rotated(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotate(heads, cos, sin)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: tuple[Tensor, Tensor] | None = None) -> Tensor:
        normed = self.norms[0](x)
        q, k, v = (layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = self.rotated(q, cos, sin), self.rotated(k, cos, sin)
        if cache:
            cache[0][:, :, -k.shape[2] :], cache[1][:, :, -k.shape[2] :] = k, v
            k, v = cache
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        out: Tensor = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return out


def on_gpu(build: Callable[[], nn.Module]) -> Any:
    with torch.device("cuda"):
        return build().bfloat16()


def angles(tokens: int) -> tuple[Tensor, Tensor]:
    frequencies = 500000 ** -torch.linspace(0, 1, HEAD_WIDTH // 2, device="cuda")
    radians = torch.arange(tokens, device="cuda")[:, None] * frequencies
    return radians.cos().bfloat16(), radians.sin().bfloat16()


def _compiled_forward() -> Callable[..., Tensor]:
    """One compile serves every layer."""
    torch.compiler.reset()
    return torch.compile(Block.forward, fullgraph=True, dynamic=False)


def _row(tokens: int, shape: tuple[int, int], times: dict[str, float], ratios: dict[str, float]) -> Row:
    rates = {f"{name} tokens/s": f"{tokens / time * 1e6:.0f}" for name, time in times.items()}
    return Row(tokens, shape, times, {"vs BF16": times["BF16"] / times["FP8"], **ratios}, rates)


def cast_with_torchao(module: nn.Module) -> None:
    """Its FP8 with a scale for each row."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    quantize_(module, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False))


@torch.no_grad()
def prefill_block(tokens: int, hidden: int, intermediate: int, method: Method) -> Row:
    """One fused block on one sequence, attention included."""
    torch.compiler.reset()
    blocks = {"BF16": (plain := on_gpu(lambda: Block(hidden, intermediate))), "FP8": copy.deepcopy(plain)}
    convert(blocks["FP8"], freeze=True)
    compiled = {name: torch.compile(block, fullgraph=True, dynamic=False) for name, block in blocks.items()}
    if importlib.util.find_spec("torchao"):
        cast_with_torchao(theirs := copy.deepcopy(plain))
        compiled["torchao"] = torch.compile(theirs, fullgraph=True, dynamic=False, options=TORCHAO_TUNING)
    x, rotation = torch.randn(1, tokens, hidden, device="cuda", dtype=torch.bfloat16), angles(tokens)

    def step(block: Callable[..., Tensor]) -> Contender:
        return lambda _: block(x, *rotation)

    times = race({name: step(block) for name, block in compiled.items()}, 1, method)
    ratios = {"vs torchao": times["torchao"] / times["FP8"]} if "torchao" in times else {}
    return _row(tokens, (hidden, intermediate), times, ratios)


@torch.no_grad()
def whole_model(tokens: int, hidden: int, intermediate: int, method: Method) -> Row:
    """From token ids to the next token's logits. The embedding and the head stay in BF16."""
    batch, length, context = (tokens, 1, DECODE_CONTEXT) if tokens <= MOST_DECODED else (1, tokens, tokens)
    ends = (
        nn.Embedding(VOCABULARY, hidden, device="meta"),
        nn.RMSNorm(hidden),
        nn.Linear(hidden, VOCABULARY, False, "meta"),
    )
    embedding, norm, head = (each.bfloat16().to_empty(device="cuda") for each in ends)
    for each in (embedding, norm, head):
        nn.init.normal_(each.weight)
    plain = nn.ModuleList(on_gpu(lambda: Block(hidden, intermediate)) for _ in range(LAYERS))
    models = {"BF16": plain, "FP8": copy.deepcopy(plain)}
    convert(models["FP8"], freeze=True)

    shape = (batch, hidden // QUERIES_PER_KEY // HEAD_WIDTH, context, HEAD_WIDTH)
    caches = [tuple(torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(2)) for _ in plain]
    ids = torch.randint(VOCABULARY, (batch, length), device="cuda")
    forward, rotation = _compiled_forward(), angles(length)

    def step(blocks: nn.ModuleList) -> Contender:
        def run(_: int) -> object:
            x = embedding(ids)
            for block, cache in zip(blocks, caches):
                x = forward(block, x, *rotation, cache)
            return head(norm(x[:, -1]))

        return run

    def weight_bytes(blocks: nn.Module) -> int:
        return sum(t.nbytes for part in (blocks, embedding, norm, head) for t in part.state_dict().values())

    times = race({name: step(blocks) for name, blocks in models.items()}, 1, method)
    return _row(
        tokens, (hidden, intermediate), times, {"weight memory": weight_bytes(models["FP8"]) / weight_bytes(plain)}
    )
