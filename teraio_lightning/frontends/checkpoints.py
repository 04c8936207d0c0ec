"""Ordinary Lightning checkpoints, written and read without holding the file in RAM."""

from __future__ import annotations

import mmap
import os
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.utils import get_protocol
from lightning.fabric.plugins.io import TorchCheckpointIO
from typing_extensions import override


def local_path(path: str | Path) -> Path | None:
    text = os.fspath(path)
    return Path(text.removeprefix("file://")).expanduser() if get_protocol(text) == "file" else None


def mapped_empty(shape: torch.Size, dtype: torch.dtype, directory: Path) -> torch.Tensor:
    """A tensor in a nameless file, so that it needs disk space in place of RAM."""
    if shape.numel() * dtype.itemsize < mmap.PAGESIZE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=directory, prefix=".teraio-") as file:
        # Otherwise a full disk would be a SIGBUS at some later write.
        os.posix_fallocate(file.fileno(), 0, shape.numel() * dtype.itemsize)
        return torch.from_file(file.name, True, shape.numel(), dtype=dtype, device="cpu").view(shape)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class StreamingCheckpointIO(TorchCheckpointIO):
    """Reading a remote file is left to Lightning, which does so into RAM."""

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        target = local_path(path)
        if storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        if target is None:
            filesystem, name = url_to_fs(os.fspath(path))
            filesystem.makedirs(name.rpartition("/")[0], exist_ok=True)
            with filesystem.transaction, filesystem.open(name, "wb") as remote:
                torch.save(checkpoint, remote)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        # The same name each time, so that what a killed save left behind is reused and does not pile up.
        partial = target.with_name(f".{target.name}.partial")
        try:
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
            flush_to_disk(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    @override
    def load_checkpoint(
        self,
        path: str | Path,
        map_location: Callable[..., Any] | None = lambda storage, _: storage,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        source = local_path(path)
        if source is None or not zipfile.is_zipfile(source):
            return super().load_checkpoint(path, map_location, weights_only)
        checkpoint: dict[str, Any] = torch.load(source, map_location, weights_only=weights_only, mmap=True)
        return checkpoint
