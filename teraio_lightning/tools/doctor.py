"""`teraio doctor`: what this machine offers for offloading, and whether training on it has stock's bits."""

from __future__ import annotations

import getpass
import json
import os
import platform
import re
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import torch

from teraio_lightning import __version__
from teraio_lightning.backends import Device, open_device
from teraio_lightning.backends.calibration import calibrate, measure_sustained_writes
from teraio_lightning.backends.cpu import free_host_memory
from teraio_lightning.backends.host import measure_host_link
from teraio_lightning.backends.store import Store
from teraio_lightning.errors import ConfigError
from teraio_lightning.mounts import file_system
from teraio_lightning.tools.progress import progress_bar
from teraio_lightning.tools.proof import prove
from teraio_lightning.units import format_size

_NVME_DATA_UNIT = 512_000


def examine(directories: list[Path], seconds: float) -> Iterator[tuple[str, bool]]:
    """Lines that are fit for a public bug report, each with whether it is good news."""
    for line, is_good in _examine(directories, seconds):
        line = line.replace(home, "~") if len(home := str(Path.home())) > 1 else line
        with suppress(KeyError, OSError):  # a container's user may have no name
            line = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", line)
        yield line, is_good


def _examine(directories: list[Path], seconds: float) -> Iterator[tuple[str, bool]]:
    device, usable = open_device(torch.device("cuda" if torch.cuda.is_available() else "cpu")), []
    yield from ((line, True) for line in describe_machine(device))
    for directory in directories:
        try:
            yield from ((line, True) for line in describe_directory(directory, device, seconds))
            usable.append(directory)
        except (ConfigError, OSError) as error:
            yield f"{directory}: {error}", False
    yield "training a small model with and without offloading:", True
    with warnings.catch_warnings(record=True, action="default") as problems:
        yield from prove(device.torch_device.type, usable)
    ours = (str(problem.message) for problem in problems or () if "teraio_lightning" in problem.filename)
    yield from ((f"  warning: {message}", True) for message in dict.fromkeys(ours))


def describe_machine(device: Device) -> Iterator[str]:
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, teraio {__version__}"
    yield f"system: Linux {platform.release()}, {versions}"
    yield f"device: {device.describe()}, {format_size(device.free_memory(1))} free"
    yield f"host RAM: {format_size(free_host_memory())} free"
    for kind in () if device.reads_host else ("page-locked", "ordinary"):
        up, down, *both = map(
            format_size, measure_host_link(device, device.chunk_size, pinned=kind != "ordinary")
        )
        yield f"link to {kind} RAM: up {up}/s, down {down}/s; together {both[0]}/s and {both[1]}/s"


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
