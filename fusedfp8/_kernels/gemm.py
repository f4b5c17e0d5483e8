"""A GEMM launch with everything worked out but the addresses."""

import torch

from .._base.blocks import FP8, ROW_ALIGNMENT, ceil_div, empty_columns, round_up, scale_block_stride
from .._base.call import LinearCall, Result
from .._base.contract import Kind
from .._base.recipe import empty_scales_for
from .._jit.driver import Launcher, current_stream, is_current, on_device, primary_context
from .._jit.tensor_map import MatrixMap
from . import counters
from .addressing import empty_values, row_stride
from .arguments import Arguments, Bands, Divisor, Integers, PassPlan
from .config import layout_of, unit_rows
from .inputs import describe_tokens, describe_weights
from .plan import Pass, Plan
from .problem import Problem
from .source import gemm_source


def _pass_argument(plan: Pass, rows: int, scale_rows: int, problem: Problem) -> PassPlan:
    each = unit_rows(problem, scale_rows)
    units = Bands.of(ceil_div(rows, each), problem.k_scales, ceil_div(plan.band_rows, each))
    return PassPlan(0, units, *plan[1:])


class Gemm:
    """Serves every call whose tensors have the same shapes, strides and dtypes. It belongs to one thread."""

    def __init__(self, call: LinearCall, problem: Problem, plan: Plan) -> None:
        self.device = call.x.get_device()
        self.context = primary_context(self.device)
        self.out_shape = call.out_shape
        self.arguments = arguments = Arguments.aligned()
        tiling, config = plan.tiling, plan.tiling.config
        arguments.token_pass = _pass_argument(plan.token_pass, plan.rows_to_cast, 1, problem)
        arguments.weight_pass = _pass_argument(plan.weight_pass, problem.n, problem.weight_scale_rows, problem)
        arguments.tiles = Bands.of(tiling.down, tiling.across, plan.token_pass.band_rows // tiling.cluster_tokens)
        arguments.split, arguments.prefetch_blocks = Divisor.of(tiling.split), plan.prefetch_blocks
        arguments.next_may_start = plan.next_may_start
        arguments.weights_read_once, arguments.k = plan.weights_read_once, call.x.shape[-1]
        arguments.sums_columns = call.training.bias_dtype is not None
        if call.groups:
            arguments.bounds, arguments.rows_per_expert = Integers.of(call.groups.bounds), call.out_shape[-2]
            arguments.clears_unused_rows = call.groups.tail_is_read and not problem.masked and call.target is None
        self.token_pass, self.weight_pass, self.output = arguments.token_pass, arguments.weight_pass, arguments.output

        with on_device(self.device):
            self.tokens = describe_tokens(arguments, call, problem, tiling)
            self.weights = describe_weights(arguments, call, problem, config)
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

    def _describe_output(self, call: LinearCall, problem: Problem, plan: Plan) -> None:
        m, width, dtype = self.tokens.matrix.rows, problem.out_width, problem.out_dtype
        stride = round_up(width, ROW_ALIGNMENT) if dtype == FP8 else width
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

    def _bind_columns(self, x: torch.Tensor, sums: bool) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, columns = self.tokens.matrix, self.arguments.token_columns
        values, scale = empty_columns(x, tokens.rows, x.shape[-1], sums)
        columns.floats, columns.float_stride = tokens.floats, tokens.float_stride
        columns.values, columns.value_stride = values.data_ptr(), values.shape[1]
        columns.scales, columns.scale_block_stride = scale.data_ptr(), scale_block_stride(len(values))
        return values, scale

    def __call__(self, call: LinearCall) -> Result:
        if not is_current(self.context):
            with on_device(self.device):
                return self(call)
        x, x_scale, weight, weight_scale, chain, out_dtype, target, groups, recipe, training = call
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
            result = [values := empty_values(x, self.out_shape), empty_scales_for(values, recipe)]
            self.output.scales = result[1].data_ptr()
        else:
            result = [x.new_empty(self.out_shape, dtype=out_dtype) if target is None else target]
        self.output.floats = self.output.values = address = result[0].data_ptr()
        if self.output_map:
            self.output_map.point_at(address)
        if training.keeps_columns:
            result += self._bind_columns(x, training.bias_dtype is not None)
        elif training.bias_dtype:
            result.append(x.new_empty(len(x), dtype=training.bias_dtype))
            self.arguments.bias_gradient = result[-1].data_ptr()

        self.launch(stream)
        if out_dtype == FP8:
            result[0] = result[0].contiguous()
        return result
