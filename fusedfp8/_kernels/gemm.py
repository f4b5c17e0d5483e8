"""A GEMM launch with everything worked out but the addresses."""

import math

import torch

from .._base.blocks import BLOCK, FP8, ceil_div, empty_token_scales, round_up
from .._base.call import LinearCall, Result
from .._base.contract import Kind
from .._jit.driver import Launcher, current_stream, is_current, on_device, primary_context
from .._jit.tensor_map import MatrixMap
from . import counters
from .addressing import ALIGNMENT, empty_values, matrix_strides, row_stride
from .arguments import Arguments, Matrix, PassPlan
from .config import Origin, layout_of
from .plan import Plan
from .problem import Problem
from .source import gemm_source


class _Input:
    """The tokens or the weights: where their floats, values and scales are on each call."""

    def __init__(self, matrix: Matrix, origin: Origin, data: torch.Tensor, scale: torch.Tensor | None, k: int) -> None:
        self.matrix, self.origin = matrix, origin
        self.map: MatrixMap | None = None
        self.workspace_bytes = 0
        matrix.rows = math.prod(data.shape[:-1])
        matrix.float_stride = matrix.value_stride = row_stride(data)
        if scale is not None:
            matrix.scale_row_stride, matrix.scale_block_stride = matrix_strides(scale) or ()
        elif origin is Origin.SHARED_PASS:
            matrix.value_stride = round_up(k, ALIGNMENT)

    def reserve(self, scale_count: int, scale_strides: tuple[int, int], planes: int) -> None:
        """Room for the shared pass: the values, then the scales, then perhaps the row sums."""
        self.matrix.scale_row_stride, self.matrix.scale_block_stride = scale_strides
        self.scales_offset = round_up(self.matrix.rows * self.matrix.value_stride, 128)
        self.row_sums_offset = self.scales_offset + round_up(4 * scale_count, 128)
        self.workspace_bytes = self.scales_offset + planes * round_up(4 * scale_count, 128)

    def bind(self, data: torch.Tensor, scale: torch.Tensor | None, workspace: int) -> None:
        matrix, address = self.matrix, data.data_ptr()
        if scale is not None:
            matrix.scales = scale.data_ptr()
        else:
            matrix.floats = address
            if self.workspace_bytes:
                matrix.values = address = workspace
                matrix.scales, matrix.row_sums = workspace + self.scales_offset, workspace + self.row_sums_offset
        if self.map:
            self.map.point_at(address)


class Gemm:
    """Serves every call whose tensors have the same shapes, strides and dtypes. It belongs to one thread."""

    def __init__(self, call: LinearCall, problem: Problem, plan: Plan) -> None:
        self.device = call.x.get_device()
        self.context = primary_context(self.device)
        self.out_shape = call.out_shape
        self.arguments = arguments = Arguments.aligned()
        tiling, config = plan.tiling, plan.tiling.config
        arguments.token_pass, arguments.weight_pass = PassPlan(0, *plan.token_pass), PassPlan(0, *plan.weight_pass)
        arguments.split, arguments.prefetch_blocks = tiling.split, plan.prefetch_blocks
        arguments.next_may_start, arguments.tune = plan.next_may_start, plan.tune
        self.token_pass, self.weight_pass, self.output = arguments.token_pass, arguments.weight_pass, arguments.output

        with on_device(self.device):
            self._describe_inputs(call, problem, plan)
            self._describe_output(call, problem, plan)
            self._describe_operands(call)
            self.launch = Launcher(
                gemm_source(problem, config),
                self.device,
                [arguments],
                grid=tiling.ctas,
                threads=32 * config.warps,
                shared_bytes=layout_of(problem, config).shared_bytes,
                cluster=tiling.cluster if config.swapped or config.multicast else 0,
            )

    def _describe_inputs(self, call: LinearCall, problem: Problem, plan: Plan) -> None:
        arguments, config, k, blocks = self.arguments, plan.tiling.config, problem.k, problem.k_blocks
        self.tokens = tokens = _Input(arguments.tokens, config.token_origin, call.x, call.x_scale, k)
        self.weights = weights = _Input(arguments.weights, config.weight_origin, call.weight, call.weight_scale, k)
        m, n = tokens.matrix.rows, weights.matrix.rows
        if tokens.origin is Origin.SHARED_PASS:
            tokens.reserve(m * blocks, (1, m), 1 + problem.sums_rows)
        if weights.origin is Origin.SHARED_PASS:
            weights.reserve(ceil_div(n, BLOCK) * blocks, (blocks, 1), 1)
        self.workspace_bytes = tokens.workspace_bytes + weights.workspace_bytes

        if tokens.origin is not Origin.IN_STAGE:
            box = (config.tokens // (1 + (config.multicast == "tokens")), BLOCK)
            tokens.map = MatrixMap(arguments.token_map, FP8, (m, k), tokens.matrix.value_stride, box)
        box = (config.features // (1 + (config.multicast == "weights" or problem.gated)), BLOCK)
        dtype = problem.weight_dtype if weights.origin is Origin.IN_STAGE else FP8
        weights.map = MatrixMap(arguments.weight_map, dtype, (n, k), weights.matrix.value_stride, box, swizzled=dtype == FP8)

    def _describe_output(self, call: LinearCall, problem: Problem, plan: Plan) -> None:
        m, width, dtype = self.tokens.matrix.rows, problem.out_width, problem.out_dtype
        stride = round_up(width, ALIGNMENT) if dtype == FP8 else width
        if call.accumulate_into is not None:
            stride = row_stride(call.accumulate_into) or 0
        self.output.float_stride = self.output.value_stride = stride
        self.output.scale_block_stride = m
        self.output_map = None
        if chunk_bytes := layout_of(problem, plan.tiling.config).chunk_bytes:
            self.output_map = MatrixMap(self.arguments.output_map, dtype, (m, width), stride, (16, chunk_bytes // dtype.itemsize))

    def _describe_operands(self, call: LinearCall) -> None:
        self.tensor_slots, self.number_slots = [], []
        operands = [each for op, values in call.chain.steps() for each in zip(op.parameters, values)]
        for slot, (parameter, value) in zip(self.arguments.operands, operands):
            if not isinstance(value, torch.Tensor):
                self.number_slots.append(slot)
                continue
            self.tensor_slots.append(slot)
            if parameter.kind is Kind.PerElement:
                slot.row_stride = row_stride(value)
            elif parameter.kind is Kind.PerRow:
                slot.row_stride = value.view(-1).stride(0)

    def __call__(self, call: LinearCall) -> Result:
        if not is_current(self.context):
            with on_device(self.device):
                return self(call)
        x, x_scale, weight, weight_scale, chain, out_dtype, accumulate_into = call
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
        if chain.text:
            for operand, tensor in zip(self.tensor_slots, chain.tensors):
                operand.data = tensor.data_ptr()
            for operand, number in zip(self.number_slots, chain.numbers):
                operand.number = number

        if out_dtype == FP8:
            result = [empty_values(x, self.out_shape), empty_token_scales(x, self.out_shape)]
            self.output.scales = result[1].data_ptr()
        else:
            result = [x.new_empty(self.out_shape, dtype=out_dtype) if accumulate_into is None else accumulate_into]
        self.output.floats = self.output.values = address = result[0].data_ptr()
        if self.output_map:
            self.output_map.point_at(address)

        self.launch(stream)
        if out_dtype == FP8:
            result[0] = result[0].contiguous()
        return result
