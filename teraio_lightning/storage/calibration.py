"""Measures a drive with reads and writes running together, since they share its bandwidth."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
from filelock import FileLock
from pydantic import PositiveFloat, TypeAdapter, ValidationError

from teraio_lightning.libc import Mapping
from teraio_lightning.storage.drive import Drive
from teraio_lightning.units import MIB

_SPAN, _THREADS = 32 * MIB, 4  # of the file, for each thread
_SECONDS = 0.5
_CACHE_SECONDS = 7 * 24 * 3600


class Speed(NamedTuple):
    """Bytes a second."""

    read: PositiveFloat
    write: PositiveFloat


_SPEED = TypeAdapter(Speed)


def measure(drive: Drive, block: int) -> Speed:
    count = max(_SPAN // block, 1)
    span = block * count
    regions = [drive.take(span) for _ in range(_THREADS)]
    buffers = [Mapping(block).view() for _ in regions]
    for buffer in buffers:
        buffer[:] = os.urandom(block)  # some drives and file systems compress

    def sweep(
        call: Callable[[memoryview, int], None], buffer: memoryview, region: int, seconds: float
    ) -> float:
        start, blocks = time.perf_counter(), 0
        while blocks < count or time.perf_counter() - start < seconds:
            call(buffer, region + blocks % count * block)
            blocks += 1
        return blocks * block / (time.perf_counter() - start)

    try:
        with ThreadPoolExecutor(_THREADS) as pool:
            # Space that was never written reads as zeros without touching the drive.
            list(pool.map(sweep, [drive.write] * _THREADS, buffers, regions, [0] * _THREADS))
            calls = [drive.read, drive.write] * (_THREADS // 2)
            rates = list(pool.map(sweep, calls, buffers, regions, [_SECONDS] * _THREADS))
    finally:
        for region in regions:
            drive.extents.give_back(region, span)
    return Speed(read=sum(rates[::2]), write=sum(rates[1::2]))


def calibrate(
    drive: Drive, block: int, on_measuring: Callable[[Path], object] = str, *, refresh: bool = False
) -> Speed:
    """The drive's speed with transfers of `block` bytes, from this user's cache while that is fresh."""
    path = _cache_file(drive, block)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock")).acquire()  # ranks would halve each other's result
    except OSError:  # no writable home, as in many containers
        on_measuring(drive.directory)
        return measure(drive, block)
    with lock:
        with suppress(OSError, ValidationError):
            if not refresh and time.time() - path.stat().st_mtime < _CACHE_SECONDS:
                return _SPEED.validate_json(path.read_bytes())
        on_measuring(drive.directory)
        speed = measure(drive, block)
        with suppress(OSError):
            path.write_bytes(_SPEED.dump_json(speed))
        return speed


def _cache_file(drive: Drive, block: int) -> Path:
    # Clusters share a home directory between hosts.
    name = f"{socket.gethostname()}-{os.fstat(drive.fd).st_dev}-{block}.json"
    return platformdirs.user_cache_path("teraio") / name
