"""What the subcommands share: argument types, and the machine they run on."""

import argparse
import re

import torch

from .._base.blocks import FP8
from .._torch.checks import MAX_ROWS, MAX_WIDTH
from .._torch.dispatch import HOPPER

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": FP8}


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text) or not 1 <= int(text) <= MAX_ROWS:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {MAX_ROWS}, not {text!r}")
    return int(text)


def shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)[xX,]([0-9]+)", text)
    if not match or not all(1 <= int(size) <= MAX_WIDTH for size in match.groups()):
        raise argparse.ArgumentTypeError(f"must be two sizes from 1 to {MAX_WIDTH}, as in 4096x7168, not {text!r}")
    return int(match[1]), int(match[2])


def add_dtypes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="of the activations (default: bf16)")
    parser.add_argument("--weight-dtype", choices=DTYPES, default="fp8", help="fp8, the default, means frozen")


def has_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == HOPPER
