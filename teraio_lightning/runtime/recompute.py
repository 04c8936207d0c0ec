"""Python's part in recomputation. The gate captures and replays recipes by itself (gate/recipes.h)."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from teraio_lightning.errors import OffloadError
from teraio_lightning.gate.library import allocating, native
from teraio_lightning.gate.shared import DROPPED
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.runtime.call import Call
from teraio_lightning.runtime.settings import Settings
from teraio_lightning.torch_private import impl_of, storage_of


class Recomputer:
    """Owns the settings that recipes were captured with, and the empty tensors that have no memory yet."""

    def __init__(self, memory: MemoryManager) -> None:
        self._residency, self._registry, self._device = memory.residency, memory.registry, memory.device
        self._settings = Settings(memory.registry.device.type)
        self._seen: list[list[Any]] = []
        self._empty: dict[StorageRecord, tuple[Callable[[], torch.Tensor], int]] = {}
        self._residency.on_death.append(self._died)

    def _died(self, record: StorageRecord) -> None:
        self._empty.pop(record, None)

    def read_settings(self) -> int:
        """Returns a number that stands for the present ones."""
        if (values := self._settings.read()) not in self._seen:
            self._seen.append(values)
        return self._seen.index(values)

    def replay(self, settings: int) -> None:
        """For an operator of a recipe, whose settings have changed since it was captured."""
        with self._settings.applied(self._seen[settings]):
            native.replay()

    def allocate_on_first_use(self, empty: Call) -> torch.Tensor:
        """Answers `torch.empty` or a relative with a dropped tensor, for `allocate_empty` to give memory."""
        args, kwargs = empty.arguments
        like = empty.op.kernel(*args, **kwargs | {"device": torch.device("meta")})
        options = {"dtype": like.dtype, "device": self._registry.device}
        storage, record = self._residency.track_dropped(storage_of(like).nbytes())
        record.on_side_stream = self._device.is_on_side_stream()
        # Deterministic algorithms fill empty tensors, so the settings matter.
        self._empty[record] = (
            partial(torch.empty_strided, like.shape, like.stride(), **options),
            self.read_settings(),
        )
        return torch.empty(0, **options).set_(storage, 0, like.shape, like.stride())

    def allocate_empty(self, record: StorageRecord) -> None:
        allocate, settings = self._empty[record]
        with self._settings.applied(self._seen[settings]):
            memory = storage_of(allocating(allocate))
        if record.state == DROPPED:  # another thread may have been faster
            native.refill(record, impl_of(memory))
        self._device.join_streams()

    def restore_all(self) -> None:
        """Ends every recipe. An empty tensor that was never used relies on nothing, and stays as it is."""
        records = self._registry.wrap(native.with_recipes())
        for record in records:
            with suppress(OffloadError):  # a source cannot be read, which the manager's `loss` tells
                native.keep(record)
        for record in records:
            if record.state == DROPPED:
                native.forbid(record)
                native.forget(record)
        self._residency.collect(small_too=True)
