"""Print the card, the versions, the cache, and the kernels chosen for a shape."""

import argparse
from importlib import metadata

import torch
from rich.console import Console
from rich.table import Column, Table

from .. import __version__
from .._formats.blocks import FP8
from .._formats.recipe import DEFAULT
from .._jit.cache import cache_dir, is_strict
from .._jit.compiler import nvrtc_version
from .._launch.planner import card_of
from .._planning.card import MENU_CARD, Card
from .._planning.cast_apart import after_the_cast, apart_is_faster, may_cast_apart
from .._planning.choice import choose
from .._planning.config import layout_of
from .._planning.cost import predict, predict_cast_apart
from .._planning.problem import Problem
from .._planning.source import gemm_source
from .options import DTYPES, add_dtypes, add_recipe, count, has_hopper, shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", nargs="?", type=shape, metavar="NxK", help="a weight, as in 4096x7168")
    parser.add_argument("--tokens", nargs="+", type=count, default=[1, 16, 64, 128, 512, 4096], metavar="M")
    add_dtypes(parser)
    add_recipe(parser, "block")
    parser.add_argument("--source", action="store_true", help="print only the first token count's rendered source")


def run(options: argparse.Namespace) -> None:
    card = card_of(torch.cuda.current_device()) if has_hopper() else MENU_CARD
    if options.source:
        if not options.shape:
            raise ValueError("--source needs a shape, as in 4096x7168")
        problem = _problem(options)
        print(gemm_source(problem, choose(problem, options.tokens[0], card).config).text)
        return
    entries = list(cache_dir().glob("*.cubin"))
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    facts = {
        "card": f"{gpu}, {card.sms} SMs" if has_hopper() else f"{gpu}; without Hopper, calls run the PyTorch reference",
        "fusedfp8": __version__,
        "torch": torch.__version__,
        "cuda-bindings": metadata.version("cuda-bindings"),
        "NVRTC": nvrtc_version(),
        "cache": f"{cache_dir()}: {len(entries)} kernels, {sum(each.stat().st_size for each in entries) / 1e6:.1f} MB",
        "strict": "on" if is_strict() else "off",
    }
    for name, fact in facts.items():
        print(f"{name:14}{fact}")
    if options.shape:
        Console().print(_choices(_problem(options), options.tokens, card))


def _problem(options: argparse.Namespace) -> Problem:
    (n, k), dtype = options.shape, DTYPES[options.dtype]
    return Problem(
        n,
        k,
        dtype,
        DTYPES[options.weight_dtype],
        torch.bfloat16 if dtype == FP8 else dtype,
        recipe=options.recipe or DEFAULT,
    )


def _choices(problem: Problem, tokens: list[int], card: Card) -> Table:
    columns = ("M", Column("kernel", overflow="fold"), "CTAs", "waves", "stages", "est. µs")
    table = Table(*columns, title=f"N={problem.n}, K={problem.k}, on {card.sms} SMs", box=None)
    for m in tokens:
        is_apart = may_cast_apart(problem) and apart_is_faster(problem, card, False)(m)
        gemm = after_the_cast(problem) if is_apart else problem
        tiling = choose(gemm, m, card)
        time = predict(gemm, m, tiling) + (predict_cast_apart(problem, m) if is_apart else 0)
        name = f"cast, then {tiling.name}" if is_apart else tiling.name
        cells = (m, name, tiling.ctas, tiling.waves, layout_of(gemm, tiling.config).stages)
        table.add_row(*map(str, cells), f"{time:.1f}")
    return table
