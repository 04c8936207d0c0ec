"""A timed drive. Direct I/O takes the time of the drive that `run --drive` describes, and moves no data."""

from __future__ import annotations

import fcntl
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any


class Drive:
    """Owns a timetable for each direction, and the fill of a write cache that drains all the time."""

    def __init__(self, read: float, write: float, latency: float, cache: float, sustained: float) -> None:
        self._read, self._write, self._latency = read, write, latency
        self._cache, self._sustained = cache, min(sustained, write)
        self._reads_end = self._writes_end = self._drained_at = 0.0
        self._lock = threading.Lock()

    def end_of_read(self, size: int, now: float) -> float:
        with self._lock:
            self._reads_end = max(self._reads_end, now + self._latency) + size / self._read
            return self._reads_end

    def end_of_write(self, size: int, now: float) -> float:
        with self._lock:
            start = max(self._writes_end, now + self._latency)
            self._drained_at = max(self._drained_at, start) + size / self._sustained
            self._writes_end = max(
                start + size / self._write, self._drained_at - self._cache / self._sustained
            )
            return self._writes_end


def install(drive: Drive) -> None:
    def is_direct(descriptor: int) -> bool:
        return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)

    def timed(real: Callable[..., int], end_of: Callable[[int, float], float]) -> Callable[..., int]:
        def call(descriptor: int, buffers: Sequence[Any], *rest: int) -> int:
            if not is_direct(descriptor):
                return real(descriptor, buffers, *rest)
            size = sum(map(len, buffers))
            time.sleep(max(end_of(size, time.perf_counter()) - time.perf_counter(), 0))
            return size

        return call

    allocate = os.posix_fallocate
    os.preadv, os.pwritev = timed(os.preadv, drive.end_of_read), timed(os.pwritev, drive.end_of_write)
    os.posix_fallocate = lambda descriptor, *span: (
        None if is_direct(descriptor) else allocate(descriptor, *span)
    )
