"""Holds the budget: decides what leaves when memory is short, and fetches what an operator lacks."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Protocol, TypeVar

import torch

from teraio_lightning.errors import BudgetError, OffloadError
from teraio_lightning.planning.measurement import STALL
from teraio_lightning.runtime.blocks import ARRIVING, AWAY, LEAVING, RESIDENT, Block
from teraio_lightning.runtime.compaction import Compactor
from teraio_lightning.runtime.holds import Holds
from teraio_lightning.runtime.residency import Residency
from teraio_lightning.torch_private import Storage, profiler_label
from teraio_lightning.units import MIB, format_size

UNLIMITED = 1 << 62

_WRITE_AHEAD = 0.05  # of the budget: evicted beyond the need, so that unplanned writes overlap compute
_RANKING_LIFETIME = 64  # operators
_SPARES_HEADROOM = 2 / 3  # the rest is for malloc's free blocks
_POLL_SECONDS = 0.0005

_Result = TypeVar("_Result")


class Foresight(Protocol):
    """What a replay knows of the future."""

    now: int

    def next_use(self, block: Block) -> float: ...
    def expect(self, block: Block) -> None: ...
    def prefetch(self, reserved: int) -> None: ...


@dataclass
class Counters:
    unplanned_fetches: int = 0
    unplanned_bytes: int = 0  # evicted or fetched outside any plan
    early_slices: int = 0
    peak: int = 0  # in this step
    earlier_peak: int = 0
    peak_demand: int = 0

    def start_step(self, resident: int) -> None:
        self.earlier_peak, self.peak = max(self.earlier_peak, self.peak), resident


class Room:
    def __init__(self, residency: Residency, budget: int) -> None:
        self.residency, self.table, self.budget = residency, residency.table, budget
        self.spares = residency.spares
        self.holds = Holds()
        self.counters = Counters()
        self.foresight: Foresight | None = None
        self.limit = budget  # for tracked tensors
        self._limit_with_spares = budget
        self.needed = 0  # the most that could not be helped, where that exceeded the budget
        self._until_check = 0  # bytes that may be allocated before the device is consulted again
        self.loss: OffloadError | None = None  # the first read that failed for good
        self.workspace = 0  # of the last operator
        self._overhead = self._step_overhead = (
            0  # the most seen since the last step began, and since this one
        )
        self._compactor: Compactor | None = None
        self._ranking: list[Block] = []
        self._ranked_at = -_RANKING_LIFETIME
        self._warned = self._repacking = False

    def start_compacting(self) -> None:
        allocator = self.residency.device.allocator
        if allocator and allocator.can_compact:
            self._compactor = Compactor(self.residency, allocator, self._evict_unplanned, self.stall)

    def lift_budget(self) -> None:
        self.limit = self.budget = UNLIMITED
        self._compactor = self.residency.device.allocator = None

    def prepare(self, blocks: list[Block], growth: int) -> None:
        """Makes the blocks resident, with room for `growth` more bytes. They carry the present tick."""
        residency = self.residency
        residency.settle()
        for block in blocks:
            if block.state == LEAVING:
                residency.keep(block)
        for block in blocks:
            if block.state == AWAY:
                self._demand(block)
        self.make(growth)
        for block in blocks:
            if block.state == ARRIVING:
                assert block.transfer is not None
                residency.store.executor.submit(block.transfer, -inf)
        for block in blocks:
            retried = False
            while block.state:
                if block.state == ARRIVING:
                    self.wait(growth)
                elif retried:
                    assert residency.read_failure is not None
                    self.loss = self.loss or residency.read_failure
                    raise residency.read_failure
                else:
                    self._demand(block)
                    retried = True

    def make(self, size: int) -> None:
        table, residency = self.table, self.residency
        while (excess := table.resident + size - self.limit) > 0:
            if residency.free_one():
                continue
            if table.dead:
                residency.reap()
            elif residency.leaving < excess and self.evict(excess - residency.leaving, write_ahead=True):
                continue
            elif residency.leaving:
                self.wait(size)
            elif not (self._cancel_a_prefetch() or self._outlast_a_hold()):
                self._overshoot(size)
                return

    def clear(self, size: int) -> None:
        """Leaves up to `size` bytes of the budget unused, for work of teraio's own."""
        self.make_if_possible(size)
        self.spares.shrink_to(0)
        self.residency.device.trim()

    def make_if_possible(self, size: int) -> int:
        """For memory that may not be needed after all. Returns how much of `size` there is room for."""
        needed = self.needed
        self.make(size)
        self.needed = needed
        return min(size, self.limit - self.table.resident)

    def defragment(self) -> None:
        """Empties a pool that is in several pieces, so that it grows back as one."""
        if self._compactor and self._compactor.is_scattered():
            self.table.tick += 1
            self._free_up_to(self.budget)
            self.residency.device.trim()
            self.check_device()

    def evict(self, size: int, *, not_before: float = -inf, write_ahead: bool = False) -> bool:
        """Starts to evict about `size` bytes, of blocks needed after `not_before`. False if none can."""
        if write_ahead and not self.foresight:
            size += int(self.budget * _WRITE_AHEAD)
        started, fresh = 0, self.table.tick - self._ranked_at >= _RANKING_LIFETIME
        if fresh:
            self._rank()
        while started < size:
            if not self._ranking:
                if fresh or not_before > -inf:
                    break
                self._rank()
                fresh = True
                continue
            block = self._ranking[-1]
            usable = block.tick < self._ranked_at and self.can_leave(block)
            if usable and self.foresight and self.foresight.next_use(block) <= not_before:
                break
            self._ranking.pop()
            if usable:
                started += block.size * self._evict_unplanned(block)
        return started > 0

    def _evict_unplanned(self, block: Block) -> bool:
        if self.foresight:
            self.foresight.expect(block)
        # What is unchanged since it was last written leaves for free.
        left = self.residency.leave(block, to_host=block.saved is None)
        self.counters.unplanned_bytes += block.size * left
        return left

    def is_tight(self) -> bool:
        """Whether an operator's growth has to be known before it runs."""
        return self._compactor is not None or 2 * (self.table.resident + self.spares.bytes) > self.limit

    def can_leave(self, block: Block) -> bool:
        return block.state == RESIDENT and block.movable and not block.holds

    def wait(self, reserved: int) -> None:
        """Waits for one transfer, while prefetches that leave `reserved` bytes free go ahead."""
        if self.foresight:
            before = len(self.residency.in_flight), self.residency.leaving
            self.foresight.prefetch(reserved)
            if (len(self.residency.in_flight), self.residency.leaving) != before:
                return
        self.stall()

    def stall(self) -> None:
        if self.residency.in_flight:
            self._stall_for(lambda: self.residency.settle(wait=True))

    def _stall_for(self, wait: Callable[[], None]) -> None:
        start = time.perf_counter()
        with profiler_label("teraio: stall"):
            wait()
        self.residency.store.executor.note(STALL, start)

    def fetch(self, block: Block, priority: float) -> None:
        spare = None if block.skew else self.take_spare(block.size)
        if spare is None:
            self.expect_allocation(block.size)
        self.residency.fetch(block, priority, spare)
        self.note_allocation(block.size)

    def take_spare(self, size: int) -> Storage | None:
        spare = self.spares.take(size)
        if spare is not None:
            self._until_check += size  # the process does not grow
        return spare

    def account(self, outputs: list[Block]) -> None:
        """Called with what an operator has allocated."""
        table, counters = self.table, self.counters
        if table.resident > counters.peak:
            counters.peak = table.resident
        if table.live > counters.peak_demand:
            counters.peak_demand = table.live
        if self._compactor:
            for block in outputs:
                self.residency.note_memory(block, block())
        for block in outputs:
            self.note_allocation(block.size)
        if table.resident > self.limit:
            self.make(0)

    def note_allocation(self, size: int) -> None:
        self._until_check -= size
        if self._until_check < 0:
            self.check_device()

    def expect_allocation(self, size: int) -> None:
        if self.spares.bytes:
            self.spares.shrink_to(self._limit_with_spares - self.table.resident - size)
        if size > self._until_check:
            self.check_device(size)
        if self._compactor and not self.residency.device.is_on_side_stream():
            self._compactor.make_contiguous(size)

    def check_device(self, incoming: int = 0) -> None:
        self._until_check = max(self.budget // 64, 2 * MIB)
        device = self.residency.device
        self.spares.shrink_to(self._limit_with_spares - self.table.resident - incoming)
        tracked = self.table.resident + self.spares.bytes
        self._step_overhead = max(self._step_overhead, device.overhead(tracked, self.budget - incoming))
        self._overhead = max(self._overhead, self._step_overhead)
        headroom = device.headroom(self.budget, offloading=self.residency.offloading)
        self.limit = self.budget - self._overhead - headroom
        self._limit_with_spares = self.limit + int(headroom * _SPARES_HEADROOM)
        if self._compactor:
            self._compactor.check()

    def forget_overhead(self, *, of_this_step: bool = False) -> None:
        """Gives back what untracked memory has ceased to take."""
        self._overhead, self._step_overhead = 0 if of_this_step else self._step_overhead, 0
        if allocator := self.residency.device.allocator:
            allocator.check_free_memory()
        self.check_device()

    def retry_with_less(self, attempt: Callable[[], _Result], what: str) -> _Result:
        """Repeats an attempt that the allocator refused, with less in memory each time."""
        if allocator := self.residency.device.allocator:
            allocator.check_free_memory()
        wanted, repacked = int(self.budget * _WRITE_AHEAD), False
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
                    raise self.out_of_memory(what) from error
            wanted *= 2

    def _repack_inputs(self) -> None:
        """The running operator's own inputs are all that is left, and lie in each other's way."""
        table = self.table
        inputs = [
            b for b in table.blocks.values() if b.tick == table.tick and b.state in (RESIDENT, ARRIVING)
        ]
        table.tick += 1
        self._repacking = True
        try:
            self._free_up_to(self.budget)
            self.residency.device.trim()
            for block in table.blocks.values():
                block.tick += block.tick == table.tick - 1
            self.prepare(inputs, 0)
        finally:
            self._repacking = False
        for block in inputs:  # the operator may be about to write to it
            self.residency.changed(block)

    def out_of_memory(self, what: str, *, compiled: bool = False) -> BudgetError:
        advice = " Compile the model's blocks one by one instead." if compiled else ""
        return BudgetError(
            f"{what} ran out of memory within memory_budget={format_size(self.budget)}, "
            f"with {format_size(self.table.resident)} of tensors resident. "
            f"Raise memory_budget, or use smaller batches and accumulate_grad_batches.{advice}"
        )

    def _free_up_to(self, wanted: int) -> bool:
        before = self.table.resident
        self.evict(wanted)
        while before - self.table.resident < wanted:
            if self.residency.free_one():
                continue
            if self.residency.leaving:
                self.stall()
                self.residency.reap()
            elif not self._cancel_a_prefetch():
                break
        return self.table.resident < before

    def _demand(self, block: Block) -> None:
        if not self.foresight or block.due != self.foresight.now:
            self.counters.unplanned_fetches += 1
            self.counters.unplanned_bytes += block.size
        block.due = inf  # takes it off the replay's agenda
        self.make(block.size)
        try:
            self.fetch(block, -inf)
        except torch.OutOfMemoryError:
            self.retry_with_less(lambda: self.fetch(block, -inf), f"Fetching {format_size(block.size)}")

    def _rank(self) -> None:
        """Orders victims, the best last: needed latest where that is known, else used longest ago."""
        self._ranked_at = self.table.tick
        blocks = [block for block in self.table.blocks.values() if self.can_leave(block)]
        blocks.sort(key=lambda block: -block.tick)
        if self.foresight:
            blocks.sort(key=self.foresight.next_use)
        self._ranking = blocks

    def _cancel_a_prefetch(self) -> bool:
        early = [b for b in self.residency.in_flight if b.state == ARRIVING and b.tick != self.table.tick]
        if early:
            block = max(early, key=lambda block: block.due)
            self.residency.cancel_fetch(block)
            if self.foresight:
                self.foresight.expect(block)
        return bool(early)

    def _outlast_a_hold(self) -> bool:
        if self.holds.release_finished():
            return True
        if not self.holds.worth_waiting_for():
            return False
        self._stall_for(lambda: time.sleep(_POLL_SECONDS))
        return True

    def _overshoot(self, size: int) -> None:
        """Going over is better than being wrong; the session raises once it knows what would suffice."""
        if not self.residency.writable:
            return
        held = self.holds.held_bytes()
        unavoidable = self.table.resident + size - held + self._overhead
        if unavoidable > self.budget:
            self.needed = max(self.needed, unavoidable)
        elif unavoidable + held > self.budget * 1.1 and not self._warned:
            self._warned = True
            warnings.warn(
                f"{format_size(held)} of tensors are in use outside PyTorch's operators (NumPy or DLPack "
                "views, raw pointers, custom functions) and cannot be offloaded meanwhile, so "
                "memory_budget is exceeded.",
                stacklevel=2,
            )
