"""Launches the experts' weight gradient: one GEMM for each expert, grouped along K. See `experts/gradient_cast.cuh`."""

import math

import torch
from torch import Tensor

from .._calls import settings
from .._formats.blocks import BLOCK, ceil_div, scale_block_stride
from .._formats.recipe import Recipe
from .._jit import driver
from .._jit.tensor_map import NO_MAP, matrix_map
from .._planning.arguments import (
    PASS_COUNTERS,
    ExpertRows,
    Input,
    Integers,
    Matrix,
    NextKernel,
    PassPlan,
    Plan,
    Product,
    divisor,
    raster,
)
from .._planning.config import TRANSPOSED_STRIP_ROWS, Config, Source
from .._planning.problem import Problem
from . import counters, planner, steps
from .addressing import locate_rows
from .launch import Kernel
from .operands import PLAIN, STORE_ROWS, SWIZZLED, Rows


def config_of(problem: Problem) -> Config:
    """The tokens' pass casts the weights too, so the loader finds them as FP8. Pairs of CTAs are no faster here."""
    # A tall tile is faster, unless half of it is padding, or FP32 takes its last registers.
    dtypes = problem.x_dtype, problem.weight_dtype, problem.out_dtype
    is_tall = ceil_div(problem.fixed_m, BLOCK) % 2 == 0 and torch.float32 not in dtypes
    return Config(2 * BLOCK if is_tall else BLOCK, BLOCK, Source.SHARED_PASS, Source.FP8, lean_producers=True)


def problem_of(dy: Tensor, x: Tensor, experts: int, dtype: torch.dtype, recipe: Recipe) -> Problem:
    facts = {"experts": experts, "recipe": recipe, "x_transposed": True, "fixed_m": dy.shape[1]}
    return Problem(x.shape[1], 0, dy.dtype, x.dtype, dtype, **facts)  # type: ignore[arg-type]


class ExpertGradient:
    """Runs every call with this problem. It changes no state of its own."""

    def __init__(self, problem: Problem, device: int) -> None:
        self.problem, self.device = problem, device
        card = planner.card_of(device).limited_to(settings.current.sm_limit)
        config = config_of(problem)
        self.kernel = driver.on_device(device, Kernel.load, problem, config, device)
        self.next_may_start = NextKernel.AT_END if card.is_limited else NextKernel.AT_START

        down, across = ceil_div(problem.fixed_m, config.tile_m), ceil_div(problem.n, config.tile_n)
        ctas = min(card.sms, problem.experts * down * across)
        # A wave that is about square reads the least memory.
        self.tiles = raster(down, across, min(down, math.ceil(math.sqrt(ctas * config.tile_n / config.tile_m))))
        self.tiles.count *= problem.experts
        self.grid = driver.Grid((1, ctas), self.kernel.threads, self.kernel.layout.shared_bytes)

    def __call__(
        self, dy: Tensor, dy_sources: Tensor | None, x: Tensor, x_sources: Tensor | None, offsets: Tensor
    ) -> Tensor:
        if not driver.is_current(self.device):
            return driver.on_device(self.device, self, dy, dy_sources, x, x_sources, offsets)
        problem, config, stream = self.problem, self.kernel.config, driver.current_stream(self.device)
        tokens = len(dy if dy_sources is None else dy_sources)
        k_blocks = (tokens + (BLOCK - 1) * min(tokens, problem.experts)) // BLOCK  # the most that any offsets can make
        held: list[Tensor] = [offsets.contiguous()]
        out = dy.new_empty((problem.experts, problem.fixed_m, problem.n), dtype=problem.out_dtype)
        matrices = (
            _operand(dy, dy_sources, k_blocks, config.tile_m, held),
            _operand(x, x_sources, k_blocks, config.tile_n, held),
            self._product(out),
        )
        plan, zeroed = self._plan(tokens, k_blocks), counters.counters_for(self.device, stream)
        # Its matrices lie block by block of tokens, as no other GEMM's do, so only their order is `gemm_step`'s.
        rest = steps.after_matrices(plan, zeroed, 0, ExpertRows(Integers.of(held[0])))
        steps.run([(self.kernel.handle, self.grid, [b"".join([*matrices, rest])])], stream)
        return out

    def _product(self, out: Tensor) -> bytes:
        address, shape = out.data_ptr(), (len(out) * out.shape[1], out.shape[2])
        product = bytes(Product(Matrix(address, float_stride=shape[1], rows=shape[0])))
        chunk_columns = self.kernel.layout.chunk_bytes // out.itemsize
        if not chunk_columns:
            return NO_MAP + product
        return matrix_map(address, out.itemsize, shape, shape[1], (STORE_ROWS, chunk_columns), SWIZZLED) + product

    def _plan(self, tokens: int, k_blocks: int) -> Plan:
        strips = sum(ceil_div(width, TRANSPOSED_STRIP_ROWS) for width in (self.problem.fixed_m, self.problem.n))
        counter_shift = (ceil_div(k_blocks, PASS_COUNTERS["tokens"]) - 1).bit_length()
        token_pass = PassPlan(raster(strips, k_blocks, strips), counter_shift)
        return Plan(self.tiles, *[divisor(1)] * 3, token_pass, next_may_start=self.next_may_start, k=tokens)


def _operand(floats: Tensor, sources: Tensor | None, k_blocks: int, tile_rows: int, held: list[Tensor]) -> bytes:
    """With room for its transposed copy, which is added to `held`."""
    rows: Rows = locate_rows(floats, held)
    width, scale_stride = floats.shape[1], scale_block_stride(floats.shape[1])
    value_bytes = k_blocks * width * BLOCK
    held.append(floats.new_empty(value_bytes + 4 * k_blocks * scale_stride, dtype=torch.uint8))
    values = held[-1].data_ptr()
    matrix = Matrix(rows[0], values, values + value_bytes, rows[1], BLOCK, 1, scale_stride, width)
    if sources is not None:
        held.append(sources.contiguous())
        matrix.sources = held[-1].data_ptr()
    values_map = matrix_map(values, 1, (k_blocks * width, BLOCK), BLOCK, (tile_rows, BLOCK), SWIZZLED)
    scale_map = matrix_map(values + value_bytes, 4, (k_blocks, width), scale_stride, (1, tile_rows), PLAIN)
    return b"".join((values_map, scale_map, Input(matrix, tile_rows * (BLOCK + 4), True)))
