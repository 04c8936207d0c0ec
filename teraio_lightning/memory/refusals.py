"""Answers a CUDA allocator that refuses a request, although the budget seemed to have room for it.

The cause may be fragmentation, a workspace that nobody foresaw, or another program on the card. Each attempt
frees more than the one before, and the last resort is an error that names the budget.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import torch

from teraio_lightning.backends import Device
from teraio_lightning.gate.library import run_postponed, unlocked
from teraio_lightning.gate.shared import FETCHING, RESIDENT, shared
from teraio_lightning.memory.budget import Budget
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import StorageRegistry
from teraio_lightning.memory.residency import Residency

_FIRST_SHARE = 0.05  # of the budget: freed after the first refusal, and doubled after each further one
_PATIENCE_SECONDS, _LOOK_SECONDS = 600, 1.0  # for another program to give the card's memory back

_Result = TypeVar("_Result")


class Memory(Protocol):
    """What is needed of `MemoryManager`, whose own fetches can be refused too."""

    device: Device
    budget: Budget
    registry: StorageRegistry
    residency: Residency

    def check_device(self) -> None: ...
    def free_up_to(self, wanted: int) -> bool: ...
    def evict_all(self) -> None: ...
    def fetch_and_wait(self, records: list[StorageRecord], growth: int) -> None: ...
    def forget_overhead(self, *, of_this_step: bool) -> None: ...
    def note_full_host_tier(self, size: int) -> None: ...
    def pinned_bytes(self) -> int: ...


class Refusals:
    """Owns the order in which ever more drastic ways to free memory are tried."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._repacking = memory, False

    def retrying(self, attempt: Callable[[], _Result], what: str) -> _Result:
        """Repeats an allocation that the allocator refuses, with less in memory each time."""
        ways = self.ways_to_free(what)
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                pass  # its traceback may hold memory
            next(ways)

    def ways_to_free(self, what: str) -> Iterator[None]:
        """Frees more memory each time that it is advanced, and raises BudgetError once it cannot."""
        memory = self._memory
        if allocator := memory.device.allocator:
            allocator.check_free_memory()
        wanted, repacked, freed = int(memory.budget.total * _FIRST_SHARE), False, True
        while freed:
            memory.check_device()
            freed = memory.free_up_to(wanted)
            if not freed and not (repacked or self._repacking):
                freed = repacked = True
                self._repack_inputs()
            yield
            wanted *= 2
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while allocator and allocator.lost() and time.monotonic() < deadline:
            warnings.warn(
                "Another program has taken GPU memory that this operator needs. Waiting.", stacklevel=2
            )
            run_postponed()
            unlocked(time.sleep, _LOOK_SECONDS)
            memory.forget_overhead(of_this_step=True)
            yield
        memory.note_full_host_tier(wanted)
        raise memory.budget.out_of_memory(what, memory.pinned_bytes())

    def _repack_inputs(self) -> None:
        """The running operator's own inputs are all that is left, and lie in each other's way."""
        memory = self._memory
        operands = [record for record in memory.registry.offloadable() if record.last_use == shared.clock]
        inputs = [record for record in operands if record.state in (RESIDENT, FETCHING)]
        self._repacking = True
        try:
            memory.evict_all()
            memory.device.trim()
            for record in operands:
                record.last_use = shared.clock
            memory.fetch_and_wait(inputs, 0)
        finally:
            self._repacking = False
        for record in inputs:  # the operator may be about to write to it
            memory.residency.mark_dirty(record)
