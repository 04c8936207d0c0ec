"""Holds the budget: evicts when memory is short, and fetches what an operator lacks."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Protocol, TypeVar

from teraio_lightning.backends.store import Store
from teraio_lightning.errors import OffloadError, TeraIOError
from teraio_lightning.gate.library import locked, native, unlocked
from teraio_lightning.gate.shared import CPU, CUDA, DROPPED, EVICTED, EVICTING, FETCHING, shared
from teraio_lightning.memory.budget import Budget
from teraio_lightning.memory.compaction import Compactor
from teraio_lightning.memory.eviction import EvictionPolicy, can_evict
from teraio_lightning.memory.pins import Pins
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.refusals import Refusals
from teraio_lightning.memory.registry import StorageRegistry
from teraio_lightning.memory.residency import Residency
from teraio_lightning.planner.measurement import STALL
from teraio_lightning.torch_private import never_compile, profiler_label
from teraio_lightning.units import MIB, format_size

_WRITE_AHEAD = 0.05  # of the budget: evicted beyond the need, so that unplanned writes overlap compute
# Of the limit: below this, memory is plentiful. A capped allocator refuses what is too large for the rest.
_PLENTIFUL, _PLENTIFUL_IF_CAPPED = 1 / 2, 7 / 8
# Of the budget: what is allocated between looks at the device. CUDA's counters are slow to read.
_CHECK, _CHECK_IF_PLANNED = 1 / 64, 1 / 2
_POLL_SECONDS = 0.0005

_Result = TypeVar("_Result")


class Lookahead(Protocol):
    """What a plan knows of the future."""

    def next_use(self, record: StorageRecord) -> float: ...
    def is_due(self, record: StorageRecord) -> bool: ...
    def schedule_fetch(self, record: StorageRecord, *, has_room: bool = False) -> None: ...
    def prefetch(self, reserved: int) -> None: ...


@dataclass
class Counters:
    """Totals since training began."""

    unplanned_fetches: int = 0
    unplanned_bytes: int = 0  # evicted or fetched outside any plan
    misses: int = 0  # operators that the plan did not expect
    recomputed_bytes: int = 0
    peak: int = 0  # of the steps before this one


class MemoryManager:
    """Decides how tracked bytes stay within the limit. Call its methods through `exclusively`."""

    def __init__(self, store: Store, budget: int, min_size: int) -> None:
        self.store, self.device = store, store.device
        self.registry = StorageRegistry(self.device.torch_device)
        self.residency = Residency(self.registry, store)
        self.residency.on_offloading = self._start_offloading
        self.budget, self.pins, self.counters = Budget(budget, self.device), Pins(), Counters()
        self.refusals = Refusals(self)
        self.lookahead: Lookahead | None = None
        self.recompute: Callable[[StorageRecord], None]  # set by whoever drops storages
        self.loss: OffloadError | None = None  # the first read that failed for good
        self.interrupted = False  # see Note [Interruptions] in residency.py
        self._policy = EvictionPolicy(self.registry)
        self._compactor: Compactor | None = None
        self._warned = False
        shared.min_size, shared.main_stream = max(min_size, 1), self.device.main_stream_id
        shared.device_index = self.device.torch_device.index or 0
        shared.device_kind = CPU if self.device.reads_host else CUDA

    def exclusively(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Runs a function that uses records, with the gate's lock."""
        result: _Result = locked(self.recovering, function, *args)
        return result

    def recovering(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Likewise, for a caller that has the lock. teraio's own errors come only where all is in order."""
        try:
            if self.interrupted:
                self.residency.recover()
                self.interrupted = False
            return function(*args)
        except BaseException as error:
            if not isinstance(error, TeraIOError):
                self.interrupted = shared.troubled = True
            raise

    def make_resident(self, records: list[StorageRecord], growth: int = 0) -> None:
        """With room for `growth` more bytes. They stay until the gate's clock moves on."""
        while True:
            shared.clock = now = shared.clock + 1
            absent = 0
            for record in records:
                record.last_use = now
                absent |= record.state
            if shared.resident + growth > shared.limit:  # see Note [Deaths] in gate/registry.h
                self.residency.collect()
            if absent & DROPPED:
                for record in records:
                    if record.state == DROPPED:
                        self.recompute(record)
            elif absent or shared.resident + growth > shared.limit:
                self.fetch_and_wait(records, growth)
            if shared.clock == now:  # or else recomputation, or another thread, may have evicted some
                return

    def fetch_and_wait(self, records: list[StorageRecord], growth: int) -> None:
        """`make_resident` for storages that are not dropped, without moving the clock."""
        residency = self.residency
        residency.poll()
        for record in records:
            if record.state == EVICTING:
                residency.cancel(record)
        for record in records:
            if record.state == EVICTED:
                self._fetch_now(record)
        self.make_room(growth)
        for record in records:
            if record.transfer:
                record.transfer.expedite()
        for record in records:
            retried = False
            while record.state in (FETCHING, EVICTED):
                if record.state == FETCHING:
                    self._prefetch_or_stall(growth, record)
                elif retried and residency.read_failure:
                    self.loss = self.loss or residency.read_failure
                    raise residency.read_failure
                else:
                    self._fetch_now(record)
                    self.make_room(growth)  # prefetches may have taken what the failed read gave back
                    retried = True

    def _fetch_now(self, record: StorageRecord) -> None:
        if not (self.lookahead and self.lookahead.is_due(record)):
            self.counters.unplanned_fetches += 1
            self.counters.unplanned_bytes += record.size
        record.due = inf  # the prefetcher then skips it
        self.make_room(record.size)
        self.refusals.retrying(partial(self.fetch, record, -inf), "Fetching a tensor")

    def fetch(self, record: StorageRecord, priority: float) -> None:
        """Starts a read, for which the caller has made room."""
        self.before_allocation(record.size)
        if record.state == EVICTED:  # compaction may have found it dead
            self.residency.fetch(record, priority)

    def make_room(self, size: int) -> None:
        """If nothing more can leave, the budget is exceeded, and `Budget.needed` says by how much."""
        residency, swept = self.residency, False
        while (excess := shared.resident + size - shared.limit) > 0:
            if residency.free_one():
                continue
            ahead = 0 if self.lookahead else int(self.budget.total * _WRITE_AHEAD)
            if residency.evicting < excess and not swept:
                residency.collect(small_too=True)
                swept = True
            elif residency.evicting < excess and self.evict(excess - residency.evicting + ahead):
                continue
            elif residency.evicting:
                self._prefetch_or_stall(size, residency.next_download())
            elif not (self._cancel_a_prefetch() or self._end_a_pin()):
                self._note_excess(size)
                return

    def try_to_make_room(self, size: int) -> int:
        """For memory that may not be needed after all. Returns how much of `size` there is room for."""
        needed = self.budget.needed
        self.make_room(size)
        self.budget.needed = needed
        return min(size, shared.limit - shared.resident)

    def evict(self, size: int, *, not_before: float = -inf) -> bool:
        """Starts to evict about `size` bytes that are needed after `not_before`. False if none can go."""
        started, next_use = 0, self.lookahead.next_use if self.lookahead else None
        for record in self._policy.candidates(next_use, not_before):
            started += record.size * self._evict_unplanned(record)
            if started >= size:
                break
        return started > 0

    def evict_all(self) -> None:
        """Frees all that can leave, the last operator's storages included."""
        shared.clock += 1
        self.residency.collect()
        self.free_up_to(self.budget.total)

    def shrink_host_tier(self, capacity: int) -> None:
        """Moves what lies beyond the new capacity to the drive, and gives that RAM back to the system."""
        self.store.host.extents.capacity = capacity
        records = list(self.registry.wrapped.values())
        self.move_to_drive([r for r in records if r.host_copy and r.host_copy.end > capacity])
        self.store.host.give_back()

    def move_to_drive(self, records: list[StorageRecord]) -> None:
        """Frees their room in the host tier. Those that are away pass through the device's memory."""
        for record in records:
            if (_alive := record()) is None or not record.host_copy:
                continue
            was_away = record.state == EVICTED
            self.make_resident([record])
            self.residency.host_copies.release(record)
            if was_away and can_evict(record):
                if self.lookahead:
                    self.lookahead.schedule_fetch(record)
                self.residency.evict(record, to_host=False)
        self.residency.collect()

    def _next_use(self, record: StorageRecord) -> float:
        """For compaction. Near a full host tier, evicting late storages instead would spill to the drive."""
        return self.lookahead.next_use(record) if self.lookahead and self.store.host.is_ample else inf

    def _evict_for_compaction(self, record: StorageRecord) -> bool:
        return self._evict_unplanned(record, has_room=self._next_use(record) < inf)

    def _evict_unplanned(self, record: StorageRecord, *, has_room: bool = False) -> bool:
        if self.lookahead:
            self.lookahead.schedule_fetch(record, has_room=has_room)
        # What is unchanged since it was last written leaves for free.
        started = self.residency.evict(record, to_host=bool(record.host_copy or not record.ssd_copy))
        self.counters.unplanned_bytes += record.size * started
        return started

    def free_up_to(self, wanted: int) -> bool:
        """Returns once that much is free, or nothing more can leave. False if nothing was freed."""
        before = shared.resident
        self.evict(wanted)
        while before - shared.resident < wanted:
            if self.residency.free_one():
                continue
            if self.residency.evicting:
                self.stall(self.residency.next_download())
                self.residency.collect()
            elif not (self._cancel_a_prefetch() or (shared.resident == before and self._end_a_pin())):
                break
            elif shared.resident == before:
                self.evict(wanted)
        return shared.resident < before

    def _cancel_a_prefetch(self) -> bool:
        now = shared.clock
        early = [r for r in self.registry.wrapped.values() if r.state == FETCHING and r.last_use != now]
        if early:
            record = max(early, key=lambda record: record.due)
            self.residency.cancel(record)
            if self.lookahead:
                self.lookahead.schedule_fetch(record)
        return bool(early)

    def _end_a_pin(self) -> bool:
        """Returns whether it is worth looking for something to evict again."""
        if self.pins.release_finished() or self.pins.release_oldest_that_yields():
            return True
        # A collective's pin, or that of another thread's kernel, is worth waiting for.
        if not (self.pins.any_ends_by_itself() or shared.launched):
            return False
        self._timed(partial(unlocked, time.sleep, _POLL_SECONDS))
        return True

    def _note_excess(self, size: int) -> None:
        """Exceeding the budget is better than being wrong, and the error can then say what would do."""
        if not self.residency.writable:
            return
        budget, pinned = self.budget, self.pinned_bytes()
        self.note_full_host_tier(size)
        lost = self.device.allocator.lost() if self.device.allocator else 0  # which refusals.py waits for
        unavoidable = shared.resident + size - pinned + budget.overhead - lost
        if unavoidable > budget.total:
            budget.needed = max(budget.needed, unavoidable)
        elif unavoidable + pinned > budget.total * 1.1 and not self._warned:
            self._warned = True
            warnings.warn(
                f"{format_size(pinned)} of tensors are in use outside PyTorch's operators (NumPy or DLPack "
                "views, raw pointers, custom functions) and cannot be offloaded meanwhile, so "
                "memory_budget is exceeded.",
                stacklevel=2,
            )

    def note_full_host_tier(self, size: int) -> None:
        """Without a drive, that and not the budget may be why nothing more can leave."""
        stuck = not self.store.files and any(
            can_evict(record) and record.last_use != shared.clock for record in self.registry.offloadable()
        )
        needed = max(shared.live + size - shared.limit, self.store.host.capacity + size)
        self.budget.other_cause = self.store.lack_of_ram(needed) if stuck else ""

    def verify(self, *, wait: bool) -> None:
        """Raises if a GPU has read damaged bytes from the drive. The model is then not to be trusted."""
        try:
            self.store.verifier.verify(wait=wait)
        except OffloadError as error:
            self.loss = self.loss or error
            raise

    def pinned_bytes(self) -> int:
        return sum(record.size for record in self.registry.offloadable() if record.pins or record.users)

    def stall(self, record: StorageRecord | None = None) -> None:
        """Waits for that storage's transfer, or else for any."""
        if record and record.transfer and record.transfer.has_ended():
            self.residency.wait(record)
        elif record.transfer if record else self.residency.in_flight:
            self._timed(partial(self.residency.wait, record))

    def _prefetch_or_stall(self, reserved: int, record: StorageRecord | None) -> None:
        """Prefetches that leave `reserved` bytes free go ahead of a wait, so that the link stays busy."""
        if self.lookahead:
            before = shared.resident, self.residency.evicting, len(self.residency.in_flight)
            self.lookahead.prefetch(reserved)
            if (shared.resident, self.residency.evicting, len(self.residency.in_flight)) != before:
                return
        # While the host waits for a drive, any transfer that ends may make room for another.
        self.stall(None if record in self.residency.in_flight else record)

    def _timed(self, wait: Callable[[], None]) -> None:
        """On the device's clock: it may have work left while the host waits, or wait without the host."""
        log = self.store.stamped
        start = None if log is None else self.device.stamp()
        with profiler_label("teraio: stall"):
            wait()
        if log is not None:
            log.append((STALL, start, self.device.stamp(), 0))

    def plentiful_below(self) -> int:
        share = _PLENTIFUL_IF_CAPPED if self.device.allocator else _PLENTIFUL
        return 0 if self.residency.offloading else int(shared.limit * share)

    def before_allocation(self, size: int, *, can_wait: bool = False) -> bool:
        """Sees to it that the allocator has `size` bytes in one piece, if it can. There must be room."""
        if size > shared.until_check:
            self.check_device(size)
        if self._compactor and not self.device.is_on_side_stream():
            return self._compactor.make_contiguous(size, can_wait=can_wait)
        return True

    def after_allocation(self) -> None:
        if shared.until_check < 0:
            self.check_device()
        if shared.resident > shared.limit:
            self.make_room(0)

    def check_device(self, incoming: int = 0) -> None:
        planned = self.lookahead and self.device.allocator
        shared.until_check = max(int(self.budget.total * (_CHECK_IF_PLANNED if planned else _CHECK)), 2 * MIB)
        self.residency.collect(small_too=True)
        self.budget.update(incoming, offloading=self.residency.offloading)
        shared.plentiful = min(shared.plentiful, self.plentiful_below())
        if self._compactor:
            self._compactor.check()

    def forget_overhead(self, *, of_this_step: bool = False) -> None:
        """Gives back what untracked memory has ceased to take."""
        self.budget.forget_overhead(of_this_step=of_this_step)
        if allocator := self.device.allocator:
            allocator.check_free_memory()
        self.check_device()

    def _start_offloading(self) -> None:
        shared.until_check = 0  # the headroom changes
        if (allocator := self.device.allocator) and allocator.can_compact:
            self._compactor = Compactor(
                self.registry,
                self.residency,
                self.device,
                self._evict_for_compaction,
                self.stall,
                self._next_use,
            )

    def defragment(self) -> None:
        """Before planning: makes the pool one range. Earlier flushes then say nothing of its shape."""
        if compactor := self._compactor:
            compactor.forget_flushes()
            if compactor.is_scattered():
                self._rebuild_pool()

    def defragment_after_flushes(self) -> None:
        """Before each planned step."""
        if self._compactor and self._compactor.needs_rebuilding():
            self._rebuild_pool()

    def _rebuild_pool(self) -> None:
        """Empties the pool, so that it grows back as one piece of the right size."""
        self.evict_all()
        self.device.trim()
        self.check_device()

    def lift_budget(self) -> None:
        self.device.stop()
        self.budget.lift()
        self._compactor = self.device.allocator = None
        shared.compacting = False
        native.clear_layout()


never_compile(MemoryManager.exclusively)
