"""Tells whether something besides its tensors can see a storage that PyTorch did not allocate."""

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

from teraio_lightning.torch_private import Storage, address_of

_BUFFERS = (np.ndarray, bytearray, memoryview, mmap.mmap)
_BUFFER_HOLDERS = ("memoryview", "managedbuffer")  # listed by the collector even if only a storage has them
_OBJECTS_AT_ONCE = 4096  # a list of all references in the process would take much of a small budget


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
        lows, highs = self._arrays
        before = bisect_right(lows, start + storage.nbytes() - 1)
        return before > 0 and highs[before - 1] > start

    @cached_property
    def _mappings(self) -> tuple[list[int], list[list[str]]]:
        rows = [line.split() for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()]
        return [int(row[0].partition("-")[0], 16) for row in rows], rows

    @cached_property
    def _arrays(self) -> tuple[list[int], list[int]]:
        """Where each starts, in order, and how far it and those before it reach."""
        bounds = []
        for buffer in _reachable_buffers():
            with suppress(ValueError, BufferError):  # closed, or not contiguous
                array = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
                reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
                low = array.ctypes.data + sum(step for step in reach if step < 0)
                bounds.append((low, low + sum(map(abs, reach)) + array.itemsize))
        bounds.sort()
        return [low for low, _ in bounds], list(accumulate((high for _, high in bounds), max))


def _reachable_buffers() -> Iterator[np.ndarray | bytearray | memoryview | mmap.mmap]:
    """Those that Python code can get at. One that only a storage keeps alive is not among them."""
    frames = [frame for top in sys._current_frames().values() for frame, _ in walk_stack(top)]
    yield from _buffers_among([value for frame in frames for value in frame.f_locals.values()])
    objects = gc.get_objects()
    for start in range(0, len(objects), _OBJECTS_AT_ONCE):
        part = objects[start : start + _OBJECTS_AT_ONCE]
        holders = (item for item in part if type(item).__name__ not in _BUFFER_HOLDERS)
        yield from _buffers_among(gc.get_referents(*holders))


def _buffers_among(found: list[object]) -> Iterator[Any]:
    while found:
        yield from (value for value in found if issubclass(type(value), _BUFFERS))
        # The collector does not list a dict or a tuple that holds only arrays and the like.
        found = gc.get_referents(*(v for v in found if type(v) in (dict, tuple) and not gc.is_tracked(v)))
