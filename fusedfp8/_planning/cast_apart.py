"""When a call is faster as two steps: its prologue and its cast, and then a GEMM on their FP8."""

import functools
from collections.abc import Callable
from dataclasses import replace

from .._calls.row_call import MAX_ROW_PASS_WIDTH, KeptRows
from .._formats.blocks import FP8, ceil_div, round_up
from .._formats.recipe import has_plain_blocks
from .._jit.render import Program
from .card import Card
from .choice import cheapest, menu, tabulate
from .cost import predict_cast_apart, predict_pass
from .problem import Grouping, Problem
from .source import gemm_source, row_pass_source

LANES_PER_BLOCK, MOST_THREADS, MOST_HELD = 8, 1024, 2  # see `cast/row_pass.cuh`
# What a plain layer's second launch must save, since it also takes the host's time: a share, and microseconds.
LEAST_SHARE, LEAST_SAVING = 0.02, 0.3


def may_cast_apart(problem: Problem, in_fused_model: bool = False) -> bool:
    """A plain frozen layer always may. Others may only in a fused model, since a norm then rounds differently."""
    is_plain = not (problem.has_prologue or problem.copies_transposed or problem.keeps_sums)
    if not (in_fused_model or (is_plain and problem.weight_format.is_cast)):
        return False
    is_dense = problem.grouping is Grouping.NONE and not problem.weight_transposed
    fits = problem.k <= MAX_ROW_PASS_WIDTH or not problem.has_prologue
    return is_dense and problem.x_dtype != FP8 and has_plain_blocks(problem.recipe) and fits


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


def programs_of(problem: Problem, in_fused_model: bool = False) -> list[Program]:
    """All that its calls can launch."""
    programs = [gemm_source(problem, config) for config in menu(problem)]
    if may_cast_apart(problem, in_fused_model):
        programs += [cast_program(problem), *programs_of(after_the_cast(problem))]
    return programs


def predict_together(problem: Problem, m: int, card: Card, batch_invariant: bool = False) -> float:
    tiling, time = cheapest(problem, m, card, batch_invariant)
    return time + predict_pass(problem, m, tiling)


def predict_apart(problem: Problem, m: int, card: Card, batch_invariant: bool = False) -> float:
    return predict_cast_apart(problem, m) + cheapest(after_the_cast(problem), m, card, batch_invariant)[1]


@functools.lru_cache(1024)
def apart_is_faster(problem: Problem, card: Card, batch_invariant: bool) -> Callable[[int], bool]:
    """For each token count."""

    def ask(m: int) -> bool:
        apart = predict_apart(problem, m, card, batch_invariant)
        margin = 0 if problem.has_prologue else LEAST_SHARE * apart + LEAST_SAVING
        return apart + margin < predict_together(problem, m, card, batch_invariant)

    return tabulate(ask)
