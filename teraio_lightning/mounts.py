"""What is known of the file system and the disk under a directory."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import platformdirs
import psutil

from teraio_lightning.errors import ConfigError

_BLOCK_DEVICES = Path("/sys/class/block")
_IN_RAM = {"tmpfs", "ramfs", "devtmpfs"}
_ON_NETWORK = {"nfs", "nfs4", "cifs", "smb3", "9p", "ceph", "glusterfs", "lustre", "gpfs", "beegfs", "fuse"}


def _mount_of(directory: Path) -> Any:
    resolved = directory.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if resolved.is_relative_to(m.mountpoint)]
    return max(reversed(mounts), key=lambda m: len(m.mountpoint), default=None)


def file_system(directory: Path) -> str:
    return str(mount.fstype) if (mount := _mount_of(directory)) else "unknown"


def is_in_ram(directory: Path) -> bool:
    mount = _mount_of(directory)
    return bool(mount and (mount.fstype in _IN_RAM or mount.device.startswith(("/dev/zram", "/dev/ram"))))


def default_directory() -> Path:
    """Never one in RAM, where offloaded tensors would take the memory that the budgets leave free."""
    for directory in (Path("/var/tmp"), platformdirs.user_cache_path("teraio") / "offload"):
        if not is_in_ram(directory):
            return directory
    raise ConfigError(
        '/var/tmp and your cache are both in RAM. Set offload_dirs to a directory on an SSD, or to "none".'
    )


def is_system_drive(directory: Path) -> bool:
    """Whether it lies on a disk that also holds `/` or the user's home, in any partition or volume."""
    if is_in_ram(directory):
        return False
    return not _disks_under(directory).isdisjoint(_disks_under(Path("/")) | _disks_under(Path.home()))


def _disks_under(directory: Path) -> set[str]:
    def disks(node: Path) -> set[str]:
        if below := list(node.glob("slaves/*")):  # LVM, LUKS and RAID
            return set().union(*map(disks, below))
        return {(node.resolve().parent if (node / "partition").exists() else node).name}

    mount = _mount_of(directory)
    return disks(_BLOCK_DEVICES / Path(mount.device).resolve().name) if mount else set()


def drawback(directory: Path) -> str | None:
    """Why offloading to the directory would disappoint, if it would."""
    kind = file_system(directory)
    if is_in_ram(directory):
        return f"{directory} is in RAM ({kind}), so offloading there frees no host memory."
    if kind.partition(".")[0] in _ON_NETWORK:
        return f"{directory} is on a network file system ({kind}), which is likely to be slow."
    return None
