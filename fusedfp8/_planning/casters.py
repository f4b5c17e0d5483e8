"""How many clusters cast before they take tiles, and for how long. See `gemm/casters.cuh`.

Casters sit whole waves out, so the other clusters first help with what does not fit in those. Times are in
microseconds, and work is time on one SM. The constants are fitted to timings on an H100 SXM.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._formats.blocks import BLOCK, ceil_div
from .config import Config, Source, caster_maps_of
from .problem import Problem

# The work of one block.
TOKEN_BLOCK, WEIGHT_BLOCK = 1.74, 0.85
PROLOGUE, SECOND_RESULT, TRANSPOSING = 1.1, 2.0, 0.25  # what these add
WITHOUT_TMA = 0.5  # likewise, for each byte of an element

MULTIPLY, FINISH = 0.36, 0.55  # for each 128x128 of a tile: a block of K, and its end
START = 3.0  # more than another shared pass takes to start
MEMORY_RATE = 2.67e6  # bytes, of reads and writes mixed
BESIDE_TILES = 0.85  # the share of that rate which casters can get
# The share of the cast's time in memory by which it delays the tiles; and more, as it nears that rate.
DELAY, DELAY_AT_FULL_RATE = 0.07, 0.15
POWER_REGAINED = 0.634  # the share of idle SMs' power that raises the others' clock
CASTER_SHARES = 0.2, 0.25, 0.32  # of the clusters. With fewer, any error in these constants would stall every tile
MOST_CASTERS = 0.6


class Tiles(NamedTuple):
    """In clusters."""

    config: Config
    cluster: int  # CTAs
    tokens: int
    down: int
    across: int
    resident: int


class Casters(NamedTuple):
    clusters: int
    waves: int  # that they sit out. With none, every cluster is a caster
    turns_of_others: int
    group_height: int  # in clusters' tiles
    time: float  # that the cast adds to the launch's waves


class _Work(NamedTuple):
    token_blocks: float
    weight_blocks: float
    token_block: float
    weight_block: float
    memory_time: float
    results: int  # of a block of tokens. All are due within the first one's share of K

    @classmethod
    def of(cls, problem: Problem, m: int, config: Config) -> "_Work":
        maps, results = caster_maps_of(problem, config), problem.k // problem.prologue_width
        token_bytes = problem.x_dtype.itemsize * (1 + problem.gated_input) + 2 * len(problem.held_operands)
        weight_bytes = problem.weight_format.element_bytes
        token_block = TOKEN_BLOCK + PROLOGUE * problem.has_prologue + SECOND_RESULT * (results - 1)
        weight_block = WEIGHT_BLOCK + TRANSPOSING * problem.weight_transposed
        token_block += 0 if maps.tokens else WITHOUT_TMA * token_bytes
        weight_block += 0 if maps.weights else WITHOUT_TMA * weight_bytes / 2  # two are in flight

        token_blocks = ceil_div(m, BLOCK) * problem.k_blocks / results
        casts_weights = config.weight_source is Source.SHARED_PASS
        weight_blocks = ceil_div(problem.n, BLOCK) * problem.k_blocks if casts_weights else 0
        traffic = token_blocks * (token_bytes + 2 * results) + weight_blocks * (weight_bytes + 1)
        return cls(token_blocks, weight_blocks, token_block, weight_block, traffic * BLOCK**2 / MEMORY_RATE, results)

    def part(self, of_tokens: float = 1, of_weights: float = 1) -> float:
        tokens = min(1, of_tokens) * self.token_blocks * self.token_block
        return tokens + min(1, of_weights) * self.weight_blocks * self.weight_block

    def time_on(self, sms: int) -> float:
        return max(self.memory_time, self.part() / sms)

    def turns_in(self, work: float, first_tokens: float) -> float:
        """From the start. The first raster group of tokens and all the weights are due before the other tokens."""
        first_work = self.part(first_tokens)
        first_turns = first_tokens * self.token_blocks + self.weight_blocks / 2
        return min(1, work / first_work) * first_turns + max(0, work - first_work) / self.token_block


def plan_casters(problem: Problem, m: int, tiles: Tiles, clusters: int) -> Casters:
    """`clusters` would take tiles if all of them cast first."""
    config, count = tiles.config, tiles.down * tiles.across
    work = _Work.of(problem, m, config)
    everyone = Casters(clusters, 0, 0, _group_height(tiles, clusters), START + work.time_on(clusters * tiles.cluster))
    if config.split_k or count <= tiles.resident:
        return everyone
    tile_time = (problem.k_blocks * MULTIPLY + FINISH) * config.tile_m * config.tile_n / BLOCK**2
    options = [everyone, *(_with_head_start(work, tiles, tile_time, *each) for each in _splits(work, tiles, tile_time))]
    return min(
        options, key=lambda each: each.time + tile_time * ceil_div(count + each.clusters * each.waves, tiles.resident)
    )


def _splits(work: _Work, tiles: Tiles, tile_time: float) -> Iterator[tuple[int, int]]:
    """Numbers of casters and of their waves, which leave the last wave nearly full."""
    count = tiles.down * tiles.across
    likely = round((count + work.part() / tiles.cluster / tile_time) / tiles.resident)
    for waves in range(max(likely - 1, ceil_div(count, tiles.resident)), likely + 2):
        spare = waves * tiles.resident - count
        for sat_out in {min(max(1, round(spare / (share * tiles.resident))), waves) for share in CASTER_SHARES}:
            if clusters := min(spare // sat_out, int(MOST_CASTERS * tiles.resident)):
                yield clusters, sat_out


def _group_height(tiles: Tiles, clusters: int) -> int:
    """A little flatter than a square wave, since tokens take longer to cast. The first wave stays within one group."""
    columns = tiles.config.tile_m * tiles.config.tile_n * tiles.cluster / tiles.tokens
    flat = round(0.85 * math.sqrt(clusters * columns / tiles.tokens))
    return min(tiles.down, max(1, flat, ceil_div(clusters, tiles.across)))


def _with_head_start(work: _Work, tiles: Tiles, tile_time: float, clusters: int, waves: int) -> Casters:
    """The other clusters cast for just so long that no tile then waits."""
    others, sms, total = tiles.resident - clusters, tiles.resident * tiles.cluster, work.part()
    height = _group_height(tiles, others)
    most_sms = BESIDE_TILES * total / work.memory_time
    busy_sms = math.pow((clusters * tiles.cluster) ** -5 + most_sms**-5, -1 / 5)  # a soft minimum

    def behind(wave: int, along_k: float) -> float:
        reached = (wave + 1) * others
        groups, columns = ceil_div(reached, height * tiles.across), ceil_div(reached, height)
        of_weights = min(1, columns / tiles.across) * (along_k if wave == 0 else 1)
        return work.part(groups * height / tiles.down, of_weights) - busy_sms * (wave + along_k) * tile_time

    reaching_last_group = (tiles.down - 1) // height * height * tiles.across // others
    deadlines = [behind(0, 1), *(behind(wave, 1 / work.results) for wave in (0, 1, reaching_last_group))]
    head_start = max(0, total - busy_sms * waves * tile_time, *deadlines)
    turns = max(1, round(work.turns_in(head_start, height / tiles.down) / sms))
    delay = (DELAY + DELAY_AT_FULL_RATE * (busy_sms / most_sms) ** 2) * work.memory_time
    share = head_start / total
    # Casters that finish early leave their power to the others.
    delay_saved = POWER_REGAINED * max(0, clusters * tiles.cluster * waves * tile_time - (total - head_start)) / sms
    return Casters(
        clusters, waves, turns, height, START + share * work.time_on(sms) + (1 - share) * delay - delay_saved
    )
