"""When a call is faster as two steps: its prologue and its cast, and then a GEMM on their FP8."""

import functools
from collections.abc import Callable
from dataclasses import replace

from .._calls.row_call import MAX_ROW_PASS_WIDTH, KeptRows
from .._formats.blocks import FP8, ceil_div, round_up
from .._formats.recipe import has_plain_blocks
from .._jit.render import Program
from .card import Card
from .choice import cheapest, tabulate
from .cost import predict_cast_apart, predict_prologue
from .problem import Grouping, Problem
from .source import row_pass_source

LANES_PER_BLOCK, MOST_THREADS = 8, 1024


def can_cast_apart(problem: Problem) -> bool:
    is_dense = problem.grouping is Grouping.NONE and not problem.weight_transposed
    return is_dense and problem.x_dtype != FP8 and has_plain_blocks(problem.recipe) and problem.k <= MAX_ROW_PASS_WIDTH


def after_the_cast(problem: Problem) -> Problem:
    """The second launch's."""
    return replace(problem, x_dtype=FP8, ops=tuple(each for each in problem.ops if each.op.stage == "epilogue"))


def cast_threads(problem: Problem) -> int:
    rounds = ceil_div(problem.k_blocks * LANES_PER_BLOCK, MOST_THREADS)
    return round_up(ceil_div(problem.k_blocks, rounds) * LANES_PER_BLOCK, 32)


def cast_program(problem: Problem, kept: tuple[KeptRows, ...] = ()) -> Program:
    """The first launch's, which is a row pass."""
    return row_pass_source(problem, kept, cast_threads(problem))


@functools.lru_cache(1024)
def apart_is_faster(problem: Problem, card: Card) -> Callable[[int], bool]:
    """For each token count."""
    second = after_the_cast(problem)

    def ask(m: int) -> bool:
        tiling, fused = cheapest(problem, m, card, False)
        apart = predict_cast_apart(problem, m) + cheapest(second, m, card, False)[1]
        return apart < fused + predict_prologue(problem, m, tiling)

    return tabulate(ask)
