"""How a config's tiles cover a problem and the card."""

from typing import NamedTuple

from .._base.blocks import ceil_div
from .config import Config, tile_columns
from .problem import Problem


class Tiling(NamedTuple):
    config: Config
    split: int
    cluster: int  # CTAs
    cluster_tokens: int
    cluster_columns: int
    down: int  # clusters' worth of tiles
    across: int
    waves: int
    clusters: int  # launched

    @property
    def ctas(self) -> int:
        return self.clusters * self.cluster

    @property
    def name(self) -> str:
        return self.config.name + (f", split {self.split}" if self.split > 1 else "")


def tile(problem: Problem, m: int, config: Config, split: int, sms: int) -> Tiling | None:
    """None if one cluster needs more SMs than there are."""
    cluster = 2 if config.multicast else split
    if cluster > sms:
        return None
    cluster_tokens = config.tokens * (1 + (config.multicast == "weights"))
    cluster_columns = tile_columns(problem, config) * (1 + (config.multicast == "tokens"))
    down, across = ceil_div(m, cluster_tokens), ceil_div(problem.out_width, cluster_columns)
    waves = ceil_div(down * across, resident_clusters(cluster, sms))
    # No more clusters than the waves need: the rest would only take bandwidth early and idle late.
    clusters = ceil_div(down * across, waves)
    return Tiling(config, split, cluster, cluster_tokens, cluster_columns, down, across, waves, clusters)


def resident_clusters(cluster: int, sms: int) -> int:
    """A cluster lies within one group of SMs, so each group's leftovers are lost. The shares are an H100's."""
    usable_share = {1: 1, 2: 1, 3: 117 / 132, 4: 120 / 132, 5: 110 / 132, 6: 102 / 132, 7: 105 / 132, 8: 120 / 132}[
        cluster
    ]
    return max(1, round(sms * usable_share) // cluster)
