"""Describes a kernel to the templates."""

import ctypes
import functools
from dataclasses import replace
from typing import NamedTuple

import torch

from .._calls.row_call import KeptRows
from .._formats.blocks import BLOCK, FP4, FP8
from .._formats.operand_format import Format
from .._formats.recipe import DEFAULT, Recipe, has_whole_rows
from .._jit.render import Program, render
from .._ops.chain import MAX_OPERANDS
from .._ops.contract import Cuda, Op
from .arguments import Counters, gemm_arguments
from .chain import ChainKernel
from .config import Config, Layout, Source, caster_maps_of, layout_of, may_slice_k, overlaps_ends
from .problem import Grouping, Problem

CUDA_TYPES = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32", FP8: "E4M3", FP4: "E2M1x2"}


class Operand(NamedTuple):
    """See `cast/operand.j2`."""

    format: Format
    source: Source
    k: int  # 0 if it is known only at run time
    prologue: str = "NoOps"
    rows_per_scale: int = 1
    tile_rows: int = 0
    multicast: bool = False
    read_once: bool = False
    gathered: bool = False
    transposed: bool = False
    rows: int = 0
    scales_by_tma: bool = False
    both_ways: bool = False

    @property
    def stored_type(self) -> str:
        return CUDA_TYPES[self.format.dtype]

    @property
    def float_type(self) -> str:
        # Code for a cast that never runs must still compile.
        return CUDA_TYPES[torch.bfloat16 if self.format.is_cast else self.format.dtype]


class OpOperand(NamedTuple):
    name: str
    kind: str
    type: str | None
    slot: int
    staged: bool
    held: int | None  # its place among those that are


class ChainStep(NamedTuple):
    """See `ops/chain.j2`."""

    op: Op
    operands: list[OpOperand]
    ahead_of_gate: bool

    @property
    def row_operands(self) -> list[OpOperand]:
        return [operand for operand in self.operands if operand.kind in ("Scalar", "PerRow")]


class Run(NamedTuple):
    """Of a row pass's ops, with no sum to wait for and nothing to store between them. See `row_pass.cu.j2`."""

    terms: list[ChainStep]  # of the sums that its first op reads
    steps: list[ChainStep]
    kept: list[tuple[int, str]]  # where its result goes, and in which type


def _chain(problem: Problem, stage: str, staged: int | None = None) -> list[ChainStep]:
    steps, slot = [], 0
    held = {at: place for place, at in enumerate(problem.held_operands)}
    for index, (op, dtypes) in enumerate(problem.ops):
        operands = [
            OpOperand(each.name, each.kind.name, CUDA_TYPES[dtype] if dtype else None, at, at == staged, held.get(at))
            for at, (each, dtype) in enumerate(zip(op.parameters, dtypes), slot)
        ]
        slot += len(operands)
        if op.stage == stage:
            ahead_of_gate = any(later.gated and later.stage == stage for later, _ in problem.ops[index + 1 :])
            steps.append(ChainStep(op, operands, ahead_of_gate))
    return steps


def _name(problem: Problem, config: Config) -> str:
    parts = ["fusedfp8"]
    if problem.weight_transposed:
        parts.append("input_gradient")
    if problem.grouping is Grouping.K:
        parts.append("weight_gradient")
    flags = "gathered", "keeps_sums", "shares_tokens", "combines"
    parts += [flag for flag in flags if getattr(problem, flag)]
    sizes = {"m": problem.fixed_m, "n": "_".join(map(str, problem.heights)), "k": problem.k, "e": problem.experts}
    return "_".join([*parts, config.name, *(f"{letter}{size}" for letter, size in sizes.items() if size)])


def argument_type(problem: Problem, config: Config) -> type[ctypes.Structure]:
    products = len(problem.product_widths) + layout_of(problem, config).stages_operand
    return gemm_arguments(sum(caster_maps_of(problem, config)), len(problem.heights), products, problem.operand_count)


@functools.lru_cache(1024)
def gemm_source(problem: Problem, config: Config) -> Program:
    if problem.as_compiled != problem:
        return gemm_source(problem.as_compiled, config)
    layout = layout_of(problem, config)
    values = {"shared_bytes": layout.shared_bytes, "ctas_per_sm": config.ctas_per_sm}
    return render("gemm.cu.j2", _name(problem, config), description=_description(problem, config, layout), **values)


@functools.lru_cache(1024)
def chain_source(kernel: ChainKernel) -> Program:
    steps = list(zip(kernel.problems, kernel.configs, kernel.layouts))
    sizes = "_".join(f"n{problem.n}_k{problem.k}" for problem in kernel.problems)
    return render(
        "chain.cu.j2",
        f"fusedfp8_chain_{kernel.tile_m}_{sizes}",
        descriptions=[_description(*step, index, len(steps)) for index, step in enumerate(steps)],
        sums_rows=any(problem.sums_rows for problem in kernel.problems),
        weight_scales=max(BLOCK // layout.weight_rows_per_scale for layout in kernel.layouts),
        shared_bytes=kernel.layouts[0].shared_bytes,
    )


def _description(problem: Problem, config: Config, layout: Layout, step: int = 0, steps: int = 1) -> str:
    whole_rows = has_whole_rows(problem.recipe)
    read_again = whole_rows or problem.may_copy_transposed
    tokens = Operand(
        Format(problem.x_dtype),
        config.token_source,
        problem.k,
        prologue="TokenOps",
        tile_rows=config.tile_m,
        multicast=config.multicast == "tokens",
        read_once=config.token_source is Source.SHARED_PASS and not read_again,
        gathered=problem.gathered,
        transposed=problem.x_transposed,
        rows=problem.fixed_m,
        scales_by_tma=config.token_source is Source.SHARED_PASS or steps > 1 or problem.grouping is Grouping.K,
        both_ways=config.casters,
    )
    weights = Operand(
        problem.weight_format,
        config.weight_source,
        problem.k,
        rows_per_scale=layout.weight_rows_per_scale,
        tile_rows=config.tile_n,
        multicast=config.multicast == "weights",
        read_once=not whole_rows,
        transposed=problem.weight_transposed,
        rows=problem.heights[0],
        scales_by_tma=problem.weight_scales_by_tma,
    )
    return render(
        "gemm/description.j2",
        "",
        step=step,
        steps=steps,
        problem=problem,
        config=config,
        layout=layout,
        overlaps_ends=overlaps_ends(problem, config),
        may_slice_k=steps == 1 and may_slice_k(problem, config),
        caster_maps=caster_maps_of(problem, config),
        tokens=tokens,
        weights=weights,
        types=CUDA_TYPES,
        prologue=_chain(problem, "prologue"),
        epilogue=_chain(problem, "epilogue", problem.stageable_operand if layout.stages_operand else None),
        argument_bytes=ctypes.sizeof(argument_type(problem, config)),
        counter_bytes=ctypes.sizeof(Counters),
    ).text


@functools.lru_cache(1024)
def row_pass_source(problem: Problem, kept: tuple[KeptRows, ...], threads: int) -> Program:
    """Of the problem, only the tokens count."""
    steps, runs = _chain(problem, "prologue"), [Run([], [], [])]
    for count, step in enumerate(steps, 1):
        if runs[-1].steps and (step.op.sums or runs[-1].kept):
            runs.append(Run([], [], []))
        sums = step.op.sums
        runs[-1].terms.extend(_reading_sums(step, term, index) for index, term in enumerate(sums))
        runs[-1].steps.append(_reading_sums(step, step.op.body, len(sums)) if sums else step)
        runs[-1].kept.extend((place, CUDA_TYPES[each.dtype]) for place, each in enumerate(kept) if each.after == count)
    return render(
        "row_pass.cu.j2",
        f"fusedfp8_row_pass_k{problem.k}",
        operand=Operand(Format(problem.x_dtype), Source.SHARED_PASS, problem.k, "Ops1"),
        runs=runs,
        recipe=problem.recipe,
        threads=threads,
        prologue=steps,
        kept_count=len(kept),
    )


def _reading_sums(step: ChainStep, body: Cuda, count: int) -> ChainStep:
    """The row's first `count` sums and its width reach the body as more operands."""
    names = {f"sum{index}": "Sum" for index in range(count)} | {"width": "Width"}
    more = [OpOperand(*each, None, slot, False, None) for slot, each in enumerate(names.items(), MAX_OPERANDS)]
    return step._replace(op=replace(step.op, body=body), operands=[*step.operands, *more])


@functools.lru_cache(1024)
def quantize_source(
    dtype: torch.dtype, width: int, scale_rows: int, recipe: Recipe = DEFAULT, *, beside_sort: bool = False
) -> Program:
    operand = Operand(Format(dtype, scale_rows), Source.SHARED_PASS, width)
    name = f"fusedfp8_quantize_{scale_rows}_rows_k{width}"
    return render("quantize.cu.j2", name, operand=operand, recipe=recipe, beside_sort=beside_sort)


@functools.lru_cache(1024)
def cast_columns_source(problem: Problem) -> Program:
    """Of the problem, only the tokens count."""
    tokens = Operand(Format(problem.x_dtype), Source.SHARED_PASS, problem.k, "TokenOps")
    values = {"operand": tokens, "prologue": _chain(problem, "prologue"), "recipe": problem.recipe}
    return render("cast_columns.cu.j2", f"fusedfp8_cast_columns_k{problem.k}", **values)


@functools.lru_cache(1024)
def weight_copies_source(dtype: torch.dtype, n: int, k: int, recipe: Recipe | None) -> Program:
    """Without a recipe, the kernel makes only the checksums."""
    operand = Operand(Format(dtype, BLOCK), Source.SHARED_PASS, n, prologue="void", transposed=True, rows=k)
    name = f"fusedfp8_{'weight_copies' if recipe else 'checksums'}_n{n}_k{k}"
    return render("weight_copies.cu.j2", name, operand=operand, recipe=recipe or DEFAULT, casts=recipe is not None)


@functools.lru_cache(1024)
def decode_weight_source(k: int) -> Program:
    return render("decode_weight.cu.j2", f"fusedfp8_decode_weight_k{k}", k=k)


@functools.lru_cache(1024)
def sort_source(experts: int) -> Program:
    return render("routing.cu.j2", f"fusedfp8_sort_e{experts}", experts=experts)


@functools.lru_cache(1024)
def place_source(dtype: torch.dtype, width: int, recipe: Recipe) -> Program:
    operand = Operand(Format(dtype), Source.SHARED_PASS, width)
    return render("place.cu.j2", f"fusedfp8_place_k{width}", operand=operand, recipe=recipe)


@functools.lru_cache(1024)
def combine_source(dtype: torch.dtype, weight_dtype: torch.dtype, width: int) -> Program:
    types = {"type": CUDA_TYPES[dtype], "weight_type": CUDA_TYPES[weight_dtype]}
    return render("routing.cu.j2", f"fusedfp8_combine_n{width}", width=width, **types)


@functools.lru_cache(1024)
def swiglu_gradient_source(width: int, recipe: Recipe | None) -> Program:
    return render("swiglu_gradient.cu.j2", f"fusedfp8_swiglu_gradient_n{width}", width=width, recipe=recipe)
