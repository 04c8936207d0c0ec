"""Hands out and takes back ranges of a file."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

from teraio_lightning.units import round_up

PAGE = 4096


def gaps(ranges: Iterable[tuple[int, int]], size: int) -> Iterator[tuple[int, int]]:
    """The starts and lengths of the whole pages below `size` that lie outside these starts and lengths."""
    start = 0
    for offset, length in [*sorted(ranges), (size, 0)]:
        if offset > start:
            yield start, offset - start
        start = round_up(offset + length, PAGE)


class Extents:
    """Best fit in whole pages. Neighbouring free ranges merge, so space is reused as sizes change."""

    def __init__(self) -> None:
        self.end = 0
        self._by_length: list[tuple[int, int]] = []
        self._length_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}

    def take(self, size: int) -> int:
        """The start of a free range."""
        size = round_up(size, PAGE)
        if (index := bisect_left(self._by_length, (size, 0))) < len(self._by_length):
            length, start = self._by_length[index]
            self._remove(start)
            if length > size:
                self._add(start + size, length - size)
            return start
        self.end += size
        return self.end - size

    def give_back(self, start: int, size: int) -> None:
        stop = start + round_up(size, PAGE)
        if start in self._start_before:
            start = self._start_before[start]
            self._remove(start)
        if stop in self._length_at:
            stop += self._remove(stop)
        if stop == self.end:
            self.end = start
        else:
            self._add(start, stop - start)

    def keep_only(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Forgets everything, and takes just these starts and sizes to be in use."""
        self.end, self._by_length, self._length_at, self._start_before = 0, [], {}, {}
        for start, size in sorted(ranges):
            if start > self.end:
                self._add(self.end, start - self.end)
            self.end = start + round_up(size, PAGE)

    def _add(self, start: int, length: int) -> None:
        insort(self._by_length, (length, start))
        self._length_at[start] = length
        self._start_before[start + length] = start

    def _remove(self, start: int) -> int:
        length = self._length_at.pop(start)
        del self._start_before[start + length]
        del self._by_length[bisect_left(self._by_length, (length, start))]
        return length
