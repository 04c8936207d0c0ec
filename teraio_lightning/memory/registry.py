"""Python's view of the gate's records. The gate makes them, and Python wraps only those that it needs."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import shared
from teraio_lightning.memory.names import Names
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.torch_private import Storage, impl_of, parts_of, storage_of, tree_leaves


class StorageRegistry:
    """Finds the records of one device's storages. Its callers hold the gate's lock."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.names = device, Names()
        self.wrapped: dict[int, StorageRecord] = {}  # by their keys, until their deaths are collected

    def at(self, key: int) -> StorageRecord:
        if (record := self.wrapped.get(key)) is None:
            record = StorageRecord.from_address(key)
            record.key, record.owner = key, native.share(key)
            self.wrapped[key] = record
        return record

    def find(self, storage: Storage) -> StorageRecord | None:
        return self.at(key) if (key := native.find(impl_of(storage))) else None

    def track(self, storage: Storage) -> StorageRecord:
        """For a storage that no operator has allocated. The gate tracks the others by itself."""
        return self.at(native.track(impl_of(storage)))

    def gather(self, tree: Any) -> list[StorageRecord]:
        """The records under the tensors in any nest of containers, in order and with repeats."""
        return [record for record in map(self.find, storages_in(tree)) if record]

    def all(self) -> list[StorageRecord]:
        return self.listed(native.list(True))

    def offloadable(self) -> list[StorageRecord]:
        return self.listed(native.list(False))

    def listed(self, count: int) -> list[StorageRecord]:
        """The records that the gate's last function has listed."""
        keys = (ctypes.c_int64 * count).from_address(native.listed())[:] if count else ()
        wrapped = self.wrapped
        return [wrapped.get(key) or self.at(key) for key in keys]

    def take_dead(self, *, small_too: bool) -> Iterator[StorageRecord]:
        """The wrapped records whose storages have died. See Note [Deaths] in gate/registry.h."""
        native.sweep(small_too)
        while shared.deaths:
            if record := self.wrapped.pop(native.pop_dead(), None):
                yield record


def storages_in(tree: Any) -> Iterable[Storage]:
    leaves = (tree,) if isinstance(tree, Tensor) else tree_leaves(tree)
    return (storage_of(part) for leaf in leaves if isinstance(leaf, Tensor) for part in parts_of(leaf))
