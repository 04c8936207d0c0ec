"""Python's part in moving storages: the drives, checksums, and what to do when a transfer fails.

The gate makes every change of state, and all copies to and from the host tier (gate/residency.h).

Note [Interruptions]
An exception can come between any two lines: a second Ctrl-C, a MemoryError, a bug. So only two things must
be true at every moment. A storage's state and its memory change together, in one call to the gate. And the
copies of an EVICTED or FETCHING storage are complete. `recover` rebuilds everything else from those.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

from teraio_lightning.backends.store import Store, Traffic
from teraio_lightning.errors import OffloadError
from teraio_lightning.gate.library import native, set_troubled
from teraio_lightning.gate.shared import DEAD, EVICTED, EVICTING, FETCHING, RESIDENT, orders, status
from teraio_lightning.memory.checksum import checksum, has_checksum
from teraio_lightning.memory.host_copies import HostCopies
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import StorageRegistry
from teraio_lightning.planner.measurement import COMPACTION, STALL
from teraio_lightning.torch_private import Storage, impl_of, storage_at, storage_if_alive
from teraio_lightning.units import format_size

_TRACKS = ("host read", "host write", STALL, COMPACTION)  # `Track` in gate/link.h


class Totals(NamedTuple):
    """Since the session began."""

    recomputed: int  # bytes
    unplanned_fetches: int
    unplanned_bytes: int  # of those fetches


class Residency:
    """Owns each storage's copy on a drive and its transfer. It carries out moves, and decides on none."""

    def __init__(self, registry: StorageRegistry, store: Store) -> None:
        self._registry, self._store, self._device = registry, store, store.device
        self._host_copies = HostCopies(registry, store)
        self.in_flight: set[StorageRecord] = set()  # with a transfer that I/O threads carry out
        self.writable = True
        self.write_failure: OffloadError | None = None  # until an operator has raised it
        self.read_failure: OffloadError | None = None
        self.on_death: list[Callable[[StorageRecord], None]] = []
        self.on_offloading: Callable[[], object] = tuple
        self.shed: Callable[[], bool] = bool  # lets go of tensors that the script itself would compute again
        orders.host_address, orders.host_slab = store.host.memory.address, store.host.slab_size
        self.set_host_capacity(store.host.capacity)
        store.device.share_streams()

    @property
    def offloading(self) -> bool:
        """Whether anything has ever left memory."""
        return bool(orders.offloading)

    @property
    def evicting(self) -> int:
        """The bytes that are on their way out, or could be freed."""
        return status.evicting

    @property
    def clock(self) -> int:
        """Storages whose `last_use` is this are the running operator's, and must stay."""
        return status.clock

    def tick(self) -> None:
        """Lets the last operator's storages leave."""
        native.make_resident([])

    def traffic(self) -> Traffic:
        return self._store.traffic()._replace(host_read=status.host_read, host_written=status.host_written)

    def totals(self) -> Totals:
        return Totals(status.recomputed, status.unplanned_fetches, status.unplanned_bytes)

    def start_measuring(self) -> None:
        orders.measuring = True

    def stop_measuring(self) -> list[tuple[str, float, float, int]]:
        """The copies and stalls that have ended: each one's track, start, end and bytes."""
        orders.measuring, values = False, native.take_spans()
        columns = zip(values[::4], values[1::4], values[2::4], values[3::4], strict=True)
        return [(_TRACKS[int(track)], start, end, int(size)) for track, size, start, end in columns]

    def set_host_capacity(self, capacity: int) -> None:
        """The gate asks `page_lock` again before it next uses the tier, which may have given RAM back."""
        self._store.host.capacity = orders.host_capacity = capacity
        orders.host_ready = 0

    def page_lock(self, end: int) -> None:
        orders.host_ready = self._store.page_lock(end)

    def start_offloading(self) -> None:
        if not orders.offloading:
            orders.offloading = True
            self.on_offloading()

    def evict(self, record: StorageRecord, to_host: bool) -> bool:
        """Starts to evict a resident storage. False if it cannot be written."""
        if (storage := record()) is None or record.state != RESIDENT:
            return False
        self.start_offloading()
        to_host = to_host or not self._store.files
        if record.exposed and to_host and self._device.runs_ahead and self.writable:
            self.mark_dirty(record)  # comparing checksums would stop the host, which copying again does not
        self._check_copies(record, storage)
        if (to_host if self.writable else record.host_end) and self._host_copies.evict(record):
            return True
        native.release_host_copy(record)
        if record.ssd_copy:
            native.evict_to_drive(record)
            self._end_write(record)
            return True
        # A weight that the host tier has no room for is as a rule frozen, and so written only once.
        is_once = record.is_weight and self._store.files and self._store.host.capacity
        if to_host and not is_once and self.shed():
            del storage
            self.collect()
            return (record.size <= self._store.host.capacity and self.evict(record, to_host)) or True
        if not (self.writable and self._store.files):
            return False
        try:
            record.watched, record.ssd_copy = True, self._store.reserve_ssd(record.size)
        except OSError as error:
            self._write_failed(record, error)
            return False
        native.evict_to_drive(record)
        record.transfer = self._store.write(record, record.ssd_copy, 0, record)
        self.in_flight.add(record)
        return True

    def read(self, record: StorageRecord, memory: int, is_urgent: bool) -> None:
        """Starts to read the storage's copy from the drive, into memory that the gate has allocated."""
        assert record.ssd_copy is not None
        record.buffer = buffer = storage_if_alive(memory)
        priority = -1 if is_urgent else record.due
        record.transfer = self._store.read(weakref.ref(buffer), record.ssd_copy, priority, record)
        self.in_flight.add(record)

    def cancel_transfer(self, record: StorageRecord) -> None:
        """Part of `native.cancel`."""
        if (transfer := record.transfer) is None:
            return
        succeeded = transfer.cancel()
        self._end_transfer(record)
        if self._store.threads.hung:  # a late write must not land on space that was handed out again
            self._write_failed(record, TimeoutError("the drive stopped responding"))
        elif transfer.error and record.state == EVICTING:
            self._write_failed(record, transfer.error)
        if record.state == EVICTING and not succeeded:
            self.mark_dirty(record)

    def mark_dirty(self, record: StorageRecord) -> None:
        """A storage that is in memory is about to change, so its copies are of no more use."""
        native.release_host_copy(record)
        copy, record.ssd_copy, record.checksum = record.ssd_copy, None, None
        record.watched = record.exposed = False
        if copy:
            self._store.release(copy)

    def expose(self, record: StorageRecord) -> None:
        """Unseen code may change this resident storage. A weight's copy on the drive stays unless it does."""
        storage = record()
        has_copy = record.ssd_copy or (record.host_end and not self._device.runs_ahead)
        if (
            has_copy
            and record.is_weight
            and storage is not None
            and not (record.skew or record.on_side_stream)
        ):
            if record.checksum is None:
                record.checksum = checksum(storage)
            record.watched = record.exposed = True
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
        """Takes note of the transfers that the drives have finished."""
        finished = self._store.threads.finished
        while finished:
            transfer = finished.popleft()
            if transfer.owner.transfer is transfer:
                self._finish(transfer.owner)

    def wait(self, record: StorageRecord | None = None) -> None:
        """Waits for that storage's transfer to or from a drive, or else for any."""
        threads = self._store.threads
        try:
            if record is None:
                threads.wait_until(lambda: threads.finished)
            elif transfer := record.transfer:
                transfer.expedite()
                transfer.wait()
        except OffloadError as hang:
            self.writable, self.write_failure, self.read_failure = False, hang, hang
            set_troubled(True)
            for stuck in list(self.in_flight):
                native.cancel(stuck)
        self.poll()

    def track_dropped(self, size: int) -> tuple[Storage, StorageRecord]:
        """A new storage that has no memory until `native.refill`."""
        storage = storage_at(native.unmapped_address(size), self._registry.device, size)
        native.set_offloadable(record := self._registry.track(storage), True)
        native.drop(record)
        return storage, record

    def collect(self, *, small_too: bool = False) -> None:
        """Gives up the transfers and copies of storages that have died."""
        for record in self._registry.take_dead(small_too=small_too):
            if record.state != DEAD:  # its transfer was still running
                native.forget(record)
                continue
            if record.watched:
                self.mark_dirty(record)
            for listener in self.on_death:
                listener(record)

    def recover(self) -> None:
        """Starts afresh after an exception inside the runtime. See Note [Interruptions]."""
        self._store.cancel_transfers()
        records, self.in_flight = list(self._registry.wrapped.values()), set()
        for record in records:
            record.transfer = record.buffer = None
            native.cancel(record)
            if record.state != EVICTED:
                record.ssd_copy = None
                self.mark_dirty(record)
        self._store.keep_only({record.ssd_copy for record in records if record.ssd_copy})
        self.collect(small_too=True)

    def _finish(self, record: StorageRecord) -> None:
        transfer, copy, buffer = record.transfer, record.ssd_copy, record.buffer
        assert transfer is not None and copy is not None
        if transfer.error and record.state == FETCHING:
            self.read_failure = OffloadError(
                f"Reading {format_size(record.size)} back from {self._store.describe()} failed: "
                f"{transfer.error}. Check the drive, and resume from the last checkpoint."
            )
        if transfer.error:
            native.cancel(record)
            return
        self._end_transfer(record)
        if buffer is None:
            self._end_write(record)
        else:
            self._store.verifier.check(copy, buffer)
            native.finish(record, 0)

    def _end_write(self, record: StorageRecord) -> None:
        """The storage's copy is complete, so the gate may free it. On the CPU it then maps that copy."""
        assert record.ssd_copy is not None
        mapping = self._store.map(record.ssd_copy) if self._device.reads_host else None
        native.finish(record, 0 if mapping is None else impl_of(mapping))

    def _end_transfer(self, record: StorageRecord) -> None:
        record.transfer = record.buffer = None
        self.in_flight.discard(record)

    def _write_failed(self, record: StorageRecord, error: BaseException) -> None:
        if self.writable:
            self.writable = False
            set_troubled(True)
            self.write_failure = OffloadError(
                f"Writing {format_size(record.size)} to {self._store.describe()} failed: {error}. "
                "No tensor was lost, so a checkpoint can still be saved. "
                "Free space there, or choose another drive with offload_dirs."
            )
