"""Picks the kernel for a call, from a short menu that is fixed for each problem."""

import bisect
import functools
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from .._formats.blocks import FP8
from .card import MENU_CARD, Card
from .config import Config, legal_configs, splits_of
from .cost import predict, predict_transposed_copy
from .problem import Grouping, Problem
from .tiling import Tiling, tile

MENU_SIZE = 11
WORTH_A_KERNEL = 0.005  # the least that it must save, as a share of one token count's time
# Small batches come in round sizes. Larger ones are spread finely, since their best tile follows the last wave.
MENU_TOKENS = (1, 8, 16, 24, 32, 48, 64, 96, 128, *(round(2 ** (step / 3)) for step in range(22, 37)), 8192, 65536)
# Experts share the rows out, so their best tile still changes at counts where a dense layer's has settled.
MORE_EXPERT_ROWS = tuple(round(2 ** (step / 3)) for step in (37, 38, *range(40, 48)))
# The cost model is asked at these token counts, and each answer serves the counts down to the one before.
ASKED_TOKENS = (
    *(1, *range(8, 128, 8), *range(128, 1024, 32)),
    *(*range(1024, 8192, 128), *range(8192, 16384, 256), *(1024 * round(2 ** (step / 8)) for step in range(32, 57))),
)
EXACT_TOKENS = 1024  # up to here, the very count at which the answer changes is found


def tilings(problem: Problem, m: int, configs: Iterable[Config], card: Card, *, may_split: bool = True) -> list[Tiling]:
    options = (
        tile(problem, m, config, split, card)
        for config in configs
        for split in (splits_of(problem, config) if may_split else (1,))
    )
    return [option for option in options if option]


def menu(problem: Problem) -> tuple[Config, ...]:
    """Every kernel that the problem can need: the few that lose the least time, in ratio, over all token counts."""
    return (*_menu(problem.as_compiled), *_optional_casters(problem.as_compiled))


def _has_optional_casters(problem: Problem, config: Config) -> bool:
    return config.casters and not problem.casts_both_ways


@functools.cache
def _optional_casters(problem: Problem) -> list[Config]:
    """One at the most. They only replace an unsplit choice, which has the same bits."""
    configs = [config for config in legal_configs(problem) if _has_optional_casters(problem, config)]
    options = tilings(problem, MENU_TOKENS[-1], configs, MENU_CARD)
    return [min(options, key=lambda each: predict(problem, MENU_TOKENS[-1], each)).config] if options else []


@functools.cache
def _menu(problem: Problem) -> tuple[Config, ...]:
    configs = [config for config in legal_configs(problem) if not _has_optional_casters(problem, config)]
    counts = (*MENU_TOKENS, *MORE_EXPERT_ROWS) if problem.grouping is Grouping.M else MENU_TOKENS
    cases = [problem.with_tokens(count) for count in counts]
    times = [
        [min(predict(*case, each) for each in tilings(*case, [config], MENU_CARD)) for case in cases]
        for config in configs
    ]
    ideal = [min(column) for column in zip(*times)]
    ratios = [[time / best for time, best in zip(row, ideal)] for row in times]

    def best_of(chosen: list[int]) -> list[float]:
        return [min(column) for column in zip([math.inf] * len(ideal), *(ratios[index] for index in chosen))]

    def best_addition(chosen: list[int]) -> int:
        so_far = best_of(chosen)
        # One must run on a single SM, so that every SM limit has a kernel.
        pairs_only = all(configs[index].multicast for index in chosen)
        allowed = (index for index, config in enumerate(configs) if not (pairs_only and config.multicast))
        return min(allowed, key=lambda index: sum(map(min, so_far, ratios[index])))

    chosen: list[int] = []
    while len(chosen) < MENU_SIZE - (problem.x_dtype == FP8):
        longer = [*chosen, best_addition(chosen)]
        if sum(best_of(chosen)) - sum(best_of(longer)) < WORTH_A_KERNEL:
            break
        chosen = longer
    # The early ones were compromises, so each is chosen again beside the rest.
    for _ in range(2 * len(chosen)):
        chosen = [*chosen[1:], best_addition(chosen[1:])]
    return tuple(dict.fromkeys(configs[index] for index in sorted(chosen)))


def cheapest(problem: Problem, tokens: int, card: Card, batch_invariant: bool) -> tuple[Tiling, float]:
    """And its predicted time."""
    configs, casters = _menu(problem.as_compiled), _optional_casters(problem.as_compiled)
    problem, m = problem.with_tokens(tokens)
    options = tilings(problem, m, configs, card, may_split=False)
    # Without a split every kernel adds the blocks of K in the same order, and so gives the same bits.
    if not batch_invariant:
        options = tilings(problem, m, configs, card) if min(each.waves for each in options) <= 2 else options
    time, index = min((predict(problem, m, option), index) for index, option in enumerate(options))
    best = options[index]
    for option in tilings(problem, m, casters if best.split == 1 else [], card):
        its_time = predict(problem, m, option)
        if option.waves > 1 and its_time < time + predict_transposed_copy(problem, m, best):
            return option, its_time
    return best, time


Answer = TypeVar("Answer")


def tabulate(ask: Callable[[int], Answer]) -> Callable[[int], Answer]:
    """The cost model takes a millisecond, and a server meets new token counts all the time. So it is asked ahead."""
    ends, answers = [1], [ask(1)]
    for end in ASKED_TOKENS[1:]:
        answer = ask(end)
        while end <= EXACT_TOKENS and answers[-1] != answer:
            counts = range(ends[-1] + 1, end)
            change = counts.start + bisect.bisect(counts, False, key=lambda count: ask(count) != answers[-1])
            ends[-1] = change - 1
            ends.append(change)
            answers.append(ask(change))
        if answers[-1] == answer:
            ends[-1] = end
        else:
            ends.append(end)
            answers.append(answer)
    del ends[-1]  # the last answer serves all larger counts too
    return lambda tokens: answers[bisect.bisect_left(ends, tokens)]


@functools.lru_cache(1024)
def chooser(problem: Problem, card: Card, batch_invariant: bool) -> Callable[[int], tuple[Config, int]]:
    """From a token count to a kernel and its split."""
    return tabulate(lambda tokens: cheapest(problem, tokens, card, batch_invariant)[0][:2])


def choose(problem: Problem, m: int, card: Card, *, batch_invariant: bool = False) -> Tiling:
    """For a problem whose tokens lie along M."""
    tiling = tile(problem, m, *chooser(problem, card, batch_invariant)(m), card)
    assert tiling is not None
    return tiling
