"""Decides what becomes of an operator that has no room: it waits, is repeated once, or ends in an error."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from teraio_lightning.gate.library import native, set_troubled
from teraio_lightning.gate.shared import ANSWERED, MATCHED, SCOPED, TRACED
from teraio_lightning.memory.budget import BudgetError
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.shortage import BatchSize, Shortage
from teraio_lightning.runtime.batch import BatchSettings
from teraio_lightning.runtime.call import Call
from teraio_lightning.runtime.forecast import forecast
from teraio_lightning.runtime.recompute import Recomputer


class Shortfalls:
    """Owns the largest shortage that has not been reported yet."""

    def __init__(self, memory: MemoryManager, batch: BatchSettings, recomputer: Recomputer) -> None:
        self._memory, self._budget, self._batch, self._recomputer = memory, memory.budget, batch, recomputer
        self.models: Iterable[torch.nn.Module] = ()  # for the advice in a BudgetError
        self._shortage: Shortage | None = None

    def is_hopeless(self, call: Call | None, size: int) -> bool:
        """Whether nothing should be evicted for this request of a kernel's, since it is to be refused."""
        if allocator := self._memory.device.allocator:
            return size > allocator.cap or bool(call and self._can_wait_for_memory(call, size))
        # The CPU can exceed the budget, and does so rather than leave a write half done.
        if call is None or size <= self._budget.total or not (self._may_raise(call) and call.op.repeatable):
            return False
        return self._size_of_results(call) > self._budget.total

    def refused(self, call: Call, wanted: int, attempt: int) -> int:
        """The kernel has ended for want of `wanted` bytes in all. Returns flags to add to the call's."""
        if self._can_wait_for_memory(call, wanted):
            call.answer(self._recomputer.allocate_on_first_use(call))
            return ANSWERED
        allocator, (args, kwargs) = self._memory.device.allocator, call.arguments
        # The gate has put back the state of the default generator, and knows of no other.
        has_generator = any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values()))
        if (
            attempt
            or has_generator
            or not (call.op.repeatable and allocator and call.given + wanted <= allocator.cap)
        ):
            raise self.error(call, wanted)
        self._memory.empty_the_pool()
        native.acquire(call.inputs, call.written, 0, False)
        return 0

    def error(self, call: Call | None, wanted: int) -> BudgetError:
        """For a request that cannot be served, although nothing more can leave."""
        budget, pinned = self._budget, self._memory.pinned_bytes()
        if call is None or pinned > budget.total / 2:
            return budget.out_of_memory(call.op.name if call else "An allocation", pinned)
        growth = max(wanted, self._size_of_results(call))
        budget.needed = max(call.given + growth + budget.overhead, budget.total)
        self._note(call, growth)
        return self._take_error()

    def check(self, call: Call) -> None:
        """Raises if the budget has been exceeded. The error is deferred between batches and in an update."""
        if self._budget.needed:
            made = sum(record.size for record in call.outputs)
            self._note(call, growth := made or self._size_of_results(call), more=growth - made)
        if self._shortage and self._may_raise(call):
            raise self._take_error()
        if self._shortage:
            set_troubled(True)

    def raise_deferred(self) -> None:
        if self._shortage:
            raise self._take_error()

    def forget_deferred(self) -> None:
        """For when tensors have been adopted. Until then they counted as memory that could not leave."""
        self._shortage, self._budget.needed = None, 0

    def _may_raise(self, call: Call) -> bool:
        return bool(call.flags & TRACED) and self._batch.size is not None and not self._batch.is_updating()

    def _size_of_results(self, call: Call) -> int:
        return forecast(call.op, *call.arguments, self._memory.registry.device) or 0

    def _note(self, call: Call, growth: int, more: int = 0) -> None:
        needed, self._budget.needed = self._budget.needed + more, 0
        if needed > (self._shortage.needed if self._shortage else 0):
            self._shortage = Shortage.of(call.op.name, call.arguments, growth, needed, self._memory.registry)

    def _take_error(self) -> BudgetError:
        shortage, self._shortage = self._shortage, None
        assert shortage is not None
        return shortage.error(
            self._budget, self._memory.registry, self._batch.size or BatchSize(), self.models
        )

    def _can_wait_for_memory(self, call: Call, size: int) -> bool:
        """Whether an empty tensor is better left without memory until it is used, which it may never be.

        Within a step, unseen kernels may write to it, so there only what could never fit waits.
        """
        if not call.op.uninitialized or call.flags & MATCHED or self._memory.device.reads_host:
            return False
        in_step = self._batch.prefetcher or self._batch.recorders or call.flags & SCOPED
        return size >= self._budget.min_size and (
            size > self._budget.limit if in_step else self._budget.excess(size) > 0
        )
