"""The drives behind one interface: reserve a copy, write it, read it, release it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from operator import truediv
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from teraio_lightning.backends import Device, Fence, gds, integrity
from teraio_lightning.backends.calibration import Speed, calibrate
from teraio_lightning.backends.copies import HOST, Copy, Piece
from teraio_lightning.backends.drive import Drive
from teraio_lightning.backends.extents import PAGE
from teraio_lightning.backends.forks import Forks
from teraio_lightning.backends.host import HostArena
from teraio_lightning.backends.io_threads import Chunk, IoThreads, Lane, Throttle, Transfer
from teraio_lightning.backends.staged import StagedFile
from teraio_lightning.config import Backend
from teraio_lightning.errors import ConfigError
from teraio_lightning.libc import Mapping
from teraio_lightning.torch_private import Storage, profiler_label
from teraio_lightning.units import format_size, round_up

_LONGEST_THROTTLED_CHUNK = 0.02  # seconds


class OffloadFile(Protocol):
    """A way for chunks to travel between the device and one drive."""

    drive: Drive

    def write(self, storage: Storage, chunk: Chunk) -> None: ...
    def read(self, storage: Storage, chunk: Chunk) -> Fence | None: ...
    def close(self) -> None: ...


class Traffic(NamedTuple):
    """Bytes moved so far."""

    ssd_read: int
    ssd_written: int
    host_read: int
    host_written: int


class Store:
    """Owns one rank's offload files and host arena, and the lanes to and from each file."""

    def __init__(
        self,
        device: Device,
        directories: Sequence[Path],
        *,
        host_memory: int = 0,
        most_host_memory: int = 0,
        bandwidth: int | None = None,
        backend: Backend = "auto",
        checksums: bool = True,
        on_calibration: Callable[[Path], object] = str,
        shared_with: Sequence[Path] = (),
    ) -> None:
        """`shared_with` are the directories of this machine's other ranks."""
        self.device, self._bandwidth, self._all_directories = device, bandwidth, [*directories, *shared_with]
        self._on_calibration, self._checksums = on_calibration, checksums
        self.verifier, self.forks = integrity.DeviceVerifier(device), Forks()
        self.threads = IoThreads()
        self.host = HostArena(host_memory, device, most_host_memory)
        self.files: list[OffloadFile] = []
        self.paths: list[str] = []  # for each directory, the path that its bytes take
        with ExitStack() as opened:
            for directory in directories:
                self._open(directory, backend)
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
        self._assigned = [0] * len(self.files)
        self._reserved: set[Copy] = set()
        self._lent: list[Copy] = []  # released, but a forked child may still read them
        self._exits = 0  # of such children, when `_lent` was last looked through

    def _open(self, directory: Path, backend: Backend) -> None:
        reason = 'backend="posix"'
        if backend != "posix":
            try:
                self.files.append(gds.open_file(directory, self.device))
                self.paths.append("GPUDirect Storage")
                return
            except gds.Unavailable as error:
                reason = str(error)
        if backend == "gds":
            raise ConfigError(f'backend="gds" cannot be used in {directory}: {reason}. Use backend="auto".')
        self.files.append(StagedFile(directory, self.device))
        self.paths.append(f"POSIX through host buffers (no GDS: {reason})")

    @cached_property
    def speeds(self) -> list[Speed]:
        return [calibrate(file.drive, self.device.chunk_size, self._on_calibration) for file in self.files]

    def share_of_speed(self) -> Speed:
        """What this rank can count on from all its drives together."""
        users = [self._users_of(file.drive) for file in self.files]
        totals = (sum(map(truediv, rates, users)) for rates in zip(*self.speeds, strict=True))
        return Speed._make(min(total, self._bandwidth or total) for total in totals)

    def check_space(self, size: int) -> None:
        """Raises if the tiers cannot hold `size` bytes."""
        drives = {_device_of(file.drive.directory): file.drive for file in self.files}.values()
        free = sum(drive.free_space() / self._users_of(drive) for drive in drives)
        free += sum(file.drive.size for file in self.files)
        if not self.files and size > self.host.capacity:
            raise ConfigError(self.lack_of_ram(size))
        if (needed := size - self.host.capacity) > free:
            raise ConfigError(
                f"Training needs at least {format_size(needed)} in {self.describe()}, where "
                f"{format_size(free)} is free. Free some space, or add a drive to offload_dirs."
            )

    def lack_of_ram(self, needed: int) -> str:
        return (
            f'With offload_dirs="none", this job needs at least {format_size(needed)} of host RAM, and the '
            f"host tier has {format_size(self.host.capacity)}. Raise host_memory, or name a directory on an "
            "SSD. `teraio estimate` gives the figure for a whole step."
        )

    def _users_of(self, drive: Drive) -> int:
        return sum(_device_of(other) == _device_of(drive.directory) for other in self._all_directories)

    def traffic(self) -> Traffic:
        """To and from the drives. `Residency.traffic` adds the host tier's."""
        read, written = (sum(lane.moved for lane in lanes) for lanes in (self._reads, self._writes))
        return Traffic(read, written, 0, 0)

    def page_lock(self, end: int) -> int:
        """See `HostArena.page_lock`. The drives' buffers go first, in case the driver locks only so much."""
        if self.device.runs_ahead and not self.host.taken:
            for file in self.files:
                if isinstance(file, StagedFile):
                    file.prepare()
        return self.host.page_lock(end)

    def keep_in_host(self, ranges: Iterable[tuple[int, int]]) -> Copy:
        """Makes a permanent copy of these starts and lengths of the host tier."""
        self._reserved.add(copy := Copy([], permanent=True))
        for offset, length in ranges:
            copy.pieces.append(Piece(HOST, copy.size, offset, length))
        return copy

    def reserve_ssd(self, size: int) -> Copy:
        """Raises OSError when a drive is full."""
        self.forks.note_exits()
        if self.forks.exits > self._exits:
            lent, self._lent, self._exits = self._lent, [], self.forks.exits
            for copy in lent:
                self.release(copy)
        self._reserved.add(copy := Copy([], self.forks.generation))
        try:
            start = 0
            for medium, length in self._stripes(size):
                copy.pieces.append(Piece(medium, start, self.files[medium].drive.take(length), length))
                self._assigned[medium] += length
                start += length
        except OSError:
            self.release(copy)
            raise
        return copy

    def _stripes(self, size: int) -> list[tuple[int, int]]:
        """Loads each drive in proportion to its speed: within a large storage, and across small ones."""
        if len(self.files) == 1:
            return [(0, size)]
        weights = [min(speed.read, speed.write) for speed in self.speeds]
        if size < self._chunk_size * len(weights):
            return [(min(range(len(weights)), key=lambda m: (self._assigned[m] + size) / weights[m]), size)]
        lengths = [int(size * weight / sum(weights)) // PAGE * PAGE for weight in weights[:-1]]
        return [(medium, length) for medium, length in enumerate([*lengths, size - sum(lengths)]) if length]

    def release(self, copy: Copy) -> None:
        if copy.pieces and self.forks.may_read(copy):
            self._lent.append(copy)
        elif copy in self._reserved and not copy.permanent:
            self._reserved.remove(copy)
            for piece in copy.pieces:
                self.files[piece.medium].drive.extents.give_back(piece.offset, piece.length)

    def cancel_transfers(self) -> None:
        self.threads.cancel_all()
        self.device.finish_copies()

    def keep_only(self, copies: Container[Copy]) -> None:
        """Releases all others, and rebuilds the free lists, which an exception may have left half updated."""
        others = [copy for copy in self._reserved if copy not in copies]
        self._lent = [copy for copy in others if copy.permanent or self.forks.may_read(copy)]
        self._reserved = self._reserved.difference(others).union(self._lent)
        for medium, file in enumerate(self.files):
            file.drive.extents.keep_only(self._ranges(medium))

    def _ranges(self, medium: int) -> Iterator[tuple[int, int]]:
        return ((p.offset, p.length) for copy in self._reserved for p in copy.pieces if p.medium == medium)

    def write(
        self, storage: Callable[[], Storage | None], copy: Copy, priority: float, owner: Any
    ) -> Transfer:
        finish = None
        if self._checksums:
            if self.device.reads_host:
                finish = partial(integrity.note_on_host, copy)
            elif (alive := storage()) is not None:
                self.verifier.note(copy, alive)
        return self._submit(self._writes, storage, copy, priority, owner, finish)

    def read(
        self, storage: Callable[[], Storage | None], copy: Copy, priority: float, owner: Any
    ) -> Transfer:
        """On a GPU, the caller gives the storage to `verifier.check` once the read is complete."""
        checks = self.device.reads_host and copy.sums is not None
        finish = partial(integrity.check_on_host, copy) if checks else None
        return self._submit(self._reads, storage, copy, priority, owner, finish)

    def _submit(
        self,
        lanes: list[Lane],
        storage: Callable[[], Storage | None],
        copy: Copy,
        priority: float,
        owner: Any,
        finish: Callable[[Storage], None] | None,
    ) -> Transfer:
        parts = [(lanes[piece.medium], self._chunks(piece)) for piece in copy.pieces]
        with profiler_label(f"teraio: start {parts[0][0].name}"):
            transfer = Transfer(self.threads, storage, self.device.fence(), parts, owner, finish)
            self.threads.submit(transfer, priority)
        return transfer

    def _chunks(self, piece: Piece) -> list[Chunk]:
        (_, start, offset, length), step = piece, self._chunk_size
        return [Chunk(start + at, offset + at, min(step, length - at)) for at in range(0, length, step)]

    def map(self, copy: Copy) -> Storage:
        """The copy as a CPU storage. That takes no RAM of its own, unless a host copy lies in pieces."""
        if not copy.in_host:
            return self._map_files(copy).storage()
        arena = self.host.memory.storage()
        parts: list[Storage] = [arena[offset : offset + length] for _, _, offset, length in copy.pieces]
        if len(parts) == 1:
            return parts[0]
        whole = Storage(copy.size)
        for piece, part in zip(copy.pieces, parts, strict=True):
            whole[piece.start : piece.start + piece.length].copy_(part)
        return whole

    def guard(self, storage: Storage, copy: Copy) -> None:
        """Has a storage that maps this copy verify it whenever it is saved, also once the store is closed."""
        if copy.sums is not None:
            sums = copy.sums.cpu().numpy() if isinstance(copy.sums, torch.Tensor) else copy.sums
            integrity.guard_mapping(storage, self._map_files(copy), sums)

    def _map_files(self, copy: Copy) -> Mapping:
        mapping = Mapping(copy.size)
        for medium, start, offset, length in copy.pieces:
            mapping.show_file(start, length, self.files[medium].drive.fd, offset)
        return mapping

    def describe(self) -> str:
        return ", ".join(str(file.drive.directory) for file in self.files)

    def close(self) -> None:
        """Mappings keep the files alive, so all disk space that none of them can need is given back."""
        self.cancel_transfers()
        self.threads.close()
        if not self.threads.hung:  # a thread that wakes up later must not find its descriptor reused
            self.verifier.close()
            self.forks.note_exits()
            self.keep_only(())
            self.host.close(self._ranges(HOST))
            for medium, file in enumerate(self.files):
                file.drive.keep_only(self._ranges(medium))
            self._close_files()
            self.forks.close()


def _device_of(directory: Path) -> int:
    """Another rank's directory may not exist yet."""
    return next(path for path in (directory, *directory.parents) if path.exists()).stat().st_dev
