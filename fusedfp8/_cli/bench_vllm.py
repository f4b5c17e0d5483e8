"""Race vLLM with fusedfp8 against vLLM with its own kernels, on a Hopper GPU."""

import argparse
import json
import statistics
from importlib.util import find_spec

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from .._bench.serving import MODELS, OURS, THEIRS, Result, race
from .._bench.serving_engine import Workload
from .options import count, has_hopper


def add_arguments(parser: argparse.ArgumentParser) -> None:
    standard = Workload()
    parser.add_argument("model", choices=MODELS, help="whose shape the random weights have")
    parser.add_argument("--layers", type=count, help="fewer than the model's, to save memory and time")
    parser.add_argument("--batches", nargs="+", type=count, default=standard.batches, metavar="B", help="to decode")
    parser.add_argument("--prefill", type=count, default=standard.prefill, metavar="TOKENS")
    parser.add_argument("--rounds", type=count, default=standard.rounds, help="the median is reported")
    parser.add_argument("--json", action="store_true", help="print JSON, with every round's time")


def run(options: argparse.Namespace) -> None:
    if not find_spec("vllm"):
        raise ImportError("it needs vLLM: pip install 'fusedfp8[vllm]'")
    if not has_hopper():
        raise ValueError("it needs a Hopper GPU")
    config = MODELS[options.model] | ({"num_hidden_layers": options.layers} if options.layers else {})
    result = race(config, Workload(options.batches, options.prefill, rounds=options.rounds))
    setting = {
        "model": options.model,
        "layers": config["num_hidden_layers"],
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "flashinfer": find_spec("flashinfer") is not None,
    }
    if options.json:
        print(json.dumps(setting | result._asdict() | {"speedups": result.speedups}, indent=1))
        return
    Console().print(table(result, f"{options.model} with {setting['layers']} layers, on {setting['card']}"))
    if not setting["flashinfer"]:
        print("FlashInfer is not installed, so vLLM ran without its kernels")


def table(result: Result, title: str) -> Table:
    lines = Table("case", THEIRS, OURS, "speedup", "same token", title=title, box=box.SIMPLE_HEAD)
    for case, speedup in result.speedups.items():
        rounds = [result.milliseconds[case][name] for name in (THEIRS, OURS)]
        times = [f"{statistics.median(each):.2f} ms ({min(each):.2f} to {max(each):.2f})" for each in rounds]
        lines.add_row(case, *times, f"{speedup:.2f}x", f"{result.same_tokens[case]:.0%}")
    lines.add_row("geo. mean", "", "", f"{statistics.geometric_mean(result.speedups.values()):.2f}x", style="bold")
    theirs, ours = result.start_seconds[THEIRS], result.start_seconds[OURS]
    lines.add_row("cold start", f"{theirs:.0f} s", f"{ours:.0f} s", f"{theirs / ours:.2f}x")
    return lines
