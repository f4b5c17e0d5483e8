"""Launches prologues and the cast ahead of a GEMM. See `cast/row_pass.cuh`."""

import functools
import math
import struct
from collections.abc import Sequence

import torch

from .._calls.row_call import RowCall
from .._jit import driver
from .._jit.render import Program
from .._planning.arguments import OpOperand
from .._planning.cast_apart import cast_program, cast_threads, ctas_in_a_row
from .._planning.problem import Problem, typed_ops
from . import steps
from .addressing import locate_rows
from .launch import Launch
from .operands import Rows, Scales, op_operands, operand_kinds, pack_matrix, pack_operands

NO_ADDRESS = bytes(8)  # neither of the kernel's lists may be empty
NO_LISTS = pack_operands(()) + NO_ADDRESS


def program_of(call: RowCall) -> Program:
    return cast_program(_problem_of(call), tuple(call.kept))


def _problem_of(call: RowCall) -> Problem:
    return Problem(0, call.width, call.x.dtype, ops=typed_ops(call.prologue), recipe=call.recipe)


class RowPass:
    """Runs every call that has this one's signature."""

    def __init__(self, call: RowCall) -> None:
        self.device, self.operand_kinds = call.x.get_device(), operand_kinds(call.prologue)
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
        addresses = struct.pack(f"{len(kept)}P", *[each.data_ptr() for each in kept])
        step = self._step(m, locate_rows(call.x, held), cast, pack_operands(operands) + addresses + NO_ADDRESS)
        steps.run([step], driver.current_stream(self.device))
        return outputs

    def ahead_of(
        self, launch: Launch, workspace: int, m: int, floats: Rows, operands: Sequence[OpOperand] = ()
    ) -> steps.Step:
        lists = pack_operands(operands) + NO_ADDRESS if operands else NO_LISTS
        return self._step(m, floats, launch.tokens_in(workspace), lists)

    @functools.cached_property
    def _kernel(self) -> driver.Handle:
        return driver.load(self.program, self.device, 0)

    def _step(self, m: int, floats: Rows, cast: tuple[Rows, Scales], lists: bytes) -> steps.Step:
        (values, value_stride), (scales, row_stride, block_stride) = cast
        matrix = pack_matrix(floats[0], values, scales, floats[1], value_stride, row_stride, block_stride, m, 0)
        return self._kernel, driver.Grid((m, self.ctas_in_a_row), self.threads), (matrix + lists,)
