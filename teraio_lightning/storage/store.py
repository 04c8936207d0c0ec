"""The tiers behind one interface: reserve a copy, write it, read it, release it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from teraio_lightning.config import Backend
from teraio_lightning.devices import Device
from teraio_lightning.errors import ConfigError
from teraio_lightning.libc import Mapping
from teraio_lightning.storage import gds, integrity
from teraio_lightning.storage.calibration import Speed, calibrate, calibrate_sustained
from teraio_lightning.storage.drive import Drive
from teraio_lightning.storage.executor import Chunk, Executor, Lane, ThreadedTransfer, Throttle
from teraio_lightning.storage.extents import PAGE
from teraio_lightning.storage.host import HostArena, StreamTransfer
from teraio_lightning.storage.staged import StagedFile
from teraio_lightning.storage.transfer import Transfer
from teraio_lightning.torch_private import Storage, profiler_label, unobserved
from teraio_lightning.units import GIB, format_size, round_up

HOST = -1  # the medium of a piece in host RAM; drives count from 0
_LONGEST_THROTTLED_CHUNK = 0.02  # seconds
_SMALLEST_WRITE_CACHE = 8 * GIB


class OffloadFile(Protocol):
    """A way for chunks to travel between the device and one drive."""

    drive: Drive
    checksums: dict[int, int] | None  # of each chunk, by its offset

    def write(self, storage: Storage, chunk: Chunk) -> None: ...
    def read(self, storage: Storage, chunk: Chunk) -> None: ...
    def close(self) -> None: ...


class Piece(NamedTuple):
    """The part of a storage that lies in one medium."""

    medium: int
    start: int  # within the storage
    offset: int  # within the medium
    length: int


# Where a storage's bytes lie outside the device: one piece, or one stripe on each drive.
Copy = tuple[Piece, ...]


class Traffic(NamedTuple):
    """Bytes moved so far."""

    ssd_read: int
    ssd_written: int
    host_read: int
    host_written: int


class Store:
    """Owns one rank's offload files and host arena, and the lanes to and from each."""

    def __init__(
        self,
        device: Device,
        directories: Sequence[Path],
        *,
        host_memory: int = 0,
        bandwidth: int | None = None,
        backend: Backend = "auto",
        checksums: bool = False,
        on_calibration: Callable[[Path], object] = str,
        shared_with: Sequence[Path] = (),
    ) -> None:
        """`shared_with` are the directories of this machine's other ranks."""
        self.device, self._bandwidth, self._all_directories = device, bandwidth, [*directories, *shared_with]
        self._on_calibration = on_calibration
        self.executor = Executor()
        self.stamped: list[tuple[str, Any, Any, int]] | None = None  # like `executor.log`, in device stamps
        self.host = HostArena(host_memory, device)
        self.files: list[OffloadFile] = []
        self.paths: list[str] = []  # for each directory, the path that its bytes take
        with ExitStack() as opened:
            for directory in directories:
                self._open(directory, backend, checksums)
                opened.callback(self.files[-1].close)
            self._close_files = opened.pop_all().close
        self._chunk_size = device.chunk_size
        if bandwidth:
            self._chunk_size = min(
                self._chunk_size, round_up(int(bandwidth * _LONGEST_THROTTLED_CHUNK), PAGE)
            )
        reading, writing = (Throttle(bandwidth) if bandwidth else None for _ in range(2))
        workers = 4 if device.runs_ahead else 2
        self._reads = [Lane("SSD read", file.read, workers, reading) for file in self.files]
        self._writes = [Lane("SSD write", file.write, workers, writing) for file in self.files]
        self._reads.append(Lane("host read", self.host.read, workers // 2))
        self._writes.append(Lane("host write", self.host.write, workers // 2))
        self._assigned = [0] * len(self.files)
        self._permanent: set[Copy] = set()

    def _open(self, directory: Path, backend: Backend, checksums: bool) -> None:
        reason = 'backend="posix"'
        if backend != "posix":
            try:
                if checksums:
                    raise gds.Unavailable("checksums are computed on the host, which GDS bypasses")
                self.files.append(gds.open_file(directory, self.device))
                self.paths.append("GPUDirect Storage")
                return
            except gds.Unavailable as error:
                reason = str(error)
        if backend == "gds":
            raise ConfigError(f'backend="gds" cannot be used in {directory}: {reason}. Use backend="auto".')
        self.files.append(StagedFile(directory, self.device, checksums))
        self.paths.append(f"POSIX through host buffers (no GDS: {reason})")

    @cached_property
    def speeds(self) -> list[Speed]:
        return [calibrate(file.drive, self.device.chunk_size, self._on_calibration) for file in self.files]

    def share_of_speed(self, volume: int = 0) -> Speed:
        """What this rank can count on from all its drives together, if it keeps `volume` bytes there."""
        speeds, drives = self.speeds, [file.drive for file in self.files]
        if volume > _SMALLEST_WRITE_CACHE * len(drives):
            speeds = [
                calibrate_sustained(drive, self.device.chunk_size, self._on_calibration) for drive in drives
            ]
        shares = [(speed, self._users_of(drive)) for speed, drive in zip(speeds, drives, strict=True)]
        totals = (sum(speed[way] / users for speed, users in shares) for way in range(2))
        return Speed(*(min(total, self._bandwidth or total) for total in totals))

    def check_space(self, size: int) -> None:
        """Raises if the tiers cannot hold `size` bytes."""
        drives = {_device_of(file.drive.directory): file.drive for file in self.files}.values()
        free = sum(drive.free_space() / self._users_of(drive) for drive in drives)
        free += sum(file.drive.size for file in self.files)
        if (needed := size - self.host.capacity) > free:
            raise ConfigError(
                f"Training needs at least {format_size(needed)} in {self.describe()}, where "
                f"{format_size(free)} is free. Free some space, or add a drive to offload_dirs."
            )

    def _users_of(self, drive: Drive) -> int:
        return sum(_device_of(other) == _device_of(drive.directory) for other in self._all_directories)

    def traffic(self) -> Traffic:
        read, written = ([lane.moved for lane in lanes] for lanes in (self._reads, self._writes))
        return Traffic(sum(read[:HOST]), sum(written[:HOST]), read[HOST], written[HOST])

    def reserve_host(self, size: int) -> Copy | None:
        offset = self.host.take(size)
        return None if offset is None else (Piece(HOST, 0, offset, size),)

    def reserve_ssd(self, size: int) -> Copy:
        """Raises OSError when a drive is full."""
        pieces: list[Piece] = []
        try:
            start = 0
            for medium, length in self._stripes(size):
                pieces.append(Piece(medium, start, self.files[medium].drive.take(length), length))
                self._assigned[medium] += length
                start += length
        except OSError:
            self.release(tuple(pieces))
            raise
        return tuple(pieces)

    def _stripes(self, size: int) -> list[tuple[int, int]]:
        """Loads each drive in proportion to its speed: within a large storage, and across small ones."""
        if len(self.files) == 1:
            return [(0, size)]
        weights = [min(speed) for speed in self.speeds]
        if size < self._chunk_size * len(weights):
            return [(min(range(len(weights)), key=lambda m: (self._assigned[m] + size) / weights[m]), size)]
        lengths = [int(size * weight / sum(weights)) // PAGE * PAGE for weight in weights[:-1]]
        return [(medium, length) for medium, length in enumerate([*lengths, size - sum(lengths)]) if length]

    def release(self, copy: Copy) -> None:
        for piece in () if copy in self._permanent else copy:
            medium = self.host if piece.medium == HOST else self.files[piece.medium].drive
            medium.extents.give_back(piece.offset, piece.length)

    def map_for_good(self, copy: Copy) -> Storage:
        """A private mapping of a copy on the SSD. Its space, and its checksums, outlive the store."""
        self._permanent.add(copy)
        mapping = self._map_files(copy, shared=False)
        checksums = [
            (chunk.start, chunk.length, known[chunk.offset])
            for piece in copy
            if (known := self.files[piece.medium].checksums) is not None
            for chunk in self._chunks(piece)
        ]
        if checksums:
            integrity.expect(mapping, self._map_files(copy, shared=False), checksums)
        return mapping.storage()

    def write(
        self, storage: Callable[[], Storage | None], copy: Copy, priority: float, owner: Any
    ) -> Transfer:
        return self._submit(self._writes, storage, copy, priority, owner)

    def read(
        self, storage: Callable[[], Storage | None], copy: Copy, priority: float, owner: Any
    ) -> Transfer:
        return self._submit(self._reads, storage, copy, priority, owner)

    def _submit(
        self,
        lanes: list[Lane],
        storage: Callable[[], Storage | None],
        copy: Copy,
        priority: float,
        owner: Any,
    ) -> Transfer:
        if copy[0].medium == HOST and self.device.runs_ahead:
            return self._queue(lanes[HOST], storage(), copy[0], owner)
        parts = [(lanes[piece.medium], self._chunks(piece)) for piece in copy]
        with profiler_label(f"teraio: start {parts[0][0].name}"):
            transfer = ThreadedTransfer(self.executor, storage, self.device.fence(), parts, owner)
            self.executor.submit(transfer, priority)
        return transfer

    def _queue(self, lane: Lane, storage: Storage | None, piece: Piece, owner: Any) -> Transfer:
        assert storage is not None
        with profiler_label(f"teraio: start {lane.name}"), unobserved():
            pieces = self.host.pieces(Chunk(0, piece.offset, piece.length))
            first, last = self.device.queue_copies(storage, pieces, to_host=lane is self._writes[HOST])
        lane.moved += piece.length
        if self.stamped is not None:
            self.stamped.append((lane.name, first, last, piece.length))
        return StreamTransfer(self.device, last, owner)

    def _chunks(self, piece: Piece) -> list[Chunk]:
        medium, start, offset, length = piece
        step = self.device.chunk_size if medium == HOST else self._chunk_size
        return [Chunk(start + at, offset + at, min(step, length - at)) for at in range(0, length, step)]

    def map(self, copy: Copy, *, shared: bool) -> Storage:
        """The copy as a CPU storage that takes no RAM of its own.

        Writes to a `shared` one reach the copy. A copy in host RAM is always shared.
        """
        if copy[0].medium == HOST:
            arena: Storage = self.host.memory.storage()[copy[0].offset : copy[0].offset + copy[0].length]
            return arena
        return self._map_files(copy, shared=shared).storage()

    def _map_files(self, copy: Copy, *, shared: bool) -> Mapping:
        mapping = Mapping(sum(piece.length for piece in copy))
        for medium, start, offset, length in copy:
            mapping.show_file(start, length, self.files[medium].drive.fd, offset, shared=shared)
        return mapping

    def describe(self) -> str:
        return ", ".join(str(file.drive.directory) for file in self.files)

    def close(self) -> None:
        self.executor.close()
        if not self.executor.hung:  # a thread that wakes up later must not find its descriptor reused
            self.host.close()
            for medium, file in enumerate(self.files):
                file.drive.keep_only(
                    (p.offset, p.length) for c in self._permanent for p in c if p.medium == medium
                )
            self._close_files()


def _device_of(directory: Path) -> int:
    """Another rank's directory may not exist yet."""
    return next(path for path in (directory, *directory.parents) if path.exists()).stat().st_dev
