"""Chooses which copies give way when the host tier is full."""

from __future__ import annotations

from teraio_lightning.backends.copies import Copy
from teraio_lightning.backends.store import Store
from teraio_lightning.gate.shared import EVICTED
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import StorageRegistry


class HostCopies:
    """Owns the list of spare copies, whose storages are resident and so can do without them."""

    def __init__(self, registry: StorageRegistry, store: Store) -> None:
        self._registry, self._store = registry, store
        self._spare: dict[StorageRecord, None] = {}  # the oldest first

    def reserve(self, record: StorageRecord) -> Copy | None:
        """Spare copies give way first, and then those whose bytes the drive also has."""
        store, size = self._store, record.size
        while (copy := store.reserve_host(size)) is None and self._spare:
            self.release(next(iter(self._spare)))
        # On the CPU an evicted storage maps its host copy, which must therefore stay, and be in one piece.
        if copy or record.ssd_copy or store.device.reads_host or size > store.host.capacity:
            return copy
        if copy := store.reserve_host(size, in_pieces=True):
            return copy
        # Reading one of these from the drive wears that less than writing this storage would.
        doubled = [
            r for r in self._registry.wrapped.values() if r.state == EVICTED and r.host_copy and r.ssd_copy
        ]
        for other in sorted(doubled, key=lambda r: r.due, reverse=True):
            self.release(other)
            if copy := store.reserve_host(size, in_pieces=True):
                break
        return copy

    def release(self, record: StorageRecord) -> None:
        if copy := record.host_copy:
            self.keep(record)
            record.host_copy = None
            self._store.release(copy)

    def offer(self, record: StorageRecord) -> None:
        """The storage has become resident, so its copy, if it has one, may give way."""
        if record.host_copy:
            self._spare[record] = None

    def keep(self, record: StorageRecord) -> None:
        """Takes back `offer`, for a storage that is about to depend on its copy."""
        self._spare.pop(record, None)
