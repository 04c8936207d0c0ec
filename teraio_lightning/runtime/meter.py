"""Measures each optimizer step."""

from __future__ import annotations

import time
from math import inf
from typing import Any

from teraio_lightning.backends.cuda_allocator import AllocatorStats
from teraio_lightning.gate.shared import shared
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.planner.measurement import STALL, Measurement, Span

_SHORTEST_STALL = 2e-5  # two stamps are that far apart with nothing between them


class Meter:
    """Owns the totals as they stood when the step began."""

    def __init__(self, memory: MemoryManager) -> None:
        self._store, self._counters = memory.store, memory.counters
        self._start, self._before = time.perf_counter(), self._totals()
        self._unfinished: list[tuple[str, Any, Any, int]] = []  # copies that reach into the next step
        self._last_end = inf

    def start(self) -> None:
        self._start, self._before = time.perf_counter(), self._totals()
        self._counters.peak, shared.peak = max(self._counters.peak, shared.peak), shared.resident
        self._store.threads.log, self._store.stamped = [], self._unfinished

    def stop(self) -> Measurement:
        log, self._store.threads.log = self._store.threads.log or [], None
        stamped, self._store.stamped, self._unfinished = self._store.stamped or [], None, []
        times = self._store.device.host_times(s for entry in stamped for s in entry[1:3]) if stamped else []
        for entry, start, end in zip(stamped, times[::2], times[1::2], strict=True):
            if start is None or end is None:
                self._unfinished.append(entry)
            elif end - start > _SHORTEST_STALL or entry[0] != STALL:
                log.append((entry[0], max(start, self._start), max(end, self._start), entry[3]))
        totals = self._totals()
        spans = tuple(
            Span(name, start - self._start, end - self._start, size) for name, start, end, size in log
        )
        ssd_read, ssd_written, host_read, host_written, recomputed, fetches, ooms, flushes = (
            max(now - before, 0) for now, before in zip(totals, self._before, strict=True)
        )
        before, self._last_end = max(self._start - self._last_end, 0), time.perf_counter()
        return Measurement(
            seconds=self._last_end - self._start,
            stall_seconds=sum(span.end - span.start for span in spans if span.track == STALL),
            peak=shared.peak,
            ssd_read=ssd_read,
            ssd_written=ssd_written,
            host_read=host_read,
            host_written=host_written,
            recomputed=recomputed,
            unplanned_fetches=fetches,
            spans=spans,
            ooms=ooms,
            cache_flushes=flushes,
            seconds_before=before,
        )

    def _totals(self) -> tuple[int, ...]:
        allocator = self._store.device.allocator
        stats = allocator.stats() if allocator else AllocatorStats()
        return (
            *self._store.traffic(),
            self._counters.recomputed_bytes,
            self._counters.unplanned_fetches,
            stats.ooms,
            stats.flushes,
        )
