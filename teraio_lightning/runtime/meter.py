"""Measures each optimizer step."""

from __future__ import annotations

import time
from functools import partial
from math import inf
from threading import Lock, Thread

from teraio_lightning.backends.cuda_allocator import AllocatorStats
from teraio_lightning.backends.workers import Jobs, start_worker
from teraio_lightning.gate.library import native, wait_idly
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.planner.measurement import IDLE, STALL, Measurement, Span

_SHORTEST_STALL = 2e-5  # two stamps are that far apart with nothing between them
_LOOK_SECONDS = 0.002


class Meter:
    """Owns the totals as they stood when the step began."""

    def __init__(self, memory: MemoryManager) -> None:
        self._store, self._counters, self._budget = memory.store, memory.counters, memory.budget
        self._residency = memory.residency
        self._start, self._before = time.perf_counter(), self._totals()
        self._last_end, self._processor = inf, 0.0
        self._watching: tuple[Lock, Thread] | None = None  # the thread runs until the lock is released
        self._idle: list[tuple[str, float, float, int]] = []

    def start(self, *, in_detail: bool) -> None:
        """Telling `in_detail` when a GPU stands idle takes a thread, and a little of the host's time."""
        self.stop_watching()
        if in_detail and self._store.device.runs_ahead:
            (running := Lock()).acquire()
            self._watching = running, start_worker("meter", jobs := Jobs())
            jobs.put(partial(self._watch, running))
            jobs.put(None)
        self._start, self._before, self._processor = time.perf_counter(), self._totals(), time.process_time()
        self._counters.peak = max(self._counters.peak, self._budget.peak)
        native.reset_peak()
        self._store.threads.log = []
        self._residency.start_measuring()

    def stop_watching(self) -> None:
        watching, self._watching, self._idle = self._watching, None, []
        if watching:
            watching[0].release()
            watching[1].join()

    def stop(self) -> Measurement:
        processor_seconds = time.process_time() - self._processor  # before waiting, which spins
        log, self._store.threads.log = self._store.threads.log or [], None
        idle = list(self._idle)
        self.stop_watching()
        for track, start, end, size in (*self._residency.stop_measuring(), *idle):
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
            processor_seconds=processor_seconds,
        )

    def _watch(self, running: Lock) -> None:
        """Each look stands for the time since the one before."""
        last = time.perf_counter()
        while not wait_idly(partial(running.acquire, timeout=_LOOK_SECONDS)):
            start, last = last, time.perf_counter()
            if self._store.device.is_idle():
                self._idle.append((IDLE, start, last, 0))

    def _totals(self) -> tuple[int, ...]:
        allocator, totals = self._store.device.allocator, self._residency.totals()
        stats = allocator.stats() if allocator else AllocatorStats()
        return (
            *self._residency.traffic(),
            totals.recomputed,
            totals.unplanned_fetches,
            stats.ooms,
            stats.flushes,
        )
