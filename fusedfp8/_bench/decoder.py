"""A decoder block as transformers writes it, but for rotation and attention: one ordinary kernel stands for both."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

EPS = 1e-6


class Shape(NamedTuple):
    hidden: int
    queries: int  # the width of Q, and of attention's output
    keys: int  # the width of K, and of V
    intermediate: int

    @property
    def joined_weights(self) -> list[tuple[int, int]]:
        """N and K of QKV, the output, gate and up, and down."""
        hidden, queries, keys, intermediate = self
        return [(queries + 2 * keys, hidden), (hidden, queries), (2 * intermediate, hidden), (hidden, intermediate)]


@functools.cache
def _ones(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(width, dtype=dtype, device=device)


def copy_queries(q: Tensor) -> Tensor:
    """The broadcast makes torch run the same kernel on a whole tensor as on a slice of a joined QKV."""
    return q * _ones(q.shape[-1], q.dtype, q.device)


# An op, or the compiler would drop K and V, and fuse the copy away.
@torch.library.custom_op("fusedfp8_bench::attend", mutates_args=())
def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return copy_queries(q).contiguous()


@attend.register_fake
def _attend_fake(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return q.new_empty(q.shape)


class RMSNorm(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden).uniform_(0.5, 1.5))  # ones would hide a dropped weight

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.float32)
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)
        return self.weight * normed.to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.q_proj = nn.Linear(shape.hidden, shape.queries, bias=False)
        self.k_proj = nn.Linear(shape.hidden, shape.keys, bias=False)
        self.v_proj = nn.Linear(shape.hidden, shape.keys, bias=False)
        self.o_proj = nn.Linear(shape.queries, shape.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.o_proj(attend(self.q_proj(x), self.k_proj(x), self.v_proj(x)))
        return out


class MLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden, shape.intermediate, bias=False)
        self.up_proj = nn.Linear(shape.hidden, shape.intermediate, bias=False)
        self.down_proj = nn.Linear(shape.intermediate, shape.hidden, bias=False)
        self.act_fn = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return out


class DecoderBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(shape.hidden), Attention(shape)
        self.post_attention_layernorm, self.mlp = RMSNorm(shape.hidden), MLP(shape)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x))
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return out
