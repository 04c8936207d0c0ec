"""Finds the records under tensors, and makes new ones for what operators allocate."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Container, Iterable
from math import inf
from typing import Any

import torch
from torch import Tensor

from teraio_lightning.torch_private import Storage, address_of, is_wrapper, is_zeros, parts_of, storage_of
from teraio_lightning.tracking.record import RESIDENT, StorageRecord


class StorageRegistry:
    """Owns the records of one device's storages, their total sizes, and the clock that dates their uses."""

    def __init__(self, device: torch.device, min_size: int) -> None:
        self.device, self.min_size = device, max(min_size, 1)
        self._on_cpu = device.type == "cpu"
        self.records: dict[int, StorageRecord] = {}
        # Storages die on any thread and in the middle of anything, so deaths queue up here.
        self.dead: deque[StorageRecord] = deque()
        self._on_death = self.dead.append
        # Results that have no record yet. While memory is plentiful, most die before they need one.
        self.pending: list[weakref.ref[Storage]] = []
        self.clock = 0  # what was used at the present time belongs to the running operator, and must stay
        self.resident = 0  # bytes
        self.live = 0

    def track(self, storage: Storage) -> StorageRecord:
        record = StorageRecord(storage, self._on_death)
        record.key, record.state = id(storage), RESIDENT
        record.size = size = storage.nbytes()
        record.offloadable = size >= self.min_size and self.is_own_memory(storage)
        record.version = record.pins = record.skew = record.address = 0
        record.ssd_copy = record.host_copy = record.transfer = record.buffer = None
        record.slot = record.label = record.checksum = None
        record.on_side_stream = record.exposed = False
        record.last_use, record.due = self.clock, inf
        self.records[record.key] = record
        self.resident += size
        self.live += size
        return record

    def track_pending(self) -> None:
        for reference in self.pending:
            storage = reference()
            if storage is None or storage.device != self.device or self.find(storage):
                continue
            if storage.resizable() and address_of(storage):
                self.track(storage)
        self.pending.clear()  # last, since other threads take an empty list to mean that all are tracked

    def find(self, storage: Storage) -> StorageRecord | None:
        """Safe on any thread, and while deaths are still queued."""
        record = self.records.get(id(storage))
        return record if record is not None and record() is storage else None

    def is_own_memory(self, storage: Storage) -> bool:
        shared = self._on_cpu and storage.is_shared()
        return storage.resizable() and not shared and address_of(storage) != 0

    def gather(self, values: Iterable[Any], untracked: list[int] | None = None) -> list[StorageRecord]:
        """The records under some tensors or nested lists of them, in order and with repeats.

        `untracked` receives the ids of the storages that have no record.
        """
        found = []
        for value in values:
            if isinstance(value, Tensor):
                try:
                    key = id(storage_of(value))
                except RuntimeError:
                    found += self.gather(parts_of(value), untracked)
                    continue
                record = self.records.get(key)
                if record is not None:
                    found.append(record)
                elif untracked is not None:
                    untracked.append(key)
            elif isinstance(value, (list, tuple)):
                found += self.gather(value, untracked)
        return found

    def register(self, result: Any, untracked: Container[int] = ()) -> list[StorageRecord]:
        """Tracks what an operator allocated. Storages from before training stay their owner's business."""
        if isinstance(result, Tensor):
            if type(result) is not Tensor and is_wrapper(result):
                return self.register([part for part in parts_of(result) if part is not result], untracked)
            try:
                storage = storage_of(result)
            except RuntimeError:
                return self.register(parts_of(result), untracked)
            key = id(storage)
            if key in self.records or key in untracked or storage.device != self.device:
                return []
            return [self.track(storage)] if storage.resizable() and not is_zeros(result) else []
        if isinstance(result, (list, tuple)):
            return [record for item in result for record in self.register(item, untracked)]
        return []
