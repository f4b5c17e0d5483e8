"""How a config's tiles cover a problem and the card."""

import math
from typing import NamedTuple

from .._formats.blocks import ceil_div
from .arguments import SLICE_COUNTERS
from .card import Card
from .casters import Casters, Tiles, plan_casters
from .config import MATH_WARPS, MAX_CLUSTER, Config, may_slice_k, tile_columns
from .problem import Problem

MOST_SPARE_BYTES = 32 << 20


class Tiling(NamedTuple):
    config: Config
    split: int  # the parts of K
    cluster: int  # CTAs
    cluster_tokens: int
    cluster_columns: int
    down: int  # clusters' worth of tiles
    across: int
    waves: int
    clusters: int  # that take tiles, or cast
    casters: Casters | None

    @property
    def ctas(self) -> int:
        return self.clusters * self.cluster

    @property
    def slices(self) -> int:
        """The clusters that share a tile."""
        return ceil_div(self.split, self.cluster)

    @property
    def name(self) -> str:
        return self.config.name + (f", split {self.split}" if self.split > 1 else "")


def tile(problem: Problem, m: int, config: Config, split: int, card: Card) -> Tiling | None:
    """None if it needs more SMs than there are. With experts, `m` and the tile count are expectations."""
    cluster_tokens = config.tile_m * (1 + (config.multicast == "weights"))
    cluster_columns = tile_columns(problem, config) * (1 + (config.multicast == "tokens"))
    down = _expected_tiles(problem, m, cluster_tokens) if problem.experts else ceil_div(m, cluster_tokens)
    across = sum([ceil_div(width, cluster_columns) for width in problem.product_widths])
    cluster = 2 if config.multicast else _cluster_for(problem, config, down * across, split, card)
    if not card.holds(cluster):
        return None
    resident, shares = card.resident_clusters(cluster), down * across * ceil_div(split, cluster)
    waves = ceil_div(shares, resident)
    # No more clusters than the waves need: the rest would only take bandwidth early and idle late.
    clusters = resident if problem.experts else ceil_div(shares, waves)
    casters = None
    if config.casters:
        casters = plan_casters(problem, m, Tiles(config, cluster, cluster_tokens, down, across, resident), clusters)
        if casters.waves:
            waves, clusters = ceil_div(shares + casters.clusters * casters.waves, resident), resident
    return Tiling(config, split, cluster, cluster_tokens, cluster_columns, down, across, waves, clusters, casters)


def _cluster_for(problem: Problem, config: Config, tiles: int, split: int, card: Card) -> int:
    """One cluster takes a tile's whole K, unless only smaller ones, with a slice each, fit the card at once."""
    if split > 2 and may_slice_k(problem, config):
        for size in (split, 4, 2):
            if size > MAX_CLUSTER or split % size:
                continue
            has_counters = tiles * size * MATH_WARPS <= SLICE_COUNTERS
            if has_counters and tiles * split // size <= card.resident_clusters(size):
                return size
    return split


def spare_rows(problem: Problem, m: int, tiling: Tiling) -> int:
    """Unwritten rows after the shared pass's tokens. TMA reads them much faster than it makes zeros past an edge."""
    rows = tiling.cluster_tokens if problem.experts else -m % tiling.cluster_tokens
    return rows if rows * problem.k <= MOST_SPARE_BYTES else 0


def live_experts(problem: Problem, m: int) -> float:
    """How many weights `m` evenly routed rows can be expected to need."""
    experts = max(1, problem.experts)
    return experts * (1 - (1 - 1 / experts) ** m)


def fills_its_tiles(problem: Problem, m: int, tile_rows: int) -> bool:
    """A masked buffer of whole tiles cannot spill into another."""
    return problem.masked and m % (problem.experts * tile_rows) == 0


def _expected_tiles(problem: Problem, m: int, tile_rows: int) -> int:
    """Down the rows. An expert's count is near its mean, so it spills into a further tile with some probability."""
    mean = m / problem.experts
    spread = math.sqrt(2 * mean * (1 - 1 / problem.experts)) + 1e-9
    if fills_its_tiles(problem, m, tile_rows):
        return m // tile_rows
    if spread > tile_rows:
        return math.ceil(m / tile_rows + problem.experts / 2)
    certain = max(0, int(mean // tile_rows) - 3)
    spills = sum(math.erfc(((certain + i) * tile_rows + 0.5 - mean) / spread) / 2 for i in range(1, 8))
    return max(1, round(live_experts(problem, m) + problem.experts * (certain + spills)))
