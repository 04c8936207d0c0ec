"""The few C library calls that Python's own modules do not offer."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_PUNCH_HOLE_KEEP_SIZE = 0x03
_SIGACTION_SIZE = 256  # more than `struct sigaction` takes anywhere

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]


class Mapping:
    """Page-aligned memory, parts of which can show files.

    Python's `mmap` of a file would hold a descriptor, and cannot join several files. It only owns the range
    here, so that unmapping runs no Python: what a signal handler raises in a finalizer would be lost.
    """

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        self.address: int = np.frombuffer(self._memory, np.uint8).ctypes.data

    def show_file(self, start: int, length: int, fd: int, offset: int) -> None:
        """Writes to the memory do not reach the file."""
        flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        if (
            _libc.mmap(self.address + start, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
            == -1
        ):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))

    def view(self) -> memoryview:
        return memoryview(self._memory)

    def storage(self) -> torch.UntypedStorage:
        """A storage that keeps this mapping alive."""
        return torch.frombuffer(self._memory, dtype=torch.uint8).untyped_storage()


def io_buffer(size: int) -> Mapping:
    """In huge pages where the kernel has them: direct I/O looks up and pins each page on every call."""
    memory = Mapping(size)
    use_huge_pages(memory.address, size)
    return memory


def use_huge_pages(address: int, size: int) -> None:
    _libc.madvise(address, size, mmap.MADV_HUGEPAGE)


def hide_from_children(address: int, size: int) -> None:
    _libc.madvise(address, size, mmap.MADV_DONTFORK)


def show_to_children(address: int, size: int) -> None:
    _libc.madvise(address, size, mmap.MADV_DOFORK)


def discard(address: int, size: int) -> None:
    """Gives RAM back to the system. The range stays mapped, and reads as zeros."""
    _libc.madvise(address, size, mmap.MADV_DONTNEED)


def punch_hole(fd: int, offset: int, length: int) -> None:
    """Gives disk space back. Where the file system cannot, it comes back when the file closes."""
    _libc.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, offset, length)


def trim_heap() -> None:
    _libc.malloc_trim(0)


@contextmanager
def keeping_signal_action(number: int) -> Iterator[None]:
    """`signal.signal` also resets the signal's flags, and replaces a handler that C code has installed."""
    action = ctypes.create_string_buffer(_SIGACTION_SIZE)
    _libc.sigaction(number, None, action)
    yield
    _libc.sigaction(number, action, None)
