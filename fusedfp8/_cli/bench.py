"""Race fusedfp8 against BF16 and the unfused FP8 pipelines, on a Hopper GPU."""

import argparse
import dataclasses
import functools
import json
import statistics
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from .. import __version__
from .._bench import (
    baselines,
    block,
    chart,
    compiled_training,
    diffusion,
    expert_training,
    experts,
    four_bit,
    generation,
    linear,
    llama,
    mlp,
    recipes,
    scaling,
    sweep,
    training,
)
from .._bench.timing import Method, Row
from .._bench.warming import Job, run_in_processes
from .options import any_shape, count, has_hopper

SUSTAIN_MS = 300
MAX_COLUMNS = 15


class Suite(NamedTuple):
    measure: Callable[..., Row]  # takes a case's sizes, then the method
    cases: Sequence[tuple[int, ...]]  # a token count, then a shape
    help: str
    compile_jobs: Callable[[Sequence[tuple[int, ...]]], list[Job]] | None = None  # takes the cases


def every(tokens: Iterable[int], shapes: Collection[tuple[int, ...]]) -> list[tuple[int, ...]]:
    return [(m, *shape) for m in tokens for shape in shapes]


def expert_suite(cases: Sequence[tuple[int, ...]], help: str, **routing: Any) -> Suite:
    measure = functools.partial(experts.layer_against_unfused, **routing)
    return Suite(measure, cases, help, functools.partial(experts.compile_jobs, **routing))


def training_suite(help: str, length: int | None = None) -> Suite:
    measure, jobs = compiled_training.block_against_peers, compiled_training.block_jobs
    cases = compiled_training.STANDARD_STEPS
    return Suite(functools.partial(measure, length=length), cases, help, functools.partial(jobs, length=length))


SUITES = {
    "block": Suite(
        block.against_engine,
        every(block.STANDARD_TOKENS, block.STANDARD_BLOCKS),
        "fused and compiled decoder blocks against a serving engine's, hidden x queries x keys x intermediate",
        block.compile_jobs,
    ),
    "linear": Suite(
        linear.against_unfused,
        every(linear.STANDARD_TOKENS, linear.STANDARD_WEIGHTS),
        "one NxK layer, after an ordinary kernel that wrote its input",
        linear.compile_jobs,
    ),
    "mlp": Suite(mlp.against_unfused, every((16, 4096), mlp.STANDARD_MLPS), "a whole MLP, hidden x intermediate"),
    "moe": expert_suite(experts.STANDARD_LAYERS, "a top-8 expert layer, ExHxI"),
    "moe-skewed": expert_suite(experts.STANDARD_LAYERS, "with uneven routing", skewed=True),
    "moe-thin": expert_suite(experts.THIN_LAYERS, "top 9 of thin experts", top_k=experts.THIN_TOP_K),
    "moe-fp4": Suite(
        four_bit.against_humming,
        every(four_bit.STANDARD_TOKENS, four_bit.STANDARD_LAYERS),
        "MXFP4 experts against Humming, experts x top k x H x I",
        four_bit.compile_jobs,
    ),
    "moe-training": Suite(
        expert_training.against_bf16,
        expert_training.STANDARD_STEPS,
        "top 8, forward and backward",
        expert_training.compile_jobs,
    ),
    "grouped": Suite(experts.gemm_against_unfused, experts.SORTED_TABLE, "an ExNxK stack, with M rows an expert"),
    "masked": Suite(functools.partial(experts.gemm_against_unfused, masked=True), experts.MASKED_TABLE, "likewise"),
    "training": Suite(training.against_unfused, training.STANDARD_STEPS, "one NxK layer, forward and backward"),
    "mlp-training": Suite(
        compiled_training.mlp_against_plain,
        compiled_training.STANDARD_STEPS,
        "a compiled FusedFP8MLP against plain layers, likewise",
        compiled_training.mlp_jobs,
    ),
    "training-block": training_suite("a compiled Llama block on one sequence, against torchao, likewise"),
    "training-batch": training_suite("on sequences of 2048", compiled_training.SHORT_SEQUENCE),
    "model": Suite(
        llama.whole_model, every((1, 16, 4096), [llama.LLAMA_8B]), "a compiled Llama, hidden x intermediate"
    ),
    "prefill": Suite(llama.prefill_block, [(4096, *llama.LLAMA_8B)], "one fused block of it, against torchao"),
    "generate-compiled": Suite(
        generation.compiled_model,
        every((1, 16), [generation.QWEN3_8B]),
        "a whole Qwen3's compiled generate() against torchao, M sequences",
    ),
    "generate": Suite(generation.dense_model, [(1, *generation.QWEN3_8B)], "a Qwen3's eager generate(), M sequences"),
    "generate-moe": Suite(generation.expert_model, [(1, *generation.QWEN3_30B_A3B)], "likewise with experts, ExHxI"),
    "dit": Suite(
        diffusion.against_twin, diffusion.DIT_CASES, "a DiT block against its twin with RMSNorm, samples x hidden"
    ),
    "flux": Suite(diffusion.flux_block, diffusion.FLUX_CASES, "diffusers' block against torchao, likewise"),
    "wan": Suite(diffusion.wan_block, diffusion.WAN_CASES, "likewise, samples x hidden x intermediate"),
    "recipes": Suite(recipes.side_by_side, every((16, 4096), linear.STANDARD_WEIGHTS), "one NxK layer in each recipe"),
    "epilogue": Suite(linear.epilogue_cost, [(4096, 4096, 7168)], "what a bias and an activation cost"),
    "scaling": Suite(scaling.ten_times_the_tokens, [(4096, 4096, 7168), (4096, 7168, 2048)], "10 M tokens against M"),
    "host": Suite(linear.host_cost, [(16, 2048, 2048)], "the host time of an eager call"),
    "sweep": Suite(sweep.pick_against_best, every(sweep.SWEEP_TOKENS, sweep.SWEEP_WEIGHTS), "the cost model's picks"),
}
AGAINST_DEEP_GEMM = (
    "block",
    "linear",
    "mlp",
    "moe",
    "moe-skewed",
    "moe-thin",
    "moe-training",
    "grouped",
    "masked",
    "training",
)
AGAINST_TORCHAO = "prefill", "generate-compiled", "training-block", "training-batch", "flux", "wan"


def cases_of(options: argparse.Namespace) -> Sequence[tuple[int, ...]]:
    standard = SUITES[options.suite].cases
    if not options.tokens and not options.shapes:
        return standard
    sizes = len(standard[0]) - 1
    if any(len(shape) != sizes for shape in options.shapes or ()):
        raise ValueError(f"--shapes must have {sizes} sizes each for the {options.suite} suite")
    tokens, shapes = dict.fromkeys(case[0] for case in standard), dict.fromkeys(case[1:] for case in standard)
    return every(options.tokens or tokens, options.shapes or shapes)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = "; ".join(f"{name}: {suite.help}" for name, suite in SUITES.items())
    parser.add_argument("suite", nargs="?", choices=SUITES, default="linear", help=suites)
    parser.add_argument(
        "--shapes", nargs="+", type=any_shape, metavar="NxK", help="as in 4096x7168, or 8x4096x7168 for experts"
    )
    parser.add_argument("--tokens", nargs="+", type=count, metavar="M")
    parser.add_argument("--sustained", action="store_true", help="run at the power limit, not in short bursts")
    parser.add_argument("--kernel-between", action="store_true", help="put an ordinary kernel after each call")
    parser.add_argument("--back-to-back", action="store_true", help="in the linear suite, put no kernel between calls")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there; - prints only JSON")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios there, as a .png or an .svg")


def check_files(options: argparse.Namespace) -> None:
    """Before any timing, which takes minutes."""
    for flag, file in (("--json", options.json), ("--chart", options.chart)):
        if file and (file.is_dir() or not file.parent.is_dir()):
            raise ValueError(f"{flag} must name a file in an existing folder, not {file}")
    if options.chart and options.chart.suffix not in (".png", ".svg"):
        raise ValueError(f"--chart must end in .png or .svg, not {options.chart}")
    if options.chart and not find_spec("matplotlib"):
        raise ValueError("--chart needs matplotlib: pip install matplotlib")


def run(options: argparse.Namespace) -> None:
    check_files(options)
    cases = cases_of(options)
    if not has_hopper():
        raise ValueError("it needs a Hopper GPU; `fusedfp8 demo` runs without one")
    suite = SUITES[options.suite]
    method = Method(kernel_between=options.kernel_between, back_to_back=options.back_to_back)
    if options.sustained:
        method = dataclasses.replace(method, rounds=3, sustain_ms=SUSTAIN_MS)
    if suite.compile_jobs:
        run_in_processes(suite.compile_jobs(cases))
    torch.manual_seed(0)
    rows = [suite.measure(*case, method) for case in track(cases, "Timing", console=Console(stderr=True))]

    deep_gemm, has_torchao = baselines.deep_gemm(), find_spec("torchao") is not None
    versions = {
        "fusedfp8": __version__,
        "torch": torch.__version__,
        "DeepGEMM": getattr(deep_gemm, "__version__", None),
        "torchao": metadata.version("torchao") if has_torchao else None,
        "Humming": metadata.version("humming-kernels") if four_bit.has_humming() else None,
    }
    means = {m: geometric_means([row for row in rows if row.tokens == m]) for m, *_ in cases}
    report = {
        "suite": options.suite,
        "card": torch.cuda.get_device_name(),
        "versions": versions,
        "method": dataclasses.asdict(method),
        "rows": [row._asdict() for row in rows],
        "geometric_means": means,
        "geometric_mean": geometric_means(rows),
    }
    if options.chart:
        chart.draw(means, f"fusedfp8 bench {options.suite}, {report['card']}", options.chart)
    if str(options.json) == "-":
        print(json.dumps(report, indent=1))
        return
    Console().print(table(rows, f"{report['card']}: microseconds, then ratios"))
    if deep_gemm is None and options.suite in AGAINST_DEEP_GEMM:
        print("DeepGEMM is not installed, so it was not raced: pip install sgl-deep-gemm")
    if not has_torchao and options.suite in AGAINST_TORCHAO:
        print("torchao is not installed, so it was not raced: pip install torchao")
    if not four_bit.has_humming() and options.suite == "moe-fp4":
        print("Humming is not installed, so it was not raced: pip install humming-kernels")
    if options.json:
        options.json.write_text(json.dumps(report, indent=1))


def geometric_means(rows: list[Row]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row.ratios)
    return {name: statistics.geometric_mean(row.ratios[name] for row in rows if name in row.ratios) for name in names}


def table(rows: list[Row], title: str) -> Table:
    def ratios(values: dict[str, float]) -> dict[str, str]:
        return {name: f"{value:.2f}x" for name, value in values.items()}

    lines: list[dict[str, str]] = []
    for m in dict.fromkeys(row.tokens for row in rows):
        group = [row for row in rows if row.tokens == m]
        for row in group:
            times = {name: f"{value:.1f}" for name, value in row.microseconds.items()}
            lines.append(
                {"M": str(m), "shape": "x".join(map(str, row.shape)), **times, **ratios(row.ratios), **row.notes}
            )
        if len(group) > 1:
            lines.append({"M": str(m), "shape": "geo. mean", **ratios(geometric_means(group))})
    if len({row.tokens for row in rows}) > 1:
        lines.append({"M": "all", "shape": "geo. mean", **ratios(geometric_means(rows))})
    # The longest line first, since a baseline that refuses a shape leaves a gap.
    names = dict.fromkeys(name for line in sorted(lines, key=len, reverse=True) for name in line)
    if len(names) > MAX_COLUMNS:
        return turned_table(lines, names, title)
    result = Table(
        *(Column(name, justify="right", overflow="fold") for name in names), title=title, box=box.SIMPLE_HEAD, padding=0
    )
    for line in lines:
        result.add_row(*(line.get(name, "") for name in names), style="bold" * (line["shape"] == "geo. mean"))
    return result


def turned_table(lines: list[dict[str, str]], names: Iterable[str], title: str) -> Table:
    """With a column for each case."""
    columns = Column(), *(Column(justify="right", overflow="fold") for _ in lines)
    result = Table(*columns, title=title, box=box.SIMPLE_HEAD, show_header=False)
    for name in names:
        result.add_row(name, *(line.get(name, "") for line in lines))
    return result
