"""Measures each optimizer step."""

from __future__ import annotations

import time
from math import inf

from teraio_lightning.backends.cuda_allocator import AllocatorStats
from teraio_lightning.gate.library import native
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.planner.measurement import STALL, Measurement, Span

_SHORTEST_STALL = 2e-5  # two stamps are that far apart with nothing between them


class Meter:
    """Owns the totals as they stood when the step began."""

    def __init__(self, memory: MemoryManager) -> None:
        self._store, self._counters, self._budget = memory.store, memory.counters, memory.budget
        self._residency = memory.residency
        self._start, self._before = time.perf_counter(), self._totals()
        self._last_end = inf

    def start(self) -> None:
        self._start, self._before = time.perf_counter(), self._totals()
        self._counters.peak = max(self._counters.peak, self._budget.peak)
        native.reset_peak()
        self._store.threads.log = []
        self._residency.start_measuring()

    def stop(self) -> Measurement:
        log, self._store.threads.log = self._store.threads.log or [], None
        for track, start, end, size in self._residency.stop_measuring():
            if end - start > _SHORTEST_STALL or track != STALL:
                log.append((track, max(start, self._start), max(end, self._start), size))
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
            peak=self._budget.peak,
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
            *self._residency.traffic(),
            *self._residency.totals()[:2],
            stats.ooms,
            stats.flushes,
        )
