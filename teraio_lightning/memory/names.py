"""Gives storages the names by which `data_ptr()` identifies them. intercept/addresses.py says why."""

from __future__ import annotations

from bisect import bisect_left, insort
from weakref import WeakKeyDictionary, WeakSet

from teraio_lightning.gate.library import native
from teraio_lightning.torch_private import Storage, address_of


class Name:
    """The range of integers that stands for one storage's bytes, wherever those are."""

    def __init__(self, start: int, *, moves: bool) -> None:
        self.start, self.moves = start, moves
        self.holders: WeakSet[Holder] = WeakSet()


class Use:
    """What has been done with the addresses from one call of `data_ptr`."""

    hashed = False  # it is a key, and so only a name
    compared = False


class Holder:
    """Lives as long as those addresses do. An `int` itself cannot be referred to weakly."""

    def __init__(self, name: Name) -> None:
        self.name, self.use = name, Use()


class Names:
    """Owns the names of storages that no operator has allocated, such as those of a loaded model.

    Such a storage is named after its first address, which the user may have made a key before teraio took
    charge of it. Once it can move, another storage may get that address, and then needs a name of its own.
    """

    def __init__(self) -> None:
        self._untracked: WeakKeyDictionary[Storage, Name] = WeakKeyDictionary()
        self._taken: list[tuple[int, int]] = []  # the first addresses of adopted storages, in order

    def is_taken(self, storage: Storage) -> bool:
        """Whether its present address is part of another storage's name."""
        start = address_of(storage)
        below = bisect_left(self._taken, (start + storage.nbytes(),))
        return below > 0 and self._taken[below - 1][1] > start

    def where_it_is(self, storage: Storage) -> Name:
        """For a storage that cannot move, at least for now."""
        if (name := self._untracked.get(storage)) is None:
            start = (
                native.unmapped_address(storage.nbytes()) if self.is_taken(storage) else address_of(storage)
            )
            name = self._untracked[storage] = Name(start, moves=False)
        return name

    def is_pointed_at(self, storage: Storage) -> bool:
        """Whether someone holds the address of this untracked storage, as a pointer and not as a key."""
        name = self._untracked.get(storage)
        return name is not None and any(not holder.use.hashed for holder in name.holders)

    def let_move(self, storage: Storage) -> Name:
        """Called before an adopted storage first moves. It keeps the name that it has had."""
        name = self.where_it_is(storage)
        name.moves = True
        del self._untracked[storage]
        if name.start == address_of(storage):
            insort(self._taken, (name.start, name.start + storage.nbytes()))
        return name
