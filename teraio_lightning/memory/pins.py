"""Keeps storages in place while something that is not an operator may use their memory.

"Pinned" here means held in device memory. It has nothing to do with page-locked host RAM.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from teraio_lightning.memory.record import StorageRecord

Condition = Callable[[], bool]


class _Pin(NamedTuple):
    """Some storages, and until when they stay."""

    records: list[StorageRecord]
    until: Condition
    yields: Condition  # whether it may end sooner, if nothing else can make room
    ends_by_itself: bool  # so that waiting for it cannot deadlock


class Pins:
    """Owns the pins of raw pointers, exported arrays and collectives. The gate owns those of scopes."""

    def __init__(self) -> None:
        self.active: dict[int, _Pin] = {}  # the oldest first
        self._count = self._after_last_release = 0

    def add(
        self,
        records: list[StorageRecord],
        until: Condition,
        *,
        yields: Condition = bool,
        ends_by_itself: bool = False,
    ) -> None:
        """The caller has made the storages resident, and marked them as changed."""
        if pinned := [record for record in records if record.offloadable]:
            for record in pinned:
                record.loans += 1
            self._count += 1
            self.active[self._count] = _Pin(pinned, until, yields, ends_by_itself)
            if len(self.active) > 2 * self._after_last_release + 64:  # no operator may wake Python for long
                self.release_finished()

    def release_finished(self) -> bool:
        """Returns whether any pin ended."""
        finished = [
            number
            for number, pin in self.active.items()
            if pin.until() or not any(record.offloadable for record in pin.records)
        ]
        for number in finished:
            self._release(number)
        self._after_last_release = len(self.active)
        return bool(finished)

    def release_oldest_that_yields(self) -> bool:
        if number := next((number for number, pin in self.active.items() if pin.yields()), None):
            self._release(number)
        return bool(number)

    def any_ends_by_itself(self) -> bool:
        return any(pin.ends_by_itself for pin in self.active.values())

    def _release(self, number: int) -> None:
        for record in self.active.pop(number).records:
            record.loans -= 1
