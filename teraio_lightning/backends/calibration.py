"""Measures a drive each way alone, and both ways together, since reads and writes share its time."""

from __future__ import annotations

import os
import socket
import time
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import platformdirs
from filelock import FileLock
from pydantic import PositiveFloat, TypeAdapter, ValidationError

from teraio_lightning.backends.drive import Drive
from teraio_lightning.errors import ConfigError
from teraio_lightning.libc import io_buffer
from teraio_lightning.units import MIB

_SPAN, _THREADS = 32 * MIB, 4  # of the file, for each thread
_SECONDS = 0.25  # for each of the three
_SUSTAINED_SPAN = 4096 * MIB
_SUSTAINED_TAIL = 0.1  # of the time spent writing, over which the rate is taken
_CACHE_SECONDS = 7 * 24 * 3600


class Speed(NamedTuple):
    """Bytes a second: each way alone, and both ways together."""

    read: PositiveFloat
    write: PositiveFloat
    read_beside: PositiveFloat
    write_beside: PositiveFloat

    @property
    def duplex(self) -> float:
        """As in the planner's `Machine`."""
        return min(max(self.read_beside / self.read + self.write_beside / self.write, 1), 2)


_SPEED = TypeAdapter(Speed)


def measure(drive: Drive, block: int) -> Speed:
    count = max(_SPAN // block, 1)
    span = block * count
    start = drive.take(span * _THREADS)
    regions = range(start, start + span * _THREADS, span)
    buffers = [io_buffer(block).view() for _ in regions]
    for buffer in buffers:
        buffer[:] = os.urandom(block)  # some drives and file systems compress

    def sweep(
        call: Callable[[memoryview, int], None], buffer: memoryview, region: int, seconds: float
    ) -> float:
        began, blocks = time.perf_counter(), 0
        while blocks < count or time.perf_counter() - began < seconds:
            call(buffer, region + blocks % count * block)
            blocks += 1
        return blocks * block / (time.perf_counter() - began)

    try:
        with ThreadPoolExecutor(_THREADS) as pool:
            # Space that was never written reads as zeros without touching the drive.
            list(pool.map(sweep, [drive.write] * _THREADS, buffers, regions, [0] * _THREADS))
            reads, writes, both = (
                list(pool.map(sweep, calls * (_THREADS // 2), buffers, regions, [_SECONDS] * _THREADS))
                for calls in ([drive.read] * 2, [drive.write] * 2, [drive.read, drive.write])
            )
    finally:
        drive.extents.give_back(start, span * _THREADS)
    return Speed(sum(reads), sum(writes), sum(both[::2]), sum(both[1::2]))


def measure_sustained_writes(
    drive: Drive, block: int, seconds: float, on_progress: Callable[[float], object]
) -> float:
    """Goes round a bounded range, since WSL2's virtual disk overstates its free space and never shrinks."""
    buffer, count = io_buffer(block).view(), max(_SPAN * _THREADS // block, 1)
    buffer[:] = os.urandom(block)
    size = block * count
    regions = max(min(_SUSTAINED_SPAN, drive.free_space() // 2) // size, 1)
    start, ends = drive.take(regions * size), [time.perf_counter()]
    try:
        with ThreadPoolExecutor(_THREADS) as pool:
            while len(ends) == 1 or ends[-1] - ends[0] < seconds:
                region = start + len(ends) % regions * size
                list(pool.map(partial(drive.write, buffer), range(region, region + size, block)))
                ends.append(time.perf_counter())
                on_progress(ends[-1] - ends[-2])
    finally:
        drive.extents.give_back(start, regions * size)
        drive.shrink()
    first = min(bisect(ends, ends[-1] - (ends[-1] - ends[0]) * _SUSTAINED_TAIL), len(ends) - 2)
    return (len(ends) - 1 - first) * size / (ends[-1] - ends[first])


def calibrate(
    drive: Drive, block: int, on_measuring: Callable[[Path], object] = str, *, refresh: bool = False
) -> Speed:
    """The drive's speed with transfers of `block` bytes, while its write cache lasts.

    Filling that cache would take minutes and hundreds of gigabytes, so training learns the rest as it writes.
    """

    def measured() -> Speed:
        on_measuring(drive.directory)
        try:
            return measure(drive, block)
        except OSError as error:
            raise ConfigError(
                f"Cannot measure the drive under {drive.directory}: {error.strerror or error}. "
                "Free some space there, or choose another drive with offload_dirs."
            ) from None

    # Clusters share a home directory between hosts.
    name = f"{socket.gethostname()}-{os.fstat(drive.fd).st_dev}-{block}.json"
    path = platformdirs.user_cache_path("teraio") / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock")).acquire()  # ranks would halve each other's result
    except OSError:  # no writable home, as in many containers
        return measured()
    with lock:
        with suppress(OSError, ValidationError):
            if not refresh and time.time() - path.stat().st_mtime < _CACHE_SECONDS:
                return _SPEED.validate_json(path.read_bytes())
        speed = measured()
        with suppress(OSError):
            path.write_bytes(_SPEED.dump_json(speed))
        return speed
