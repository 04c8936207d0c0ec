"""Chooses which copies give way when the host tier is full."""

from __future__ import annotations

from teraio_lightning.backends.store import Store
from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import EVICTED, RESIDENT
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import StorageRegistry


class HostCopies:
    """Owns a list of spare copies, whose storages are resident and so can do without them."""

    def __init__(self, registry: StorageRegistry, store: Store) -> None:
        self._registry, self._store = registry, store
        self._spare: list[StorageRecord] = []  # the one used longest ago comes last

    def evict(self, record: StorageRecord) -> bool:
        """False if there is no room. Spare copies give way first, and then those that the drive has too."""
        store, size = self._store, record.size
        if size > store.host.capacity and not record.host_end:
            return False
        while not (started := native.evict_to_host(record, size)) and (spare := self._next_spare()):
            native.release_host_copy(spare)
        # On the CPU an evicted storage points at its host copy, which must so stay, and be in one piece.
        if started or record.ssd_copy or store.device.reads_host:
            return bool(started)
        if native.evict_to_host(record, store.device.chunk_size):
            return True
        # Reading one of these from the drive wears that less than writing this storage would.
        doubled = [
            r for r in self._registry.wrapped.values() if r.ssd_copy and r.host_end and r.state == EVICTED
        ]
        for other in sorted(doubled, key=lambda r: r.due, reverse=True):
            native.release_host_copy(other)
            if native.evict_to_host(record, store.device.chunk_size):
                return True
        return False

    def _next_spare(self) -> StorageRecord | None:
        while self._spare and not _is_spare(self._spare[-1]):
            self._spare.pop()
        if not self._spare:
            self._spare = sorted(filter(_is_spare, self._registry.offloadable()), key=lambda r: -r.last_use)
        return self._spare.pop() if self._spare else None


def _is_spare(record: StorageRecord) -> bool:
    return bool(record.host_end) and record.state == RESIDENT
