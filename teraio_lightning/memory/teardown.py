"""Leaves every tensor whole and ordinary when training ends, without pulling a large model into RAM.

What does not fit becomes a private mapping of the offload file, like a checkpoint loaded with `mmap=True`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch

from teraio_lightning.errors import OffloadError
from teraio_lightning.memory.eviction import can_evict
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.storage import integrity
from teraio_lightning.torch_private import (
    OperatorMode,
    Storage,
    any_dispatches_itself,
    forbid_access,
    storage_of,
    swap_memory,
    unobserved,
)
from teraio_lightning.tracking.record import EVICTED, FETCHING, StorageRecord
from teraio_lightning.tracking.registry import StorageRegistry

_ROOM = 0.8  # of the free memory; the rest is for fragmentation


def tear_down(memory: MemoryManager, move_to_cpu: Callable[[bool], None], *, stay_if_room: bool) -> None:
    """`move_to_cpu` is the framework's own teardown, and is told whether the tensors fit on the device.

    They fit if they are within the budget or, with `stay_if_room`, within what the whole GPU has free.
    A tensor that cannot be read back does not stop this. `memory.loss` tells of it afterwards.
    """
    registry, residency = memory.registry, memory.residency
    with memory.lock.between_operators():
        memory.pins.release_finished()
        residency.collect()
        room = memory.budget.limit
        if stay_if_room and not memory.device.reads_host:
            memory.device.stop()
            room = max(room, int(memory.device.free_memory(1) * _ROOM) - memory.budget.overhead)
        fits = registry.live <= room or not residency.offloading
        mapped = {} if fits else _map_everything(memory)
        try:
            integrity.verify(mapped.values())
        except OffloadError as error:
            memory.loss = memory.loss or error
        while mapped and memory.device.reads_host:
            residency.map_for_good(*mapped.popitem())
    if mapped:
        with _CopiesAreMappings(registry, mapped), suppress(OffloadError):
            move_to_cpu(fits)
    memory.device.stop()
    memory.lift_budget()
    with memory.lock.between_operators():
        for record in list(registry.records.values()):
            _load(memory, record)
    if not mapped:
        with suppress(RuntimeError) if memory.loss else nullcontext():  # from the tensors that were lost
            move_to_cpu(fits)


def isolate_from_parent(memory: MemoryManager) -> None:
    """In a forked child: evicted tensors stay readable, and what the child writes stays its own."""
    memory.lock.disabled = True
    for record in list(memory.registry.records.values()) if memory.device.reads_host else ():
        if record.state in (EVICTED, FETCHING) and record.ssd_copy and (storage := record()) is not None:
            swap_memory(storage, memory.store.map(record.ssd_copy, shared=False))


def _map_everything(memory: MemoryManager) -> dict[StorageRecord, Storage]:
    residency = memory.residency
    records = [
        record for record in memory.registry.records.values() if record.offloadable and not record.pins
    ]
    for record in records:
        if record.host_copy and not record.ssd_copy:
            _load(memory, record)
        elif record.state is FETCHING or record.host_copy:
            residency.cancel(record)
        if can_evict(record):
            residency.evict(record, to_host=False)
    while residency.in_flight:
        memory.stall()
    residency.write_failure = None  # what could not be written simply stays in memory
    while residency.free_one():
        pass
    return {
        record: memory.store.map_for_good(record.ssd_copy)
        for record in records
        if record.state is EVICTED and record.ssd_copy and record() is not None
    }


def _load(memory: MemoryManager, record: StorageRecord) -> None:
    if (storage := record()) is None or not record.state:
        return
    with suppress(OffloadError):
        memory.make_resident([record])
    if record.state and not memory.device.reads_host:  # on the CPU it stays a mapping
        forbid_access(storage)


class _CopiesAreMappings(OperatorMode):
    """Answers `.cpu()` of an evicted GPU tensor with its bytes in the file."""

    def __init__(self, registry: StorageRegistry, mapped: dict[StorageRecord, Storage]) -> None:
        super().__init__()
        self._registry, self._mapped = registry, mapped

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any_dispatches_itself(types):
            return NotImplemented
        if func is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            source = args[0]
            plain = source.layout == torch.strided and kwargs.get("dtype") in (None, source.dtype)
            record = self._registry.find(storage_of(source)) if plain else None
            if record in self._mapped and record.state is EVICTED:
                with unobserved():
                    result = torch.empty(0, dtype=source.dtype, device="cpu")
                    return result.set_(
                        self._mapped[record], source.storage_offset(), source.shape, source.stride()
                    )
        return func(*args, **kwargs)
