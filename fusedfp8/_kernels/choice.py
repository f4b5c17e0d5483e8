"""Picks the kernel for a call, from a short menu that is fixed for each problem."""

import functools
from collections.abc import Iterable

from .._base.blocks import FP8
from .config import Config, legal_configs, splits_of
from .cost import predict
from .problem import Problem
from .tiling import Tiling, tile

MENU_SIZE = 11
# The menu does not depend on the card, so it can be compiled without one and no SM limit changes it.
MENU_SMS = 132
MENU_TOKENS = (
    1,
    8,
    16,
    24,
    32,
    48,
    64,
    96,
    128,
    192,
    256,
    384,
    512,
    768,
    1024,
    1536,
    2048,
    3072,
    4096,
    8192,
    16384,
    65536,
)


def tilings(problem: Problem, m: int, configs: Iterable[Config], sms: int, *, may_split: bool = True) -> list[Tiling]:
    options = (
        tile(problem, m, config, split, sms)
        for config in configs
        for split in (splits_of(problem, config) if may_split else (1,))
    )
    return [option for option in options if option]


@functools.cache
def menu(problem: Problem) -> tuple[Config, ...]:
    """Every kernel that the problem can need. Greedy: each addition saves the most time, in ratio, over all M."""
    times = {
        config: [
            min(predict(problem, m, each) for each in tilings(problem, m, [config], MENU_SMS)) for m in MENU_TOKENS
        ]
        for config in legal_configs(problem)
    }
    ideal = [min(column) for column in zip(*times.values())]

    def loss(configs: list[Config]) -> float:
        return sum(min(times[config][i] for config in configs) / best for i, best in enumerate(ideal))

    # The first runs on a single SM, so that every SM limit has a kernel.
    chosen = [min((config for config in times if not config.multicast), key=lambda config: times[config][0])]
    while len(chosen) < MENU_SIZE - (problem.x_dtype == FP8):
        addition = min(times, key=lambda config: loss([*chosen, config]))
        if loss(chosen) - loss([*chosen, addition]) < 0.005:
            break
        chosen.append(addition)
    return tuple(chosen)


def choose(problem: Problem, m: int, sms: int, *, batch_invariant: bool = False) -> Tiling:
    # Without a split every kernel adds the blocks of K in the same order, and so gives the same bits.
    options = tilings(problem, m, menu(problem), sms, may_split=not batch_invariant)
    return min(options, key=lambda option: predict(problem, m, option))
