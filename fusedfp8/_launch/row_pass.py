"""Launches prologues and the cast ahead of a GEMM. See `cast/row_pass.cuh`."""

import ctypes
import math
from collections.abc import Sequence

import torch

from .._calls.row_call import RowCall
from .._formats.blocks import FP8
from .._formats.recipe import empty_scales_for
from .._jit import driver
from .._jit.render import Program
from .._planning.arguments import Matrix
from .._planning.cast_apart import cast_program, cast_threads
from .._planning.problem import Problem, typed_ops
from . import steps
from .addressing import empty_rows, locate_rows
from .operands import Located, operand_kinds, operand_list


def program_of(call: RowCall) -> Program:
    return cast_program(_problem_of(call), tuple(call.kept))


def _problem_of(call: RowCall) -> Problem:
    return Problem(0, call.width, call.x.dtype, ops=typed_ops(call.prologue), recipe=call.recipe)


class RowPass:
    """Runs every call that has this one's signature."""

    def __init__(self, call: RowCall) -> None:
        self.device, self.width, self.operand_kinds = call.x.get_device(), call.width, operand_kinds(call.prologue)
        self.program, self.threads = program_of(call), cast_threads(_problem_of(call))

    def __call__(self, call: RowCall) -> list[torch.Tensor]:
        if not driver.is_current(self.device):
            return driver.on_device(self.device, self, call)
        held: list[torch.Tensor] = []
        step, outputs, _ = self.step(call, held)
        steps.run([step], driver.current_stream(self.device))
        return outputs

    def step(self, call: RowCall, held: list[torch.Tensor]) -> tuple[steps.Step, list[torch.Tensor], Located]:
        """With `RowCall.empty_outputs`, and where it leaves its FP8."""
        x, shape = call.x, (*call.x.shape[:-1], self.width)
        m, values = math.prod(shape[:-1]), empty_rows(x, shape, FP8)
        scales, kept = empty_scales_for(values, call.recipe), [x.new_empty(shape, dtype=each) for _, each in call.kept]
        held += values, scales
        floats, rows = locate_rows(x, held), locate_rows(values, held)
        matrix = Matrix(floats[0], rows[0], scales.data_ptr(), floats[1], rows[1], 1, scales.stride(-1), m)
        parameters = matrix, operand_list(self.operand_kinds, call.prologue, m, held), _addresses(kept)
        step = steps.small_step(self.device, self.program, driver.Grid((m, 1), self.threads), *parameters)
        return step, [values, scales, *kept], (rows, (scales.data_ptr(), 1, scales.stride(-1)))


def _addresses(tensors: Sequence[torch.Tensor]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * max(1, len(tensors)))(*[each.data_ptr() for each in tensors])
