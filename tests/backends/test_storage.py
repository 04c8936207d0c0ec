"""Extents, the threads and the tiers, without any training."""

import os
import random
import re
import threading
import time
import weakref
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import KIB, MIB

from teraio_lightning import ConfigError
from teraio_lightning.backends import calibration
from teraio_lightning.backends.calibration import Speed
from teraio_lightning.backends.cpu import CpuDevice
from teraio_lightning.backends.drive import Drive
from teraio_lightning.backends.extents import Extents
from teraio_lightning.backends.io_threads import Chunk, IoThreads, Lane, Throttle, Transfer
from teraio_lightning.backends.store import Store
from teraio_lightning.config import TeraIOConfig
from teraio_lightning.gate import library
from teraio_lightning.mounts import is_system_drive


def random_storage(size):
    return torch.randint(256, (size,), dtype=torch.uint8).untyped_storage()


def round_trip(store, storage, copy):
    back = torch.UntypedStorage(storage.nbytes())
    for move, memory in ((store.write, storage), (store.read, back)):
        (transfer := move(weakref.ref(memory), copy, 0, None)).wait()
        assert transfer.error is None
    as_tensor = torch.empty(0, dtype=torch.uint8).set_
    return torch.equal(as_tensor(back).clone(), as_tensor(storage))


def test_extents_never_overlap_and_space_is_reused():
    extents, taken, choose = Extents(), {}, random.Random(0)
    for _ in range(3000):
        size = choose.randrange(1, 100_000)
        start = extents.take(size)
        assert all(start + size <= other or other + length <= start for other, length in taken.items())
        taken[start] = size
        if len(taken) > 20:
            extents.give_back(other := choose.choice(list(taken)), taken.pop(other))
        assert extents.end < 3 * MIB
    for start, size in taken.items():
        extents.give_back(start, size)
    assert extents.end == 0


@pytest.mark.parametrize("size", [1, 4095, 4097, 2 * MIB, 5 * MIB + 13])
@pytest.mark.parametrize("drives", [1, 3])
def test_odd_sizes_survive_the_drives(size, drives):
    directories = [Path(f"ssd{index}") for index in range(drives)]
    with closing(Store(CpuDevice(), directories, checksums=True)) as store:
        store.speeds = [Speed(1, 1, 1, 1)] * drives
        assert round_trip(store, random_storage(size), store.reserve_ssd(size))


def test_stripes_follow_the_drives_speeds():
    with closing(Store(CpuDevice(), [Path("fast"), Path("slow")])) as store:
        store.speeds = [Speed(*[3e9] * 4), Speed(*[1e9] * 4)]
        copy = store.reserve_ssd(8 * MIB)
        assert [piece.length for piece in copy.pieces] == [6 * MIB, 2 * MIB]
        assert round_trip(store, storage := random_storage(8 * MIB), copy)
        assert (
            store.map(copy)[6 * MIB - 9 : 6 * MIB + 9].tolist() == storage[6 * MIB - 9 : 6 * MIB + 9].tolist()
        )
        assert [store.reserve_ssd(64 * KIB).pieces[0].medium for _ in range(40)].count(1) == 10


def test_transfers_bypass_the_page_cache_through_bounded_buffers():
    process, storage = psutil.Process(), random_storage(96 * MIB)
    with closing(Store(CpuDevice(), [Path("ssd")])) as store:
        copy, memory, disk = store.reserve_ssd(96 * MIB), process.memory_info().rss, process.io_counters()
        for move in (store.write, store.read):
            move(weakref.ref(storage), copy, 0, None).wait()
        assert process.memory_info().rss - memory < 24 * MIB
        assert process.io_counters().read_bytes - disk.read_bytes >= 96 * MIB


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_staging_buffers_ask_for_huge_pages():
    with closing(Store(CpuDevice(), [Path("ssd")])) as store:
        address = (buffer := store.files[0]._new_buffer()).address  # noqa: F841 (it must stay mapped)
        mappings = re.findall(
            r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
        )
    (flags,) = (flags for start, stop, flags in mappings if int(start, 16) <= address < int(stop, 16))
    assert "hg" in flags.split()


def test_an_urgent_transfer_overtakes_between_chunks():
    order, started, go = [], threading.Event(), threading.Event()

    def move(storage, chunk):
        started.set()
        go.wait()
        order.append(storage)

    threads, lane = IoThreads(), Lane("read", move, workers=1)
    transfers = []
    for name, chunks in (("large", 3), ("urgent", 1)):
        parts = [(lane, [Chunk(0, 0, 1)] * chunks)]
        transfers.append(Transfer(threads, lambda name=name: name, tuple, parts, name))
        threads.submit(transfers[-1], 0)
        started.wait()
    transfers[1].expedite()
    go.set()
    transfers[0].wait()
    assert list(threads.finished) == transfers[::-1]
    assert order == ["large", "urgent", "large", "large"]
    threads.close()


def test_waiting_for_the_device_is_not_a_hung_drive(monkeypatch):
    monkeypatch.setattr("teraio_lightning.backends.io_threads.HANG_SECONDS", 0.05)
    threads, lane, other_rank = IoThreads(), Lane("write", lambda *_: None, workers=1), threading.Event()
    transfer = Transfer(threads, object, other_rank.wait, [(lane, [Chunk(0, 0, 1)])], None)
    threads.submit(transfer, 0)
    threading.Timer(0.5, other_rank.set).start()
    transfer.wait()
    assert other_rank.is_set() and not threads.hung
    threads.close()


def test_placeholders_are_distinct_and_never_run_out():
    library.load()
    addresses = [library.native.unmapped_address(size) for size in [1, 1 << 58] * 40]
    assert len(set(addresses)) == 80 and all(1 << 60 <= address < 1 << 61 for address in addresses)


def test_the_throttle_spaces_chunks_out(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: 10.0)
    throttle = Throttle(1000)
    assert [throttle.delay(500) for _ in range(3)] == [0, 0.5, 1.0]


def test_calibration_is_cached_and_survives_a_damaged_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    measured = []
    with closing(Store(CpuDevice(), [Path("ssd")])) as store:
        drive = store.files[0].drive
        assert calibration.calibrate(drive, MIB, measured.append) == calibration.calibrate(
            drive, MIB, measured.append
        )
        assert len(measured) == 1 and drive.extents.end == 0
        next(tmp_path.glob("cache/teraio/*.json")).write_bytes(os.urandom(20))
        assert min(calibration.calibrate(drive, MIB, measured.append)) > 0 and len(measured) == 2


def test_the_sustained_rate_is_that_after_the_write_cache(monkeypatch):
    class CachedDrive:
        """Writes 2 GB/s for 10 GiB, then a quarter of that, by a clock of its own."""

        now = written = reach = 0
        extents = SimpleNamespace(give_back=lambda *_: None)
        lock = threading.Lock()

        def write(self, buffer, offset):
            with self.lock:
                self.written, self.reach = self.written + len(buffer), max(self.reach, offset)
                self.now += len(buffer) / (2e9 if self.written < 10 << 30 else 5e8)

        take, free_space, shrink = (lambda *_: 0), (lambda _: 1 << 40), (lambda _: None)

    drive = CachedDrive()
    monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=lambda: drive.now))
    assert calibration.measure_sustained_writes(drive, 16 * MIB, 30, str) == pytest.approx(5e8)
    assert drive.written > 20 << 30 and drive.reach < 4 << 30  # WSL2's virtual disk would never shrink again


def test_offload_files_are_not_copied_on_write(monkeypatch):
    """As on btrfs, where the flag must be set while the file is empty."""
    set_flags = []

    def ioctl(descriptor, request, argument):
        if request == 0x40086602:
            set_flags.append((os.fstat(descriptor).st_size, int.from_bytes(argument, "little")))
        return (0x40).to_bytes(4, "little")

    monkeypatch.setattr("fcntl.ioctl", ioctl)
    Drive(Path("ssd")).close()
    assert set_flags == [(0, 0x800040)]


def test_the_default_directory_is_never_in_ram(monkeypatch):
    def mount(at, device, kind):
        mounts.append(SimpleNamespace(mountpoint=at, device=device, fstype=kind))

    mounts, cache = [], Path(os.environ["XDG_CACHE_HOME"])
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    mount("/", "/dev/sda1", "ext4")
    assert TeraIOConfig.from_options().directories(0) == (Path("/var/tmp"),)
    mount("/var/tmp", "tmpfs", "tmpfs")
    assert TeraIOConfig.from_options().directories(0) == (cache / "teraio/offload",)
    mount(str(cache), "/dev/zram0", "ext4")
    with pytest.raises(ConfigError, match="both in RAM"):
        TeraIOConfig.from_options()
    assert TeraIOConfig.from_options(offload_dirs="none").directories(0) == ()


def test_the_systems_drive_is_known_in_any_partition_or_volume(monkeypatch, tmp_path):
    for disk, partitions in {"nvme0n1": ["nvme0n1p1", "nvme0n1p2"], "sda": ["sda1"]}.items():
        for name in partitions:
            (node := tmp_path / "devices" / disk / name).mkdir(parents=True)
            (node / "partition").touch()
            (tmp_path / name).symlink_to(node)
    (tmp_path / "dm-0/slaves").mkdir(parents=True)
    (tmp_path / "dm-0/slaves/nvme0n1p1").symlink_to(tmp_path / "nvme0n1p1")
    devices = {"/": "dm-0", "/scratch": "nvme0n1p2", "/data": "sda1"}
    mounts = [
        SimpleNamespace(mountpoint=at, device=f"/nodes/{name}", fstype="ext4") for at, name in devices.items()
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    monkeypatch.setattr("teraio_lightning.mounts._BLOCK_DEVICES", tmp_path)
    assert [is_system_drive(Path(path)) for path in ("/var/tmp", "/scratch/a", "/data/a")] == [
        True,
        True,
        False,
    ]
    monkeypatch.setenv("HOME", "/data/home")
    assert is_system_drive(Path("/data/a"))
