"""One offload directory: a private, nameless file, and its space."""

from __future__ import annotations

import fcntl
import os
import shutil
import struct
import tempfile
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from teraio_lightning import libc
from teraio_lightning.backends.extents import Extents, gaps
from teraio_lightning.errors import ConfigError
from teraio_lightning.mounts import drawback
from teraio_lightning.units import MIB, round_up

_GROWTH = 64 * MIB
_GET_FLAGS, _SET_FLAGS, _NO_COPY_ON_WRITE = 0x80086601, 0x40086602, 0x800000  # as `chattr +C` uses them


class Drive:
    """Owns one offload file and its space."""

    def __init__(self, directory: Path, while_named: Callable[[str], None] | None = None) -> None:
        """`while_named` receives the file's path just before that is removed."""
        self.directory = directory
        self.extents = Extents()
        self.size = 0
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self.fd, path = tempfile.mkstemp(prefix="teraio-", dir=directory)
        except OSError as error:
            raise ConfigError(
                f"Cannot create an offload file in {directory}: {error.strerror}. "
                "Set offload_dirs to a writable directory on an SSD, such as /var/tmp."
            ) from None
        # btrfs would buffer O_DIRECT writes unseen; other file systems refuse the flag.
        with suppress(OSError):
            (flags,) = struct.unpack("i", fcntl.ioctl(self.fd, _GET_FLAGS, bytes(4)))
            fcntl.ioctl(self.fd, _SET_FLAGS, struct.pack("i", flags | _NO_COPY_ON_WRITE))
        try:
            if while_named:
                while_named(path)
        except BaseException:
            os.close(self.fd)
            raise
        finally:
            os.unlink(path)  # from here on the kernel frees the space, however the process ends
        problem = drawback(directory)
        try:
            fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_DIRECT)
        except OSError:
            problem = problem or f"{directory} does not support O_DIRECT, so offloading fills the page cache."
        if problem:
            warnings.warn(f"{problem} Set offload_dirs to a directory on a local SSD.", stacklevel=2)

    def free_space(self) -> int:
        return shutil.disk_usage(self.directory).free

    def take(self, size: int) -> int:
        """Reserves file space, so that a full disk shows here and not halfway through a write."""
        offset = self.extents.take(size)
        if self.extents.end > self.size:
            grown = round_up(self.extents.end, _GROWTH)
            try:
                os.posix_fallocate(self.fd, self.size, grown - self.size)
            except OSError:
                self.extents.give_back(offset, size)
                raise
            self.size = grown
        return offset

    def shrink(self) -> None:
        """Gives back the disk space beyond the last range in use."""
        self.size = min(self.size, round_up(self.extents.end, _GROWTH))
        os.ftruncate(self.fd, self.size)

    def write(self, data: memoryview, offset: int) -> None:
        self._repeat(os.pwritev, data, offset)

    def read(self, into: memoryview, offset: int) -> None:
        self._repeat(os.preadv, into, offset)

    def _repeat(
        self, call: Callable[[int, list[memoryview], int], int], view: memoryview, offset: int
    ) -> None:
        done = 0
        while done < len(view):
            count = call(self.fd, [view[done:]], offset + done)
            if count <= 0:
                raise OSError(f"the transfer stopped after {done} of {len(view)} bytes")
            done += count

    def keep_only(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Gives back the disk space outside some ranges, whose mappings will keep the file alive."""
        for start, length in gaps(ranges, self.size):
            libc.punch_hole(self.fd, start, length)

    def close(self) -> None:
        descriptor, self.fd = self.fd, -1
        if descriptor >= 0:
            os.close(descriptor)
