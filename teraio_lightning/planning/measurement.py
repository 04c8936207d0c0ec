"""What a step really did."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

STALL = "stall"


class Span(NamedTuple):
    """A time during which a link moved bytes, or training waited."""

    track: str  # one of the simulator's links, or STALL
    start: float  # seconds into the step
    end: float
    size: int


@dataclass(frozen=True)
class Measurement:
    """One optimizer step. Sizes are bytes."""

    seconds: float
    stall_seconds: float
    peak: int
    ssd_read: int
    ssd_written: int
    host_read: int
    host_written: int
    recomputed: int
    unplanned_fetches: int
    spans: tuple[Span, ...]
    ooms: int = 0  # requests that the CUDA allocator refused
    cache_flushes: int = 0  # times that it waited for the device to give its free blocks back

    def rate(self, track: str) -> float | None:
        """Bytes a second while the link was in use. None if it never was."""
        busy = reach = 0.0
        spans = sorted(span for span in self.spans if span.track == track)
        for span in spans:
            busy += max(span.end - max(span.start, reach), 0)
            reach = max(reach, span.end)
        return sum(span.size for span in spans) / busy if busy else None
