"""Tells whether running a checkpointed function again would make the same tensors, and do nothing else.

Note [Second passes that matter]
A function runs twice, as in stock, if any of these holds:
- It wrote to an older tensor, as batch norm does, or to a saved one after its second pass would have stopped.
- It drew random numbers that PyTorch does not restore, ran a collective, or ran a backward pass of its own.
- Something that it read or saved has been written since, or its modules or kernels' settings have changed.
- Two of its passes differed while steps were recorded (runtime/audit.py), or none have been compared.
- It is reentrant or nested, or comes with a context or saved-tensor hooks of the user's.
"""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from teraio_lightning.gate.library import native, unseen
from teraio_lightning.intercept.module_state import ModuleState
from teraio_lightning.memory.pins import Condition
from teraio_lightning.torch_private import CheckpointCall, Storage, impl_of


class UnseenWrites:
    """Tells the gate of writes that no operator shows (gate/effects.h)."""

    def __init__(self, is_updating: Condition) -> None:
        self._is_updating = is_updating
        self._exports: list[tuple[int, Condition]] = []  # storages that arrays show, and when each is gone

    def note(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            native.note_write(impl_of(storage))

    def note_pointer(self, storage: int) -> None:
        """A model's own kernels are taken only to read older tensors. An audit checks that for buffers."""
        if not (native.in_region() or native.in_scope()) or self._is_updating():
            native.note_write(storage)

    def note_export(self, storage: int, until: Condition) -> None:
        """It may be written at any time until then."""
        native.note_write(storage)
        if len(self._exports).bit_count() == 1:  # whenever the list has doubled
            self._exports = [export for export in self._exports if not export[1]()]
        self._exports.append((storage, until))

    def any_since(self, storages: list[int], writes: int) -> bool:
        """Whether any of them may have changed, since the gate had counted so many writes of any kind."""
        exported = {storage for storage, is_gone in self._exports if not is_gone()}
        return bool(
            native.is_written_since(storages, writes) or (exported and exported.intersection(storages))
        )


class FirstPass:
    """Owns what one call read and did."""

    state: ModuleState  # once it has ended

    def __init__(self, writes: UnseenWrites, device: torch.device) -> None:
        self._writes, self._device = writes, device
        self._is_repeatable, self._dtype = False, torch.get_default_dtype()

    @contextmanager
    def watching(self, call: CheckpointCall) -> Iterator[None]:
        self._settings, drawn = native.hash_settings(), self._random_states(call)
        self._at_start = self._at_last_save = native.count_writes()
        try:
            native.begin_region()
            yield
        finally:
            older = native.end_region()
        self.state = ModuleState(call.function, call.arguments)
        self._read = older + self.state.storages
        self._is_repeatable = call.is_plain and 0 not in older and drawn == self._random_states(call)

    def note_save(self) -> None:
        self._at_last_save = native.count_writes()

    def default_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """Its own, and that of a second pass that began now."""
        return self._dtype, torch.get_default_dtype()

    def has_read(self, storage: int) -> bool:
        """As opposed to having made it."""
        return storage in self._read

    def would_repeat(self, saved: list[int]) -> bool:
        """Whether a second pass would now be just like the first. `saved` are the storages for backward."""
        return (
            self._is_repeatable
            and self._settings == native.hash_settings()
            and not self._writes.any_since(self._read, self._at_start)
            and not self._writes.any_since(saved, self._at_last_save)
            and not self.state.has_changed()
        )

    def _random_states(self, call: CheckpointCall) -> list[object]:
        """Of the default generators that a second pass would not put back."""
        states: list[object] = [random.getstate(), pickle.dumps(np.random.get_state(legacy=False))]
        if not call.restores_cpu:
            states.append(unseen(lambda: bytes(torch.get_rng_state().numpy())))
        if self._device.type == "cuda" and self._device.index not in call.restored_devices:
            states.append(unseen(lambda: bytes(torch.cuda.get_rng_state(self._device).numpy())))
        return states
