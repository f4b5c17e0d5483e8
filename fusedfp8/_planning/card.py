"""What the planner knows of a GPU."""

from typing import NamedTuple


class Card(NamedTuple):
    sms: int  # that a launch may use
    # How many clusters the whole card holds, of one CTA, of two, and so on. A cluster lies within one group of SMs,
    # so each group's leftovers are lost.
    clusters: tuple[int, ...]

    @property
    def is_limited(self) -> bool:
        return self.sms < self.clusters[0]

    def limited_to(self, sms: int | None) -> "Card":
        return self._replace(sms=min(self.sms, sms or self.sms))

    def holds(self, size: int) -> bool:
        """Whether a cluster of this size fits at all. A small slice of a card has only small groups of SMs."""
        return size <= min(self.sms, len(self.clusters)) and self.clusters[size - 1] > 0

    def resident_clusters(self, size: int) -> int:
        share = size * self.clusters[size - 1] / self.clusters[0]
        return max(1, round(self.sms * share) // size)


# Menus are made for this card, so they can be compiled without one, and no SM limit changes them.
MENU_CARD = Card(132, (132, 66, 39, 30, 22, 17, 15, 15))
