"""Leaves every tensor whole and ordinary when training ends, without pulling a large model into RAM.

What does not fit stays in the host tier's RAM, or if it is too much for that becomes a private mapping of
the offload file, like a checkpoint loaded with `mmap=True`.
Each tensor is readable at every moment of this, so an interrupted teardown can simply be run again.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor

from teraio_lightning.backends.copies import Copy
from teraio_lightning.backends.integrity import verify_guarded
from teraio_lightning.errors import OffloadError
from teraio_lightning.gate.library import native, run_postponed
from teraio_lightning.gate.shared import DROPPED, EVICTED, FETCHING
from teraio_lightning.memory.eviction import can_evict
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.torch_private import (
    Storage,
    base_of,
    has_storage,
    impl_of,
    is_wrapper,
    parts_of,
    storage_of,
    tensor_on,
    without_torch_function,
    wrapper_like,
)
from teraio_lightning.units import GIB, format_size

_ROOM = 0.8  # of the free memory; the rest is for fragmentation
_KEPT_IN_RAM = 0.5  # of the host tier; a larger model would leave too little for a later run's tier
_CPU = torch.device("cpu")


class Teardown:
    """Ends offloading for one device's tensors. Its caller holds the gate's lock."""

    def __init__(self, memory: MemoryManager, log: Callable[[str], object]) -> None:
        self._memory, self._registry, self._residency, self._log = (
            memory,
            memory.registry,
            memory.residency,
            log,
        )

    def run(self, state: Iterable[Tensor], *, all_or_none: bool, for_good: bool) -> bool:
        """Returns whether all tensors are ordinary now. `memory.loss` tells of any that could not be read.

        If a GPU's tensors do not fit on it, `state` moves to the CPU: the model's and the optimizer's
        tensors. The others follow if they still do not fit, or at once with `all_or_none`.

        Tensors that only C++ holds cannot be moved, such as the graph of a forward pass that failed. If those
        do not fit either, the session has to stay. With `for_good` it ends, and using them is an error.
        """
        memory, device = self._memory, self._memory.device
        memory.pins.release_finished()
        self._residency.collect(small_too=True)
        budget = memory.budget
        room = budget.limit
        if not device.reads_host:
            device.stop()
            card = int(device.free_memory(1) * _ROOM) - budget.overhead
            room = max(min(room, card), card if all_or_none else 0)
        if budget.live > room and self._residency.offloading:
            if device.reads_host:
                self._map_in_place()
            else:
                tensors = [*state]
                self._move_to_cpu(
                    self._registry.all() if all_or_none else self._registry.gather(tensors), tensors
                )
                if budget.live > card:
                    self._move_to_cpu(self._registry.all(), tensors)
                if budget.live > card and (away := [r for r in self._registry.all() if r.state]):
                    if not for_good:
                        return False
                    self._abandon(away)
        self._load_the_rest()
        return True

    def _abandon(self, records: list[StorageRecord]) -> None:
        for record in records:
            native.cancel(record)
            if record.state:
                native.forbid(record)
                native.forget(record)
        self._residency.collect(small_too=True)

    def _load_the_rest(self) -> None:
        memory = self._memory
        memory.lift_budget()
        if (away := memory.budget.live - memory.budget.resident) > GIB:
            self._log(f"bringing {format_size(away)} of tensors back to {self._registry.device}")
            run_postponed()
        for record in self._registry.all():
            if (storage := record()) is None or not record.state:
                continue
            with suppress(OffloadError):
                memory.make_resident([record])
            if record.state and record.ssd_copy:  # it cannot be read, and must not look like anything else
                if memory.device.reads_host:
                    self._give_mapping(record, storage)
                else:
                    native.forbid(record)
        with suppress(OffloadError):
            memory.verify(wait=True)

    def _map_in_place(self) -> None:
        for record in self._write_out(self._registry.offloadable()):
            if (storage := record()) is not None:
                self._give_mapping(record, storage)

    def _give_mapping(self, record: StorageRecord, storage: Storage) -> None:
        """Leaves an evicted CPU storage as a mapping of its copy, which takes no RAM of its own."""
        store, copy = self._memory.store, self._permanent_copy(record)
        mapping = store.map(copy)
        native.refill(record, impl_of(mapping))
        store.guard(storage, copy)
        native.forget(record)
        self._verify(storage)

    def _permanent_copy(self, record: StorageRecord) -> Copy:
        copy = record.ssd_copy or self._memory.store.keep_in_host(native.lend_host_copy(record))
        copy.permanent = True
        return copy

    def _move_to_cpu(self, records: list[StorageRecord], known: list[Tensor]) -> None:
        """Points every tensor on these storages at one CPU storage each, so that views and ties last."""
        # FSDP2 keeps tensors on storages that it has emptied, and will fill them again on the device.
        store, moving = self._memory.store, {record for record in records if record.size}
        tensors = [t for t in _all_tensors(known) if not moving.isdisjoint(self._registry.gather(t))]
        used = list(dict.fromkeys(self._registry.gather(tensors)))
        on_cpu: dict[StorageRecord | None, Storage] = {}
        for record in self._write_out(used):
            copy = self._permanent_copy(record)
            on_cpu[record] = store.map(copy)
            store.guard(on_cpu[record], copy)
            self._verify(on_cpu[record])
        for record in used:
            if record not in on_cpu and (storage := record()) is not None:
                self._memory.make_resident([record])
                on_cpu[record] = Storage(record.size).copy_(storage)
        with suppress(OffloadError):
            self._memory.verify(wait=True)
        with without_torch_function():
            # All are built first, so that the model is on two devices only for a moment.
            moved = [(tensor, self._on_cpu(tensor, on_cpu)) for tensor in tensors]
            # Leaving inference mode lets autograd's kernels run again, for tensor subclasses.
            with torch.inference_mode(False):
                for tensor, replacement in moved:
                    tensor.data = replacement
        del moved
        storage = tensor = replacement = None  # type: ignore[assignment]
        self._residency.collect(small_too=True)

    def _on_cpu(self, tensor: Tensor, storages: dict[StorageRecord | None, Storage]) -> Tensor:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if is_wrapper(tensor):  # its inner tensors are Python objects too, and move by themselves
                return wrapper_like(tensor, _CPU)
            if has_storage(tensor) and not (tensor.is_quantized or tensor.is_nested):
                return tensor_on(storages[self._registry.find(storage_of(tensor))], tensor)
            self._memory.make_resident(self._registry.gather(tensor))
            return tensor.cpu()

    def _write_out(self, records: list[StorageRecord]) -> list[StorageRecord]:
        """Returns those that are now on the SSD or in the host tier. The rest stay.

        A model that leaves ample RAM stays there, as in stock, which spares the drive and the wait for it.
        """
        memory, residency, store = self._memory, self._residency, self._memory.store
        records = [r for r in records if r.offloadable and not (r.is_pinned or r.stays_resizable)]
        size = sum(record.size for record in records)
        uses_drive = bool(store.files) and size > store.host.capacity * _KEPT_IN_RAM
        if size > GIB * memory.device.reads_host and uses_drive:
            self._log(
                f"{format_size(size)} of tensors do not fit on {self._registry.device} without offloading, "
                "so they move to the CPU as mappings of the offload file. Writing and verifying them"
            )
            run_postponed()
        for record in records:
            if record.state == DROPPED or (uses_drive and record.host_end and not record.ssd_copy):
                memory.make_resident([record])
            elif record.state == FETCHING or record.host_end:
                native.cancel(record)
            if can_evict(record):
                residency.evict(record, to_host=not (uses_drive or record.ssd_copy))
        while residency.in_flight:
            memory.stall()
        for record in records:
            native.wait(record)
            native.free(record)
        memory.device.finish_copies()
        residency.write_failure = None
        return [
            record for record in records if record.state == EVICTED and (record.ssd_copy or not uses_drive)
        ]

    def _verify(self, mapped: Storage) -> None:
        try:
            verify_guarded(mapped)
        except OffloadError as error:
            self._memory.loss = self._memory.loss or error


def _all_tensors(known: list[Tensor]) -> list[Tensor]:
    """Every tensor that Python can reach. Gradients and the bases of views may have no Python object yet."""
    found: dict[int, Tensor] = {}
    waiting = [*known, *(item for item in gc.get_objects() if issubclass(type(item), Tensor))]
    with without_torch_function():
        while waiting:
            tensor = waiting.pop()
            if tensor is None or id(tensor) in found or torch.nn.parameter.is_lazy(tensor):
                continue
            found[id(tensor)] = tensor
            with suppress(AttributeError):  # a subclass's object that is not fully built
                waiting += [base_of(tensor), tensor.grad if tensor.is_leaf else None, *parts_of(tensor)]
    return list(found.values())
