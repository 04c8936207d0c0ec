"""Takes charge of a model's tensors that were made before training, or by a loader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from teraio_lightning.backends.integrity import unguard, verify_guarded
from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import FOR_A_FETCH
from teraio_lightning.memory.foreign_memory import ForeignMemory
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.planner.trace import Kind
from teraio_lightning.torch_private import (
    Storage,
    address_of,
    impl_of,
    is_held_by_cpp,
    new_storage,
    parts_of,
    storage_of,
    tensor_count,
)

_ALIGNMENT = 64

Named = tuple[Kind, str, torch.Tensor]


def named_state(
    modules: Iterable[torch.nn.Module], optimizers: Iterable[torch.optim.Optimizer]
) -> Iterator[Named]:
    names = {}
    for module in modules:
        for name, parameter in module.named_parameters():
            names[id(parameter)] = name
            yield from _with_gradient(name, parameter)
        for name, buffer in module.named_buffers():
            yield "weights", name, buffer
    for optimizer in optimizers:
        # Adapters are often kept outside the module that is called.
        for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
            if id(parameter) not in names:
                name = names[id(parameter)] = f"the optimizer's parameter {number}"
                yield from _with_gradient(name, parameter)
        for owner, state in optimizer.state.items():
            for key, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor):
                    yield "optimizer state", f"{names.get(id(owner), '')}.{key}", value


def _with_gradient(name: str, parameter: torch.Tensor) -> Iterator[Named]:
    yield "weights", name, parameter
    if parameter.is_leaf and parameter.grad is not None:
        yield "gradients", name, parameter.grad


def adopt(memory: MemoryManager, state: Iterable[Named]) -> bool:
    """Tracks and labels the tensors, evicting as it goes. The caller holds the gate's lock.

    Returns whether any of them was made before the session, and so had not been tracked.
    """
    registry, names = memory.registry, memory.registry.names
    untracked: dict[int, tuple[Storage, tuple[Kind, str], dict[int, torch.Tensor]]] = {}
    for kind, name, tensor in state:
        for part in parts_of(tensor):
            storage = storage_of(part)
            if record := registry.find(storage):
                record.set_label((kind, name))
            elif storage.device == registry.device:
                untracked.setdefault(id(storage), (storage, (kind, name), {}))[2][id(part)] = part
    if not untracked:
        return False
    overlapping, foreign = _overlapping([storage for storage, _, _ in untracked.values()]), ForeignMemory()
    borrowed = []
    for storage, label, tensors in untracked.values():
        if id(storage) in overlapping or storage.resizable() or storage.nbytes() < memory.budget.min_size:
            (record := registry.track(storage)).set_label(label)
            # An export holds a tensor on the storage. Looking for its view is slow, so that is checked first.
            is_held = tensor_count(storage) > len(tensors) or any(map(is_held_by_cpp, tensors.values()))
            if record.offloadable and (
                id(storage) in overlapping
                or names.is_pointed_at(storage)
                or (is_held and foreign.has_views(storage))
            ):
                native.set_offloadable(record, False)
            elif record.offloadable:
                record.name = names.let_move(storage)
        else:
            borrowed.append((storage, label, tensor_count(storage) > len(tensors)))
    memory.residency.tick()
    memory.forget_overhead(of_this_step=True)  # which these tensors were part of
    memory.make_room(0)
    for storage, label, aliased in borrowed:
        verify_guarded(storage)
        stays = storage.device.type != "cpu" or foreign.is_seen_by_others(storage, has_other_tensors=aliased)
        native.make_room(storage.nbytes(), FOR_A_FETCH)
        (record := registry.track(storage)).set_label(label)
        if not (stays or names.is_pointed_at(storage)):
            record.name = names.let_move(storage)
            _copy_in(record, storage, keep_old=aliased)
        memory.residency.tick()
    memory.check_device()
    return True


def _copy_in(record: StorageRecord, storage: Storage, *, keep_old: bool) -> None:
    """Moves a storage from a mapped file or an array into memory that can be freed, ties and views intact."""
    record.skew = address_of(storage) % _ALIGNMENT
    memory = new_storage(record.size + record.skew, storage.device)
    memory = (memory[record.skew :] if record.skew else memory).copy_(storage)
    if keep_old:  # a NumPy view would dangle
        vars(storage)["_teraio_old_memory"] = memory
    native.refill(record, impl_of(memory))
    unguard(storage)
    native.set_offloadable(record, True)


def _overlapping(storages: list[Storage]) -> set[int]:
    """Separate storages over the same bytes: a tie that moving either would break."""
    found: set[int] = set()
    reach, owner = 0, 0
    for storage in sorted(
        (s for s in storages if s.nbytes() and s.device.type != "meta"),
        key=address_of,
    ):
        start = address_of(storage)
        if start < reach:
            found |= {owner, id(storage)}
        if start + storage.nbytes() > reach:
            reach, owner = start + storage.nbytes(), id(storage)
    return found
