"""Replace an nn.Linear, and print the error and the speed."""

import argparse
import time

import torch
from rich.console import Console
from rich.table import Table
from torch import nn

from .._bench.timing import Method, copies_for, race
from .._jit.compiler import compile_source
from .._modules.linear import FusedFP8Linear
from .._planning.card import MENU_CARD
from .._planning.choice import choose
from .._planning.problem import Problem
from .._planning.source import gemm_source
from .options import has_hopper

N, K = 4096, 7168


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


@torch.no_grad()
def run(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    console = Console(highlight=False)
    console.print(f"FusedFP8Linear.from_linear(nn.Linear({K}, {N})).freeze(), on random BF16 tokens")
    (_on_hopper if has_hopper() else _without_hopper)(console)


def _layers(device: str) -> tuple[nn.Linear, FusedFP8Linear]:
    plain = nn.Linear(K, N, device=device, dtype=torch.bfloat16)
    return plain, FusedFP8Linear.from_linear(plain).freeze()


def _error(plain: nn.Linear, fused: FusedFP8Linear, x: torch.Tensor) -> str:
    expected = plain(x).float()
    return f"{float((fused(x) - expected).norm() / expected.norm()):.1%}"


def _on_hopper(console: Console) -> None:
    pairs = [_layers("cuda") for _ in range(copies_for(N * K))]

    def row(m: int) -> list[str]:
        x = [torch.randn(m, K, device="cuda", dtype=torch.bfloat16) for _ in pairs]
        runs = {"plain": lambda i: pairs[i][0](x[i]), "fused": lambda i: pairs[i][1](x[i])}
        plain, fused = race(runs, len(pairs), Method()).values()
        return [str(m), _error(*pairs[0], x[0]), f"{plain:.1f}", f"{fused:.1f}", f"{plain / fused:.2f}x"]

    table = Table(
        "tokens", "relative error", "nn.Linear, µs", "fusedfp8, µs", "speed-up", title=torch.cuda.get_device_name()
    )
    for m in (1, 16, 512, 4096):
        table.add_row(*row(m))
    console.print(table)


def _without_hopper(console: Console) -> None:
    console.print("There is no Hopper GPU here. This ran the PyTorch reference on the CPU, and measured no speed.")
    console.print(
        f"Relative error against nn.Linear: {_error(*_layers('cpu'), torch.randn(16, K, dtype=torch.bfloat16))}"
    )
    problem = Problem(N, K)
    source = gemm_source(problem, choose(problem, 4096, MENU_CARD).config)
    start = time.perf_counter()
    size = len(compile_source(source).cubin)
    console.print(
        f"Compiled the SM90 kernel in {time.perf_counter() - start:.1f} s, to {size // 1024} KiB, but did not run it:"
    )
    console.print(f"  {source.name}")
