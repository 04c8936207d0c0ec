"""The host RAM tier."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from teraio_lightning.backends import Device
from teraio_lightning.backends.extents import PAGE, Extents
from teraio_lightning.backends.io_threads import Chunk
from teraio_lightning.backends.transfer import Transfer
from teraio_lightning.errors import ConfigError
from teraio_lightning.libc import Mapping
from teraio_lightning.torch_private import Storage
from teraio_lightning.units import MIB, format_size, round_up

_SLAB = 64 * MIB  # pinned at a time, since the driver holds up kernel launches meanwhile
_SLABS_AHEAD = 4
_MEASURED_COPIES = 4  # in a row


class StreamTransfer(Transfer):
    """Owns the event that follows a copy to or from pinned memory."""

    on_stream = True

    def __init__(self, device: Device, done: Any, owner: Any) -> None:
        self._device, self._done, self.owner = device, done, owner

    def wait(self) -> None:
        for stream in self._device.streams():
            stream.wait_event(self._done)

    def expedite(self) -> None:
        """A stream keeps its order."""

    def cancel(self) -> bool:
        self.wait()
        return True


class HostArena:
    """Owns one range of RAM. A thread of its own pins that slab by slab, a little ahead of its use."""

    def __init__(self, capacity: int, device: Device) -> None:
        self.capacity = capacity
        self.extents = Extents(capacity)
        self._device = device
        try:
            self.memory = Mapping(round_up(capacity + 1, PAGE))
        except (OSError, OverflowError):
            raise ConfigError(
                f"host_memory is {format_size(capacity)}, more than this machine can provide. "
                'Give a smaller size, or a share of the free RAM such as "50%".'
            ) from None
        self._pinning = ThreadPoolExecutor(1, "teraio pinning")
        self._slabs: list[Future[None]] = []
        self._unregister: list[Callable[[], None]] = []
        self._refused = False

    def take(self, size: int) -> int | None:
        offset = self.extents.take(size)
        wanted = 0 if offset is None else min(self.extents.end + _SLABS_AHEAD * _SLAB, self.capacity)
        while (start := len(self._slabs) * _SLAB) < wanted:
            try:
                self._slabs.append(self._pinning.submit(self._pin, start))
            except RuntimeError:  # Python has stopped its thread pools, and an exit handler is still at work
                self._slabs.append(unpinned := Future[None]())
                unpinned.set_result(None)
        return offset

    def write(self, storage: Storage, chunk: Chunk) -> None:
        for start, address, length in self.pieces(chunk):
            self._device.download(storage, start, address, length)

    def read(self, storage: Storage, chunk: Chunk) -> None:
        for start, address, length in self.pieces(chunk):
            self._device.upload(storage, start, address, length)

    def close(self) -> None:
        self._pinning.shutdown(cancel_futures=True)
        self._device.finish_copies()
        while self._unregister:
            self._unregister.pop()()
        self.__dict__.pop("memory", None)

    def pieces(self, chunk: Chunk) -> Iterator[tuple[int, int, int]]:
        """One copy cannot span two pinned ranges."""
        offset, stop = chunk.offset, chunk.offset + chunk.length
        while offset < stop:
            self._slabs[offset // _SLAB].result()
            length = min(round_up(offset + 1, _SLAB), stop) - offset
            yield chunk.start + offset - chunk.offset, self.memory.address + offset, length
            offset += length

    def _pin(self, start: int) -> None:
        if self._refused:
            return
        size = min(_SLAB, round_up(self.capacity - start, PAGE))
        try:
            self._unregister.append(self._device.register(self.memory, start, size))
        except OSError as error:
            self._refused = True
            warnings.warn(
                f"Only {format_size(start)} of the host tier is pinned: {error.strerror}. Transfers to the "
                "rest are slower. Lower host_memory to that size.",
                stacklevel=1,
            )


def measure_host_link(device: Device, size: int) -> float:
    """Bytes a second from host RAM into `size` bytes of device memory."""
    memory, seconds = Mapping(size), []
    with ExitStack() as stack:
        storage = device.allocate(size)
        stack.callback(device.register(memory, 0, size))
        for _ in range(4):
            device.fall_behind()
            stamps = device.queue_copies(
                storage, [(0, memory.address, size)] * _MEASURED_COPIES, to_host=False
            )
            seconds.append(device.seconds_between(*stamps))
    return size * _MEASURED_COPIES / max(min(seconds), 1e-9)
