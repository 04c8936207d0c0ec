"""Keeps the CUDA allocator from failing on fragmentation.

Offloading frees blocks all over the pool, so enough free bytes need not include a free block that is large
enough. Before such a request, the range that is cheapest to clear is cleared. Its storages move to free
blocks elsewhere, by copies on the compute stream that nothing waits for, or else are evicted.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from math import inf
from typing import NamedTuple

from teraio_lightning.devices import Device
from teraio_lightning.devices.cuda_allocator import ALIGNMENT, LARGEST_SMALL_BLOCK
from teraio_lightning.memory.layout import Layout, Range
from teraio_lightning.memory.residency import Residency
from teraio_lightning.torch_private import Storage, address_of, profiler_label
from teraio_lightning.tracking.record import EVICTING, RESIDENT, StorageRecord
from teraio_lightning.tracking.registry import StorageRegistry
from teraio_lightning.units import round_up

_TRANSFER_COST = 30.0  # of a byte that is waited for on the link, against one copied within the device
_FEWEST_CANDIDATES = 6  # of the largest free ranges; more are tried until one needs no transfer


class _Window(NamedTuple):
    """A range of addresses to clear."""

    start: int
    stop: int
    records: list[StorageRecord]  # the largest first

    def overlaps(self, address: int, size: int) -> bool:
        return address < self.stop and address + size > self.start


class Compactor:
    """Owns the decision which resident storages make way for an allocation."""

    def __init__(
        self,
        registry: StorageRegistry,
        residency: Residency,
        device: Device,
        evict: Callable[[StorageRecord], bool],
        wait_for: Callable[[StorageRecord], None],
    ) -> None:
        assert device.allocator is not None
        self._registry, self._residency = registry, residency
        self._device, self._allocator = device, device.allocator
        self._evict, self._wait_for = evict, wait_for
        self._free_elsewhere = -1  # in the large blocks of other streams, at the last snapshot

    def make_contiguous(self, size: int) -> None:
        """Where no range can be cleared, the allocator is left to flush."""
        residency = self._residency
        if self._registry.dead:
            residency.collect()
        if size <= max(LARGEST_SMALL_BLOCK, residency.layout.largest_free):
            return
        with profiler_label("teraio: compaction"):
            residency.poll()
            if self._unexplained_bytes():
                self._take_snapshot()
            if size > residency.layout.largest_free and (window := self._choose(round_up(size, ALIGNMENT))):
                self._clear(window)

    def check(self) -> None:
        """Forgets the layout if unseen code has allocated in it, or emptied the cache."""
        if self._unexplained_bytes() < 0:
            self._residency.layout, self._free_elsewhere = Layout(), -1

    def is_scattered(self) -> bool:
        """Whether tensors from before training, or flushes, keep the pool from being one range."""
        return len(self._allocator.segments()) > 1

    def _unexplained_bytes(self) -> int:
        return self._allocator.stats().large_free - self._free_elsewhere - self._residency.layout.free_bytes

    def _take_snapshot(self) -> None:
        segments = self._allocator.segments()
        if self._allocator.grow(segments):
            segments = self._allocator.segments()
        records = []
        for record in list(self._registry.records.values()):
            memory = record() if record.state in (RESIDENT, EVICTING) else record.buffer
            if memory is not None and record.size > LARGEST_SMALL_BLOCK:
                record.address = address_of(memory)
                records.append(record)
        self._residency.layout = layout = Layout(segments, records)
        self._free_elsewhere = self._allocator.stats().large_free - layout.free_bytes

    def _choose(self, size: int) -> _Window | None:
        layout = self._residency.layout
        around_free = ((start, start + length) for length, start in reversed(layout.free))
        return self._cheapest(around_free, size) or self._cheapest(layout.edges(), size)

    def _cheapest(self, seeds: Iterable[tuple[int, int]], size: int) -> _Window | None:
        best, least = None, inf
        for tried, (start, stop) in enumerate(seeds):
            if tried >= _FEWEST_CANDIDATES and least <= size:
                break
            for upwards in (True, False):
                window = self._widen(start, stop, size, upwards, least)
                if window and (cost := self._cost(window)) < least:
                    best, least = window, cost
        return best

    def _widen(self, start: int, stop: int, size: int, upwards: bool, most: float) -> _Window | None:
        """Extends a free range to `size` in one direction, and in the other once something is in the way."""
        layout, records, cost, turned = self._residency.layout, [], 0.0, False
        while stop - start < size:
            neighbour = layout.after(stop) if upwards else layout.before(start)
            if neighbour is None or (extra := self._least_cost(neighbour)) == inf:
                if turned:
                    return None
                upwards, turned = not upwards, True
                continue
            if (cost := cost + extra) >= most:
                return None
            start, stop = min(start, neighbour[0]), max(stop, neighbour[1])
            if neighbour[2] is not None:
                records.append(neighbour[2])
        records.sort(key=lambda record: -record.size)
        # What is over lies at the start, where the allocator would put a storage that moves.
        return _Window(stop - size, stop, records)

    def _least_cost(self, entry: Range) -> float:
        if (record := entry[2]) is None:
            return 0.0
        if not record.offloadable or record.pins or record.on_side_stream:
            return inf
        return self._cost_of(record, moves=record.size <= self._residency.layout.largest_free)

    def _cost_of(self, record: StorageRecord, *, moves: bool) -> float:
        waiting = record.size * _TRANSFER_COST if record.transfer else 0.0
        if record.state == EVICTING:
            return waiting
        if moves:
            return waiting + record.size
        return inf if record.last_use == self._registry.clock else waiting + record.size * _TRANSFER_COST

    def _cost(self, window: _Window) -> float:
        """Goes through what `_clear` would ask of the allocator."""
        free, cost = list(self._residency.layout.free), 0.0
        for record in window.records:
            size, moves = round_up(record.size, ALIGNMENT), False
            while record.state != EVICTING and not moves and (at := bisect_left(free, (size, 0))) < len(free):
                length, address = free.pop(at)
                insort(free, (length - size, address + size))
                moves = not window.overlaps(address, size)
            cost += self._cost_of(record, moves=moves)
        return cost

    def _clear(self, window: _Window) -> None:
        residency = self._residency
        inside: list[Storage] = []  # held, so that the allocator turns to other free blocks
        targets = {
            record: self._allocate_outside(window, record.size, inside)
            for record in window.records
            if record.state != EVICTING
        }
        while inside:
            start = address_of(inside[-1])
            residency.layout.add_free(start, start + round_up(inside.pop().nbytes(), ALIGNMENT))
        for record, target in targets.items():
            self._wait_for(record)
            if target is not None:
                residency.relocate(record, target)
            elif (
                record.state == RESIDENT and record.last_use != self._registry.clock and record() is not None
            ):
                self._evict(record)
        for record in window.records:
            self._wait_for(record)
            residency.free(record)

    def _allocate_outside(self, window: _Window, size: int, inside: list[Storage]) -> Storage | None:
        layout = self._residency.layout
        while layout.largest_free >= size:
            memory = self._device.allocate(size)
            layout.allocated(address_of(memory), size)
            if not window.overlaps(address_of(memory), size):
                return memory
            inside.append(memory)
        return None
