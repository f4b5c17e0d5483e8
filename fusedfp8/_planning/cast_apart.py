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
from .cost import predict_cast_apart, predict_pass
from .problem import Grouping, Problem
from .source import row_pass_source

LANES_PER_BLOCK, MOST_THREADS, MOST_HELD = 8, 1024, 2  # see `cast/row_pass.cuh`
# What a plain layer's second launch must save, since it also takes the host's time: a share, and microseconds.
LEAST_SHARE, LEAST_SAVING = 0.02, 0.3


def can_cast_apart(problem: Problem) -> bool:
    is_dense = problem.grouping is Grouping.NONE and not problem.weight_transposed
    fits = problem.k <= MAX_ROW_PASS_WIDTH or not problem.has_prologue
    return is_dense and problem.x_dtype != FP8 and has_plain_blocks(problem.recipe) and fits


def is_plain_and_frozen(problem: Problem) -> bool:
    """Such a call may always cast apart. With a prologue only a fused model's may, since a norm rounds differently."""
    return problem.weight_format.is_cast and not (
        problem.has_prologue or problem.copies_transposed or problem.keeps_sums
    )


def after_the_cast(problem: Problem) -> Problem:
    """The second launch's."""
    return replace(problem, x_dtype=FP8, ops=tuple(each for each in problem.ops if each.op.stage == "epilogue"))


def cast_threads(problem: Problem) -> int:
    rounds = ceil_div(problem.k_blocks * LANES_PER_BLOCK, MOST_THREADS)
    return round_up(ceil_div(problem.k_blocks, rounds) * LANES_PER_BLOCK, 32)


def ctas_in_a_row(problem: Problem) -> int:
    return ceil_div(problem.k_blocks * LANES_PER_BLOCK, MOST_HELD * cast_threads(problem))


def cast_program(problem: Problem, kept: tuple[KeptRows, ...] = ()) -> Program:
    """The first launch's, which is a row pass."""
    return row_pass_source(problem, kept, cast_threads(problem))


@functools.lru_cache(1024)
def apart_is_faster(problem: Problem, card: Card, batch_invariant: bool) -> Callable[[int], bool]:
    """For each token count."""
    second = after_the_cast(problem)

    def ask(m: int) -> bool:
        tiling, fused = cheapest(problem, m, card, batch_invariant)
        apart = predict_cast_apart(problem, m) + cheapest(second, m, card, batch_invariant)[1]
        margin = 0 if problem.has_prologue else LEAST_SHARE * apart + LEAST_SAVING
        return apart + margin < fused + predict_pass(problem, m, tiling)

    return tabulate(ask)
