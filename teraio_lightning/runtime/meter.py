"""Measures each optimizer step."""

from __future__ import annotations

import time
from collections.abc import Callable

from teraio_lightning.devices.cuda_allocator import AllocatorStats
from teraio_lightning.planning.measurement import STALL, Measurement, Span
from teraio_lightning.runtime.engine import Engine


class Meter:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._store, self._counters = engine, engine.residency.store, engine.room.counters
        self.listeners: list[Callable[[Measurement], None]] = []
        self._start, self._before = time.perf_counter(), self._totals()

    def start(self) -> None:
        self._start, self._before = time.perf_counter(), self._totals()
        self._counters.start_step(self._engine.table.resident)
        self._store.executor.log = []

    def stop(self) -> Measurement:
        log, self._store.executor.log = self._store.executor.log or [], None
        spans = tuple(
            Span(name, start - self._start, end - self._start, size) for name, start, end, size in log
        )
        ssd_read, ssd_written, host_read, host_written, recomputed, fetches, ooms, flushes = (
            max(now - before, 0) for now, before in zip(self._totals(), self._before, strict=True)
        )
        measurement = Measurement(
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
        for listener in self.listeners:
            listener(measurement)
        return measurement

    def _totals(self) -> tuple[int, ...]:
        allocator = self._engine.device.allocator
        stats = allocator.stats() if allocator else AllocatorStats()
        return (
            *self._store.traffic(),
            self._engine.recomputer.recomputed_bytes,
            self._counters.unplanned_fetches,
            stats.ooms,
            stats.flushes,
        )
