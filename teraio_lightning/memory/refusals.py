"""Answers a CUDA allocator that refuses a request, although the budget seemed to have room for it.

The cause may be fragmentation, a pool of the user's own, or another program on the card.
"""

from __future__ import annotations

import time
import warnings

from teraio_lightning.gate.library import run_postponed, unlocked
from teraio_lightning.memory.manager import MemoryManager

_FIRST_SHARE = 0.05  # of the budget: freed after the first refusal, and doubled after each further one
_PATIENCE_SECONDS, _LOOK_SECONDS = 600, 1.0  # for another program to give the card's memory back


class Refusals:
    """Owns the time until which the present request may wait."""

    def __init__(self, memory: MemoryManager) -> None:
        self._memory, self._deadline = memory, 0.0

    def free_more(self, size: int, attempt: int) -> bool:
        """Returns whether it is worth asking the allocator again."""
        memory = self._memory
        if (allocator := memory.device.allocator) is None:
            return False
        if not attempt:
            self._deadline = time.monotonic() + _PATIENCE_SECONDS
            allocator.check_free_memory()
            allocator.segments()  # which shows what other pools have taken
        memory.check_device()
        freed = memory.free_up_to(int(memory.budget.total * min(_FIRST_SHARE * 2 ** min(attempt, 8), 1)))
        if memory.pools.are_in_use:  # the allocator then gives no free block back by itself
            memory.device.trim()
        if freed or not attempt:
            return True
        if not allocator.lost() or time.monotonic() > self._deadline:
            memory.note_full_host_tier(size)
            return False
        warnings.warn("Another program has taken GPU memory that this operator needs. Waiting.", stacklevel=2)
        run_postponed()
        unlocked(time.sleep, _LOOK_SECONDS)
        memory.forget_overhead(of_this_step=True)
        return True
