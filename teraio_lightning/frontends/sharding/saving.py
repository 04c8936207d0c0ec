"""Writes the checkpoint of a sharded model, as a directory of shards or as one ordinary file."""

from __future__ import annotations

import importlib
import shutil
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.io import CheckpointIO
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.checkpoints import flush_to_disk, local_path, mapped_empty
from teraio_lightning.frontends.sharding import layout, private
from teraio_lightning.frontends.sharding.tensor import laid_out_like


def save_directory(
    checkpoint: dict[str, Any], path: Path, module: torch.nn.Module, optimizers: Sequence[Optimizer]
) -> None:
    dcp: Any = importlib.import_module("torch.distributed.checkpoint")  # slow, and untyped
    _check_replaceable(path)
    rest = dict(checkpoint)
    for index, state in enumerate(rest.pop("optimizer_states", ())):
        rest[f"{layout.OPTIMIZER}{index}"] = _by_name(state, optimizers[index : index + 1], module)
    stored = {
        key: rest.pop(key)
        for key, value in list(rest.items())
        if key == "state_dict" or layout.is_optimizer(key) or _has_shards(value)
    }
    placeholders: dict[Hashable, torch.Tensor] = {}

    def placeholder(name: str, tensor: torch.Tensor) -> torch.Tensor:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return placeholders.setdefault(layout.identity_of(name, tensor), empty)

    rest[layout.OUTLINE] = layout.map_tensors(placeholder, stored)
    partial = path.with_name(f".{path.name}.partial")
    with _on_rank_zero() as here:
        if here:
            _remove(partial)
            partial.mkdir(parents=True)
    with private.without_overrides():
        dcp.save(
            stored,
            # Copying ahead would use a stream of its own. Buffers differ between ranks; DDP saves rank 0's.
            storage_writer=dcp.FileSystemWriter(partial, per_thread_copy_ahead=0),
            planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True),
        )
    with _on_rank_zero() as here:
        if here:
            torch.save(rest, partial / layout.META_FILE)
            flush_to_disk(partial / layout.META_FILE)
            _replace(path, partial)


def save_file(
    checkpoint: dict[str, Any], filepath: str | Path, io: CheckpointIO, storage_options: Any, scratch: Path
) -> None:
    """Rank 0 gathers one tensor at a time into files under `scratch`, and saves from their mappings."""
    path = local_path(filepath)
    if path:
        _check_replaceable(path)
    wholes: dict[Hashable, torch.Tensor] = {}

    def whole(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        if (key := layout.identity_of(name, tensor)) not in wholes:
            gathered, wholes[key] = laid_out_like(tensor.detach(), None), tensor
            if dist.get_rank() == 0:
                wholes[key] = mapped_empty(tensor.shape, tensor.dtype, scratch).copy_(gathered)
        return wholes[key]

    checkpoint = layout.map_tensors(whole, checkpoint)
    with _on_rank_zero() as here:
        if here and path and path.is_dir():
            io.save_checkpoint(checkpoint, new := path.with_name(f".{path.name}.new"), storage_options)
            _replace(path, new)
        elif here:
            io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)


@contextmanager
def _on_rank_zero() -> Iterator[bool]:
    """The other ranks wait, and fail if rank 0 does."""
    failure: list[str | None] = [None]
    try:
        yield dist.get_rank() == 0
    except Exception as error:
        failure[0] = repr(error)
        raise
    finally:
        dist.broadcast_object_list(failure)
    if failure[0]:
        raise OSError(f"Rank 0 could not save the checkpoint: {failure[0]}")


def _by_name(state: dict[str, Any], owner: Sequence[Optimizer], module: torch.nn.Module) -> dict[str, Any]:
    names = {parameter: layout.canonical(name) for name, parameter in module.named_parameters()}
    parameters = [p for optimizer in owner for group in optimizer.param_groups for p in group["params"]]
    by_index = {index: names[p] for index, p in enumerate(parameters) if p in names}
    return layout.rekeyed(state, {key: by_index.get(key, str(key)) for key in layout.keys_of(state)})


def _has_shards(value: Any) -> bool:
    found: list[bool] = []
    layout.map_tensors(lambda _, tensor: found.append(isinstance(tensor, DTensor)), value)
    return any(found)


def _check_replaceable(path: Path) -> None:
    if path.is_dir() and any(path.iterdir()) and not (path / layout.META_FILE).exists():
        raise ConfigError(f"{path} is a directory that holds no checkpoint. Save to a new name inside it.")


def _replace(path: Path, new: Path) -> None:
    """One of the two is whole at every moment."""
    previous = path.with_name(f".{path.name}.previous")
    if path.exists() or path.is_symlink():
        _remove(previous)
        path.rename(previous)
    new.rename(path)
    _remove(previous)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
