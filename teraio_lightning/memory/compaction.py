"""The decisions that keep the CUDA allocator from failing on fragmentation.

The gate clears a range of the allocator's pool by copying storages elsewhere; see Note [Compaction] in
gate/room.h. It keeps a map of the pool, since the allocator's snapshots are too slow to take for each
allocation. This module draws that map, and chooses what to evict when copies alone cannot clear a range.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from teraio_lightning.backends.cuda_allocator import CachingAllocator
from teraio_lightning.gate.library import native
from teraio_lightning.memory.eviction import NextUse, can_evict
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import StorageRegistry
from teraio_lightning.memory.residency import Residency

# A storage that is evicted in another's place has at most twice its size, and is twice as far from use.
_LARGER, _LATER = 2, 2
# One with a copy in the host tier leaves without a wait, and so counts as this many times as far from use.
_WITH_A_COPY = 8
# A single flush often leaves no harm, and rebuilding the pool may write to the drive.
_FEWEST_FLUSHES = 2


class Compactor:
    """Owns what is known of the pool's shape."""

    def __init__(
        self,
        registry: StorageRegistry,
        residency: Residency,
        allocator: CachingAllocator,
        evict: Callable[[StorageRecord, bool], bool],
        time_to_use: NextUse,
    ) -> None:
        """`time_to_use` is infinite where it is unknown, or is not to be considered.

        `evict` is told whether the storage only lay in the way, so that there is room to fetch it early.
        """
        self._registry, self._residency, self._allocator = registry, residency, allocator
        self._evict, self._time_to_use = evict, time_to_use
        self._flushes = 0  # the allocator's count when the pool's shape was last looked at
        self._steps_since_rebuilt, self._patience = inf, 1

    def map_the_pool(self) -> None:
        segments = self._allocator.segments()
        if self._allocator.grow(segments):
            segments = self._allocator.segments()
        native.map_the_pool(
            [[segment.blocks[0][0], sum(segment.blocks[-1][:2])] for segment in segments],
            [[start, start + size] for segment in segments for start, size, free in segment.blocks if free],
        )

    def check(self) -> None:
        """Forgets the map if unseen code has allocated in it, or emptied the cache."""
        if native.unexplained_bytes() < 0:
            native.map_the_pool([], [])

    def substitute(self, record: StorageRecord, start: int, stop: int) -> bool:
        """For a storage in that range which no free block can take: frees one outside that is needed later.

        A read cannot overtake the prefetches on the link, so a storage that is needed soon would come late.
        """
        if (ease := self._ease_of_evicting(record)) == inf:
            return False
        size, clock = record.size, self._residency.clock
        others = (
            other
            for other in self._registry.offloadable()
            if not other.state and size <= other.size <= _LARGER * size and can_evict(other)
            if not (
                other.on_side_stream or other.last_use == clock or start - other.size < other.address < stop
            )
        )
        other = max(others, key=self._ease_of_evicting, default=None)
        if other is None or self._ease_of_evicting(other) <= _LATER * ease or not self._evict_for_now(other):
            return False
        native.wait(other)
        return bool(native.free(other))

    def evict_from_the_way(self, record: StorageRecord) -> None:
        if record.last_use != self._residency.clock:
            self._evict_for_now(record)

    def _ease_of_evicting(self, record: StorageRecord) -> float:
        return self._time_to_use(record) * (_WITH_A_COPY if record.host_end else 1)

    def _evict_for_now(self, record: StorageRecord) -> bool:
        return self._evict(record, self._time_to_use(record) < inf)

    def is_scattered(self) -> bool:
        """Whether tensors from before training, or flushes, keep the pool from being one range."""
        return len(self._allocator.segments()) > 1

    def forget_flushes(self) -> None:
        self._flushes = self._allocator.stats().flushes

    def needs_rebuilding(self) -> bool:
        """Asked once a step: whether the allocator keeps flushing, and the pool's shape may be the cause.

        A flush leaves holes, which no large block can span. And it gives back only pages that are wholly
        free, so it may not shrink a pool that crowds out the others. If rebuilding does not end the flushes,
        the wait for the next attempt doubles.
        """
        self._steps_since_rebuilt += 1
        flushes = self._allocator.stats().flushes
        self._flushes = min(self._flushes, flushes)  # the user may have reset the count
        if flushes - self._flushes < _FEWEST_FLUSHES:
            return False
        self._flushes = flushes
        if self._steps_since_rebuilt < self._patience:
            return False
        segments = self._allocator.segments()
        if len(segments) == 1 and not self._allocator.is_oversized(segments):
            return False
        self._patience = 2 * self._patience if self._steps_since_rebuilt == self._patience else 1
        self._steps_since_rebuilt = 0
        return True
