"""Drops activations and makes them again by running their operators once more.

Only operators are replayed, never Python, and only while their inputs are unchanged: before anything
that a recipe relies on is written, its tensor is brought back. Writes are followed only for
storages that can be offloaded, so a recipe keeps its own copy of any other. Operators inside a custom
function are replayed like any other, since a pointer that it takes counts as a write.

The user has ordered their streams for the tensors that they know of, and not for a recipe's. So a recipe runs
on the main stream, after all that any stream has been given and before all that any is given later.
"""

from __future__ import annotations

from collections.abc import Container
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from teraio_lightning.errors import OffloadError
from teraio_lightning.gate.library import native, replayed
from teraio_lightning.gate.shared import AUTOCAST, DROPPED, SCOPED, shared
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.runtime.call import Call
from teraio_lightning.runtime.operators import Operator
from teraio_lightning.runtime.settings import Settings
from teraio_lightning.torch_private import Storage, storage_of, tree_leaves
from teraio_lightning.units import MIB

_LARGEST_COPIED_SOURCE = MIB


class _View(NamedTuple):
    """A tensor argument. Its storage is kept alive, or else made again from an origin."""

    source: Storage | Origin
    dtype: torch.dtype
    offset: int
    size: torch.Size
    stride: tuple[int, ...]


class Captured(NamedTuple):
    """An operator with all that its result depends on."""

    op: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    random_state: torch.Tensor | None
    settings: list[Any]
    sources: set[StorageRecord]  # of its inputs, and of the calls that make those


class Origin(NamedTuple):
    """How to make a storage again."""

    call: Captured
    leaf: int  # which of the call's results
    room: int  # that the call needs, for its results and its workspace


class _Uncapturable(Exception):
    """An argument could change unseen."""


def _leaves(result: Any) -> list[Any]:
    return [result] if isinstance(result, torch.Tensor) else tree_leaves(result)


class Recomputer:
    """Owns the origins of storages, and the set of those that an origin relies on."""

    def __init__(self, memory: MemoryManager, settings: Settings) -> None:
        self._counters, self._pins = memory.counters, memory.pins
        self._residency, self._registry, self._device = memory.residency, memory.registry, memory.device
        self._settings = settings
        self.origins: dict[StorageRecord, Origin] = {}
        self.sources: set[StorageRecord] = set()  # before one is written, `before_write` must run
        self._residency.on_death.append(self._forget)
        memory.recompute = self._restore

    def capture(self, call: Call, kept: Container[int]) -> Captured | None:
        """Notes a call that is about to run. Inputs whose slot is in `kept` are its sources."""
        op = call.op
        if not op.replayable or (call.flags & SCOPED and not native.has_hook()):
            return None
        args, kwargs = call.arguments
        sources: set[StorageRecord] = set()
        try:
            positional, named = self._template((args, tuple(kwargs.values())), kept, sources)
        except _Uncapturable:
            return None
        self._rely_on(sources)
        random_state = self._device.rng_state() if op.random else None
        settings = self._settings.read(autocast=bool(call.flags & AUTOCAST))
        return Captured(
            op, positional, dict(zip(kwargs, named, strict=True)), random_state, settings, sources
        )

    def attach(self, call: Captured, result: Any, outputs: list[StorageRecord], workspace: int) -> None:
        room = workspace + sum([record.size for record in outputs])
        for index, leaf in enumerate(_leaves(result)):
            for record in self._registry.gather([leaf]):
                # Composite operators such as `tensor_split` read indices and lengths without an operator.
                if record in outputs and leaf.dtype != torch.int64:
                    self._rely_on({record})
                    self.origins[record] = Origin(call, index, room)

    def allocate_on_first_use(self, empty: Call) -> torch.Tensor:
        """Answers `torch.empty` or a relative with a dropped tensor, whose recipe is to allocate it."""
        args, kwargs = empty.arguments
        like = empty.op.kernel(*args, **kwargs | {"device": torch.device("meta")})
        options = {"dtype": like.dtype, "device": self._registry.device}
        storage, record = self._residency.track_dropped(storage_of(like).nbytes())
        allocate = Operator.named("aten::empty_strided")
        record.on_side_stream = self._device.is_on_side_stream()
        settings = self._settings.read(autocast=False)
        call = Captured(allocate, [list(like.shape), list(like.stride())], options, None, settings, set())
        self.origins[record] = Origin(call, 0, record.size)
        return torch.empty(0, **options).set_(storage, 0, like.shape, like.stride())

    def drop(self, record: StorageRecord) -> None:
        if record in self.origins:
            self._residency.drop(record)

    def keep(self, record: StorageRecord) -> None:
        """Recomputes the storage if it was dropped, and sees to it that it is not dropped again."""
        if record.state == DROPPED:
            self._restore(record)
        self.origins.pop(record, None)

    def before_write(self, records: list[StorageRecord]) -> None:
        if records and (changing := self.sources.intersection(records)):
            for record, origin in list(self.origins.items()):
                if record in changing or not changing.isdisjoint(origin.call.sources):
                    self.keep(record)
            self.sources -= changing

    def restore_all(self) -> None:
        """Ends every recipe. An empty tensor that was never used relies on nothing, and stays as it is."""
        records = [record for record in self.origins if record in self.sources]
        for record in records:
            with suppress(OffloadError):  # a source cannot be read, which the manager's `loss` tells
                self.keep(record)
        for record in records:
            if record.state == DROPPED:
                native.forbid(record.key)
                native.forget(record.key)
        self._residency.collect(small_too=True)
        self.sources.clear()

    def _restore(self, record: StorageRecord) -> None:
        """With the other results of its call that were dropped."""
        if record() is None:
            return
        call, made = self.origins[record].call, dict[int, list[Any]]()
        with self._device.on_main_stream():
            self._evaluate(self.origins[record], made)
        results = made[id(call)]
        together = self.origins.items() if len(results) > 1 else [(record, self.origins[record])]
        for result, origin in [
            pair for pair in together if pair[1].call is call and pair[0].state == DROPPED
        ]:
            if (alive := result()) is not None:
                self._residency.refill(result, storage_of(results[origin.leaf]))
                del self.origins[result]
                self._counters.recomputed_bytes += alive.nbytes()

    def _rely_on(self, records: set[StorageRecord]) -> None:
        for record in records:
            record.watch()
        self.sources |= records

    def _forget(self, record: StorageRecord) -> None:
        self.origins.pop(record, None)
        self.sources.discard(record)

    def _template(self, value: Any, kept: Container[int], sources: set[StorageRecord]) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._template(item, kept, sources) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if (
            value.layout != torch.strided
            or value.is_conj()
            or value.is_neg()
            or value.is_nested
            or value.is_quantized
        ):
            raise _Uncapturable
        storage = storage_of(value)
        record = self._registry.find(storage)
        if record is None or self._pins.holds(record):  # it could change unseen
            raise _Uncapturable
        source: Storage | Origin
        if record.offloadable or record in self.origins:
            sources.add(record)
        if record in self.origins and record.slot not in kept:
            source = self.origins[record]
            sources |= source.call.sources
        elif record.offloadable:
            source = storage
        elif record.size <= _LARGEST_COPIED_SOURCE:  # an array, a pointer or another thread may write to it
            with self._device.on_main_stream():
                source, _ = self._residency.copy_of(storage)
        else:
            raise _Uncapturable
        return _View(source, value.dtype, int(value.storage_offset()), value.shape, value.stride())

    def _evaluate(self, origin: Origin, made: dict[int, list[Any]]) -> Storage:
        call = origin.call
        if id(call) not in made:
            args = self._build(call.args, made)
            kwargs = {name: self._build(value, made) for name, value in call.kwargs.items()}
            shared.replay_room = origin.room
            generator = self._device.rng_state, self._device.set_rng_state
            random = [] if call.random_state is None else [(generator, call.random_state)]
            with self._settings.applied(call.settings, *random):
                made[id(call)] = _leaves(replayed(partial(call.op.kernel, *args, **kwargs)))
        return storage_of(made[id(call)][origin.leaf])

    def _build(self, value: Any, made: dict[int, list[Any]]) -> Any:
        if isinstance(value, list):
            return [self._build(item, made) for item in value]
        if not isinstance(value, _View):
            return value
        storage = self._evaluate(value.source, made) if isinstance(value.source, Origin) else value.source
        tensor = torch.empty(0, dtype=value.dtype, device=storage.device)
        return tensor.set_(storage, value.offset, value.size, value.stride)
