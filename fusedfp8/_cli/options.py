"""What the subcommands share: argument types, and the machine they run on."""

import argparse
import re
from typing import Any

import torch

from .._calls.checks import MAX_ROWS, MAX_WIDTH
from .._formats.blocks import FP8
from .._formats.recipe import Recipe
from .._torch_ops.dispatch import HOPPER

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": FP8}
RECIPE_WORDS = "block or token, and any of 256 and pow2, joined by commas"


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text) or not 1 <= int(text) <= MAX_ROWS:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {MAX_ROWS}, not {text!r}")
    return int(text)


def _sizes(text: str, counts: tuple[int, ...], wanted: str) -> tuple[int, ...]:
    sizes = re.split("[xX,]", text)
    if len(sizes) not in counts or not all(
        re.fullmatch("[0-9]+", size) and 1 <= int(size) <= MAX_WIDTH for size in sizes
    ):
        raise argparse.ArgumentTypeError(f"must be {wanted}, each from 1 to {MAX_WIDTH}, not {text!r}")
    return tuple(map(int, sizes))


def shape(text: str) -> tuple[int, ...]:
    return _sizes(text, (2,), "two sizes, as in 4096x7168")


def stack(text: str) -> tuple[int, ...]:
    return _sizes(text, (3,), "three sizes, as in 128x2048x768")


def any_shape(text: str) -> tuple[int, ...]:
    return _sizes(text, (2, 3, 4), "two sizes, as in 4096x7168, or three or four")


def add_dtypes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="of the activations (default: bf16)")
    parser.add_argument("--weight-dtype", choices=DTYPES, default="fp8", help="fp8, the default, means frozen")


def recipe(text: str) -> Recipe:
    words = set(text.split(","))
    if not words <= {"block", "token", "256", "pow2"} or {"block", "token"} <= words:
        raise argparse.ArgumentTypeError(f"must be {RECIPE_WORDS}, not {text!r}")
    kinds = ("token", "channel") if "token" in words else ("block", "block")
    return Recipe(*kinds, 256 if "256" in words else 128, "pow2" in words)


def add_recipe(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--recipe", type=recipe, help=f"{RECIPE_WORDS} (default: {default})")


def add_include(parser: argparse.ArgumentParser) -> None:
    words = "layers to take that the rules leave, such as lm_head"
    parser.add_argument("--include", nargs="+", action="extend", default=[], metavar="PATTERN", help=words)


def add_selection(parser: argparse.ArgumentParser) -> None:
    """`convert`'s arguments."""
    parser.add_argument(
        "--skip", nargs="+", action="extend", default=[], metavar="PATTERN", help="layers to leave in floats"
    )
    add_include(parser)
    parser.add_argument("--min-features", type=int, help="leave smaller layers (default: those that do not gain)")
    add_recipe(parser, "block")


def selection(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("skip", "include", "recipe", "min_features")}


def has_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == HOPPER
