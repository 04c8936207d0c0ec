"""The moves between a storage's states. Memory is never freed before its copy is complete.

A storage that is away keeps its size, and points at a placeholder. On a GPU that is an address that faults.
On the CPU it is a mapping of the storage's copy, so that a forked child can still read it.

Note [Interruptions]
An exception can come between any two lines: a second Ctrl-C, a MemoryError, a bug. So only two things must
be true at every moment. A storage's state and its memory change together, in one call to the gate. And the
copies of an EVICTED or FETCHING storage are complete. `recover` rebuilds everything else from those.
"""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections.abc import Callable

from teraio_lightning.backends.store import Store
from teraio_lightning.backends.transfer import Transfer
from teraio_lightning.errors import OffloadError
from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import DEAD, DROPPED, EVICTED, EVICTING, FETCHING, RESIDENT, shared
from teraio_lightning.memory.checksum import checksum, has_checksum
from teraio_lightning.memory.host_copies import HostCopies
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import StorageRegistry
from teraio_lightning.torch_private import Storage, address_of, impl_of
from teraio_lightning.units import format_size

_ALIGNMENT = 64


class Residency:
    """Owns each storage's state, copies and transfer. It carries out moves, and decides on none."""

    def __init__(self, registry: StorageRegistry, store: Store) -> None:
        self._registry, self._store, self._device = registry, store, store.device
        self.host_copies = HostCopies(registry, store)
        self.in_flight: set[StorageRecord] = set()  # with a transfer that I/O threads carry out
        self.evicting = 0  # bytes
        self.offloading = False  # whether anything has ever left memory
        self.writable = True
        self.write_failure: OffloadError | None = None  # until an operator has raised it
        self.read_failure: OffloadError | None = None
        self.on_death: list[Callable[[StorageRecord], None]] = []
        self.on_offloading: Callable[[], object] = tuple
        self._freeable: list[tuple[float, int, StorageRecord]] = []  # evicting, with a complete copy
        self._order = itertools.count()
        self._downloading: dict[StorageRecord, None] = {}  # evicting on a stream, in its order

    def evict(self, record: StorageRecord, *, to_host: bool) -> bool:
        """Starts to evict a resident storage. False if it cannot be written."""
        if (storage := record()) is None or record.state != RESIDENT:
            return False
        self._start_offloading()
        to_host = to_host or not self._store.files
        if record.exposed and to_host and self._device.runs_ahead and self.writable:
            self.mark_dirty(record)  # comparing checksums would stop the host, which copying again does not
        self._check_copies(record, storage)
        self.host_copies.keep(record)
        copy = None
        if not to_host and self.writable:
            self.host_copies.release(record)
        elif record.host_copy is None and self.writable:
            copy = record.host_copy = self.host_copies.reserve(record)
        if record.host_copy is None and record.ssd_copy is None:
            if not (self.writable and self._store.files):
                return False
            try:
                copy = record.ssd_copy = self._store.reserve_ssd(record.size)
            except OSError as error:
                self._write_failed(record, error)
                return False
        record.state, record.watched = EVICTING, True
        self.evicting += record.size
        if copy is None:
            self._mark_freeable(record)
            return True
        self._begin_transfer(record, transfer := self._store.write(record, copy, 0, record))
        if transfer.on_stream:
            record.buffer, self._downloading[record] = storage, None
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
        if record.state != EVICTING or record.transfer:
            return False
        if (storage := record()) is None:
            self.collect(small_too=True)
            return True
        copy = record.host_copy or record.ssd_copy
        assert copy is not None
        placeholder = (
            self._store.map(copy) if self._device.reads_host else self._device.placeholder(record.size)
        )
        self._take_memory(record, storage, placeholder, EVICTED)
        self.evicting -= record.size
        return True

    def fetch(self, record: StorageRecord, priority: float) -> None:
        """Starts to read an evicted storage into new memory. The caller has made room."""
        copy = record.host_copy or record.ssd_copy
        assert copy is not None and record.state == EVICTED
        buffer = record.buffer = self._allocate(record.size, record.skew)
        self._begin_transfer(record, self._store.read(weakref.ref(buffer), copy, priority, record))
        record.state = FETCHING
        shared.resident += record.size
        self._place(record, buffer)
        if record.on_side_stream:
            self._device.record_streams(buffer)

    def cancel(self, record: StorageRecord) -> None:
        """Calls off an eviction or a fetch, if the storage is in one."""
        if record.state == EVICTING:
            if record.transfer and not self._cancel_transfer(record):
                self.mark_dirty(record)
            self.evicting -= record.size
            record.state = RESIDENT
            self.host_copies.offer(record)
        elif record.state == FETCHING:
            self._cancel_transfer(record)
            self._vacate(record)
            record.state = EVICTED
            shared.resident -= record.size

    def mark_dirty(self, record: StorageRecord) -> None:
        """A storage that is in memory is about to change, so its copies are of no more use."""
        record.checksum, record.exposed = None, False
        self.host_copies.release(record)
        if copy := record.ssd_copy:
            record.ssd_copy = None
            self._store.release(copy)

    def expose(self, record: StorageRecord) -> None:
        """Unseen code may change this resident storage. A weight's copy on the drive stays unless it does."""
        storage = record()
        has_copy = record.ssd_copy or (record.host_copy and not self._device.runs_ahead)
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

    def _check_copies(self, record: StorageRecord, storage: Storage) -> None:
        if record.exposed:
            assert record.checksum is not None
            if record.on_side_stream or not has_checksum(storage, record.checksum):
                self.mark_dirty(record)
            record.exposed = False

    def poll(self) -> None:
        """Takes note of finished transfers."""
        finished = self._store.threads.finished
        while finished:
            transfer = finished.popleft()
            if transfer.owner.transfer is transfer:
                self._finish(transfer.owner)

    def wait(self, record: StorageRecord | None = None) -> None:
        """Waits for that storage's transfer, or else for any."""
        threads = self._store.threads
        try:
            if record is None:
                threads.wait_until(lambda: threads.finished)
            elif transfer := record.transfer:
                transfer.expedite()
                transfer.wait()
                if transfer.on_stream:
                    self._finish(record)
        except OffloadError as hang:
            self.writable, self.write_failure, self.read_failure = False, hang, hang
            shared.troubled = True
            for stuck in list(self.in_flight):
                self.cancel(stuck)
        self.poll()

    def drop(self, record: StorageRecord) -> None:
        """Frees a resident storage that can be recomputed."""
        self._start_offloading()
        if (storage := record()) is not None and record.state == RESIDENT:
            self.host_copies.release(record)
            self._take_memory(record, storage, self._device.placeholder(record.size), DROPPED)

    def track_dropped(self, size: int) -> tuple[Storage, StorageRecord]:
        """A new storage that has no memory until `refill`."""
        self._start_offloading()
        record = self._registry.track(storage := self._device.placeholder(size))
        record.state, record.offloadable = DROPPED, True
        shared.resident -= size
        return storage, record

    def refill(self, record: StorageRecord, contents: Storage) -> None:
        """Gives a dropped storage the memory of one that has just been computed, which is then forgotten."""
        made = self._registry.find(contents)
        assert made is not None and made.state == RESIDENT
        if record.on_side_stream:
            self._device.record_streams(contents)
        native.forget(made.key)
        self._place(record, contents)
        self.give_memory(record, contents)
        shared.resident += record.size
        record.last_use = shared.clock

    def give_memory(self, record: StorageRecord, contents: Storage) -> None:
        """Makes a storage resident with the memory of `contents`. The caller counts those bytes."""
        if (_alive := record()) is None:
            record.state = RESIDENT  # for `collect`, which will take it off the count again
        else:
            native.exchange(record.key, impl_of(contents), RESIDENT)
        self.host_copies.offer(record)

    def relocate(self, record: StorageRecord, memory: Storage) -> None:
        """Moves a resident storage to other memory on the device, in stream order."""
        if record.state == RESIDENT and (storage := record()) is not None:
            self._device.copy(memory, storage)
            self._vacate(record)
            self._place(record, memory)
            native.exchange(record.key, impl_of(memory), RESIDENT)

    def copy_of(self, storage: Storage) -> tuple[Storage, int]:
        """An untracked copy with the same skew, and that skew."""
        skew = address_of(storage) % _ALIGNMENT
        memory = self._allocate(storage.nbytes(), skew)
        memory.copy_(storage)
        return memory, skew

    def collect(self, *, small_too: bool = False) -> None:
        """Gives up the transfers and copies of storages that have died."""
        for record in self._registry.take_dead(small_too=small_too):
            if record.state != DEAD:  # the gate leaves these to us, with their bytes still counted
                self.cancel(record)
                shared.resident -= record.size * (record.state == RESIDENT)
                self._vacate(record)
                record.state = DEAD
            if record.watched:
                self.mark_dirty(record)
            for listener in self.on_death:
                listener(record)

    def recover(self) -> None:
        """Starts afresh after an exception inside the runtime. See Note [Interruptions]."""
        self._store.cancel_transfers()
        records = list(self._registry.wrapped.values())
        for record in records:
            record.transfer = record.buffer = None
            record.in_transit = False
            record.state = {EVICTING: RESIDENT, FETCHING: EVICTED}.get(record.state, record.state)
            if record.state == EVICTED:
                self._vacate(record)
            else:
                record.ssd_copy = record.host_copy = record.checksum = None
                record.exposed = False
        self._store.keep_only({copy for r in records for copy in (r.ssd_copy, r.host_copy) if copy})
        self.in_flight, self._freeable, self._downloading = set(), [], {}
        self.host_copies, self.evicting = HostCopies(self._registry, self._store), 0
        self.collect(small_too=True)
        shared.resident = sum(record.size for record in self._registry.all() if record.state == RESIDENT)

    def _allocate(self, size: int, skew: int) -> Storage:
        memory = self._device.allocate(size + skew)
        shared.until_check -= size
        return memory[skew:] if skew else memory

    def _take_memory(self, record: StorageRecord, storage: Storage, placeholder: Storage, state: int) -> None:
        if record.on_side_stream:
            self._device.record_streams(storage)
        self._vacate(record)
        native.exchange(record.key, impl_of(placeholder), state)
        shared.resident -= record.size

    def _place(self, record: StorageRecord, memory: Storage) -> None:
        if shared.compacting:
            native.place(record.key, address_of(memory))

    def _vacate(self, record: StorageRecord) -> None:
        if record.address:
            # The allocator holds memory back for the streams that it was recorded on.
            native.vacate(record.key, not record.on_side_stream)

    def _start_offloading(self) -> None:
        if not self.offloading:
            self.offloading, shared.plentiful = True, 0
            self.on_offloading()

    def _mark_freeable(self, record: StorageRecord) -> None:
        if len(self._freeable) > 2 * len(self._registry.wrapped):  # cancelling leaves entries behind
            valid = {entry[2]: entry for entry in self._freeable if entry[2].state == EVICTING}
            self._freeable = sorted(valid.values())
        heapq.heappush(self._freeable, (-record.due, next(self._order), record))

    def _begin_transfer(self, record: StorageRecord, transfer: Transfer) -> None:
        record.transfer, record.in_transit = transfer, True
        if not transfer.on_stream:
            self.in_flight.add(record)

    def _cancel_transfer(self, record: StorageRecord) -> bool:
        """Returns whether it had already succeeded."""
        transfer = record.transfer
        assert transfer is not None
        succeeded = transfer.cancel()
        self._end_transfer(record)
        if self._store.threads.hung:  # a late write must not land on space that was handed out again
            self._write_failed(record, TimeoutError("the drive stopped responding"))
        elif transfer.error and record.state == EVICTING:
            self._write_failed(record, transfer.error)
        return succeeded

    def _finish(self, record: StorageRecord) -> None:
        transfer = record.transfer
        assert transfer is not None
        if record.state == FETCHING and not transfer.error:
            assert record.buffer is not None
            if record.host_copy is None and record.ssd_copy:
                self._store.verifier.check(record.ssd_copy, record.buffer)
            self.give_memory(record, record.buffer)
        elif record.state == FETCHING:
            self.read_failure = OffloadError(
                f"Reading {format_size(record.size)} back from {self._store.describe()} failed: "
                f"{transfer.error}. Check the drive, and resume from the last checkpoint."
            )
        if transfer.error:
            self.cancel(record)
            return
        self._end_transfer(record)
        if record.state == EVICTING:
            self._mark_freeable(record)

    def _end_transfer(self, record: StorageRecord) -> None:
        record.transfer = record.buffer = None
        record.in_transit = False
        self.in_flight.discard(record)
        self._downloading.pop(record, None)

    def _write_failed(self, record: StorageRecord, error: BaseException) -> None:
        if self.writable:
            self.writable, shared.troubled = False, True
            self.write_failure = OffloadError(
                f"Writing {format_size(record.size)} to {self._store.describe()} failed: {error}. "
                "No tensor was lost, so a checkpoint can still be saved. "
                "Free space there, or choose another drive with offload_dirs."
            )
