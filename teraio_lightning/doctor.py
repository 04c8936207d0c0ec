"""`teraio doctor`: what this machine offers for offloading."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import torch

from teraio_lightning.devices import Device, open_device
from teraio_lightning.devices.cpu import free_host_memory
from teraio_lightning.storage.calibration import calibrate
from teraio_lightning.storage.drive import file_system
from teraio_lightning.storage.store import Store
from teraio_lightning.units import format_size


def default_device() -> Device:
    return open_device(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def describe_machine(device: Device) -> Iterator[str]:
    yield f"device: {device.describe()}, {format_size(device.free_memory(1))} free"
    yield f"host RAM: {format_size(free_host_memory())} free"
    yield f"torch: {torch.__version__}"


def describe_directory(directory: Path, device: Device) -> Iterator[str]:
    """Measures the drive anew, and so refreshes the calibration that training uses."""
    with warnings.catch_warnings(record=True, action="always") as problems:
        store = Store(device, [directory])
    with closing(store):
        drive = store.files[0].drive
        yield f"{directory}:"
        yield f"  file system: {file_system(directory)}, {format_size(drive.free_space())} free"
        speed = calibrate(drive, device.chunk_size, refresh=True)
        yield f"  bandwidth: reads {format_size(speed.read)}/s beside writes {format_size(speed.write)}/s"
        yield f"  transfers: {store.paths[0]}"
        yield from (f"  warning: {problem.message}" for problem in problems or ())
