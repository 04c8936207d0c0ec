"""The POSIX path: device memory reaches the file through aligned host buffers and O_DIRECT."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path

from teraio_lightning.backends import Device
from teraio_lightning.backends.drive import Drive
from teraio_lightning.backends.extents import PAGE
from teraio_lightning.backends.io_threads import Chunk
from teraio_lightning.libc import Mapping, io_buffer
from teraio_lightning.torch_private import Storage
from teraio_lightning.units import round_up


class StagedFile:
    """Each I/O thread has one buffer. With several threads a lane, one copies while another does I/O."""

    def __init__(self, directory: Path, device: Device) -> None:
        self.drive = Drive(directory)
        self._device = device
        self._thread = threading.local()
        self._buffers: list[tuple[Mapping, Callable[[], None]]] = []  # each with what unregisters it

    def write(self, storage: Storage, chunk: Chunk) -> None:
        address, view = self._buffer()
        self._device.download(storage, chunk.start, address, chunk.length)
        self.drive.write(view[: round_up(chunk.length, PAGE)], chunk.offset)

    def read(self, storage: Storage, chunk: Chunk) -> None:
        address, view = self._buffer()
        self.drive.read(view[: round_up(chunk.length, PAGE)], chunk.offset)
        self._device.upload(storage, chunk.start, address, chunk.length)

    def close(self) -> None:
        while self._buffers:
            self._buffers[-1][1]()
            self._buffers.pop()
        self.drive.close()

    def _buffer(self) -> tuple[int, memoryview]:
        if not hasattr(self._thread, "buffer"):
            memory = io_buffer(self._device.chunk_size)
            self._buffers.append((memory, self._device.register(memory, 0, self._device.chunk_size)))
            self._thread.buffer = memory.address, memory.view()
        buffer: tuple[int, memoryview] = self._thread.buffer
        return buffer
