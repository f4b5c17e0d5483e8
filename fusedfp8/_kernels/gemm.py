"""A GEMM launch with everything worked out but the addresses."""

from typing import cast

import torch

from .._base.blocks import BLOCK, FP8, ceil_div, empty_token_scales, round_up, scale_block_stride
from .._base.call import LinearCall, Result
from .._base.contract import Kind
from .._jit.driver import Launcher, current_stream, is_current, on_device, primary_context
from .._jit.tensor_map import MatrixMap
from . import counters
from .addressing import ALIGNMENT, empty_values, matrix_strides, row_stride
from .arguments import Arguments, Bands, Divisor, Integers, Matrix, PassPlan
from .config import STRIP_ROWS, Config, Origin, layout_of, scale_box
from .plan import Pass, Plan
from .problem import Problem
from .source import gemm_source
from .tiling import Tiling, spare_rows


class _Input:
    """The tokens or the weights: where their floats, values and scales are on each call."""

    map: MatrixMap

    def __init__(self, matrix: Matrix, origin: Origin, data: torch.Tensor, scale: torch.Tensor | None, k: int) -> None:
        self.matrix = matrix
        self.scale_map: MatrixMap | None = None
        self.workspace_bytes = 0
        matrix.float_stride = matrix.value_stride = row_stride(data)
        if scale is not None:
            matrix.scale_row_stride, matrix.scale_block_stride = cast(tuple[int, int], matrix_strides(scale))
        elif origin is Origin.SHARED_PASS:
            matrix.value_stride = round_up(k, ALIGNMENT)

    def reserve(self, rows: int, scale_count: int, scale_strides: tuple[int, int]) -> None:
        """Room for the shared pass: the values, then the scales."""
        self.matrix.scale_row_stride, self.matrix.scale_block_stride = scale_strides
        self.scales_offset = round_up(rows * self.matrix.value_stride, 128)
        self.workspace_bytes = self.scales_offset + round_up(4 * scale_count, 128)

    def bind(self, data: torch.Tensor, scale: torch.Tensor | None, workspace: int) -> None:
        matrix, address = self.matrix, data.data_ptr()
        if scale is not None:
            matrix.scales = scale.data_ptr()
        else:
            matrix.floats = address
            if self.workspace_bytes:
                matrix.values = address = workspace
                matrix.scales = workspace + self.scales_offset
        self.map.point_at(address)
        if self.scale_map:
            self.scale_map.point_at(matrix.scales)


def _pass_argument(plan: Pass, rows: int, unit_rows: int, problem: Problem) -> PassPlan:
    units = Bands.of(ceil_div(rows, unit_rows), problem.k_blocks, ceil_div(plan.band_rows, unit_rows))
    return PassPlan(0, units, *plan[1:])


class Gemm:
    """Serves every call whose tensors have the same shapes, strides and dtypes. It belongs to one thread."""

    def __init__(self, call: LinearCall, problem: Problem, plan: Plan) -> None:
        self.device = call.x.get_device()
        self.context = primary_context(self.device)
        self.out_shape = call.out_shape
        self.arguments = arguments = Arguments.aligned()
        tiling, config = plan.tiling, plan.tiling.config
        arguments.token_pass = _pass_argument(plan.token_pass, call.rows, STRIP_ROWS, problem)
        arguments.weight_pass = _pass_argument(plan.weight_pass, problem.n, BLOCK, problem)
        arguments.tiles = Bands.of(tiling.down, tiling.across, plan.token_pass.band_rows // tiling.cluster_tokens)
        arguments.split, arguments.prefetch_blocks = Divisor.of(tiling.split), plan.prefetch_blocks
        arguments.next_may_start = plan.next_may_start
        arguments.weights_read_once = plan.weights_read_once
        if call.groups:
            arguments.bounds, arguments.rows_per_expert = Integers.of(call.groups.bounds), call.out_shape[-2]
            arguments.clears_unused_rows = call.groups.tail_is_read and not problem.masked and call.target is None
        self.token_pass, self.weight_pass, self.output = arguments.token_pass, arguments.weight_pass, arguments.output

        with on_device(self.device):
            self.tokens = self._describe_tokens(call, problem, tiling)
            self.weights = self._describe_weights(call, problem, config)
            self.workspace_bytes = self.tokens.workspace_bytes + self.weights.workspace_bytes
            self._describe_output(call, problem, plan)
            self._describe_operands(call)
            self.launch = Launcher(
                gemm_source(problem, config),
                self.device,
                [arguments],
                grid=(tiling.cluster, tiling.clusters),
                threads=32 * config.warps,
                shared_bytes=layout_of(problem, config).shared_bytes,
                clustered=tiling.cluster > 1,
            )

    def _describe_tokens(self, call: LinearCall, problem: Problem, tiling: Tiling) -> _Input:
        arguments, config = self.arguments, tiling.config
        tokens = _Input(arguments.tokens, config.token_origin, call.x, call.x_scale, problem.k)
        matrix, m = tokens.matrix, call.rows
        matrix.rows = m
        # TMA is slow to fill rows past the end with zeros, and nothing needs them.
        box_rows = config.tokens // 2 if config.multicast == "tokens" else min(config.tokens, m)
        rows = config.tokens if config.multicast == "tokens" else box_rows
        if config.token_origin is Origin.IN_STAGE:
            shape, dtype = (m, call.x.shape[-1]), problem.x_dtype
            tokens.map = MatrixMap(
                arguments.token_map, dtype, shape, matrix.float_stride, (box_rows, BLOCK), swizzled=False
            )
            arguments.token_bytes = rows * BLOCK * dtype.itemsize * (1 + problem.gated_input)
            return tokens

        planes = 1 + problem.sums_rows
        if config.token_origin is Origin.SHARED_PASS:
            m += spare_rows(problem, m, tiling)
            tokens.reserve(m, planes * problem.k_blocks * scale_block_stride(m), (1, scale_block_stride(m)))
        tokens.map = MatrixMap(arguments.token_map, FP8, (m, problem.k), matrix.value_stride, (box_rows, BLOCK))
        arguments.token_bytes = rows * BLOCK
        scale_address = 0 if call.x_scale is None else call.x_scale.data_ptr()
        stride = matrix.scale_block_stride
        if (
            (m == 1 or matrix.scale_row_stride == 1)
            and stride >= m
            and (4 * stride) % ALIGNMENT == scale_address % ALIGNMENT == 0
        ):
            shape, box = (planes * problem.k_blocks, m), (1, scale_box(problem, config))
            tokens.scale_map = MatrixMap(arguments.token_scale_map, torch.float32, shape, stride, box, swizzled=False)
            arguments.token_scales_by_tma = True
            arguments.token_bytes += planes * 4 * box[1]
        return tokens

    def _describe_weights(self, call: LinearCall, problem: Problem, config: Config) -> _Input:
        weights = _Input(self.arguments.weights, config.weight_origin, call.weight, call.weight_scale, problem.k)
        weights.matrix.rows, stacked = problem.n, max(1, problem.experts)
        shape = (stacked * problem.n, problem.k)
        if config.weight_origin is Origin.SHARED_PASS:
            weights.reserve(shape[0], stacked * ceil_div(problem.n, BLOCK) * problem.k_blocks, (problem.k_blocks, 1))
        box = (config.features // (1 + (config.multicast == "weights" or problem.gated)), BLOCK)
        dtype = problem.weight_dtype if config.weight_origin is Origin.IN_STAGE else FP8
        weights.map = MatrixMap(
            self.arguments.weight_map, dtype, shape, weights.matrix.value_stride, box, swizzled=dtype == FP8
        )
        return weights

    def _describe_output(self, call: LinearCall, problem: Problem, plan: Plan) -> None:
        m, width, dtype = self.tokens.matrix.rows, problem.out_width, problem.out_dtype
        stride = round_up(width, ALIGNMENT) if dtype == FP8 else width
        if call.target is not None:
            stride = row_stride(call.target) or 0
        self.output.float_stride = self.output.value_stride = stride
        self.output.scale_block_stride = scale_block_stride(m)
        self.output_map = None
        if chunk_bytes := layout_of(problem, plan.tiling.config).chunk_bytes:
            self.output_map = MatrixMap(
                self.arguments.output_map, dtype, (m, width), stride, (16, chunk_bytes // dtype.itemsize)
            )

    def _describe_operands(self, call: LinearCall) -> None:
        self.tensor_slots, self.number_slots = [], []
        operands = [each for op, values in call.chain.steps() for each in zip(op.parameters, values)]
        for slot, (parameter, value) in zip(self.arguments.operands, operands):
            if not isinstance(value, torch.Tensor):
                self.number_slots.append(slot)
                continue
            self.tensor_slots.append(slot)
            if parameter.kind is Kind.PerElement or (parameter.kind is Kind.PerColumn and value.ndim == 2):
                slot.row_stride = row_stride(value)
            elif parameter.kind is Kind.PerRow:
                slot.row_stride = value.view(-1).stride(0)

    def __call__(self, call: LinearCall) -> Result:
        if not is_current(self.context):
            with on_device(self.device):
                return self(call)
        x, x_scale, weight, weight_scale, chain, out_dtype, target, groups = call
        stream = current_stream(self.device)

        workspace = 0
        if self.workspace_bytes:
            # Freed on return. The allocator reuses it only for later work on this stream.
            memory = x.new_empty(self.workspace_bytes, dtype=torch.uint8)
            workspace = memory.data_ptr()
            self.arguments.departures = slot = counters.slot_address(self.device, stream)
            self.token_pass.counters = slot + counters.TOKEN_PASS_OFFSET
            self.weight_pass.counters = slot + counters.WEIGHT_PASS_OFFSET
        self.tokens.bind(x, x_scale, workspace)
        self.weights.bind(weight, weight_scale, workspace + self.tokens.workspace_bytes)
        if groups:
            self.arguments.bounds.data, target = groups.bounds.data_ptr(), call.target
            self.tokens.matrix.sources = 0 if groups.sources is None else groups.sources.data_ptr()
        if chain.text:
            for operand, tensor in zip(self.tensor_slots, chain.tensors):
                operand.data = tensor.data_ptr()
            for operand, number in zip(self.number_slots, chain.numbers):
                operand.number = number

        if out_dtype == FP8:
            result = [empty_values(x, self.out_shape), empty_token_scales(x, self.out_shape)]
            self.output.scales = result[1].data_ptr()
        else:
            result = [x.new_empty(self.out_shape, dtype=out_dtype) if target is None else target]
        self.output.floats = self.output.values = address = result[0].data_ptr()
        if self.output_map:
            self.output_map.point_at(address)

        self.launch(stream)
        if out_dtype == FP8:
            result[0] = result[0].contiguous()
        return result
