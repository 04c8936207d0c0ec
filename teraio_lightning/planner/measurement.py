"""What a step really did."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from teraio_lightning.planner.plan import Machine

STALL, COMPACTION, IDLE = "stall", "compaction", "idle"  # in the last, a GPU has nothing queued
LINK_FIELDS = {
    "SSD read": "ssd_read",
    "SSD write": "ssd_write",
    "host read": "host_link",
    "host write": "host_link",
}
_TOLERANCE = 1.1


class Span(NamedTuple):
    """A time during which a link moved bytes, or training waited."""

    track: str  # one of the simulator's links, or one of those three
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
    seconds_before: float = 0.0  # since the last step ended: generation, evaluation and loading data
    processor_seconds: float = 0.0  # of all the process's threads

    def rate(self, track: str) -> float | None:
        """Bytes a second while the link was in use. None if it never was."""
        busy = self._covered(track)
        return sum(span.size for span in self.spans if span.track == track) / busy if busy else None

    def slow_links(self, machine: Machine) -> dict[str, float]:
        """What the links reached that fell short of the machine's rates, by their fields there."""
        rates = [(rate, field) for track, field in LINK_FIELDS.items() if (rate := self.rate(track))]
        return {
            field: rate
            for rate, field in sorted(rates, reverse=True)
            if rate * _TOLERANCE < getattr(machine, field)
        }

    def losses(self) -> dict[str, float]:
        """The seconds in which the device did none of the step's own work, by their measured cause."""
        drive, covered = ("SSD read", "SSD write"), self._covered
        compacting, held_up = covered(COMPACTION), covered(COMPACTION, STALL)
        # The stalls outside compaction during which the drive was at work
        on_drive = held_up - compacting - covered(COMPACTION, STALL, *drive) + covered(COMPACTION, *drive)
        return {
            "waiting for the drive": on_drive,
            "waiting for the host link": held_up - compacting - on_drive,
            "compaction": compacting,
            "the host": covered(COMPACTION, STALL, IDLE) - held_up,
        }

    def _covered(self, *tracks: str) -> float:
        seconds = reach = 0.0
        for start, end in sorted((span.start, span.end) for span in self.spans if span.track in tracks):
            seconds += max(end - max(start, reach), 0)
            reach = max(reach, end)
        return seconds
