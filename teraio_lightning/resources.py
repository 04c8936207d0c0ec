"""One process's share of the machine: its rank, its host RAM, and its drives."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch

from teraio_lightning.backends import Device, open_device
from teraio_lightning.backends.cpu import free_host_memory
from teraio_lightning.backends.store import Store
from teraio_lightning.config import DEFAULT_HOST_SHARE, Share, TeraIOConfig, resolve
from teraio_lightning.units import format_size


class Rank(NamedTuple):
    """This process's place in the job."""

    number: int = 0
    world_size: int = 1
    local: int = 0
    local_count: int = 1

    @classmethod
    def from_launcher(cls) -> Rank:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        number = torch.distributed.get_rank() if distributed else int(os.environ.get("RANK", 0))
        size = torch.distributed.get_world_size() if distributed else int(os.environ.get("WORLD_SIZE", 1))
        count = int(os.environ.get("LOCAL_WORLD_SIZE", min(size, torch.cuda.device_count() or size)))
        return cls(number, size, max(int(os.environ.get("LOCAL_RANK", number % count)), 0), count)


def host_memory(config: TeraIOConfig, device: Device, rank: Rank) -> int | Share:
    default = 0 if device.reads_host and config.directories(rank.local) else DEFAULT_HOST_SHARE
    return default if config.host_memory is None else config.host_memory


def open_store(config: TeraIOConfig, device: torch.device, rank: Rank, log: Callable[[str], object]) -> Store:
    processor, free = open_device(device), free_host_memory() // rank.local_count
    amount = host_memory(config, processor, rank)
    others = (other for other in range(rank.local_count) if other != rank.local)
    store = Store(
        processor,
        config.directories(rank.local),
        host_memory=resolve(amount, free),
        most_host_memory=resolve(amount, psutil.virtual_memory().total // rank.local_count),
        bandwidth=config.ssd_bandwidth,
        backend=config.backend,
        checksums=config.checksums,
        on_calibration=lambda directory: log(f"measuring the drive under {directory}"),
        shared_with=[directory for other in others for directory in config.directories(other)],
    )
    if store.host.capacity > free:
        warnings.warn(
            f"host_memory is {format_size(store.host.capacity)}, but this rank has only "
            f"{format_size(free)} of free RAM. "
            + ("The tier will stop short of that." if store.files else "The kernel may end the job."),
            stacklevel=3,
        )
    return store
