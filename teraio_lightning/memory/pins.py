"""Keeps storages in place while something that is not an operator may use their memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from teraio_lightning.tracking.record import StorageRecord

Condition = Callable[[], bool]


class _Pin(NamedTuple):
    """Some storages, and until when they stay."""

    records: list[StorageRecord]
    until: Condition
    ends_by_itself: bool  # so that waiting for it cannot deadlock


class Pins:
    """Owns every pin: of raw pointers, exported arrays, custom functions and collectives."""

    def __init__(self) -> None:
        self.active: deque[_Pin] = deque()
        self.scope: Condition | None = None  # while there is one, new storages are pinned until it ends

    def add(self, records: list[StorageRecord], until: Condition, *, ends_by_itself: bool = False) -> None:
        """The caller has made the storages resident, and marked them as changed."""
        if pinned := [record for record in records if record.offloadable]:
            for record in pinned:
                record.pins += 1
            self.active.append(_Pin(pinned, until, ends_by_itself))

    @contextmanager
    def new_scope(self) -> Iterator[Condition]:
        """Pins what operators allocate meanwhile. Yields the condition, for more to be pinned as long."""
        running = [True]
        outer = self.scope
        self.scope = ended = lambda: not running
        try:
            yield ended
        finally:
            self.scope = outer
            running.clear()

    def release_finished(self) -> bool:
        """Returns whether any pin ended."""
        before = len(self.active)
        for _ in range(before):
            pin = self.active.popleft()
            if pin.until() or not any(record.offloadable for record in pin.records):
                for record in pin.records:
                    record.pins -= 1
            else:
                self.active.append(pin)
        return len(self.active) < before

    def any_ends_by_itself(self) -> bool:
        return any(pin.ends_by_itself for pin in list(self.active))

    def pinned_bytes(self) -> int:
        records = {record for pin in list(self.active) for record in pin.records}
        return sum(record.size for record in records if record.offloadable)
