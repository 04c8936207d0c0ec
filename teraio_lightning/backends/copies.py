"""Where a storage's bytes lie outside the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

HOST = -1  # the medium of a piece in host RAM; drives count from 0


class Piece(NamedTuple):
    """The part of a storage that lies in one medium."""

    medium: int
    start: int  # within the storage
    offset: int  # within the medium
    length: int


@dataclass(eq=False, slots=True)
class Copy:
    """One piece in host RAM, or several if the tier is fragmented, or else one stripe on each drive."""

    pieces: list[Piece]
    generation: int = 0  # how many forks there had been when it was reserved; see `Forks`
    sums: Any = None  # of its bytes, once they are written to a drive; see integrity.py
    permanent: bool = False  # a mapping of it outlives the store, so its space is never used again

    @property
    def in_host(self) -> bool:
        return self.pieces[0].medium == HOST

    @property
    def size(self) -> int:
        return sum(piece.length for piece in self.pieces)
