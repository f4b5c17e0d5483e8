"""Describes a kernel to the templates."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch

from .._base.blocks import BLOCK, FP8
from .._base.contract import Op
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


@functools.lru_cache(1024)
def gemm_source(problem: Problem, config: Config) -> Source:
    layout = layout_of(problem, config)
    tokens = Operand(
        problem.x_dtype,
        config.token_origin,
        problem.k,
        scale_rows=1,
        prologue="TokenOps",
        tile_rows=config.tokens,
        multicast=config.multicast == "tokens",
        read_once=config.token_origin is Origin.SHARED_PASS and not problem.gathered,
        gathered=problem.gathered,
    )
    weights = Operand(
        problem.weight_dtype,
        config.weight_origin,
        problem.k,
        scale_rows=BLOCK,
        rows_per_slot=layout.weight_rows_per_slot,
        tile_rows=config.features,
        multicast=config.multicast == "weights",
        read_once=True,
    )
    output: dict[str, Any] = {
        "type": CUDA_TYPES[problem.out_dtype],
        "width": problem.out_width,
        "accumulates": problem.accumulates,
    }
    return render(
        "gemm.cu.j2",
        f"fusedfp8_{config.name}_n{problem.n}_k{problem.k}" + f"_e{problem.experts}" * bool(problem.experts),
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
def quantize_source(dtype: torch.dtype, width: int, scale_rows: int) -> Source:
    operand = Operand(dtype, Origin.SHARED_PASS, width, scale_rows)
    return render("quantize.cu.j2", f"fusedfp8_quantize_{scale_rows}x{BLOCK}_k{width}", operand=operand)


@functools.lru_cache(1024)
def sort_source(experts: int) -> Source:
    return render("routing.cu.j2", f"fusedfp8_sort_e{experts}", experts=experts)


@functools.lru_cache(1024)
def combine_source(dtype: torch.dtype, weight_dtype: torch.dtype, width: int) -> Source:
    types = {"type": CUDA_TYPES[dtype], "weight_type": CUDA_TYPES[weight_dtype]}
    return render("routing.cu.j2", f"fusedfp8_combine_n{width}", width=width, **types)
