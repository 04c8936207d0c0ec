"""Lets a checkpointed function run once, where the plan gains by that and a second pass would change nothing.

`torch.utils.checkpoint` gives autograd a placeholder for each saved tensor, and runs the function again when
backward asks for the first of them. All of that stays in place. A region that is **kept** also holds on to
the tensors themselves, which the plan treats like any other activations. When backward arrives, the region
chooses between those and PyTorch's second pass (second_pass.py). Until then, it can give its tensors up.

While a step is recorded, every region runs twice and is **audited**, so that the trace shows both ways.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor

from teraio_lightning.gate.library import is_watching, native, note_effects
from teraio_lightning.intercept.second_pass import FirstPass, UnseenWrites
from teraio_lightning.memory.checksum import checksum, has_checksum
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.patching import patched, replaced
from teraio_lightning.runtime.audit import Audit, SecondPass, Site
from teraio_lightning.runtime.executor import Executor
from teraio_lightning.torch_private import (
    CHECKPOINT_HAS_IMPL,
    CheckpointCall,
    backward_pass_id,
    impl_of,
    impls_under,
    in_backward,
    is_faking,
    never_compile,
    quick_pack_hook,
    saved_tensors_hooks_on_top,
    storage_of,
    tensor_count,
    tensor_on,
)

Frame = Generator[None, None, None]  # PyTorch's, whose `yield` stands for the call of the function


class Checkpoints:
    """Owns the regions that are waiting for backward, and what audits have found."""

    def __init__(self, executor: Executor) -> None:
        self.memory, self.batch, self.audit = executor.memory, executor.batch, Audit()
        self.writes = UnseenWrites(lambda: self.batch.is_updating())
        self.sites: dict[object, Site] = defaultdict(Site)
        self._regions = weakref.WeakValueDictionary[int, _Region]()  # the oldest first

    @contextmanager
    def installed(self) -> Iterator[None]:
        self.memory.residency.shed = self._shed
        try:
            with patched("checkpoint_impl" if CHECKPOINT_HAS_IMPL else "checkpoint", self._frame):
                yield
        finally:
            for region in list(self._regions.values()):
                region.give_up()

    def _shed(self) -> bool:
        """Gives up the oldest kept region, rather than begin writes that the script itself does without."""
        if self.batch.plan_writes and self.memory.store.files:
            return False
        return any(
            isinstance(region, _KeptRegion) and region.give_up() for region in list(self._regions.values())
        )

    def _frame(self, original: Callable[..., Frame], *args: Any, **kwargs: Any) -> Frame:
        frame, batch = original(*args, **kwargs), self.batch
        is_training = is_watching() and native.trains() and torch.is_grad_enabled()
        if not is_training or in_backward() or is_faking() or saved_tensors_hooks_on_top():
            return frame
        number, batch.regions = batch.regions, batch.regions + 1
        if not number:
            self.audit = Audit()
        if not (batch.audits or number in batch.kept):
            return frame
        if not self._regions:
            note_effects()
            native.forget_writes()
        region = (_AuditedRegion if batch.audits else _KeptRegion)(self, number)
        self._regions[id(region)] = region
        return region.around(frame)


class _Saved:
    """What autograd holds in a saved tensor's place: PyTorch's placeholder, and the region's own value."""

    __slots__ = ("__weakref__", "placeholder", "value")

    def __init__(self, placeholder: object, value: Any) -> None:
        self.placeholder, self.value = placeholder, value


class _Region(ABC):
    """One call of a checkpointed function. Its saved-tensor hooks lie on top of PyTorch's."""

    _site: Site | None = None  # once the first pass has ended

    def __init__(self, owner: Checkpoints, number: int) -> None:
        self._owner, self._memory, self._batch = owner, owner.memory, owner.batch
        self._number, self._audit = number, owner.audit
        self._first = FirstPass(owner.writes, owner.memory.registry.device)
        self._saved: list[weakref.ref[_Saved]] = []
        self._backward: int | None = None  # the first backward pass that has arrived
        self._is_given_up = False

    def around(self, frame: Frame) -> Frame:
        with contextmanager(lambda: frame)(), quick_pack_hook(frame) as pack_as_stock:
            _, self._unpack_as_stock = saved_tensors_hooks_on_top()

            def pack(tensor: Tensor) -> _Saved:
                saved = _Saved(pack_as_stock(tensor), None if self._is_given_up else self._hold(tensor))
                self._saved.append(weakref.ref(saved))
                self._first.note_save()
                return saved

            never_compile(pack)
            update_wrapper(pack, pack_as_stock)  # PyTorch knows its own hooks by their attributes
            with (
                torch.autograd.graph.saved_tensors_hooks(pack, self._unpack),
                self._first.watching(CheckpointCall.of(frame)),
            ):
                yield
            self._site = self._owner.sites[self._first.state.site]

    def give_up(self) -> bool:
        """Returns whether that let go of anything.

        Once backward has arrived it is too late, since hooks may have updated the region's weights.
        """
        if self._backward is not None:
            return False
        self._is_given_up = True
        return self._release()

    def _unpack(self, saved: _Saved) -> Any:
        backward = backward_pass_id()
        if not (self._site and backward is not None and is_watching()):
            self.give_up()
        elif self._backward is None:
            self._backward = backward
            return self._arrive(saved, self._site)
        elif backward != self._backward:  # the first may have overwritten them, and stock makes them anew
            self._release()
        return self._take(saved)

    def _take_as_stock(self, saved: _Saved) -> Any:
        with replaced(self._batch, "is_off_plan", self._number in self._batch.kept):
            return self._unpack_as_stock(saved.placeholder)

    def _values(self) -> list[_Saved]:
        return [saved for alive in self._saved if (saved := alive()) and saved.value is not None]

    def _release(self) -> bool:
        for saved in (holding := self._values()):
            saved.value = None
        return bool(holding)

    @abstractmethod
    def _hold(self, tensor: Tensor) -> Any:
        """The value that goes with a saved tensor's placeholder."""

    @abstractmethod
    def _arrive(self, saved: _Saved, site: Site) -> Any:
        """Gives backward its first tensor."""

    @abstractmethod
    def _take(self, saved: _Saved) -> Any:
        """Gives it any other."""


class _KeptRegion(_Region):
    """Its values are the saved tensors."""

    def _hold(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def _arrive(self, saved: _Saved, site: Site) -> Any:
        self._storages = impls_under([each.value for each in self._values()])
        is_trusted = self._first.default_dtypes() in site.audited and not (site.differs or self._is_given_up)
        if not (is_trusted and self._first.would_repeat(self._storages)):
            self._release()
        else:  # leaving autocast may empty its cache of casts, and a second pass would do that
            with torch.autocast("cpu", enabled=False):
                pass
        return self._take(saved)

    def _take(self, saved: _Saved) -> Any:
        tensor, saved.value = saved.value, None
        if tensor is None:
            return self._take_as_stock(saved)
        # A custom function may overwrite what it has saved. In stock that is a copy, which nobody else sees.
        if native.in_scope() and type(tensor) is Tensor and self._is_shared(tensor):
            return tensor_on(storage_of(tensor).clone(), tensor)
        return tensor

    def _is_shared(self, tensor: Tensor) -> bool:
        def has_other_users(storage: torch.UntypedStorage) -> bool:
            return tensor_count(storage) > self._storages.count(impl_of(storage))

        if tensor.layout != torch.strided or not has_other_users(storage := storage_of(tensor)):
            return False
        if self._first.has_read(impl_of(storage)):
            return False
        self._memory.exclusively(self._memory.residency.collect)  # the recipes of dead storages are users too
        return has_other_users(storage)


class _AuditedRegion(_Region):
    """Its values are the saved tensors' records, which keep no memory alive."""

    def around(self, frame: Frame) -> Frame:
        with replaced(self._batch, "audit", self._audit):
            yield from super().around(frame)

    def _hold(self, tensor: Tensor) -> list[StorageRecord]:
        return self._memory.exclusively(self._memory.registry.gather, tensor)

    def _arrive(self, saved: _Saved, site: Site) -> Any:
        exclusively, records = self._memory.exclusively, [r for each in self._values() for r in each.value]
        starts = [(recorder, recorder.position) for recorder in self._batch.recorders]
        if self._is_given_up or not (starts and self._first.would_repeat([r.storage for r in records])):
            self._release()
            return self._take_as_stock(saved)
        self._hashes = {record: self._audit.hash_of(record) for record in records}
        self._second = SecondPass(self._number, site)
        buffers = exclusively(self._memory.registry.gather, self._first.state.buffers())
        checksums = [exclusively(self._inspect, record, checksum) for record in buffers]
        numbers = self._first.state.numbers()
        with replaced(self._batch, "audit", self._audit):
            tensor = self._take(saved)
        site.differs |= numbers != self._first.state.numbers()  # as where a module counts its calls
        for record, before in zip(buffers, checksums, strict=True):  # a kernel may have written them unseen
            site.differs |= before is None or not exclusively(self._inspect, record, has_checksum, before)
        site.audited.add(self._first.default_dtypes())
        for recorder, start in starts:
            recorder.note_second_pass(self._second, start)
        return tensor

    def _take(self, saved: _Saved) -> Any:
        tensor, firsts = self._take_as_stock(saved), saved.value
        if firsts:
            seconds = self._hold(tensor)
            self._second.twins += zip(seconds, firsts, strict=False)
            hashes = [*map(self._audit.hash_of, seconds)], [*map(self._hashes.get, firsts)]
            self._second.site.differs |= hashes[0] != hashes[1]
        return tensor

    def _inspect(self, record: StorageRecord, look: Callable[..., Any], *more: Any) -> Any:
        self._memory.make_resident([record])
        return look(record(), *more)


never_compile(_Region._unpack)
