"""Holds the budget: evicts when memory is short, and fetches what an operator lacks."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Protocol, TypeVar

import torch

from teraio_lightning.errors import OffloadError
from teraio_lightning.memory.budget import Budget
from teraio_lightning.memory.compaction import Compactor
from teraio_lightning.memory.eviction import EvictionPolicy
from teraio_lightning.memory.lock import OperatorLock
from teraio_lightning.memory.pins import Pins
from teraio_lightning.memory.residency import Residency
from teraio_lightning.planning.measurement import STALL
from teraio_lightning.storage.store import Store
from teraio_lightning.torch_private import Storage, profiler_label
from teraio_lightning.tracking.record import DROPPED, EVICTED, EVICTING, FETCHING, RESIDENT, StorageRecord
from teraio_lightning.tracking.registry import StorageRegistry
from teraio_lightning.units import MIB, format_size

_WRITE_AHEAD = 0.05  # of the budget: evicted beyond the need, so that unplanned writes overlap compute
# Of the limit: below this, memory is plentiful. A capped allocator refuses what is too large for the rest.
_PLENTIFUL, _PLENTIFUL_IF_CAPPED = 1 / 2, 7 / 8
# Of the budget: what is allocated between looks at the device. CUDA's counters are slow to read.
_CHECK, _CHECK_IF_PLANNED = 1 / 64, 1 / 16
_POLL_SECONDS = 0.0005

_Result = TypeVar("_Result")


class Lookahead(Protocol):
    """What a plan knows of the future."""

    def next_use(self, record: StorageRecord) -> float: ...
    def is_due(self, record: StorageRecord) -> bool: ...
    def schedule_fetch(self, record: StorageRecord) -> None: ...
    def prefetch(self, reserved: int) -> None: ...


@dataclass
class Counters:
    """Totals since training began, and the present step's peaks."""

    unplanned_fetches: int = 0
    unplanned_bytes: int = 0  # evicted or fetched outside any plan
    recomputed_bytes: int = 0
    early_slices: int = 0
    peak: int = 0
    earlier_peak: int = 0
    peak_demand: int = 0


class MemoryManager:
    """Owns the decisions that keep tracked bytes within the limit. Its callers hold `lock`."""

    def __init__(self, registry: StorageRegistry, store: Store, budget: int) -> None:
        self.registry, self.store, self.device = registry, store, store.device
        self.residency = Residency(registry, store)
        self.budget = Budget(budget, registry, store.device)
        self.lock, self.pins, self.counters = OperatorLock(self.residency), Pins(), Counters()
        self.lookahead: Lookahead | None = None
        self.recompute: Callable[[StorageRecord], None]  # set by whoever drops storages
        self.loss: OffloadError | None = None  # the first read that failed for good
        self.slack = 0  # bytes that may be allocated before their storages are tracked
        self._policy = EvictionPolicy(registry)
        self._compactor: Compactor | None = None
        self._until_check = 0  # bytes that may be allocated before the device is consulted again
        self._warned = self._repacking = False

    def make_resident(self, records: list[StorageRecord], growth: int = 0) -> None:
        """With room for `growth` more bytes. They stay until the registry's clock moves on."""
        registry = self.registry
        registry.clock = now = registry.clock + 1
        absent = 0
        for record in records:
            record.last_use = now
            absent |= record.state
        if absent & DROPPED:
            for record in records:
                if record.state is DROPPED:
                    self.recompute(record)
            self.make_resident(records, growth)
        elif absent or registry.resident + growth > self.budget.limit:
            self._fetch_and_wait(records, growth)

    def _fetch_and_wait(self, records: list[StorageRecord], growth: int) -> None:
        residency = self.residency
        residency.poll()
        for record in records:
            if record.state is EVICTING:
                residency.cancel(record)
        for record in records:
            if record.state is EVICTED:
                self._fetch_now(record)
        self.make_room(growth)
        for record in records:
            if record.transfer:
                record.transfer.expedite()
        for record in records:
            retried = False
            while record.state:
                if record.state is FETCHING:
                    self._prefetch_or_stall(growth, record)
                elif retried:
                    assert residency.read_failure is not None
                    self.loss = self.loss or residency.read_failure
                    raise residency.read_failure
                else:
                    self._fetch_now(record)
                    retried = True

    def _fetch_now(self, record: StorageRecord) -> None:
        if not (self.lookahead and self.lookahead.is_due(record)):
            self.counters.unplanned_fetches += 1
            self.counters.unplanned_bytes += record.size
        record.due = inf  # the prefetcher then skips it
        self.make_room(record.size)
        self.retrying(partial(self.fetch, record, -inf), "Fetching a tensor")

    def verify_copies(self) -> None:
        """Mappings bypass checksums, so before a checkpoint is read through them every copy is read once."""
        with self.lock.between_operators():
            for record in list(self.registry.records.values()):
                if record.state is EVICTED and record.label:
                    self.make_resident([record])

    def fetch(self, record: StorageRecord, priority: float) -> None:
        """Starts a read, for which the caller has made room."""
        memory = None if record.skew else self.take_cached(record.size)
        if memory is None:
            self.before_allocation(record.size)
        if record.state is EVICTED:  # compaction may have found it dead
            self.residency.fetch(record, priority, memory)
            self.after_allocation(record.size)

    def make_room(self, size: int) -> None:
        """If nothing more can leave, the budget is exceeded, and `Budget.needed` says by how much."""
        registry, residency = self.registry, self.residency
        while (excess := registry.resident + size - self.budget.limit) > 0:
            if residency.free_one():
                continue
            ahead = 0 if self.lookahead else int(self.budget.total * _WRITE_AHEAD)
            if registry.dead:
                residency.collect()
            elif residency.evicting < excess and self.evict(excess - residency.evicting + ahead):
                continue
            elif residency.evicting:
                self._prefetch_or_stall(size, residency.next_download())
            elif not (self._cancel_a_prefetch() or self._wait_for_a_pin()):
                self._note_excess(size)
                return

    def try_to_make_room(self, size: int) -> int:
        """For memory that may not be needed after all. Returns how much of `size` there is room for."""
        needed = self.budget.needed
        self.make_room(size)
        self.budget.needed = needed
        return min(size, self.budget.limit - self.registry.resident)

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
        self.registry.clock += 1
        self._free_up_to(self.budget.total)

    def _evict_unplanned(self, record: StorageRecord) -> bool:
        if self.lookahead:
            self.lookahead.schedule_fetch(record)
        # What is unchanged since it was last written leaves for free.
        started = self.residency.evict(record, to_host=bool(record.host_copy or not record.ssd_copy))
        self.counters.unplanned_bytes += record.size * started
        return started

    def _free_up_to(self, wanted: int) -> bool:
        before = self.registry.resident
        self.evict(wanted)
        while before - self.registry.resident < wanted:
            if self.residency.free_one():
                continue
            if self.residency.evicting:
                self.stall(self.residency.next_download())
                self.residency.collect()
            elif not self._cancel_a_prefetch():
                break
        return self.registry.resident < before

    def _cancel_a_prefetch(self) -> bool:
        now = self.registry.clock
        early = [r for r in self.registry.records.values() if r.state is FETCHING and r.last_use != now]
        if early:
            record = max(early, key=lambda record: record.due)
            self.residency.cancel(record)
            if self.lookahead:
                self.lookahead.schedule_fetch(record)
        return bool(early)

    def _note_excess(self, size: int) -> None:
        """Exceeding the budget is better than being wrong, and the error can then say what would do."""
        if not self.residency.writable:
            return
        budget, pinned = self.budget, self.pins.pinned_bytes()
        unavoidable = self.registry.resident + size - pinned + budget.overhead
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

    def stall(self, record: StorageRecord | None = None) -> None:
        """Waits for that storage's transfer, or else for any."""
        if record.transfer if record else self.residency.in_flight:
            self._timed(partial(self.residency.wait, record))

    def _prefetch_or_stall(self, reserved: int, record: StorageRecord | None) -> None:
        """Prefetches that leave `reserved` bytes free go ahead of a wait, so that the link stays busy."""
        if self.lookahead:
            before = self.registry.resident, self.residency.evicting, len(self.residency.in_flight)
            self.lookahead.prefetch(reserved)
            if (self.registry.resident, self.residency.evicting, len(self.residency.in_flight)) != before:
                return
        # While the host waits for a drive, any transfer that ends may make room for another.
        self.stall(None if record in self.residency.in_flight else record)

    def _wait_for_a_pin(self) -> bool:
        if self.pins.release_finished():
            return True
        if not self.pins.any_ends_by_itself():
            return False
        self._timed(partial(time.sleep, _POLL_SECONDS))
        return True

    def _timed(self, wait: Callable[[], None]) -> None:
        """On the device's clock: it may have work left while the host waits, or wait without the host."""
        log = self.store.stamped
        start = None if log is None else self.device.stamp()
        with profiler_label("teraio: stall"):
            wait()
        if log is not None:
            log.append((STALL, start, self.device.stamp(), 0))

    def is_tight(self) -> bool:
        """Whether an operator's growth has to be known before it runs."""
        return 2 * self.registry.resident > self.budget.limit or self.residency.offloading

    def plentiful_below(self) -> int:
        share = _PLENTIFUL_IF_CAPPED if self.device.allocator else _PLENTIFUL
        return 0 if self.residency.offloading else int(self.budget.limit * share)

    def renew_slack(self) -> None:
        self.residency.collect()
        self.check_device()
        self.slack = self.plentiful_below() - self.registry.resident
        self.account([])

    def take_cached(self, size: int) -> Storage | None:
        memory = self.device.cache.take(size) if self.device.cache else None
        if memory is not None:
            self._until_check += size  # the process does not grow
        return memory

    def before_allocation(self, size: int) -> None:
        """Sees to it that the allocator has `size` bytes in one piece. The caller has made room."""
        if self.device.cache:
            self.budget.shrink_cache(size)
        if size > self._until_check:
            self.check_device(size)
        if self._compactor and not self.device.is_on_side_stream():
            self._compactor.make_contiguous(size)

    def after_allocation(self, size: int) -> None:
        self._until_check -= size
        if self._until_check < 0:
            self.check_device()

    def account(self, outputs: list[StorageRecord]) -> None:
        """Called with what an operator has allocated."""
        registry, counters = self.registry, self.counters
        if registry.resident > counters.peak:
            counters.peak = registry.resident
        if registry.live > counters.peak_demand:
            counters.peak_demand = registry.live
        for record in outputs:
            if self._compactor:
                self.residency.note_memory(record, record())
            self._until_check -= record.size
        if self._until_check < 0:
            self.check_device()
        if self.slack > 0:
            self.slack = self.plentiful_below() - registry.resident
        if registry.resident > self.budget.limit:
            self.make_room(0)

    def check_device(self, incoming: int = 0) -> None:
        planned = self.lookahead and self.device.allocator
        self._until_check = max(int(self.budget.total * (_CHECK_IF_PLANNED if planned else _CHECK)), 2 * MIB)
        self.budget.update(incoming, offloading=self.residency.offloading)
        if self._compactor:
            self._compactor.check()

    def forget_overhead(self, *, of_this_step: bool = False) -> None:
        """Gives back what untracked memory has ceased to take."""
        self.budget.forget_overhead(of_this_step=of_this_step)
        if allocator := self.device.allocator:
            allocator.check_free_memory()
        self.check_device()

    def start_compacting(self) -> None:
        if (allocator := self.device.allocator) and allocator.can_compact:
            self._compactor = Compactor(
                self.registry, self.residency, self.device, self._evict_unplanned, self.stall
            )

    def defragment(self) -> None:
        """Empties a pool that is in several pieces, so that it grows back as one."""
        if self._compactor and self._compactor.is_scattered():
            self.evict_all()
            self.device.trim()
            self.check_device()

    def lift_budget(self) -> None:
        self.budget.lift()
        self._compactor = self.device.allocator = None

    def retrying(self, attempt: Callable[[], _Result], what: str) -> _Result:
        try:
            return attempt()
        except torch.OutOfMemoryError:
            pass  # its traceback may hold memory
        return self.retry_with_less(attempt, what)

    def retry_with_less(self, attempt: Callable[[], _Result], what: str) -> _Result:
        """Repeats an attempt that the allocator refused, with less in memory each time."""
        if allocator := self.device.allocator:
            allocator.check_free_memory()
        wanted, repacked = int(self.budget.total * _WRITE_AHEAD), False
        while True:
            self.check_device()
            freed = self._free_up_to(wanted)
            if not freed and not (repacked or self._repacking):
                freed = repacked = True
                self._repack_inputs()
            try:
                return attempt()
            except torch.OutOfMemoryError as error:
                if not freed:
                    raise self.budget.out_of_memory(what) from error
            wanted *= 2

    def _repack_inputs(self) -> None:
        """The running operator's own inputs are all that is left, and lie in each other's way."""
        registry = self.registry
        operands = [record for record in registry.records.values() if record.last_use == registry.clock]
        inputs = [record for record in operands if record.state in (RESIDENT, FETCHING)]
        self._repacking = True
        try:
            self.evict_all()
            self.device.trim()
            for record in operands:
                record.last_use = registry.clock
            self._fetch_and_wait(inputs, 0)
        finally:
            self._repacking = False
        for record in inputs:  # the operator may be about to write to it
            self.residency.mark_dirty(record)
