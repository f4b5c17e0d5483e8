"""A fused model's GEMM in two launches: the prologue and the cast, and then a GEMM on their FP8."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from .._base import settings
from .._base.blocks import BLOCK, FP8, ceil_div, round_up
from .._base.call import LinearCall
from .._base.chain import Chain
from .._base.outputs import Outputs
from .._base.recipe import empty_scales_for, has_plain_blocks
from .._jit import driver
from .._jit.render import Program
from .addressing import empty_rows, locate_rows
from .arguments import Matrix
from .choice import cheapest, tabulate
from .cost import predict_cast_apart, predict_prologue
from .launcher import Launcher, sm_count
from .operands import operand_kinds, operand_list
from .problem import Grouping, Problem
from .source import cast_apart_source

LANES_PER_BLOCK, MOST_THREADS = 8, 1024
MOST_COLUMNS = 2 * MOST_THREADS // LANES_PER_BLOCK * BLOCK  # a CTA holds a row in its registers


def can_cast_apart(problem: Problem) -> bool:
    is_dense = problem.grouping is Grouping.NONE and not problem.weight_transposed
    return is_dense and problem.x_dtype != FP8 and has_plain_blocks(problem.recipe) and problem.k <= MOST_COLUMNS


def after_the_cast(problem: Problem) -> Problem:
    """The second launch's."""
    return replace(problem, x_dtype=FP8, ops=tuple(each for each in problem.ops if each.op.stage == "epilogue"))


def cast_threads(problem: Problem) -> int:
    rounds = ceil_div(problem.k_blocks * LANES_PER_BLOCK, MOST_THREADS)
    return round_up(ceil_div(problem.k_blocks, rounds) * LANES_PER_BLOCK, 32)


def cast_program(problem: Problem) -> Program:
    """The first launch's."""
    return cast_apart_source(problem, cast_threads(problem))


@functools.lru_cache(1024)
def apart_is_faster(problem: Problem, sms: int) -> Callable[[int], bool]:
    """For each token count."""
    second = after_the_cast(problem)

    def ask(m: int) -> bool:
        tiling, fused = cheapest(problem, m, sms, False)
        apart = predict_cast_apart(problem, m) + cheapest(second, m, sms, False)[1]
        return apart < fused + predict_prologue(problem, m, tiling)

    return tabulate(ask)


def launcher_for(call: LinearCall) -> Callable[[LinearCall], Outputs]:
    fused = Launcher(call)
    # The two ways round a norm's factor differently, and the cast does not keep to an SM limit.
    is_free = not (settings.current.batch_invariant or fused.limited or any(call.training))
    return CastApart(call, fused) if call.may_cast_apart and is_free and can_cast_apart(fused.problem) else fused


class CastApart:
    """Takes the faster way for each token count. Like a launcher, it changes no state of its own."""

    def __init__(self, call: LinearCall, fused: Launcher) -> None:
        self.fused, self.problem, self.device = fused, fused.problem, fused.device
        self.is_faster = apart_is_faster(self.problem, sm_count(self.device))
        prologue = call.chain.only("prologue")
        self.operand_kinds = operand_kinds(prologue)
        self.tensors, self.numbers = len(prologue.tensors), len(prologue.numbers)
        self.epilogue_text = call.chain.only("epilogue").text
        self.program, self.threads = cast_program(self.problem), cast_threads(self.problem)
        self.gemm = Launcher(self._second_call(call))

    def _second_call(self, call: LinearCall) -> LinearCall:
        """Its x is still empty."""
        values = empty_rows(call.x, (*call.x.shape[:-1], self.problem.k), FP8)
        epilogue = Chain(self.epilogue_text, call.chain.tensors[self.tensors :], call.chain.numbers[self.numbers :])
        return call._replace(x=values, x_scale=empty_scales_for(values, call.recipe), chain=epilogue)

    def __call__(self, call: LinearCall) -> Outputs:
        m = math.prod(call.x.shape[:-1])
        if not self.is_faster(m):
            return self.fused(call)
        second = self._second_call(call)
        assert second.x_scale is not None
        held: list[torch.Tensor] = []
        (floats, float_stride), (values, value_stride) = locate_rows(call.x, held), locate_rows(second.x, held)
        scales = second.x_scale
        matrix = Matrix(floats, values, scales.data_ptr(), float_stride, value_stride, 1, scales.stride(-1), m)
        operands = operand_list(self.operand_kinds, call.chain, held)
        driver.launch_once(self.program, self.device, [matrix, operands], m, self.threads)
        return self.gemm(second)
