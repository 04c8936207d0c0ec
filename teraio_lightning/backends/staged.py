"""The POSIX path: device memory reaches the file through aligned host buffers and O_DIRECT."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from teraio_lightning.backends import Device, Fence
from teraio_lightning.backends.drive import Drive
from teraio_lightning.backends.extents import PAGE
from teraio_lightning.backends.io_threads import Chunk
from teraio_lightning.libc import Mapping, io_buffer
from teraio_lightning.torch_private import Storage
from teraio_lightning.units import round_up

_FIRST_BUFFERS, _MOST_BUFFERS = 8, 64


class StagedFile:
    """Owns the buffers. With several threads a lane, one copies while another does I/O.

    A GPU's copy engine serves the host tier's stream for as long as that has copies ready, so an upload from
    here may wait a long time. Its thread therefore goes on to read the next chunk, into another buffer.
    """

    def __init__(self, directory: Path, device: Device) -> None:
        self.drive = Drive(directory)
        self._device = device
        self._free: list[Mapping] = []
        self._allowed = threading.Semaphore(_MOST_BUFFERS)
        self._unregister: list[Callable[[], None]] = []

    def prepare(self) -> None:
        """Pins the usual buffers now, before the host tier takes all that the driver allows."""
        self._free += [self._new_buffer() for _ in range(_FIRST_BUFFERS - len(self._unregister))]

    def write(self, storage: Storage, chunk: Chunk) -> None:
        buffer = self._take()
        try:
            self._device.download(storage, chunk.start, buffer.address, chunk.length)
            self.drive.write(buffer.view()[: round_up(chunk.length, PAGE)], chunk.offset)
        finally:
            self._give_back(buffer)

    def read(self, storage: Storage, chunk: Chunk) -> Fence | None:
        buffer, arrived = self._take(), None
        try:
            self.drive.read(buffer.view()[: round_up(chunk.length, PAGE)], chunk.offset)
            arrived = self._device.upload(storage, chunk.start, buffer.address, chunk.length)
        finally:
            if arrived is None:
                self._give_back(buffer)
        return arrived and partial(self._give_back, buffer, arrived)

    def close(self) -> None:
        while self._unregister:
            self._unregister[-1]()
            self._unregister.pop()
        self._free.clear()
        self.drive.close()

    def _take(self) -> Mapping:
        self._allowed.acquire()
        try:
            return self._free.pop()
        except IndexError:
            return self._new_buffer()

    def _give_back(self, buffer: Mapping, after: Fence | None = None) -> None:
        try:
            if after:
                after()
        finally:
            self._free.append(buffer)
            self._allowed.release()

    def _new_buffer(self) -> Mapping:
        buffer = io_buffer(self._device.chunk_size)
        with suppress(OSError):  # the driver pins no more, and copies are then slower
            self._unregister.append(self._device.register(buffer, 0, self._device.chunk_size))
        return buffer
