"""Python's view of the gate's records. The gate makes them, and Python wraps only those that it needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import DEAD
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
            if record.cast_of and (weight := self.wrapped.get(record.cast_of)) and weight.label:
                record.set_label(("weights", f"{weight.label[1]} in 16 bits"))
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
        return self.wrap(native.list(True))

    def offloadable(self) -> list[StorageRecord]:
        return self.wrap(native.list(False))

    def wrap(self, keys: list[int]) -> list[StorageRecord]:
        wrapped = self.wrapped
        return [wrapped.get(key) or self.at(key) for key in keys]

    def take_dead(self, *, small_too: bool) -> Iterator[StorageRecord]:
        """The wrapped records whose storages have died. See Note [Deaths] in gate/registry.h.

        One that is not DEAD yet still has a transfer. It comes again once the caller has ended that.
        """
        keys = native.take_dead(small_too)
        while keys:
            if (record := self.wrapped.get(key := keys.pop())) is None:
                continue
            has_transfer = record.state != DEAD
            yield record if has_transfer else self.wrapped.pop(key)
            if has_transfer:
                keys += native.take_dead(False)


def storages_in(tree: Any) -> Iterable[Storage]:
    leaves = (tree,) if isinstance(tree, Tensor) else tree_leaves(tree)
    return (storage_of(part) for leaf in leaves if isinstance(leaf, Tensor) for part in parts_of(leaf))
