"""Measures each optimizer step."""

from __future__ import annotations

import time

from teraio_lightning.devices.cuda_allocator import AllocatorStats
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.planning.measurement import STALL, Measurement, Span


class Meter:
    """Owns the totals as they stood when the step began."""

    def __init__(self, memory: MemoryManager) -> None:
        self._registry, self._store, self._counters = memory.registry, memory.store, memory.counters
        self._start, self._before = time.perf_counter(), self._totals()

    def start(self) -> None:
        self._start, self._before = time.perf_counter(), self._totals()
        counters = self._counters
        counters.earlier_peak, counters.peak = (
            max(counters.earlier_peak, counters.peak),
            self._registry.resident,
        )
        self._store.executor.log = []

    def stop(self) -> Measurement:
        log, self._store.executor.log = self._store.executor.log or [], None
        spans = tuple(
            Span(name, start - self._start, end - self._start, size) for name, start, end, size in log
        )
        ssd_read, ssd_written, host_read, host_written, recomputed, fetches, ooms, flushes = (
            max(now - before, 0) for now, before in zip(self._totals(), self._before, strict=True)
        )
        return Measurement(
            seconds=time.perf_counter() - self._start,
            stall_seconds=sum(span.end - span.start for span in spans if span.track == STALL),
            peak=self._counters.peak,
            ssd_read=ssd_read,
            ssd_written=ssd_written,
            host_read=host_read,
            host_written=host_written,
            recomputed=recomputed,
            unplanned_fetches=fetches,
            spans=spans,
            ooms=ooms,
            cache_flushes=flushes,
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
