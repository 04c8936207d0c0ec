"""Sizes the host tier by the system's free RAM, for as long as the run lasts.

The tier takes most of the free RAM, and none of that can be swapped out. So it shrinks when RAM is short, or
a data loader that needs a few gigabytes would have the kernel kill the job. And it grows when RAM comes free,
as it does when a script moves the model that it has loaded to the GPU.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from teraio_lightning.backends.cpu import free_host_memory
from teraio_lightning.config import Share, resolve
from teraio_lightning.errors import TeraIOError
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.units import GIB, format_size

_POLL_SECONDS = 0.1
_CALM_SECONDS = 60.0  # with RAM to spare, before the tier grows back
# Of the most RAM that the job has had: below the first share the tier shrinks, until the second is free.
_SHORT, _ENOUGH = 0.08, 0.16
_MOST_SHORT = 8 * GIB
_WORTH_GROWING = 1.05  # times the capacity


class HostPressure:
    """Owns the thread that watches the system's free RAM."""

    def __init__(
        self, memory: MemoryManager, amount: int | Share, local_ranks: int, log: Callable[[str], object]
    ) -> None:
        """`amount` is the option `host_memory`."""
        self._memory, self._arena, self._log = memory, memory.store.host, log
        self._amount, self._local_ranks = amount, local_ranks
        self._most_ram = free_host_memory()  # that has been free, or in the tiers
        self._calm_from = 0.0  # when the tier may grow again, once it has had to shrink
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="teraio host pressure", daemon=True)
        if self._arena.largest:
            self._thread.start()

    def stop(self) -> None:
        """The caller must not hold the gate's lock, which the thread may be waiting for."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def check(self) -> None:
        arena, free = self._arena, free_host_memory()
        self._most_ram = max(self._most_ram, free + arena.taken * self._local_ranks)
        short = min(int(self._most_ram * _SHORT), _MOST_SHORT)
        wanted = min(resolve(self._amount, self._most_ram // self._local_ranks), arena.largest)
        affordable = min(max(arena.taken + free - int(short * _ENOUGH / _SHORT), 0), wanted)
        if free < short and affordable < arena.capacity and self._memory.store.files:
            self._memory.exclusively(self._memory.shrink_host_tier, affordable)
            self._log(f"the system is short of RAM, so the host tier shrinks to {format_size(affordable)}")
            self._calm_from = time.monotonic() + _CALM_SECONDS
        if affordable <= arena.capacity * _WORTH_GROWING:
            self._calm_from = self._calm_from and time.monotonic() + _CALM_SECONDS
        elif time.monotonic() > self._calm_from:
            self._memory.exclusively(self._memory.residency.set_host_capacity, affordable)

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            with suppress(TeraIOError):  # training meets the same trouble, and reports it
                self.check()
