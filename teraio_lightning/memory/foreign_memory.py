"""Tells whether something besides its tensors can see a storage from before the session."""

from __future__ import annotations

import gc
import mmap
import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from traceback import walk_stack
from typing import Any

import numpy as np
from torch import Tensor

from teraio_lightning.torch_private import Storage, address_of, has_storage, storage_of

_BUFFERS = (np.ndarray, bytearray, memoryview, mmap.mmap)
_BUFFER_HOLDERS = ("memoryview", "managedbuffer")  # listed by the collector even if only a storage has them
_OBJECTS_AT_ONCE = 4096  # a list of all references in the process would take much of a small budget

_Bounds = tuple[list[int], list[int]]  # where each starts, in order, and how far it and those before it reach


class ForeignMemory:
    """Owns one look at the process's mappings and arrays."""

    def is_seen_by_others(self, storage: Storage, *, has_other_tensors: bool) -> bool:
        """If so, moving its contents elsewhere would cut them off. A NumPy view counts as a tensor."""
        start = address_of(storage)
        starts, rows = self._mappings
        _, permissions, _, _, inode, *_ = rows[bisect_right(starts, start) - 1]
        if "w" not in permissions:
            return False
        if permissions.endswith("s") or (has_other_tensors and inode == "0"):
            return True
        return _reaches(self._bounds[0], storage)

    def has_views(self, storage: Storage) -> bool:
        """For PyTorch's own memory: whether a DLPack export has given an array or a tensor a view."""
        return any(_reaches(bounds, storage) for bounds in self._bounds)

    @cached_property
    def _mappings(self) -> tuple[list[int], list[list[str]]]:
        rows = [line.split() for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()]
        return [int(row[0].partition("-")[0], 16) for row in rows], rows

    @cached_property
    def _bounds(self) -> tuple[_Bounds, _Bounds]:
        """Of the arrays, and of the tensors over memory that is not their own."""
        arrays, tensors = [], []
        for item in _reachable():
            with suppress(ValueError, BufferError, RuntimeError, AttributeError):  # closed, or not contiguous
                if not isinstance(item, Tensor):
                    arrays.append(_bounds_of(item))
                elif has_storage(item) and not (storage := storage_of(item)).resizable():
                    tensors.append((address_of(storage), address_of(storage) + storage.nbytes()))
        return _sorted(arrays), _sorted(tensors)


def _sorted(ranges: list[tuple[int, int]]) -> _Bounds:
    ranges.sort()
    return [low for low, _ in ranges], list(accumulate((high for _, high in ranges), max))


def _reaches(bounds: _Bounds, storage: Storage) -> bool:
    before = bisect_right(bounds[0], address_of(storage) + storage.nbytes() - 1)
    return before > 0 and bounds[1][before - 1] > address_of(storage)


def _bounds_of(buffer: Any) -> tuple[int, int]:
    if not isinstance(buffer, _BUFFERS):  # CuPy's or Numba's, whose first byte is enough to find its storage
        start = buffer.__cuda_array_interface__["data"][0]
        return start, start + 1
    array = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
    reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = array.ctypes.data + sum(step for step in reach if step < 0)
    return low, low + sum(map(abs, reach)) + array.itemsize


def _reachable() -> Iterator[Any]:
    """The arrays and tensors that Python code can get at. One that only a storage keeps is not among them."""
    kinds: dict[type, bool] = {}
    frames = [frame for top in sys._current_frames().values() for frame, _ in walk_stack(top)]
    yield from _among([value for frame in frames for value in frame.f_locals.values()], kinds)
    objects = gc.get_objects()
    for start in range(0, len(objects), _OBJECTS_AT_ONCE):
        part = objects[start : start + _OBJECTS_AT_ONCE]
        holders = (item for item in part if type(item).__name__ not in _BUFFER_HOLDERS)
        yield from _among(gc.get_referents(*holders), kinds)


def _among(found: list[object], kinds: dict[type, bool]) -> Iterator[Any]:
    """`kinds` remembers which types have memory."""
    while found:
        for kind in set(map(type, found)).difference(kinds):
            kinds[kind] = issubclass(kind, _BUFFERS) or any(
                "__cuda_array_interface__" in vars(base) for base in kind.__mro__
            )
        yield from (value for value in found if kinds[type(value)])
        # The collector does not list a dict or a tuple that holds only arrays and the like.
        found = gc.get_referents(*(v for v in found if type(v) in (dict, tuple) and not gc.is_tracked(v)))
