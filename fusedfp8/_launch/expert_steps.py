"""The three ways to run an expert layer, each as a list of launches whose parameters are finished."""

import ctypes
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from .._calls.moe_call import MoECall, Routing
from .._calls.outputs import empty_outputs
from .._formats.blocks import BLOCK, FLOAT_DTYPES, FP8, ROW_ALIGNMENT, round_up, scale_block_stride
from .._formats.recipe import has_plain_blocks
from .._jit import driver
from .._jit.render import Program
from .._planning import arguments
from .._planning.arguments import PASS_COUNTERS, Choices, ExpertRows, Integers, Matrix, TrainingStep
from .._planning.problem import Problem
from .._planning.source import combine_source, place_source, quantize_source, sort_source
from . import routing
from .launch import WORKSPACE_ALIGNMENT, Launch
from .operands import Located
from .planner import Planner
from .quantize import token_cast_grid
from .steps import NO_TRAINING, Step, gemm_step, small_step

FEW_TOKENS, MOST_CHOICES_OF_FEW = 8, 32  # the narrowest tile; for each token, a warp's lanes
# A row is gathered again for each tile across the weight, but placed only once. That pays where the weight is tall,
# and where an expert has enough rows that reading its weight is not what takes the time.
LEAST_PLACED_HEIGHT, LEAST_PLACED_ROWS = 3072, 256


class Addresses(NamedTuple):
    """All that a call's parameters depend on, beside its size."""

    x: Located
    gate_up: Located
    down: Located
    ids: int
    weights: int
    first_operands: bytes
    second_operands: bytes
    kept: tuple[int, ...]  # of `Kept`'s tensors, if the call has any
    scratch: int
    out: int
    counters: int


class Layer(NamedTuple):
    """What is fixed for all calls with one signature."""

    first: Problem  # it gathers FP8
    second: Problem
    x_dtype: torch.dtype
    ids_dtype: torch.dtype
    weights_dtype: torch.dtype

    @classmethod
    def of(cls, call: MoECall, keeps_sums: bool) -> "Layer":
        nothing = call.ids.new_empty(0)
        no_rows = Routing(nothing, nothing, nothing)
        first = call.first_gemm(call.x.new_empty((0, call.x.shape[-1]), dtype=FP8), nothing, no_rows)
        second = call.second_gemm(empty_outputs(first), no_rows)
        problems = replace(Problem.of(first), keeps_sums=keeps_sums), Problem.of(second)
        return cls(*problems, call.x.dtype, call.ids.dtype, call.weights.dtype)

    def for_few_tokens(self) -> tuple[Problem, ...]:
        """Its GEMMs, if it has that way. The stages must cast the tokens, and nothing else may need a cast."""
        first, second = self.first, self.second
        casts_in_stages = self.x_dtype != FP8 and has_plain_blocks(first.recipe) and first.k % 8 == 0
        is_frozen = first.weight_format.is_cast and second.weight_format.is_cast
        if first.keeps_sums or not (casts_in_stages and is_frozen) or second.n > PASS_COUNTERS["tokens"] * BLOCK:
            return ()
        return replace(first, x_dtype=self.x_dtype, gathered=False, shares_tokens=True), replace(second, combines=True)

    def for_placed_tokens(self) -> tuple[Problem, ...]:
        """Its GEMMs, if it has that way. Beside a weight's cast, or kept sums, it gains nothing."""
        first = self.first
        if (
            self.x_dtype == FP8
            or not first.weight_format.is_cast
            or first.keeps_sums
            or not has_plain_blocks(first.recipe)
        ):
            return ()
        return (replace(first, gathered=False), self.second) if first.n >= LEAST_PLACED_HEIGHT else ()

    def small_kernels(self) -> Iterator[Program]:
        """For routing weights of any dtype."""
        yield sort_source(self.first.experts)
        yield from (combine_source(self.second.out_dtype, dtype, self.second.n) for dtype in FLOAT_DTYPES)
        if self.x_dtype != FP8:
            yield self.token_cast()
        if self.for_placed_tokens():
            yield self.placing_cast()

    def token_cast(self) -> Program:
        return quantize_source(self.x_dtype, self.first.k, 1, self.first.recipe, beside_sort=True)

    def placing_cast(self) -> Program:
        return place_source(self.x_dtype, self.first.k, self.first.recipe)


class Way:
    """Scratch memory starts with the first GEMM's output and its scales."""

    def __init__(self, layer: Layer, problems: Iterable[Problem], device: int) -> None:
        self.layer, self.device = layer, device
        self.first, self.second = (Planner(problem, device) for problem in problems)
        self.hidden, self.experts = layer.second.n, layer.second.experts
        self.inner_is_fp8 = layer.first.out_dtype == FP8
        self.inner_stride = round_up(layer.second.k, ROW_ALIGNMENT) if self.inner_is_fp8 else layer.second.k

    def starts(self, tokens: int, top_k: int) -> list[int]:
        """Of the scratch's parts, and then its end."""
        raise NotImplementedError

    def steps(self, tokens: int, top_k: int, at: Addresses) -> list[Step]:
        raise NotImplementedError

    def _inner_sizes(self, rows: int) -> tuple[int, int]:
        second = self.layer.second
        return rows * self.inner_stride * second.x_dtype.itemsize, 4 * second.k_scales * scale_block_stride(rows)

    def _row_bytes(self, rows: int) -> int:
        return rows * self.hidden * self.layer.second.out_dtype.itemsize

    def _ids(self, at: Addresses) -> Integers:
        return Integers(at.ids, self.layer.ids_dtype == torch.int64)

    def _gemms(
        self,
        launches: tuple[Launch, Launch],
        rows: int,
        tokens: tuple[int, Located, int],
        parts: tuple[int, int, int],
        workspaces: tuple[int, int],
        expert_rows: ExpertRows,
        at: Addresses,
    ) -> list[Step]:
        """`tokens` are their rows, their place and their sources. `parts` are the addresses of the first's output, of
        its scales and of the second's output."""
        (first, second), (values, scales, products) = launches, parts
        training = TrainingStep(kept_sums=at.kept[-1]) if at.kept else NO_TRAINING
        step = functools.partial(gemm_step, counters=at.counters, expert_rows=expert_rows, training=training)
        inner = (values, self.inner_stride), (scales, 1, scale_block_stride(rows)) if self.inner_is_fp8 else None
        gate_up = step(
            first,
            *tokens[:2],
            (at.gate_up,),
            [inner[0]],
            [at.first_operands],
            workspaces[0],
            product_scales=scales if self.inner_is_fp8 else 0,
            product_rows=rows,
            sources=tokens[2],
        )
        down = step(second, rows, inner, (at.down,), [(products, self.hidden)], [at.second_operands], workspaces[1])
        return [gate_up, down]


def _starts(*sizes: int) -> list[int]:
    return [0, *itertools.accumulate(round_up(size, WORKSPACE_ALIGNMENT) for size in sizes)]


class FewTokens(Way):
    """Two GEMMs, in which each chosen expert multiplies every token. See `experts/few_tokens.cuh`."""

    def _rows(self, tokens: int, top_k: int) -> int:
        return min(self.experts, tokens * top_k) * tokens

    def starts(self, tokens: int, top_k: int) -> list[int]:
        rows = self._rows(tokens, top_k)
        return _starts(*self._inner_sizes(rows), self._row_bytes(rows))

    def steps(self, tokens: int, top_k: int, at: Addresses) -> list[Step]:
        values, scales, products, _ = (at.scratch + start for start in self.starts(tokens, top_k))
        # A tile is an expert's, however few of its rows were chosen.
        tiles = min(tokens * top_k, 2 * self.experts)
        launches = self.first.launch_for(tiles), self.second.launch_for(tiles)
        choices = Choices(at.weights, at.out, FLOAT_DTYPES.index(self.layer.weights_dtype), tokens, top_k)
        x, expert_rows = (tokens, at.x, 0), ExpertRows(self._ids(at), choices=choices)
        return self._gemms(launches, self._rows(tokens, top_k), x, (values, scales, products), (0, 0), expert_rows, at)


class Sorted(Way):
    """The sort, the tokens' cast, two GEMMs and the weighted sum.

    What only the first GEMM reads lies where the second then writes.
    """

    def starts(self, tokens: int, top_k: int) -> list[int]:
        rows, first = tokens * top_k, self.layer.first
        lasting = _starts(*self._inner_sizes(rows), 4 * self.experts, 4 * rows, 4 * rows)
        to_cast = 0 if self.layer.x_dtype == FP8 else self._cast_rows(tokens, top_k)
        cast = to_cast * round_up(self.hidden, ROW_ALIGNMENT), 4 * first.k_scales * scale_block_stride(to_cast)
        for_first = _starts(*cast, self.first.launch_for(rows).workspace_bytes)
        for_second = _starts(self._row_bytes(rows), self.second.launch_for(rows).workspace_bytes)
        shared = *for_first[1:-1], for_second[1], max(for_first[-1], for_second[-1])
        return [*lasting, *(lasting[-1] + start for start in shared)]

    def steps(self, tokens: int, top_k: int, at: Addresses) -> list[Step]:
        layer, rows = self.layer, tokens * top_k
        values, scales, *places, shared, x_scales, first_workspace, second_workspace, _ = (
            at.scratch + start for start in self.starts(tokens, top_k)
        )
        offsets, sources, positions = at.kept[:3] or places
        small = functools.partial(small_step, self.device)
        sort = arguments.Routing(self._ids(at), offsets, sources, positions, rows, top_k)
        steps = [small(sort_source(self.experts), routing.sort_grid(rows), sort)]

        x = at.x
        if layer.x_dtype != FP8:
            (floats, float_stride), value_stride = x[0], round_up(self.hidden, ROW_ALIGNMENT)
            scale_stride = scale_block_stride(self._cast_rows(tokens, top_k))
            matrix = Matrix(floats, shared, x_scales, float_stride, value_stride, 1, scale_stride, tokens)
            x = (shared, value_stride), (x_scales, 1, scale_stride)
            steps.append(small(*self._cast(matrix, positions, top_k)))

        launches = self.first.launch_for(rows), self.second.launch_for(rows)
        located = rows, x, sources if self.first.problem.gathered else 0
        expert_rows, workspaces = ExpertRows(Integers(offsets)), (first_workspace, second_workspace)
        steps += self._gemms(launches, rows, located, (values, scales, shared), workspaces, expert_rows, at)
        combine = combine_source(layer.second.out_dtype, layer.weights_dtype, self.hidden)
        combination = arguments.Combination(shared, at.weights, positions, at.out, top_k)
        return [*steps, small(combine, routing.combine_grid(tokens, self.hidden), combination)]

    def _cast_rows(self, tokens: int, top_k: int) -> int:
        return tokens

    def _cast(self, matrix: Matrix, positions: int, top_k: int) -> tuple[Program, driver.Grid, ctypes.Structure]:
        first = self.layer.first
        return self.layer.token_cast(), token_cast_grid(matrix.rows, first.k_scales, first.recipe), matrix


class Placed(Sorted):
    """The cast stores a token in the row of each of its choices, so the first GEMM need not gather."""

    def _cast_rows(self, tokens: int, top_k: int) -> int:
        return tokens * top_k

    def _cast(self, matrix: Matrix, positions: int, top_k: int) -> tuple[Program, driver.Grid, ctypes.Structure]:
        grid = routing.place_grid(matrix.rows * self.layer.first.k_scales)
        return self.layer.placing_cast(), grid, arguments.Placement(matrix, positions, top_k)
