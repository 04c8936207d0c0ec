"""The moves between a storage's states. Memory is never freed before its copy is complete.

An evicted storage keeps its size but points elsewhere. On the CPU that is a mapping of its copy, so even
code that we cannot see reads the right bytes. On a GPU it is an address that faults.

A record's `buffer` holds memory that must not go back to the allocator just because the storage dies: what
a read fills, what a copy on a stream still reads, and on the CPU what a dead storage leaves for the cache.
"""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections.abc import Callable

from teraio_lightning.errors import OffloadError
from teraio_lightning.memory.checksum import checksum, has_checksum
from teraio_lightning.memory.layout import Layout
from teraio_lightning.storage.store import Copy, Store
from teraio_lightning.torch_private import Storage, address_of, storage_at, swap_memory, tensor_count
from teraio_lightning.tracking.record import (
    DEAD,
    DROPPED,
    EVICTED,
    EVICTING,
    FETCHING,
    RESIDENT,
    TRANSITIONS,
    State,
    StorageRecord,
)
from teraio_lightning.tracking.registry import StorageRegistry
from teraio_lightning.units import format_size

_ALIGNMENT = 64


def _enter(record: StorageRecord, state: State) -> None:
    if state not in TRANSITIONS[record.state]:
        raise AssertionError(f"A storage that is {record.state.name} cannot become {state.name}.")
    record.state = state


class Residency:
    """Owns each storage's state, copies and transfer. It carries out moves, and decides on none."""

    def __init__(self, registry: StorageRegistry, store: Store) -> None:
        self._registry, self._store, self._device = registry, store, store.device
        self.in_flight: set[StorageRecord] = set()  # with a transfer that I/O threads carry out
        self.evicting = 0  # bytes
        self.offloading = False  # whether anything has ever left memory
        self.layout = Layout()
        self.writable = True
        self.write_failure: OffloadError | None = None  # until an operator has raised it
        self.read_failure: OffloadError | None = None
        self.on_death: list[Callable[[StorageRecord], None]] = []
        self.on_offloading: Callable[[], object] = tuple
        self._freeable: list[tuple[float, int, StorageRecord]] = []  # evicting, with a complete copy
        self._order = itertools.count()
        self._downloading: dict[StorageRecord, None] = {}  # evicting on a stream, in its order
        self._spare_copies: dict[StorageRecord, None] = {}  # resident, with a host copy; the oldest first

    def evict(self, record: StorageRecord, *, to_host: bool) -> bool:
        """Starts to evict a resident storage. False if it cannot be written."""
        if (storage := record()) is None:
            return False
        self._start_offloading()
        self._check_copies(record)
        self._spare_copies.pop(record, None)
        copy = None
        if not to_host and self.writable:
            self._release_host_copy(record)
        elif record.host_copy is None and self.writable:
            copy = record.host_copy = self._reserve_host(record.size)
        if record.host_copy is None and record.ssd_copy is None:
            if not self.writable:
                return False
            try:
                copy = record.ssd_copy = self._store.reserve_ssd(record.size)
            except OSError as error:
                self._write_failed(record, error)
                return False
        _enter(record, EVICTING)
        self.evicting += record.size
        if copy is None:
            self._mark_freeable(record)
            return True
        record.transfer = self._store.write(record, copy, 0, record)
        if record.transfer.on_stream:
            record.buffer = storage_at(address_of(storage), storage.device, record.size)
            swap_memory(storage, record.buffer)
            self._downloading[record] = None
        else:
            self.in_flight.add(record)
        return True

    def free_one(self) -> bool:
        """Frees the evicting storage with a complete copy that is needed last. False if there is none."""
        while self._freeable:
            if self.free(heapq.heappop(self._freeable)[2]):
                return True
        return False

    def next_download(self) -> StorageRecord | None:
        """The evicting storage that a stream will have copied first."""
        return next(iter(self._downloading), None)

    def free(self, record: StorageRecord) -> bool:
        """Frees a storage if it is evicting and its copy is complete."""
        storage = record()
        if record.state is not EVICTING or record.transfer or storage is None:
            return False
        copy = record.host_copy or record.ssd_copy
        assert copy is not None
        mapped = self._device.reads_host
        stand_in = self._store.map(copy, shared=True) if mapped else self._device.placeholder(record.size)
        self._take_memory(record, storage, stand_in, EVICTED)
        self.evicting -= record.size
        return True

    def fetch(self, record: StorageRecord, priority: float, memory: Storage | None) -> None:
        """Starts to read an evicted storage, into `memory` if there is some. The caller has made room."""
        copy = record.host_copy or record.ssd_copy
        assert copy is not None
        buffer = self._allocate(record.size, record.skew) if memory is None else memory
        record.transfer, record.buffer = self._store.read(weakref.ref(buffer), copy, priority, record), buffer
        _enter(record, FETCHING)
        self.note_memory(record, buffer)
        if record.on_side_stream:
            self._device.record_streams(buffer)
        self._registry.resident += record.size
        if not record.transfer.on_stream:
            self.in_flight.add(record)

    def cancel(self, record: StorageRecord) -> None:
        """Calls off an eviction or a fetch, if the storage is in one."""
        if record.state is EVICTING:
            complete = record.transfer is None or self._cancel_transfer(record)
            self.evicting -= record.size
            self._become_resident(record)
            if not complete:
                self.mark_dirty(record)
        elif record.state is FETCHING:
            self._cancel_transfer(record)
            self._note_freed(record)
            record.buffer = None
            _enter(record, EVICTED)
            self._registry.resident -= record.size

    def mark_dirty(self, record: StorageRecord) -> None:
        """The contents are about to change: in memory, or else in the copy that the storage maps."""
        record.checksum, record.exposed = None, False
        if record.state is EVICTED and not record.host_copy:
            return
        if record.state is not EVICTED:
            self._release_host_copy(record)
        self._release_ssd_copy(record)

    def expose(self, record: StorageRecord) -> None:
        """Unseen code may change this resident storage. A weight keeps its copies unless that happens."""
        storage, has_copy = record(), record.ssd_copy or record.host_copy
        if (
            has_copy
            and record.is_weight
            and storage is not None
            and not (record.skew or record.on_side_stream)
        ):
            if record.checksum is None:
                record.checksum = checksum(storage)
            record.exposed = True
            if record.checksum is not None:
                return
        self.mark_dirty(record)

    def _check_copies(self, record: StorageRecord) -> None:
        if record.exposed and (storage := record()) is not None:
            assert record.checksum is not None
            if record.on_side_stream or not has_checksum(storage, record.checksum):
                self.mark_dirty(record)
            record.exposed = False

    def _release_ssd_copy(self, record: StorageRecord) -> None:
        if record.ssd_copy:
            copy, record.ssd_copy = record.ssd_copy, None
            self._store.release(copy)

    def poll(self) -> None:
        """Takes note of finished transfers."""
        finished = self._store.executor.finished
        while finished:
            transfer = finished.popleft()
            if transfer.owner.transfer is transfer:
                self._finish(transfer.owner)

    def wait(self, record: StorageRecord | None = None) -> None:
        """Waits for that storage's transfer, or else for any."""
        executor = self._store.executor
        try:
            if record is None:
                executor.wait_until(lambda: executor.finished)
            elif transfer := record.transfer:
                transfer.expedite()
                for stream in self._device.streams():
                    transfer.wait(stream)
                if transfer.on_stream:
                    self._finish(record)
        except OffloadError as hang:
            self.writable, self.write_failure, self.read_failure = False, hang, hang
            for stuck in list(self.in_flight):
                self.cancel(stuck)
        self.poll()

    def drop(self, record: StorageRecord) -> None:
        """Frees a resident storage that can be recomputed."""
        self._start_offloading()
        if (storage := record()) is not None:
            self._release_host_copy(record)
            self._take_memory(record, storage, self._device.placeholder(record.size), DROPPED)

    def track_dropped(self, size: int) -> tuple[Storage, StorageRecord]:
        """A new storage that has no memory until `refill`."""
        self._start_offloading()
        storage = self._device.placeholder(size)
        record = self._registry.track(storage)
        record.offloadable = size >= self._registry.min_size
        _enter(record, DROPPED)
        self._registry.resident -= size
        return storage, record

    def refill(self, record: StorageRecord, made: StorageRecord) -> None:
        """Gives a dropped storage the memory of a new one, which is left counting for nothing."""
        contents = made()
        assert contents is not None and made.state is RESIDENT
        self._give_memory(record, contents)
        self._registry.live -= made.size
        record.address, made.address = made.address, 0
        self.layout.assign(record)
        record.on_side_stream |= made.on_side_stream
        made.size, made.offloadable, record.last_use = 0, False, self._registry.clock

    def map_for_good(self, record: StorageRecord, mapping: Storage) -> None:
        """Leaves an evicted CPU storage as a mapping of its copy, which takes no RAM of its own."""
        self._give_memory(record, mapping)
        record.offloadable = False

    def relocate(self, record: StorageRecord, memory: Storage) -> None:
        """Moves a resident storage to other memory on the device, in stream order."""
        if record.state is RESIDENT and (storage := record()) is not None:
            self._device.copy(memory, storage)
            self._note_freed(record)
            record.address = address_of(memory)
            self.layout.assign(record, in_pool=True)
            swap_memory(storage, memory)

    def exchange(self, first: StorageRecord, second: StorageRecord) -> None:
        """Swaps the contents of two live storages of one size, wherever those are."""
        for record in (first, second):
            self.cancel(record)
            self._check_copies(record)
            record.version, record.checksum = record.version + 1, None
        ours, theirs = first(), second()
        assert ours is not None and theirs is not None
        if first.on_side_stream or second.on_side_stream:
            first.on_side_stream = second.on_side_stream = True
            if first.state is RESIDENT:
                self._device.record_streams(ours)
        swap_memory(ours, theirs)
        first.address, second.address = second.address, first.address
        self.layout.assign(first)
        self.layout.assign(second)
        if (state := first.state) is not second.state:
            _enter(first, second.state)
            _enter(second, state)
        first.ssd_copy, second.ssd_copy = second.ssd_copy, first.ssd_copy
        first.host_copy, second.host_copy = second.host_copy, first.host_copy
        for record in (first, second):
            self._spare_copies.pop(record, None)
            if record.host_copy and not record.state:
                self._spare_copies[record] = None

    def note_resizing(self, record: StorageRecord) -> None:
        """Called after an operator that may have given the storage other memory."""
        registry, storage = self._registry, record()
        if (
            storage is None
            or (size := storage.nbytes()) == record.size
            or registry.find(storage) is not record
        ):
            return
        registry.resident += size - record.size
        registry.live += size - record.size
        self._note_freed(record)
        record.size, record.offloadable = size, size >= registry.min_size and registry.is_own_memory(storage)
        self.note_memory(record, storage)

    def note_memory(self, record: StorageRecord, memory: Storage | None) -> None:
        """Called with what has just been allocated for a storage."""
        if self._device.allocator and memory is not None:
            record.address = address_of(memory)
            self.layout.assign(record)

    def copy_of(self, storage: Storage) -> tuple[Storage, int]:
        """An untracked copy with the same skew, and that skew."""
        skew = address_of(storage) % _ALIGNMENT
        memory = self._allocate(storage.nbytes(), skew)
        memory.copy_(storage)
        return memory, skew

    def reclaim_memory(self, storage: Storage) -> None:
        """Takes the memory out of a CPU storage as it dies. `collect` caches it."""
        record = self._registry.find(storage)
        if not self._device.cache or record is None or not record.offloadable or record.state:
            return
        if not tensor_count(storage) and storage.nbytes() == record.size:
            record.offloadable, record.buffer = False, self._device.placeholder(record.size)
            swap_memory(storage, record.buffer)

    def collect(self) -> None:
        """Brings the registry up to date: with the storages that have died, and those that are pending."""
        registry = self._registry
        while registry.dead:
            record = registry.dead.popleft()
            if record.state is DEAD:  # it was given up before its storage died
                continue
            if registry.records.get(record.key) is record:
                del registry.records[record.key]
            if (
                record.state
                or record.ssd_copy
                or record.host_copy
                or record.address
                or record.buffer is not None
            ):
                self._release_all(record)
            if record.state is RESIDENT:
                registry.resident -= record.size
            registry.live -= record.size
            _enter(record, DEAD)
            record.offloadable = False
            for listener in self.on_death:
                listener(record)
        if registry.pending:
            registry.track_pending()

    def _release_all(self, record: StorageRecord) -> None:
        self.cancel(record)
        self._release_host_copy(record)
        self._release_ssd_copy(record)
        self._note_freed(record)
        if record.buffer is not None and self._device.cache:
            self._device.cache.add(record.buffer, record.size)
        record.buffer = record.checksum = None

    def _allocate(self, size: int, skew: int) -> Storage:
        memory = self._device.allocate(size + skew)
        return memory[skew:] if skew else memory

    def _give_memory(self, record: StorageRecord, contents: Storage) -> None:
        """The contents are already counted as resident."""
        if (storage := record()) is not None:
            swap_memory(storage, contents)
        record.buffer = None
        self._become_resident(record)

    def _become_resident(self, record: StorageRecord) -> None:
        _enter(record, RESIDENT)
        if record.host_copy:
            self._spare_copies[record] = None

    def _take_memory(self, record: StorageRecord, storage: Storage, stand_in: Storage, state: State) -> None:
        if record.on_side_stream:
            self._device.record_streams(storage)
        self._note_freed(record)
        _enter(record, state)  # first: after an interrupt, a needless fetch is the harmless mistake
        swap_memory(storage, stand_in)
        self._registry.resident -= record.size
        if self._device.cache:
            self._device.cache.add(stand_in, record.size)  # which now has the memory

    def _note_freed(self, record: StorageRecord) -> None:
        if record.address:
            # The allocator holds memory back for the streams that it was recorded on.
            self.layout.freed(record, reusable=not record.on_side_stream)
            record.address = 0

    def _start_offloading(self) -> None:
        if not self.offloading:
            self.offloading = True
            self.on_offloading()

    def _mark_freeable(self, record: StorageRecord) -> None:
        if len(self._freeable) > 2 * len(self._registry.records):  # cancelling leaves entries behind
            valid = {entry[2]: entry for entry in self._freeable if entry[2].state is EVICTING}
            self._freeable = sorted(valid.values())
        heapq.heappush(self._freeable, (-record.due, next(self._order), record))

    def _cancel_transfer(self, record: StorageRecord) -> bool:
        """Returns whether it had already succeeded."""
        transfer = record.transfer
        assert transfer is not None
        succeeded = transfer.cancel()
        self._end_transfer(record)
        if self._store.executor.hung:  # a late write must not land on space that was handed out again
            self._write_failed(record, TimeoutError("the drive stopped responding"))
        elif transfer.error and record.state is EVICTING:
            self._write_failed(record, transfer.error)
        return succeeded

    def _finish(self, record: StorageRecord) -> None:
        assert record.transfer is not None
        if error := record.transfer.error:
            if record.state is FETCHING:
                self.read_failure = OffloadError(
                    f"Reading {format_size(record.size)} back from {self._store.describe()} failed: "
                    f"{error}. Check the drive, and resume from the last checkpoint."
                )
            self.cancel(record)
            return
        if record.state is EVICTING:
            self._mark_freeable(record)
        else:
            assert record.buffer is not None
            self._give_memory(record, record.buffer)
        self._end_transfer(record)

    def _end_transfer(self, record: StorageRecord) -> None:
        record.transfer = None
        self.in_flight.discard(record)
        if record in self._downloading:
            del self._downloading[record]
            assert record.buffer is not None
            if (storage := record()) is not None:
                swap_memory(storage, record.buffer)
            record.buffer = None

    def _reserve_host(self, size: int) -> Copy | None:
        while (copy := self._store.reserve_host(size)) is None and self._spare_copies:
            self._release_host_copy(next(iter(self._spare_copies)))
        return copy

    def _release_host_copy(self, record: StorageRecord) -> None:
        if record.host_copy:
            self._spare_copies.pop(record, None)
            copy, record.host_copy = record.host_copy, None
            self._store.release(copy)

    def _write_failed(self, record: StorageRecord, error: BaseException) -> None:
        if self.writable:
            self.writable = False
            self.write_failure = OffloadError(
                f"Writing {format_size(record.size)} to {self._store.describe()} failed: {error}. "
                "No tensor was lost, so a checkpoint can still be saved. "
                "Free space there, or choose another drive with offload_dirs."
            )
