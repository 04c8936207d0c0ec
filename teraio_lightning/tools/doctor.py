"""`teraio doctor`: what this machine offers for offloading."""

from __future__ import annotations

import json
import os
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import torch

from teraio_lightning.backends import Device, open_device
from teraio_lightning.backends.calibration import calibrate, measure_sustained_writes
from teraio_lightning.backends.cpu import free_host_memory
from teraio_lightning.backends.drive import file_system
from teraio_lightning.backends.store import Store
from teraio_lightning.tools.progress import progress_bar
from teraio_lightning.units import format_size

_NVME_DATA_UNIT = 512_000


def default_device() -> Device:
    return open_device(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def describe_machine(device: Device) -> Iterator[str]:
    yield f"device: {device.describe()}, {format_size(device.free_memory(1))} free"
    yield f"host RAM: {format_size(free_host_memory())} free"
    yield f"torch: {torch.__version__}"


def describe_directory(directory: Path, device: Device, seconds: float) -> Iterator[str]:
    """Measures the drive anew, and so refreshes the calibration that training uses."""
    with warnings.catch_warnings(record=True, action="always") as problems:
        store = Store(device, [directory])
    with closing(store):
        drive, block = store.files[0].drive, device.chunk_size
        yield f"{directory}:"
        yield from describe_drive(Path("/sys/dev/block/{}:{}".format(*_numbers(directory))))
        yield f"  file system: {file_system(directory)}, {format_size(drive.free_space())} free"
        yield f"  transfers: {store.paths[0]}"
        speed = calibrate(drive, block, refresh=True)
        read, write, read_beside, write_beside = map(format_size, speed)
        yield f"  bandwidth: reads {read}/s, writes {write}/s; together {read_beside}/s and {write_beside}/s"
        with progress_bar("writing", seconds) as bar:
            rate = measure_sustained_writes(
                drive, block, seconds, lambda more: bar.update(min(more, seconds - bar.n))
            )
        yield f"  sustained writes: {format_size(rate)}/s after {seconds:g} s; a cache may last longer"
        yield from (f"  warning: {problem.message}" for problem in problems or ())


def describe_drive(node: Path) -> Iterator[str]:
    """`node` is a disk or a partition in sysfs. Wear needs smartctl, which as a rule needs root."""
    disk = node.resolve().parent if (node / "partition").exists() else node.resolve()
    with suppress(OSError):
        yield f"  drive: {(disk / 'device/model').read_text().strip()}"
    with suppress(OSError, ValueError, KeyError, subprocess.TimeoutExpired):
        command = ["smartctl", "--json", "--attributes", f"/dev/{disk.name}"]
        health = json.loads(subprocess.run(command, capture_output=True, timeout=10).stdout)
        log = health["nvme_smart_health_information_log"]
        terabytes = log["data_units_written"] * _NVME_DATA_UNIT / 1e12
        yield f"  wear: {log['percentage_used']}% of its rated life, with {terabytes:,.1f} TB written"


def _numbers(directory: Path) -> tuple[int, int]:
    number = directory.stat().st_dev
    return os.major(number), os.minor(number)
