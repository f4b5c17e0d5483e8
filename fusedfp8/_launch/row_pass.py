"""Launches prologues and the cast ahead of a GEMM. See `cast/row_pass.cuh`."""

import math
import struct
from collections.abc import Sequence

import torch

from .._calls.row_call import RowCall
from .._formats.blocks import BLOCK, ROW_ALIGNMENT, ceil_div, round_up, scale_block_stride
from .._jit import driver
from .._jit.render import Program
from .._planning.arguments import OpOperand
from .._planning.cast_apart import cast_program, cast_threads, ctas_in_a_row
from .._planning.problem import Problem, typed_ops
from . import steps
from .addressing import locate_rows, reserve
from .operands import Located, Rows, Scales, op_operands, operand_kinds, pack_matrix, pack_operands


def program_of(call: RowCall) -> Program:
    return cast_program(_problem_of(call), tuple(call.kept))


def _problem_of(call: RowCall) -> Problem:
    return Problem(0, call.width, call.x.dtype, ops=typed_ops(call.prologue), recipe=call.recipe)


class RowPass:
    """Runs every call that has this one's signature."""

    def __init__(self, call: RowCall) -> None:
        self.device, self.width, self.operand_kinds = call.x.get_device(), call.width, operand_kinds(call.prologue)
        problem = _problem_of(call)
        self.program, self.threads, self.ctas_in_a_row = program_of(call), cast_threads(problem), ctas_in_a_row(problem)

    def __call__(self, call: RowCall) -> list[torch.Tensor]:
        if not driver.is_current(self.device):
            return driver.on_device(self.device, self, call)
        held: list[torch.Tensor] = []
        m, outputs = math.prod(call.x.shape[:-1]), call.empty_outputs()
        values, scales, *kept = outputs
        operands = op_operands(self.operand_kinds, call.prologue, m, held)
        cast = locate_rows(values, held), (scales.data_ptr(), 1, scales.stride(-1))
        step = self._step(m, locate_rows(call.x, held), *cast, operands, [each.data_ptr() for each in kept])
        steps.run([step], driver.current_stream(self.device))
        return outputs

    def ahead_of_gemm(
        self, m: int, floats: Rows, operands: Sequence[OpOperand], held: list[torch.Tensor]
    ) -> tuple[steps.Step, Located]:
        """And where in a workspace it leaves its FP8, in plain blocks."""
        value_stride, scale_stride = round_up(self.width, ROW_ALIGNMENT), scale_block_stride(m)
        address = reserve(self.device, m * value_stride + 4 * ceil_div(self.width, BLOCK) * scale_stride, held)
        cast = (address, value_stride), (address + m * value_stride, 1, scale_stride)
        return self._step(m, floats, *cast, operands, ()), cast

    def _step(
        self, m: int, floats: Rows, values: Rows, scales: Scales, operands: Sequence[OpOperand], kept: Sequence[int]
    ) -> steps.Step:
        matrix = pack_matrix(floats[0], values[0], scales[0], floats[1], values[1], *scales[1:], m, 0)
        lists = pack_operands(operands), struct.pack(f"{len(kept) + 1}P", *kept, 0)  # neither may be empty
        grid = driver.Grid((m, self.ctas_in_a_row), self.threads)
        return driver.load(self.program, self.device, 0), grid, (matrix, *lists)
