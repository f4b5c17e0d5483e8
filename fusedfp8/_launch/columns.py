"""Launches the transposed copy of an input that the forward pass saved as it was."""

import torch

from .._calls.call import ColumnsCall
from .._formats.blocks import BLOCK, ceil_div, empty_transposed_copy, scale_block_stride
from .._jit.render import Program
from .._planning.arguments import Matrix
from .._planning.problem import Problem, typed_ops
from .._planning.source import cast_columns_source
from .addressing import locate_rows, locate_scales
from .operands import op_operands, operand_kinds, pack_operands
from .steps import launch_once

THREADS = 256


def program_of(call: ColumnsCall) -> Program:
    return cast_columns_source(Problem(0, call.width, call.x.dtype, ops=typed_ops(call.prologue), recipe=call.recipe))


def cast_columns(call: ColumnsCall) -> tuple[torch.Tensor, torch.Tensor]:
    x, m, width = call.x, len(call.x), call.width
    values, scale = empty_transposed_copy(x, m, width)
    held: list[torch.Tensor] = []
    address, stride = locate_rows(x, held)
    scales, *scale_strides = (0, 0, 0) if call.x_scale is None else locate_scales(call.x_scale, held)
    tokens = Matrix(address, address, scales, stride, stride, *scale_strides, m)
    copy = Matrix(0, values.data_ptr(), scale.data_ptr(), 0, values.shape[1], 0, scale_block_stride(width), m)
    operands = pack_operands(op_operands(operand_kinds(call.prologue), call.prologue, m, held))
    blocks = ceil_div(m, BLOCK) * ceil_div(width, BLOCK)
    launch_once(program_of(call), x.get_device(), [tokens, copy, operands], blocks, THREADS)
    return values, scale
