"""Keeps the CUDA allocator from failing on fragmentation.

Offloading frees blocks all over the pool, so enough free bytes need not include a free block that is large
enough. Before such a request, the range that is cheapest to clear is cleared. Its storages move to free
blocks elsewhere, by copies on the compute stream that nothing waits for, or else are evicted.

The gate keeps a map of the pool (gate/layout.h), since the allocator's snapshots are too slow to take for
each allocation. It also chooses the range.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from math import inf

from teraio_lightning.backends import Device
from teraio_lightning.backends.cuda_allocator import ALIGNMENT, LARGEST_SMALL_BLOCK
from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import EVICTING, FETCHING, RESIDENT, shared
from teraio_lightning.memory.eviction import NextUse, can_evict
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import StorageRegistry
from teraio_lightning.memory.residency import Residency
from teraio_lightning.torch_private import Storage, address_of, profiler_label
from teraio_lightning.units import round_up

# A storage that is evicted in another's place has at most twice its size, and is twice as far from use.
_LARGER, _LATER = 2, 2
# A single flush often leaves no harm, and rebuilding the pool may write to the drive.
_FEWEST_FLUSHES = 2
_CHEAP, _ANY_COST = 8, 1 << 62  # in bytes copied on the device: for each byte wanted, and in all


class Compactor:
    """Moves or evicts resident storages to make way for an allocation."""

    def __init__(
        self,
        registry: StorageRegistry,
        residency: Residency,
        device: Device,
        evict: Callable[[StorageRecord], bool],
        wait_for: Callable[[StorageRecord], None],
        next_use: NextUse,
    ) -> None:
        """`next_use` is infinite where it is unknown, or is not to be considered."""
        assert device.allocator is not None
        self._registry, self._residency = registry, residency
        self._device, self._allocator = device, device.allocator
        self._evict, self._wait_for, self._next_use = evict, wait_for, next_use
        self._free_elsewhere = -1  # in the large blocks of other streams, at the last snapshot
        self._flushes = 0  # the allocator's count when the pool's shape was last looked at
        self._steps_since_rebuilt, self._patience = inf, 1
        shared.compacting = True

    def make_contiguous(self, size: int, *, can_wait: bool) -> bool:
        """False if no range can be cleared. An allocation then makes the allocator flush.

        A caller that `can_wait` clears a range only by copies. Evicting would undo other prefetches.
        """
        if size <= max(LARGEST_SMALL_BLOCK, shared.largest_free):
            return True
        with profiler_label("teraio: compaction"):
            self._residency.collect()
            self._residency.poll()
            while size > shared.largest_free and self._residency.free_one():
                pass
            if size > shared.largest_free and self._unexplained_bytes():
                self._take_snapshot()
            if size > shared.largest_free:
                stop, most = ctypes.c_int64(), size * _CHEAP if can_wait else _ANY_COST
                records = self._registry.listed(native.choose(size, most, ctypes.addressof(stop)))
                self._clear(range(stop.value - round_up(size, ALIGNMENT), stop.value), records)
        return size <= shared.largest_free

    def check(self) -> None:
        """Forgets the map if unseen code has allocated in it, or emptied the cache."""
        if self._unexplained_bytes() < 0:
            native.clear_layout()
            self._free_elsewhere = -1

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

    def _unexplained_bytes(self) -> int:
        return self._allocator.stats().large_free - self._free_elsewhere - shared.free_bytes

    def _take_snapshot(self) -> None:
        segments = self._allocator.segments()
        if self._allocator.grow(segments):
            segments = self._allocator.segments()
        native.clear_layout()
        for segment in segments:
            native.add_segment(segment.blocks[0][0], sum(segment.blocks[-1][:2]))
            for address, size, free in segment.blocks:
                if free:
                    native.add_free(address, size)
        for record in self._registry.offloadable():
            memory = record.buffer if record.state == FETCHING else record()
            if memory is not None and record.state in (RESIDENT, EVICTING, FETCHING):
                native.place(record.key, address_of(memory))
        self._free_elsewhere = self._allocator.stats().large_free - shared.free_bytes

    def _clear(self, window: range, records: list[StorageRecord]) -> None:
        inside: list[Storage] = []  # held, so that the allocator turns to other free blocks
        targets = {
            record: self._allocate_outside(window, record.size, inside)
            for record in records
            if record.state != EVICTING
        }
        stranded = [record for record, target in targets.items() if target is None]
        for record, other in self._substitutes(stranded, window):
            if self._evict(other):
                self._wait_for(other)
                self._residency.free(other)
                targets[record] = self._allocate_outside(window, record.size, inside)
        while inside:
            native.add_free(address_of(inside[-1]), inside.pop().nbytes())
        for record, target in targets.items():
            self._wait_for(record)
            if target is not None:
                self._residency.relocate(record, target)
            elif record.state == RESIDENT and record.last_use != shared.clock:
                self._evict(record)
        for record in records:
            self._wait_for(record)
            self._residency.free(record)

    def _substitutes(
        self, stranded: list[StorageRecord], window: range
    ) -> Iterator[tuple[StorageRecord, StorageRecord]]:
        """For storages that no free block can take: one outside the window that is better to evict.

        A read cannot overtake the prefetches on the link, so a storage that is needed soon would come late.
        """
        if not (stranded := [record for record in stranded if self._next_use(record) < inf]):
            return
        others = [
            other
            for other in filter(can_evict, self._registry.offloadable())
            if not (other.on_side_stream or other.last_use == shared.clock)
            and not window.start - other.size < other.address < window.stop
        ]
        others.sort(key=self._next_use, reverse=True)
        for record in stranded:
            later = shared.now + _LATER * (self._next_use(record) - shared.now)
            other = next(
                (other for other in others if record.size <= other.size <= _LARGER * record.size), None
            )
            if other is not None and self._next_use(other) > later:
                others.remove(other)
                yield record, other

    def _allocate_outside(self, window: range, size: int, inside: list[Storage]) -> Storage | None:
        while shared.largest_free >= size:
            address = address_of(memory := self._device.allocate(size))
            native.take(address, size)
            if address >= window.stop or address + size <= window.start:
                return memory
            inside.append(memory)
        return None
