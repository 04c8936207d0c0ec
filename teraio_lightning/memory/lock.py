"""One thread at a time changes records: autograd runs backward on threads of its own."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from teraio_lightning.memory.residency import Residency
from teraio_lightning.torch_private import Storage, raw_kernels


class OperatorLock:
    """Owns the right to change records. An operator has it from its arrival until it returns."""

    def __init__(self, residency: Residency) -> None:
        self._residency = residency
        self.mutex = threading.RLock()
        self.busy = False  # the thread that holds the mutex is inside an operator
        self.disabled = False  # after teardown, and in a forked child, which has no I/O threads

    @contextmanager
    def between_operators(self) -> Iterator[bool]:
        """Takes the lock, and hides the caller's own operators. Yields false if records must not change."""
        if self.disabled:
            yield False
            return
        with self.mutex, raw_kernels():
            busy, self.busy = self.busy, True
            try:
                if not busy:
                    self._residency.collect()
                yield not busy
            finally:
                self.busy = busy

    def before_death(self, storage: Storage) -> None:
        """Called on any thread, and in the middle of anything, so it never waits."""
        if not self.disabled and self.mutex.acquire(blocking=False):
            try:
                self._residency.reclaim_memory(storage)
            finally:
                self.mutex.release()
