"""Describes a kernel to the templates."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch

from .._base.blocks import FP8
from .._base.contract import Op
from .._base.recipe import DEFAULT, Recipe, has_whole_rows
from .._jit.render import Source, render
from .arguments import Arguments
from .config import Config, Origin, layout_of
from .problem import Problem

CUDA_TYPES = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32", FP8: "E4M3"}


class Operand(NamedTuple):
    """See `operand.j2`."""

    dtype: torch.dtype
    source: Origin
    width: int
    scale_rows: int
    prologue: str = "NoOps"
    rows_per_slot: int = 1
    tile_rows: int = 0
    multicast: bool = False
    read_once: bool = False
    gathered: bool = False
    transposed: bool = False
    rows: int = 0

    @property
    def stored_type(self) -> str:
        return CUDA_TYPES[self.dtype]

    @property
    def float_type(self) -> str:
        # Code for a cast that never runs must still compile.
        return CUDA_TYPES[torch.bfloat16 if self.dtype == FP8 else self.dtype]


class OpOperand(NamedTuple):
    name: str
    kind: str
    type: str | None
    slot: int


class ChainStep(NamedTuple):
    """See `chain.j2`."""

    op: Op
    operands: list[OpOperand]
    ahead_of_gate: bool

    @property
    def row_operands(self) -> list[OpOperand]:
        return [operand for operand in self.operands if operand.kind in ("Scalar", "PerRow")]


def _chain(problem: Problem, stage: str) -> list[ChainStep]:
    steps, slot = [], 0
    for index, (op, dtypes) in enumerate(problem.ops):
        operands = [
            OpOperand(parameter.name, parameter.kind.name, CUDA_TYPES[dtype] if dtype else None, slot + i)
            for i, (parameter, dtype) in enumerate(zip(op.parameters, dtypes))
        ]
        slot += len(operands)
        if op.stage == stage:
            ahead_of_gate = any(later.gated and later.stage == stage for later, _ in problem.ops[index + 1 :])
            steps.append(ChainStep(op, operands, ahead_of_gate))
    return steps


def _name(problem: Problem, config: Config) -> str:
    gradient = problem.gradient
    sizes = {"m": problem.fixed_rows, "n": problem.n, "k": problem.k, "e": problem.experts}
    parts = [f"{gradient}_gradient"] * bool(gradient) + [config.name]
    return "_".join(["fusedfp8", *parts, *(f"{letter}{size}" for letter, size in sizes.items() if size)])


@functools.lru_cache(1024)
def gemm_source(problem: Problem, config: Config) -> Source:
    if problem.as_compiled != problem:
        return gemm_source(problem.as_compiled, config)
    layout, whole_rows = layout_of(problem, config), has_whole_rows(problem.recipe)
    read_again = problem.gathered or whole_rows or problem.may_keep_columns
    tokens = Operand(
        problem.x_dtype,
        config.token_origin,
        problem.k,
        scale_rows=1,
        prologue="TokenOps",
        tile_rows=config.tokens,
        multicast=config.multicast == "tokens",
        read_once=config.token_origin is Origin.SHARED_PASS and not read_again,
        gathered=problem.gathered,
        transposed=problem.transposes_tokens,
        rows=problem.fixed_rows,
    )
    weights = Operand(
        problem.weight_dtype,
        config.weight_origin,
        problem.k,
        scale_rows=problem.weight_scale_rows,
        rows_per_slot=layout.weight_rows_per_slot,
        tile_rows=config.features,
        multicast=config.multicast == "weights",
        read_once=not whole_rows,
        transposed=problem.transposes_weight,
        rows=problem.n,
    )
    output: dict[str, Any] = {
        "type": CUDA_TYPES[problem.out_dtype],
        "bias_type": CUDA_TYPES[problem.bias_dtype or torch.float32],
        "width": problem.out_width,
        "accumulates": problem.accumulates,
    }
    return render(
        "gemm.cu.j2",
        _name(problem, config),
        recipe=problem.recipe,
        problem=problem,
        config=config,
        layout=layout,
        tokens=tokens,
        weights=weights,
        output=output,
        prologue=_chain(problem, "prologue"),
        epilogue=_chain(problem, "epilogue"),
        argument_bytes=ctypes.sizeof(Arguments),
    )


@functools.lru_cache(1024)
def quantize_source(dtype: torch.dtype, width: int, scale_rows: int, recipe: Recipe = DEFAULT) -> Source:
    operand = Operand(dtype, Origin.SHARED_PASS, width, scale_rows)
    return render("quantize.cu.j2", f"fusedfp8_quantize_{scale_rows}_rows_k{width}", operand=operand, recipe=recipe)


@functools.lru_cache(1024)
def quantize_columns_source(dtype: torch.dtype, width: int, recipe: Recipe) -> Source:
    operand = Operand(dtype, Origin.SHARED_PASS, 0, 1, transposed=True, rows=width)
    return render("quantize.cu.j2", f"fusedfp8_quantize_columns_k{width}", operand=operand, recipe=recipe)


@functools.lru_cache(1024)
def sort_source(experts: int) -> Source:
    return render("routing.cu.j2", f"fusedfp8_sort_e{experts}", experts=experts)


@functools.lru_cache(1024)
def combine_source(dtype: torch.dtype, weight_dtype: torch.dtype, width: int) -> Source:
    types = {"type": CUDA_TYPES[dtype], "weight_type": CUDA_TYPES[weight_dtype]}
    return render("routing.cu.j2", f"fusedfp8_combine_n{width}", width=width, **types)
