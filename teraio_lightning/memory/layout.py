"""Follows the CUDA allocator's pool between two snapshots, which are too slow to take for each allocation."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence

from teraio_lightning.devices.cuda_allocator import ALIGNMENT, LARGEST_SMALL_BLOCK, Segment
from teraio_lightning.tracking.record import StorageRecord
from teraio_lightning.units import round_up

# Start, stop, and the storage that is there, or None if it is free.
Range = tuple[int, int, StorageRecord | None]


class Layout:
    """Owns the map of free ranges and tracked storages. What is not on it is taken to be immovable."""

    def __init__(self, segments: Sequence[Segment] = (), records: Iterable[StorageRecord] = ()) -> None:
        self._starting: dict[int, Range] = {}
        self._stopping: dict[int, Range] = {}
        self._free_starts: list[int] = []
        self.free: list[tuple[int, int]] = []  # size and start, in the allocator's order of preference
        self.free_bytes = 0
        self._edges = {segment.blocks[0][0] for segment in segments}  # no range spans two segments
        owners = {record.address: record for record in records}
        for segment in segments:
            for address, size, free in segment.blocks:
                if free:
                    self._add_free(address, address + size)
                elif address in owners:
                    self._add((address, address + size, owners[address]))

    @property
    def largest_free(self) -> int:
        return self.free[-1][0] if self.free else 0

    def edges(self) -> list[tuple[int, int]]:
        """An empty range at the end of each known one."""
        return [(stop, stop) for stop in self._stopping]

    def before(self, address: int) -> Range | None:
        return None if address in self._edges else self._stopping.get(address)

    def after(self, address: int) -> Range | None:
        return None if address in self._edges else self._starting.get(address)

    def allocated(self, address: int, size: int) -> bool:
        """Returns whether that took from a range that was known to be free."""
        stop = address + round_up(size, ALIGNMENT)
        index, found = bisect_left(self._free_starts, stop), False
        while index and (last := self._starting[self._free_starts[index - 1]])[1] > address:
            index, found = index - 1, True
            self._remove(last)
            if last[1] > stop:
                self._add_free(stop, last[1])
            if last[0] < address:
                self._add_free(last[0], address)
        return found

    def assign(self, record: StorageRecord, *, in_pool: bool = False) -> None:
        """Notes that the storage has the memory at its address, which is new or was another's."""
        address, size = record.address, record.size
        if size > LARGEST_SMALL_BLOCK and (
            self.allocated(address, size) or in_pool or address in self._starting
        ):
            self._add((address, address + round_up(size, ALIGNMENT), record))

    def freed(self, record: StorageRecord, *, reusable: bool) -> None:
        if (known := self._starting.get(record.address)) and known[2] is record:
            self._remove(known)
            if reusable:
                self.add_free(known[0], known[1])

    def add_free(self, start: int, stop: int) -> None:
        for neighbour in (self.before(start), self.after(stop)):
            if neighbour and neighbour[2] is None:
                self._remove(neighbour)
                start, stop = min(start, neighbour[0]), max(stop, neighbour[1])
        self._add_free(start, stop)

    def _add(self, entry: Range) -> None:
        # An entry that this one overlaps is of memory that was freed unseen.
        for stale in (self._starting.get(entry[0]), self._stopping.get(entry[1])):
            if stale and self._starting.get(stale[0]) is stale:
                self._remove(stale)
        self._starting[entry[0]] = self._stopping[entry[1]] = entry

    def _add_free(self, start: int, stop: int) -> None:
        self._add((start, stop, None))
        insort(self._free_starts, start)
        insort(self.free, (stop - start, start))
        self.free_bytes += stop - start

    def _remove(self, entry: Range) -> None:
        start, stop, record = entry
        del self._starting[start], self._stopping[stop]
        if record is None:
            del self._free_starts[bisect_left(self._free_starts, start)]
            del self.free[bisect_left(self.free, (stop - start, start))]
            self.free_bytes -= stop - start
