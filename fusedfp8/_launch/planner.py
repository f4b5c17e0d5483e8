"""Picks the launch for each token count."""

import functools
from collections.abc import Callable

from .._calls import settings
from .._formats.blocks import round_up
from .._formats.recipe import has_whole_rows
from .._jit import driver
from .._planning.card import Card
from .._planning.cast_apart import after_the_cast, apart_is_faster
from .._planning.choice import chooser
from .._planning.config import MAX_CLUSTER, STRIP_ROWS, Config, splits_of
from .._planning.plan import make_plan
from .._planning.problem import Grouping, Problem
from .._planning.tiling import tile
from .launch import Kernel, Launch

REMEMBERED_LAUNCHES = 1024
# A server compiles a problem's whole menu here, where others compile each kernel when a token count needs it.
before_first_call: list[Callable[[Problem], None]] = []


@functools.cache
def card_of(device: int) -> Card:
    clusters = driver.resident_clusters(device, range(1, MAX_CLUSTER + 1))
    return Card(clusters[0], clusters)


class Planner:
    """The launches of one problem, under the settings of the moment it was made."""

    def __init__(
        self,
        problem: Problem,
        device: int,
        copies_transposed: bool = False,
        may_cast_apart: bool = False,
        follows_cast: bool = False,
    ) -> None:
        self.device, self.problem, self.copies_transposed = device, problem, copies_transposed
        self.tokens_along_k, self.follows_cast = problem.grouping is Grouping.K, follows_cast
        assert problem.may_copy_transposed or not copies_transposed
        for prepare in before_first_call:
            prepare(problem)

        limit, batch_invariant = settings.current
        self.card = card_of(device).limited_to(limit)
        self.choose = chooser(self.problem, self.card, batch_invariant)
        self.kernel = functools.cache(lambda config: Kernel.load(self.problem, config, self.device))
        self.launch_for = functools.lru_cache(REMEMBERED_LAUNCHES)(self._launch_for)
        self.planned = functools.lru_cache(REMEMBERED_LAUNCHES)(self._plan)
        # The tiles and the strips of a dense GEMM are the same for all counts up to the end of a strip.
        # After a cast kernel there are no strips.
        self.rounds_counts = self.problem.grouping is Grouping.NONE and not has_whole_rows(self.problem.recipe)

        self.after_cast: Planner | None = None
        if may_cast_apart and not self.card.is_limited:  # which a row pass does not keep to
            self.after_cast = Planner(after_the_cast(problem), device, follows_cast=True)
            self.apart_is_faster = apart_is_faster(problem, self.card, batch_invariant)

    def _launch_for(self, tokens: int, expected: int = 0) -> Launch:
        """`expected` is how many of an expert GEMM's rows are likely to be real."""
        if self.after_cast and self.apart_is_faster(tokens):
            return self.after_cast._launch_for(tokens)
        likely = expected if 0 < expected < tokens else tokens
        config, split = self.choose(likely)
        if self.rounds_counts:
            tokens = likely = round_up(tokens, config.tile_m if self.follows_cast else min(STRIP_ROWS, config.tile_m))
        return self.planned(config, split, tokens, likely)

    def _plan(self, config: Config, split: int, tokens: int, likely: int) -> Launch:
        problem, m = self.problem.with_tokens(tokens)
        tiling = tile(
            problem, m if self.tokens_along_k else likely, config, min(split, splits_of(problem, config)[-1]), self.card
        )
        assert tiling is not None
        plan = make_plan(problem, m, tiling, limited=self.card.is_limited, copies_transposed=self.copies_transposed)
        return Launch(self.kernel(config), problem, m, tiling, plan, self.follows_cast)
