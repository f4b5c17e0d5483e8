"""The two inputs of a launch: where their floats, values and scales lie, and how TMA sees them."""

import ctypes
from typing import cast

import torch

from .._base.blocks import BLOCK, FP8, ROW_ALIGNMENT, ceil_div, column_scales, round_up, scale_block_stride
from .._base.call import LinearCall
from .._base.recipe import has_whole_rows
from .._jit.tensor_map import MatrixMap
from .addressing import matrix_strides, row_stride, scales_suit_tma
from .arguments import Arguments, Matrix
from .config import Config, Origin, scale_box
from .problem import Problem
from .tiling import Tiling, spare_rows


class Input:
    map: MatrixMap

    def __init__(self, matrix: Matrix, data: torch.Tensor, scale: torch.Tensor | None, transposed: bool) -> None:
        self.matrix = matrix
        self.scale_map: MatrixMap | None = None
        self.workspace_bytes = 0
        matrix.float_stride = matrix.value_stride = row_stride(data.T if transposed else data)
        if scale is not None:
            matrix.scale_row_stride, matrix.scale_block_stride = cast(tuple[int, int], matrix_strides(scale))

    def reserve(self, shape: tuple[int, int], scale_count: int, scale_strides: tuple[int, int] | None) -> None:
        """Room for the shared pass: the values, then any scales that it makes."""
        self.matrix.value_stride = round_up(shape[1], ROW_ALIGNMENT)
        self.workspace_bytes = self.scales_offset = round_up(shape[0] * self.matrix.value_stride, 128)
        if scale_strides:
            self.matrix.scale_row_stride, self.matrix.scale_block_stride = scale_strides
            self.workspace_bytes += round_up(4 * scale_count, 128)

    def map_scales(self, target: ctypes.Array[ctypes.c_uint64], blocks: int, rows: int, box: int) -> None:
        stride = self.matrix.scale_block_stride
        self.scale_map = MatrixMap(target, torch.float32, (blocks, rows), stride, (1, box), swizzled=False)

    def bind(self, data: torch.Tensor, scale: torch.Tensor | None, workspace: int) -> None:
        matrix = self.matrix
        matrix.floats = address = data.data_ptr()
        if self.workspace_bytes:
            matrix.values = address = workspace
            matrix.scales = workspace + self.scales_offset
        if scale is not None:
            matrix.scales = scale.data_ptr()
        self.map.point_at(address)
        if self.scale_map:
            self.scale_map.point_at(matrix.scales)


def _shaped(scale: torch.Tensor | None, rows: int, problem: Problem) -> torch.Tensor | None:
    return column_scales(scale, rows) if scale is not None and problem.is_weight_gradient else scale


def describe_tokens(arguments: Arguments, call: LinearCall, problem: Problem, tiling: Tiling) -> Input:
    config, scale = tiling.config, _shaped(call.x_scale, call.rows, problem)
    tokens = Input(arguments.tokens, call.x, scale, problem.transposes_tokens)
    matrix, m = tokens.matrix, call.rows
    matrix.rows = m
    # TMA is slow to fill rows past the end with zeros, and nothing needs them.
    box_rows = config.tokens // 2 if config.multicast == "tokens" else min(config.tokens, m)
    rows = config.tokens if config.multicast == "tokens" else box_rows
    if config.token_origin is Origin.IN_STAGE:
        shape, dtype, box = (m, call.x.shape[-1]), problem.x_dtype, (box_rows, BLOCK)
        tokens.map = MatrixMap(arguments.token_map, dtype, shape, matrix.float_stride, box, swizzled=False)
        arguments.token_bytes = rows * BLOCK * dtype.itemsize * (1 + problem.gated_input)
        return tokens

    blocks = problem.k_scales + problem.k_blocks * problem.sums_rows
    if config.token_origin is Origin.SHARED_PASS:
        m += spare_rows(problem, m, tiling)
        tokens.reserve((m, problem.k), blocks * scale_block_stride(m), (1, scale_block_stride(m)))
    tokens.map = MatrixMap(arguments.token_map, FP8, (m, problem.k), matrix.value_stride, (box_rows, BLOCK))
    arguments.token_bytes = rows * BLOCK
    planes = (not has_whole_rows(problem.recipe)) + problem.sums_rows
    if planes and (scale is None or scales_suit_tma(scale)):
        tokens.map_scales(arguments.token_scale_map, blocks, m, scale_box(problem, config))
        arguments.token_scales_by_tma = True
        arguments.token_bytes += planes * 4 * scale_box(problem, config)
    return tokens


def describe_weights(arguments: Arguments, call: LinearCall, problem: Problem, config: Config) -> Input:
    weights = Input(
        arguments.weights, call.weight, _shaped(call.weight_scale, problem.n, problem), problem.transposes_weight
    )
    weights.matrix.rows, stacked = problem.n, max(1, problem.experts)
    shape = (stacked * problem.n, problem.k)
    if config.weight_origin is Origin.SHARED_PASS:
        scale_count = stacked * ceil_div(problem.n, problem.weight_scale_rows) * problem.k_scales
        weights.reserve(shape, scale_count, (problem.k_scales, 1) if call.weight_scale is None else None)
    box = (config.features // (1 + (config.multicast == "weights" or problem.gated)), BLOCK)
    dtype = problem.weight_dtype if config.weight_origin is Origin.IN_STAGE else FP8
    weights.map = MatrixMap(arguments.weight_map, dtype, shape, weights.matrix.value_stride, box, swizzled=dtype == FP8)
    if problem.is_weight_gradient:
        weights.map_scales(arguments.weight_scale_map, problem.k_scales, problem.n, config.features)
    return weights
