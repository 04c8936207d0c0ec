"""The CPU as a device: work is done when an operator returns, and malloc stands between us and the kernel."""

from __future__ import annotations

import ctypes
import os
import platform
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from teraio_lightning import libc
from teraio_lightning.backends.device import Device, Fence
from teraio_lightning.torch_private import Storage, address_of
from teraio_lightning.units import MIB

_HEADROOM = 0.1  # of the budget, for freed memory that awaits reuse
_LEAST_SLACK = 8 * MIB


class CpuDevice(Device):
    """Owns the estimate of how much of the process's memory is not tensors."""

    torch_device = torch.device("cpu")
    chunk_size = 2 * MIB
    runs_ahead = False
    reads_host = True

    def __init__(self) -> None:
        self._untracked = 0  # bytes that are neither tensors nor free

    def describe(self) -> str:
        return f"CPU ({platform.machine()}, {os.cpu_count()} cores)"

    def free_memory(self, local_ranks: int) -> int:
        return free_host_memory() // local_ranks

    def fence(self) -> Fence:
        return _passed

    def download(self, storage: Storage, start: int, host_address: int, length: int) -> None:
        ctypes.memmove(host_address, address_of(storage) + start, length)

    def upload(self, storage: Storage, start: int, host_address: int, length: int) -> None:
        ctypes.memmove(address_of(storage) + start, host_address, length)

    def stamp(self) -> float:
        return time.perf_counter()

    def seconds_between(self, first: Any, second: Any) -> float:
        return float(second - first)

    def start(self, budget: int) -> None:
        self._untracked = _anonymous_memory()

    def stop(self) -> None:
        self.trim()

    def trim(self) -> None:
        libc.trim_heap()

    def overhead(self, tracked: int, budget: int) -> int:
        # glibc keeps freed blocks, and reusing them saves page faults. They go back to the kernel only
        # when they no longer fit in the budget beside the tensors.
        held = _anonymous_memory()
        self._untracked = min(self._untracked, held - tracked)
        if held - self._untracked > max(budget, tracked + _LEAST_SLACK):
            self.trim()
            self._untracked = _anonymous_memory() - tracked
        return 0

    def headroom(self, budget: int, *, offloading: bool) -> int:
        return int(budget * _HEADROOM) if offloading and budget * _HEADROOM > _LEAST_SLACK else 0


def _passed() -> None:
    return


def _anonymous_memory() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read().split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def free_host_memory(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    """Available RAM, within the limits of this process's cgroup and its ancestors."""
    free = psutil.virtual_memory().available
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file, used_key = (
            ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        )
        for ancestor in (Path(group), *Path(group).parents):
            folder = root / controllers / ancestor.relative_to("/")
            if (folder / limit_file).exists() and (
                limit := (folder / limit_file).read_text().strip()
            ) != "max":
                usage = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                free = min(free, int(limit) - int(usage.get(used_key, 0)))
    return max(free, 0)
