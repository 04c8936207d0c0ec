"""Runs slices of Adam's update during backward, so that their transfers overlap compute.

It runs on copies. Until the optimizer's real step, hooks, checkpoints and exceptions find every tensor
as stock PyTorch would have it. That step swaps the results in, without any transfer, if nothing that
they were computed from has changed; otherwise it discards them and updates as usual.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from teraio_lightning.gate.shared import shared
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.planner.early_update import COPY_FOR_UPDATE
from teraio_lightning.runtime.executor import Executor
from teraio_lightning.runtime.operators import Operator
from teraio_lightning.torch_private import never_compile, storage_of, tree_leaves

Group = dict[str, Any]

# They have the most state to move, and never change a gradient.
_OPTIMIZERS = (optim.Adam, optim.AdamW)
_PLAIN = (Tensor, torch.nn.Parameter)
_COPY = Operator(COPY_FOR_UPDATE)


class _Result(NamedTuple):
    """One slice, updated on copies."""

    dependencies: list[Any]
    originals: list[Tensor]
    copies: list[Tensor]


class EarlyUpdate:
    """Owns one optimizer step's early results, until they are swapped in or discarded."""

    _optimizer: optim.Optimizer  # while there may be results

    def __init__(self, executor: Executor) -> None:
        self._executor, self._step, self._memory = executor, executor.step, executor.memory
        self._registry, self._exclusively = executor.memory.registry, executor.memory.exclusively
        self._results: dict[int, _Result] = {}
        self._owners: Counter[StorageRecord | None] = Counter()

    @contextmanager
    def during_backward(
        self, optimizer: optim.Optimizer, make_slices: Callable[[], list[Group]]
    ) -> Iterator[None]:
        self.discard()
        self._optimizer = optimizer
        step = self._step
        planned = step.prefetcher.plan.early_slices if step.prefetcher else ()
        with ExitStack() as hooks:
            if (planned or step.recorders) and type(self._optimizer) in _OPTIMIZERS:
                slices = make_slices()
                self._owners = self._exclusively(
                    Counter, (self._record_of(p) for group in slices for p in group["params"])
                )
                for number in (n for n in range(len(slices)) if n in planned or step.recorders):
                    waiting = {p for p in slices[number]["params"] if p.requires_grad and type(p) in _PLAIN}
                    hook = partial(self._on_gradient, number, slices[number], waiting)
                    for parameter in waiting:
                        hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield

    def finish(self, optimizer: optim.Optimizer, slices: list[Group]) -> Iterator[Group]:
        """Swaps in the results that still hold, and yields what is left to update."""
        if self._results and optimizer is not self._optimizer:
            self.discard()
        done = self._exclusively(self._swap_in, slices) if self._results else ()
        for number, group in enumerate(slices):
            if number not in done:
                self._mark(number, "start")
                yield group
                self._mark(number, "stop")

    def discard(self) -> None:
        self._results.clear()
        vars(self).pop("_optimizer", None)  # whose state must be free to die

    def _mark(self, number: int, event: str) -> None:
        for recorder in self._step.recorders:
            recorder.mark(number, event)

    def _on_gradient(self, number: int, group: Group, waiting: set[Tensor], parameter: Tensor) -> None:
        if parameter not in waiting or "_optimizer" not in vars(self):
            return
        waiting.remove(parameter)
        if waiting or (dependencies := self._exclusively(self._dependencies, group)) is None:
            return
        self._mark(number, "ready")
        if not self._step.recorders:
            self._run(number, group, dependencies)

    def _copy(self, tensors: list[Tensor]) -> dict[Tensor, Tensor]:
        """To the trace this is one operator, after which the copies take the tensors' places there."""
        records = {tensor: record for tensor in tensors if (record := self._record_of(tensor))}
        tracked = sorted(records, key=lambda tensor: records[tensor].slot)
        call = self._executor.python_call(_COPY, [records[tensor] for tensor in tracked], [])
        call.arguments = tuple(tracked), {}
        self._executor.acquire(call, call.given)
        copy_of = self._memory.refusals.retrying(
            lambda: {tensor: tensor.clone() for tensor in tensors}, "Copying weights"
        )
        copies = [self._registry.track(storage_of(copy_of[tensor])) for tensor in tracked]
        self._executor.finish_python_call(call, copies, tuple)
        for original, copy in zip(call.inputs, copies, strict=True):
            if self._step.prefetcher and shared.position >= 0:
                self._step.prefetcher.matcher.swap_slots(original, copy)
        return copy_of

    def _run(self, number: int, group: Group, dependencies: list[Any]) -> None:
        state = self._optimizer.state
        parameters = [p for p in group["params"] if p.grad is not None]
        copy_of = self._exclusively(
            self._copy, [tensor for p in parameters for tensor in (p, *state[p].values())]
        )
        if any(copy.stride() != original.stride() for original, copy in copy_of.items()):
            return
        for parameter in parameters:
            copy_of[parameter].grad = parameter.grad
        stand_in = object.__new__(type(self._optimizer))
        vars(stand_in).update(
            vars(self._optimizer),
            param_groups=[group | {"params": [copy_of[p] for p in parameters]}],
            state={copy_of[p]: {key: copy_of[value] for key, value in state[p].items()} for p in parameters},
        )
        with torch.no_grad():
            inspect.unwrap(type(stand_in).step)(stand_in)  # without the hooks, which belong to the real step
        self._results[number] = _Result(dependencies, list(copy_of), list(copy_of.values()))

    def _dependencies(self, group: Group) -> list[Any] | None:
        """Everything that the slice's result depends on. None if some of it could change unseen."""
        settings = tree_leaves({key: value for key, value in group.items() if key != "params"})
        if group["differentiable"] or any(isinstance(setting, Tensor) for setting in settings):
            return None
        dependencies: list[Any] = [settings, getattr(self._optimizer, "grad_scale", None) is None]
        for parameter in (p for p in group["params"] if p.grad is not None):
            state = self._optimizer.state.get(parameter)
            if (
                not state
                or self._owners[self._record_of(parameter)] != 1
                or parameter.grad.dtype != parameter.dtype
            ):
                return None
            dependencies += map(self._identity, (parameter, parameter.grad, *state.values()))
        return None if None in dependencies[2:] else dependencies

    def _identity(self, tensor: Any) -> object:
        record = self._record_of(tensor)
        if record is None:  # Adam counts its steps on the CPU
            counter = type(tensor) is Tensor and tensor.is_cpu and tensor.dim() == 0
            return (id(tensor), tensor.item()) if counter else None
        if record.pins or record.skew or record.escaped or record.size != tensor.nbytes:
            return None
        if not (record.offloadable or (record.size < shared.min_size and storage_of(tensor).resizable())):
            return None
        record.watch()  # so that a pointer to a small one shows in its version
        return record, record.version, tensor.dtype, tensor.shape, tensor.stride()

    def _record_of(self, tensor: Any) -> StorageRecord | None:
        plain = type(tensor) in _PLAIN and tensor.layout == torch.strided
        return self._registry.find(storage_of(tensor)) if plain else None

    def _swap_in(self, slices: list[Group]) -> set[int]:
        """Returns the numbers of the slices whose results still held."""
        results, prefetcher = self._results, self._step.prefetcher
        done = {
            n
            for n, result in results.items()
            if n < len(slices) and result.dependencies == self._dependencies(slices[n])
        }
        self._executor.recomputer.restore_all()
        if prefetcher:
            prefetcher.start_evictions()
        while results:
            number, result = results.popitem()
            self._apply(result, valid=number in done)
            del result
        self._memory.residency.collect(small_too=True)
        if prefetcher:
            prefetcher.catch_up()
        self._memory.counters.early_slices += len(done)
        return done

    def _apply(self, result: _Result, *, valid: bool) -> None:
        for original, copy in zip(result.originals, result.copies, strict=True):
            old, new = self._record_of(original), self._record_of(copy)
            if old and new and self._step.prefetcher:
                self._step.prefetcher.matcher.swap_slots(old, new)
            if not valid:
                continue
            if old and new and old.offloadable:
                self._memory.residency.exchange(old, new)
            else:
                original.copy_(copy)
                if old:
                    old.version += 1
            torch.autograd.graph.increment_version(original)


never_compile(EarlyUpdate._on_gradient, EarlyUpdate.finish)
