"""Shrinks the host tier while the system is short of RAM, and lets it grow back afterwards.

The tier takes most of the free RAM, and none of that can be swapped out. Without this, a data loader or a
checkpoint that needs a few gigabytes would have the kernel kill the job.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from teraio_lightning.backends.cpu import free_host_memory
from teraio_lightning.errors import TeraIOError
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.units import GIB, format_size

_POLL_SECONDS = 0.1
_CALM_SECONDS = 60.0  # with RAM to spare, before the tier grows back
# Of the RAM that was free at the start: below the first share the tier shrinks, until the second is free.
_SHORT, _ENOUGH = 0.08, 0.16
_MOST_SHORT = 8 * GIB


class HostPressure:
    """Owns the thread that watches the system's free RAM."""

    def __init__(self, memory: MemoryManager, log: Callable[[str], object]) -> None:
        self._memory, self._arena, self._log = memory, memory.store.host, log
        self._short = min(int(free_host_memory() * _SHORT), _MOST_SHORT)
        self._enough = int(self._short * _ENOUGH / _SHORT)
        self._last_short = time.monotonic()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="teraio host pressure", daemon=True)
        if self._arena.capacity and memory.store.files:
            self._thread.start()

    def stop(self) -> None:
        """The caller must not hold the gate's lock, which the thread may be waiting for."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def check(self) -> None:
        arena, free = self._arena, free_host_memory()
        affordable = min(max(arena.taken + free - self._enough, 0), arena.largest)
        if free < self._short and affordable < arena.capacity:
            self._memory.exclusively(self._memory.shrink_host_tier, affordable)
            self._log(f"the system is short of RAM, so the host tier shrinks to {format_size(affordable)}")
        if affordable <= arena.capacity:
            self._last_short = time.monotonic()
        elif time.monotonic() - self._last_short > _CALM_SECONDS:
            self._memory.exclusively(self._memory.residency.set_host_capacity, affordable)

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            with suppress(TeraIOError):  # training meets the same trouble, and reports it
                self.check()
