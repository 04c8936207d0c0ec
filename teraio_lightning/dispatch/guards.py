"""What happens before code reaches a tensor's memory without an operator."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import Any

import torch

from teraio_lightning.dispatch.runner import DIRECT_ACCESS, OperatorRunner
from teraio_lightning.memory.pins import Condition
from teraio_lightning.operators.facts import PLAIN_TENSORS
from teraio_lightning.torch_private import (
    FunctionBase,
    Storage,
    forward_class,
    parts_of,
    raw_kernels,
    saved_tensors_of,
    storage_of,
    tree_leaves,
    unobserved,
)
from teraio_lightning.tracking.record import DROPPED, StorageRecord

OPERATORS_ONLY = ("torch.", "teraio_lightning.")  # their custom functions launch no kernels of their own

# A raw pointer is for a kernel that is about to be launched, perhaps after a few allocations.
_POINTER_LIFETIME = 16  # operators


class Guards:
    """Owns how long each kind of direct access pins its tensors. A guard receives the original first."""

    def __init__(self, runner: OperatorRunner) -> None:
        self._runner, self._memory, self._recomputer = runner, runner.memory, runner.recomputer
        self._registry, self._lock = runner.memory.registry, runner.memory.lock

    def pointer(self, original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        """Triton calls this for every argument of every launch."""
        if record := self._find(tensor):
            step = self._runner.step
            until = step.operators + _POINTER_LIFETIME
            with self._lock.mutex:
                unplanned = not (step.recorders or step.prefetcher or self._memory.residency.offloading)
                # A pinned storage is resident, and a plan knows of it already.
                if (record.pins or unplanned) and record not in self._recomputer.sources:
                    record.version += 1 if record.offloadable else inf
                    self._memory.residency.expose(record)
                    self._memory.pins.add([record], lambda: step.operators > until)
                else:
                    self._pin([tensor], lambda: step.operators > until)
        return original(tensor)

    def storage_pointer(self, original: Callable[..., Any], storage: Storage, *args: Any) -> Any:
        """Libraries compare these addresses over a whole model to find ties, so this fetches nothing."""
        if record := self._registry.find(storage):  # a pending one has no copy, and is no source
            with self._lock.between_operators() as possible:
                if possible:
                    self._allow_write(record)
        return original(storage, *args)

    def _allow_write(self, record: StorageRecord) -> None:
        """Until the next operator. On the CPU, a write to an evicted storage reaches its copy."""
        self._recomputer.before_write([record])
        if record.state is DROPPED:
            self._memory.make_resident([record])
        self._memory.residency.cancel(record)
        self._memory.residency.mark_dirty(record)
        record.version += 1

    def loop(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._pinning((args, kwargs)):
            return original(*args, **kwargs)

    def export(self, original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The array is built on a storage of its own over the same bytes, whose death ends the pin."""
        if not self._find(tensor) or (
            tensor.requires_grad and not kwargs.get("force") and original.__name__ == "numpy"
        ):
            return original(tensor, *args, **kwargs)
        windows: list[Callable[[], object]] = [lambda: tensor]
        self._pin([tensor], lambda: windows[0]() is None)
        window = storage_of(tensor)[:]
        try:
            with raw_kernels():
                alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                alias.set_(window, tensor.storage_offset(), tensor.shape, tensor.stride())
                alias = alias.conj() if tensor.is_conj() else alias
                alias = alias._neg_view() if tensor.is_neg() else alias
                return original(alias.requires_grad_(tensor.requires_grad), *args, **kwargs)
        finally:
            windows[0] = weakref.ref(window)

    def read(self, original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """For calls that only read, and keep nothing."""
        record = self._record_of(tensor)
        if record.state if record else type(tensor) not in PLAIN_TENSORS or tensor.layout != torch.strided:
            self._load(filter(None, map(self._record_of, _tensors_in(tensor))))
        return original(tensor, *args, **kwargs)

    def storage(self, original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        """An evicted storage can be saved and copied as it is. A dropped one cannot."""
        if (record := self._record_of(tensor)) and record in self._recomputer.origins:
            with self._lock.between_operators() as possible:
                if possible or record.state is not DROPPED:
                    self._recomputer.keep(record)
        return original(tensor)

    def new_storage(self, original: Callable[..., Any], kind: type, *args: Any, **kwargs: Any) -> Any:
        """`deepcopy` and `torch.load` allocate storages without an operator, which would make room."""
        device = kwargs.get("device")
        sized = kind is Storage and len(args) == len(kwargs) == 1 and isinstance(args[0], int)
        if not sized or device is None or torch.device(device).type != "cuda" or self._lock.busy:
            return original(kind, *args, **kwargs)
        return torch.empty(args[0], dtype=torch.uint8, device=device).untyped_storage()

    def write_storage(self, original: Callable[..., Any], storage: Storage, *args: Any) -> Any:
        if record := self._registry.find(storage):
            self._load([record])
        return original(storage, *args)

    def cuda_interface(self, original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        if tensor.is_cuda and self._find(tensor):  # consumers keep the tensor for as long as the pointer
            alive = weakref.ref(tensor)
            self._pin([tensor], lambda: alive() is None)
        return original(tensor)

    def replace_memory(
        self, original: Callable[..., Any], storage: Storage, *args: Any, **kwargs: Any
    ) -> Any:
        """Whoever resizes or shares a storage manages its memory from then on. It still counts.

        To a trace, that is a death and a birth.
        """
        results = []
        with self._lock.between_operators() as possible:
            if not possible or (record := self._registry.find(storage)) is None:
                return original(storage, *args, **kwargs)
            tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,), (1,))

            def action() -> torch.Tensor:
                results.append(original(storage, *args, **kwargs))
                self._registry.dead.append(record)
                return tensor

            size = args[0] if original.__name__ == "resize_" and args else 0
            self._runner.run(DIRECT_ACCESS, (tensor,), {"action": action}, size, _never_offload)
        return results[0]

    def forward(self, kind: Any, *args: Any, **kwargs: Any) -> Any:
        with self.custom_function(kind, lambda: (args, kwargs)):
            inherited: Any = super(FunctionBase, kind)
            return inherited.apply(*args, **kwargs)

    def backward(self, original: Callable[..., Any], context: Any, *args: Any) -> Any:
        with self.custom_function(
            forward_class(context), lambda: (args, saved_tensors_of(context), vars(context))
        ):
            return original(context, *args)

    @contextmanager
    def custom_function(self, kind: type, received: Callable[[], Any]) -> Iterator[None]:
        """Its kernels may be invisible, so what it receives, saved or allocates stays until it returns."""
        if kind.__module__.startswith(OPERATORS_ONLY) or self._lock.busy or self._lock.disabled:
            yield
            return
        with self._pinning(received()):
            yield

    @contextmanager
    def _pinning(self, tree: Any) -> Iterator[None]:
        with self._memory.pins.new_scope() as ended:
            self._pin(_tensors_in(tree), ended)
            yield

    def _pin(self, tensors: list[torch.Tensor], until: Condition) -> None:
        self._runner.expose(tensors, partial(self._memory.pins.add, until=until))

    def _load(self, records: Iterable[StorageRecord]) -> None:
        """They stay until the next operator."""
        with self._lock.between_operators() as possible:
            if possible:
                self._memory.make_resident(list(records))

    def _find(self, tensor: torch.Tensor) -> StorageRecord | None:
        """Like `_record_of`, for a caller that must not miss a pending storage."""
        if self._registry.pending and not self._record_of(tensor):
            with self._lock.between_operators():  # which tracks what is pending
                pass
        return self._record_of(tensor)

    def _record_of(self, tensor: torch.Tensor) -> StorageRecord | None:
        try:
            return self._registry.find(storage_of(tensor))
        except (RuntimeError, TypeError):  # no storage of its own
            return None


def _never_offload(records: list[StorageRecord]) -> None:
    for record in records:
        record.offloadable = False


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    with unobserved():
        return [
            part for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) for part in parts_of(leaf)
        ]
