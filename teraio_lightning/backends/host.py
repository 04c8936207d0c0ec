"""The host RAM tier."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from statistics import median
from threading import Thread

from teraio_lightning import libc
from teraio_lightning.backends import Device
from teraio_lightning.backends.calibration import Speed
from teraio_lightning.backends.extents import PAGE, gaps
from teraio_lightning.backends.workers import Jobs, start_worker
from teraio_lightning.errors import ConfigError
from teraio_lightning.gate.library import native
from teraio_lightning.libc import Mapping
from teraio_lightning.units import MIB, format_size, round_up

_SLAB = 64 * MIB  # pinned at a time, since the driver holds up kernel launches meanwhile
_SLABS_AHEAD = 4
_USABLE, _AMPLE = 0.97, 0.8  # of the capacity
_MEASURED_COPIES = 4  # in a row


class HostArena:
    """Owns one range of RAM. A thread of its own pins that slab by slab, a little ahead of its use.

    The gate hands out its room, and copies to and from it (gate/link.h).
    """

    def __init__(self, capacity: int, device: Device, largest: int = 0) -> None:
        """The capacity follows the system's free RAM up to `largest`, for which addresses are reserved."""
        self.capacity, self.largest = capacity, max(largest, capacity)
        self._device, self.slab_size = device, _SLAB
        try:
            self.memory = Mapping(round_up(self.largest + 1, PAGE))
        except (OSError, OverflowError):
            raise ConfigError(
                f"host_memory is {format_size(capacity)}, more than this machine can provide. "
                'Give a smaller size, or a share of the free RAM such as "50%".'
            ) from None
        self._to_pin: Jobs = SimpleQueue()
        self._pinning: Thread | None = None
        self._may_pin = True
        self._slabs: list[Future[Callable[[], object]]] = []  # each gives what unpins it
        self.is_partly_unpinned = False

    @property
    def usable(self) -> int:
        """What a plan may count on, since the arena fragments."""
        return int(self.capacity * _USABLE)

    @property
    def is_ample(self) -> bool:
        return bool(native.end_of_copies() < self.capacity * _AMPLE)

    @property
    def taken(self) -> int:
        """From the system, whether in use or not."""
        return min(len(self._slabs) * _SLAB, self.largest)

    def page_lock(self, end: int) -> int:
        """Returns once the tier can be used up to `end`, with how far it can."""
        wanted = min(end + _SLABS_AHEAD * _SLAB, self.capacity)
        while (start := len(self._slabs) * _SLAB) < wanted:
            slab = Future[Callable[[], object]]()
            if self._may_pin:
                self._pinning = self._pinning or start_worker("pinning", self._to_pin)
                self._to_pin.put(partial(self._pin_for, slab, start))
            else:
                slab.set_result(tuple)
            self._slabs.append(slab)
        self._slabs[(end - 1) // _SLAB].result()  # the thread takes them in order
        return round_up(end, _SLAB)

    def give_back(self) -> None:
        """Returns the slabs beyond the capacity and the last copy to the system."""
        start = round_up(max(self.capacity, native.end_of_copies()), _SLAB)
        self._unpin_from(start)
        libc.discard(self.memory.address + start, max(self.largest - start, 0))

    def stop_pinning(self) -> None:
        """Later slabs stay unpinned. A thread that is inside the driver when Python exits can abort it."""
        self._may_pin = False
        if pinning := self._pinning:
            self._pinning = None
            self._to_pin.put(None)
            pinning.join()

    def close(self, kept: Iterable[tuple[int, int]]) -> None:
        """Tensors go on using the ranges in `kept`, and with them the mapping."""
        for slab in self._slabs:
            slab.cancel()
        self.stop_pinning()
        self._unpin_from(0)
        if memory := self.__dict__.pop("memory", None):
            for start, length in gaps(kept, self.largest):
                libc.discard(memory.address + start, length)

    def _unpin_from(self, start: int) -> None:
        self._device.finish_copies()
        while len(self._slabs) * _SLAB > start:
            if not self._slabs[-1].cancelled():
                self._slabs[-1].result()()
            self._slabs.pop()

    def _pin_for(self, slab: Future[Callable[[], object]], start: int) -> None:
        if slab.set_running_or_notify_cancel():
            try:
                slab.set_result(self._pin(start))
            except BaseException as error:
                slab.set_exception(error)

    def _pin(self, start: int) -> Callable[[], object]:
        try:
            if not self.is_partly_unpinned:
                return self._device.register(
                    self.memory, start, min(_SLAB, round_up(self.largest - start, PAGE))
                )
        except OSError as error:
            self.is_partly_unpinned = True
            warnings.warn(
                f"Only {format_size(start)} of the host tier is page-locked: {error.strerror}. Transfers "
                "to the rest are slower.",
                stacklevel=1,
            )
        return tuple


def measure_host_link(device: Device, size: int, *, pinned: bool = True) -> Speed:
    """Between host RAM and `size` bytes of device memory. Reads are uploads."""
    memory = Mapping(size)
    pieces = [(0, memory.address, size)] * _MEASURED_COPIES

    def rate(*, to_host: bool, beside: bool) -> float:
        seconds = []
        for _ in range(4):
            device.fall_behind()
            if beside:  # with twice as much, so that it lasts
                device.queue_copies(storage, 2 * pieces, to_host=not to_host)
            seconds.append(device.seconds_between(*device.queue_copies(storage, pieces, to_host=to_host)))
            device.finish_copies()
        return size * _MEASURED_COPIES / max(median(seconds), 1e-9)

    with ExitStack() as stack:
        storage = device.allocate(size)
        with suppress(OSError):  # then most of the tier is not pinned either
            if pinned:
                stack.callback(device.register(memory, 0, size))
        return Speed._make(rate(to_host=way, beside=both) for both in (False, True) for way in (False, True))
