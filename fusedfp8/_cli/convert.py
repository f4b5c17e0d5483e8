"""Turn a float transformers checkpoint into an FP8 one, a shard at a time and with no GPU."""

import argparse
import functools
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.progress import track

from .options import add_selection, selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a float model's hub name or folder")
    parser.add_argument("destination", metavar="DESTINATION", type=Path, help="a new or empty folder")
    add_selection(parser)
    parser.add_argument(
        "--portable",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="store as floats the layers that stock transformers would misread in FP8 (default)",
    )


def run(options: argparse.Namespace) -> None:
    from .._convert.checkpoint import convert_checkpoint

    progress = functools.partial(track, description="Converting", console=Console(stderr=True))
    result = convert_checkpoint(options.source, options.destination, options.portable, progress, **selection(options))
    print(result.report)
    before, after = decimal(result.source_bytes), decimal(result.written_bytes)
    print(f"The weights take {after} in {options.destination}, and took {before}.")
