"""The step in the Trace Event format, which ui.perfetto.dev opens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from teraio_lightning.planner.files import StoredPlan
from teraio_lightning.planner.measurement import Span
from teraio_lightning.reporting.timeline import Timeline

Event = dict[str, Any]
_PLANNED, _MEASURED = 1, 2


def trace_events(stored: StoredPlan, timeline: Timeline) -> Iterator[Event]:
    starts, durations = timeline.starts.tolist(), timeline.durations.tolist()
    compute = [
        Span("compute", start, start + seconds, 0) for start, seconds in zip(starts, durations, strict=True)
    ]
    names = [op.name for op in timeline.ops]
    names += [
        f"{tensor.kind} {tensor.name}" for tensor in map(timeline.trace.tensors.__getitem__, timeline.tensors)
    ]
    yield from _process(_PLANNED, "planned", compute + timeline.spans, names)
    for start, size in zip(starts, timeline.memory.tolist(), strict=True):
        yield {"ph": "C", "pid": _PLANNED, "name": "memory", "ts": start * 1e6, "args": {"bytes": size}}
    if stored.measured:
        yield from _process(_MEASURED, "measured", sorted(stored.measured.spans), [])


def _process(pid: int, title: str, spans: Sequence[Span], names: list[str]) -> Iterator[Event]:
    """Slices of one thread may not overlap, so spans that do go to further threads."""
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": title}}
    threads: dict[tuple[str, int], int] = {}
    free_at: dict[tuple[str, int], int] = {}
    for index, span in enumerate(spans):
        start, end = (max(round(seconds * 1e9), 0) for seconds in (span.start, span.end))
        row = (span.track, 0)
        while free_at.get(row, 0) > start + 1:
            row = (span.track, row[1] + 1)
        if row not in threads:
            threads[row] = 100 * pid + len(threads)
            yield {
                "ph": "M",
                "pid": pid,
                "tid": threads[row],
                "name": "thread_name",
                "args": {"name": span.track},
            }
        start, free_at[row] = max(start, free_at.get(row, 0)), end
        event = {
            "ph": "X",
            "pid": pid,
            "tid": threads[row],
            "ts": start / 1e3,
            "dur": max(end - start, 0) / 1e3,
        }
        event["name"] = names[index] if index < len(names) else span.track
        yield event | ({"args": {"bytes": span.size}} if span.size else {})
