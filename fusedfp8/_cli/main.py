"""The entry point."""

import argparse
from collections.abc import Sequence

from .. import __version__
from .._jit.compiler import CompileError
from . import bench, bench_vllm, compare, convert, demo, info, precompile


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="fusedfp8", description="FP8 GEMMs for Hopper that do their own cast.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {
        "demo": demo,
        "bench": bench,
        "bench-vllm": bench_vllm,
        "compare": compare,
        "convert": convert,
        "precompile": precompile,
        "info": info,
    }
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (CompileError, ImportError, OSError, ValueError) as error:
        parser.exit(1, f"fusedfp8 {options.command}: {error}\n")
