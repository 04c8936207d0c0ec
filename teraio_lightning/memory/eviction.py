"""Chooses what to evict when no plan has said so."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf

from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import StorageRegistry

_RANKING_LIFETIME = 64  # operators

NextUse = Callable[[StorageRecord], float]  # in how many operators it is next used


def can_evict(record: StorageRecord) -> bool:
    return record.offloadable and not (record.state or record.is_pinned or record.users)


class EvictionPolicy:
    """Owns a ranking of storages: needed latest where that is known, and otherwise used longest ago."""

    def __init__(self, registry: StorageRegistry) -> None:
        self._registry = registry
        self._ranking: list[StorageRecord] = []  # the best last
        self._ranked_at = -_RANKING_LIFETIME

    def candidates(self, clock: int, next_use: NextUse | None, not_within: float) -> Iterator[StorageRecord]:
        """Those not needed for `not_within` operators, the best first. None is the running operator's."""
        fresh = clock - self._ranked_at >= _RANKING_LIFETIME
        if fresh:
            self._rank(clock, next_use)
        while self._ranking or not (fresh or not_within > -inf):
            if not self._ranking:
                self._rank(clock, next_use)
                fresh = True
                continue
            record = self._ranking[-1]
            usable = record.last_use < self._ranked_at and can_evict(record)
            if usable and next_use and next_use(record) <= not_within:
                return
            self._ranking.pop()
            if usable:
                yield record

    def _rank(self, clock: int, next_use: NextUse | None) -> None:
        self._ranked_at = clock
        self._ranking = sorted(filter(can_evict, self._registry.offloadable()), key=lambda r: -r.last_use)
        if next_use:
            self._ranking.sort(key=next_use)
