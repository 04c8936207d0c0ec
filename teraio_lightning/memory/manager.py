"""Holds the budget when the gate cannot do so alone: chooses what to evict, and waits for the drives."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Protocol, TypeVar

from teraio_lightning.backends.store import Store
from teraio_lightning.errors import OffloadError, TeraIOError
from teraio_lightning.gate.library import is_any_kernel_running, locked, native, set_troubled, unlocked
from teraio_lightning.gate.shared import EVICTED, FETCHING, NEVER
from teraio_lightning.memory.budget import Budget
from teraio_lightning.memory.compaction import Compactor
from teraio_lightning.memory.eviction import EvictionPolicy, can_evict
from teraio_lightning.memory.pins import Pins
from teraio_lightning.memory.pools import Pools
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import StorageRegistry
from teraio_lightning.memory.residency import Residency
from teraio_lightning.torch_private import never_compile
from teraio_lightning.units import format_size

_WRITE_AHEAD = 0.05  # of the budget: evicted beyond the need, so that unplanned writes overlap compute
_POLL_SECONDS = 0.0005

_Result = TypeVar("_Result")


class Lookahead(Protocol):
    """What a plan knows of the future."""

    def time_to_use(self, record: StorageRecord) -> float: ...
    def schedule_fetch(self, record: StorageRecord, *, has_room: bool = False) -> None: ...


@dataclass
class Counters:
    """Totals since training began."""

    unplanned_bytes: int = 0  # evicted outside any plan
    misses: int = 0  # operators that the plan did not expect
    peak: int = 0  # of the steps before this one


class MemoryManager:
    """Decides how tracked bytes stay within the limit. Call its methods through `exclusively`."""

    def __init__(self, store: Store, budget: int, min_size: int) -> None:
        self.store, self.device = store, store.device
        self.registry = StorageRegistry(self.device.torch_device)
        self.budget = Budget(budget, self.device, min_size)
        self.residency = Residency(self.registry, store)
        self.residency.on_offloading = self.budget.start_offloading
        self.pins, self.pools, self.counters = Pins(), Pools(), Counters()
        self.lookahead: Lookahead | None = None
        self.compactor: Compactor | None = None
        if (allocator := self.device.allocator) and allocator.can_compact:
            self.compactor = Compactor(
                self.registry, self.residency, allocator, self._evict_unplanned, self._time_to_use
            )
        self.budget.can_compact = self.compactor is not None
        self.loss: OffloadError | None = None  # the first read that failed for good
        self.interrupted = False  # see Note [Interruptions] in residency.py
        self._policy = EvictionPolicy(self.registry)
        self._warned = False

    def exclusively(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Runs a function that uses records, with the gate's lock."""
        result: _Result = locked(self.recovering, function, *args)
        return result

    def recovering(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Likewise, for a caller that has the lock. teraio's own errors come only where all is in order."""
        try:
            if self.interrupted:
                self.interrupted = False
                self.residency.recover()
            if not self.pools.are_in_use:
                return function(*args)
            with self.pools.left():
                return function(*args)
        except BaseException as error:
            if not isinstance(error, TeraIOError):
                self.interrupted = True
                set_troubled(True)
            raise

    def make_resident(self, records: list[StorageRecord]) -> None:
        """They stay until the gate's clock moves on."""
        self.device.is_on_side_stream()  # a new stream must first wait for the others
        native.make_resident(records)

    def await_reads(self, records: Sequence[StorageRecord]) -> StorageRecord | None:
        """From the drives. A read that fails is tried once more. Returns one that then finds no memory."""
        residency = self.residency
        residency.poll()
        for record in records:
            if record.transfer:
                record.transfer.expedite()
        for record in records:
            retried = False
            while record.state in (FETCHING, EVICTED):
                if record.state == FETCHING:
                    self._prefetch_or_stall(0) if record.transfer else native.wait(record)
                elif retried and residency.read_failure:
                    self.loss = self.loss or residency.read_failure
                    raise residency.read_failure
                elif not (retried := native.fetch_now(record)):
                    return record
        return None

    def make_room(self, size: int) -> None:
        """If nothing more can leave, the budget is exceeded, and `Budget.needed` says by how much."""
        residency, swept = self.residency, False
        while not native.free_until_it_fits(size):
            missing = self.budget.excess(size) - residency.evicting
            ahead = 0 if self.lookahead else int(self.budget.total * _WRITE_AHEAD)
            if missing > 0 and not swept:
                residency.collect(small_too=True)
                self.pins.release_finished()
                swept = True
            elif missing > 0 and self.evict(missing + ahead):
                continue
            elif residency.evicting:
                self._prefetch_or_stall(size)
            elif not (self._cancel_a_prefetch() or self._end_a_pin()):
                self._note_excess(size)
                return

    def try_to_make_room(self, size: int) -> None:
        """For memory that is no tensor's yet, and whose lack is therefore no breach of the budget."""
        needed = self.budget.needed
        self.make_room(size)
        self.budget.needed = needed

    def evict(self, size: int, *, not_within: float = -inf) -> bool:
        """Starts to evict about `size` bytes that are idle for so many operators. False if none can go."""
        started, time_to_use = 0, self.lookahead.time_to_use if self.lookahead else None
        for record in self._policy.candidates(self.residency.clock, time_to_use, not_within):
            live = self.budget.live
            started += record.size * self._evict_unplanned(record)
            started += live - self.budget.live  # which a kept region may have given up instead
            if started >= size:
                break
        return started > 0

    def put_aside(self, records: Iterable[StorageRecord]) -> None:
        """Starts to evict storages that the plan has no use for, and calls off their fetches."""
        for record in records:
            if record.state == FETCHING:
                native.cancel(record)
            elif can_evict(record):
                native.schedule(record, NEVER, NEVER)  # which calls off a fetch that is yet to start
                self.residency.evict(record, to_host=True)

    def evict_all(self) -> None:
        """Frees all that can leave, the last operator's storages included."""
        self.residency.tick()
        self.residency.collect()
        self.free_up_to(self.budget.total)

    def shrink_host_tier(self, capacity: int) -> None:
        """Moves what lies beyond the new capacity to the drive, and gives that RAM back to the system."""
        self.residency.set_host_capacity(capacity)
        self.move_to_drive([record for record in self.registry.all() if record.host_end > capacity])
        self.residency.set_host_capacity(capacity)
        self.store.host.give_back()

    def move_to_drive(self, records: list[StorageRecord]) -> None:
        """Frees their room in the host tier. Those that are away pass through the device's memory."""
        for record in records:
            if (_alive := record()) is None or not record.host_end:
                continue
            was_away = record.state == EVICTED
            self.make_resident([record])
            native.release_host_copy(record)
            if was_away and can_evict(record):
                if self.lookahead:
                    self.lookahead.schedule_fetch(record)
                self.residency.evict(record, to_host=False)
        self.residency.collect()

    def _time_to_use(self, record: StorageRecord) -> float:
        """For compaction. Near a full host tier, evicting late storages instead would spill to the drive."""
        return self.lookahead.time_to_use(record) if self.lookahead and self.store.host.is_ample else inf

    def _evict_unplanned(self, record: StorageRecord, has_room: bool = False) -> bool:
        if self.lookahead:
            self.lookahead.schedule_fetch(record, has_room=has_room)
        # What is unchanged since it was last written leaves for free.
        started = self.residency.evict(record, to_host=bool(record.host_end or not record.ssd_copy))
        self.counters.unplanned_bytes += record.size * started
        return started

    def free_up_to(self, wanted: int) -> bool:
        """Returns once that much is free, or nothing more can leave. False if nothing was freed."""
        budget, before = self.budget, self.budget.resident
        self.evict(wanted)
        while not native.free_until_it_fits(budget.limit - before + wanted):
            if self.residency.evicting:
                self.stall()
            elif not (self._cancel_a_prefetch() or (budget.resident == before and self._end_a_pin())):
                break
            elif budget.resident == before:
                self.evict(wanted)
        return budget.resident < before

    def _cancel_a_prefetch(self) -> bool:
        now = self.residency.clock
        early = [r for r in self.registry.offloadable() if r.state == FETCHING and r.last_use != now]
        if early:
            native.cancel(record := max(early, key=lambda record: record.due))
            if self.lookahead:
                self.lookahead.schedule_fetch(record)
        return bool(early)

    def _end_a_pin(self) -> bool:
        """Returns whether it is worth looking for something to evict again."""
        if self.pins.release_finished() or self.pins.release_oldest_that_yields():
            return True
        # A collective's pin, or that of another thread's kernel, is worth waiting for.
        if not (self.pins.any_ends_by_itself() or is_any_kernel_running()):
            return False
        native.stall(partial(unlocked, time.sleep, _POLL_SECONDS))
        return True

    def _note_excess(self, size: int) -> None:
        """Exceeding the budget is better than being wrong, and the error can then say what would do."""
        if not self.residency.writable:
            return
        budget, pinned = self.budget, self.pinned_bytes()
        self.note_full_host_tier(size)
        lost = self.device.allocator.lost() if self.device.allocator else 0  # which refusals.py waits for
        unavoidable = budget.resident + size - pinned + budget.overhead - lost
        if unavoidable > budget.total:
            budget.needed = max(budget.needed, unavoidable)
            set_troubled(True)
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
            can_evict(record) and record.last_use != self.residency.clock
            for record in self.registry.offloadable()
        )
        needed = max(self.budget.live + size - self.budget.limit, self.store.host.capacity + size)
        self.budget.other_cause = self.store.lack_of_ram(needed) if stuck else ""

    def verify(self, *, wait: bool) -> None:
        """Raises if a GPU has read damaged bytes from the drive. The model is then not to be trusted."""
        try:
            self.store.verifier.verify(wait=wait)
        except OffloadError as error:
            self.loss = self.loss or error
            raise

    def pinned_bytes(self) -> int:
        """Those that other threads' kernels are using count too, but not the running operator's own."""
        records, now = self.registry.offloadable(), self.residency.clock
        return sum(r.size for r in records if r.is_pinned or (r.users and r.last_use != now))

    def stall(self, record: StorageRecord | None = None) -> None:
        """Waits for that storage's transfer to or from a drive, or else for any."""
        if record.transfer if record else self.residency.in_flight:
            native.stall(partial(self.residency.wait, record))

    def _prefetch_or_stall(self, reserved: int) -> None:
        """Prefetches that leave `reserved` bytes free go ahead of a wait, so that the link stays busy."""
        before = self.budget.resident, self.residency.evicting, len(self.residency.in_flight)
        native.prefetch(reserved)
        if (self.budget.resident, self.residency.evicting, len(self.residency.in_flight)) == before:
            self.stall()  # for any transfer, since each that ends may make room for another

    def after_allocation(self) -> None:
        if self.budget.is_check_due():
            self.check_device()
        self.make_room(0)

    def check_device(self, incoming: int = 0) -> None:
        self.residency.collect(small_too=True)
        self.pins.release_finished()
        self.budget.update(incoming, is_planned=self.lookahead is not None)
        if self.compactor:
            self.compactor.check()

    def forget_overhead(self, *, of_this_step: bool = False) -> None:
        """Gives back what untracked memory has ceased to take."""
        self.budget.forget_overhead(of_this_step=of_this_step)
        if allocator := self.device.allocator:
            allocator.check_free_memory()
        self.check_device()

    def defragment(self) -> None:
        """Before planning: makes the pool one range. Earlier flushes then say nothing of its shape."""
        if self.residency.offloading and (compactor := self.compactor):
            compactor.forget_flushes()
            if compactor.is_scattered():
                self.empty_the_pool()

    def defragment_after_flushes(self) -> None:
        """Before each planned step."""
        if self.residency.offloading and self.compactor and self.compactor.needs_rebuilding():
            self.empty_the_pool()

    def empty_the_pool(self) -> None:
        """The allocator's pool then grows back as one piece of the right size."""
        self.evict_all()
        self.device.trim()
        self.check_device()

    def lift_budget(self) -> None:
        self.device.stop()
        self.budget.lift()
        self.compactor = self.device.allocator = None
        native.map_the_pool([], [])


never_compile(MemoryManager.exclusively)
