"""Runs slices of Adam's update during backward, so that their transfers overlap compute.

It runs on copies. Until the optimizer's real step, hooks, checkpoints and exceptions find every tensor
as stock Lightning would have it. That step swaps the results in, without any transfer, if nothing that
they were computed from has changed; otherwise it discards them and updates as usual.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from teraio_lightning.dispatch.runner import OperatorRunner
from teraio_lightning.execution.recorder import Recorder
from teraio_lightning.operators.facts import Operator
from teraio_lightning.planning.early_update import COPY_FOR_UPDATE
from teraio_lightning.torch_private import raw_kernels, storage_of, tree_leaves
from teraio_lightning.tracking.record import StorageRecord

Group = dict[str, Any]

# They have the most state to move, and never change a gradient.
_OPTIMIZERS = (optim.Adam, optim.AdamW)
_PLAIN = (Tensor, torch.nn.Parameter)


def _copy_all(*tensors: Tensor) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


_COPY = Operator(_copy_all)
_COPY.name, _COPY.opaque = COPY_FOR_UPDATE, False


class _Result(NamedTuple):
    """One slice, updated on copies."""

    dependencies: list[Any]
    originals: list[Tensor]
    copies: list[Tensor]


class EarlyUpdate:
    """Owns one optimizer step's early results, until they are swapped in or discarded."""

    _optimizer: optim.Optimizer  # while there may be results

    def __init__(self, runner: OperatorRunner) -> None:
        self._runner, self._step, self._memory = runner, runner.step, runner.memory
        self._registry = runner.memory.registry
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
                self._owners = Counter(self._record_of(p) for group in slices for p in group["params"])
                for number in (n for n in range(len(slices)) if n in planned or step.recorders):
                    waiting = {p for p in slices[number]["params"] if p.requires_grad and type(p) in _PLAIN}
                    hook = partial(self._on_gradient, number, slices[number], waiting)
                    for parameter in waiting:
                        hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield

    def finish(self, optimizer: optim.Optimizer, slices: list[Group]) -> list[Group]:
        """Swaps in the results that still hold, and returns what is left to update."""
        step, results = self._step, self._results
        if results and optimizer is not self._optimizer:
            self.discard()
        done = {
            n
            for n, result in results.items()
            if n < len(slices) and result.dependencies == self._dependencies(slices[n])
        }
        if results:
            with self._memory.lock.between_operators():
                self._runner.recomputer.restore_all()
                for number in results:
                    self._apply(results[number], valid=number in done)
                results.clear()
                self._memory.residency.collect()
                if step.prefetcher:
                    step.prefetcher.catch_up()
            self._memory.counters.early_slices += len(done)
        return (
            _Marked(step.recorders, slices)
            if step.recorders
            else [g for n, g in enumerate(slices) if n not in done]
        )

    def discard(self) -> None:
        self._results.clear()
        vars(self).pop("_optimizer", None)  # whose state must be free to die

    def _on_gradient(self, number: int, group: Group, waiting: set[Tensor], parameter: Tensor) -> None:
        if parameter not in waiting or "_optimizer" not in vars(self):
            return
        waiting.remove(parameter)
        if waiting or (dependencies := self._dependencies(group)) is None:
            return
        for recorder in self._step.recorders:
            recorder.mark(number, "ready")
        if not self._step.recorders:
            self._run(number, group, dependencies)

    def _run(self, number: int, group: Group, dependencies: list[Any]) -> None:
        state = self._optimizer.state
        parameters = [p for p in group["params"] if p.grad is not None]
        tensors = [tensor for p in parameters for tensor in (p, *state[p].values())]
        slots = {tensor: record.slot or 0 for tensor in tensors if (record := self._record_of(tensor))}
        tracked, counters = sorted(slots, key=slots.__getitem__), [t for t in tensors if t not in slots]
        with self._memory.lock.between_operators():
            copies = self._runner.run(_COPY, tuple(tracked), {}, sum(tensor.nbytes for tensor in tracked))
            copies += _copy_all(*counters)
        copy_of = dict(zip(tracked + counters, copies, strict=True))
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
        self._results[number] = _Result(dependencies, list(copy_of), copies)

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
            with raw_kernels():
                counter = type(tensor) is Tensor and tensor.is_cpu and tensor.dim() == 0
                return (id(tensor), tensor.item()) if counter else None
        if record.pins or record.skew or record.version == inf or record.size != tensor.nbytes:
            return None
        if not (
            record.offloadable or (record.size < self._registry.min_size and storage_of(tensor).resizable())
        ):
            return None
        return record, record.version, tensor.dtype, tensor.shape, tensor.stride()

    def _record_of(self, tensor: Any) -> StorageRecord | None:
        plain = type(tensor) in _PLAIN and tensor.layout == torch.strided
        return self._registry.find(storage_of(tensor)) if plain else None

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
            torch.autograd.graph.increment_version(original)


class _Marked(list[Group]):
    """Tells the recorders where each slice's operators begin and end."""

    def __init__(self, recorders: list[Recorder], slices: list[Group]) -> None:
        super().__init__(slices)
        self._recorders = recorders

    def __iter__(self) -> Iterator[Group]:
        for number, group in enumerate(super().__iter__()):
            for recorder in self._recorders:
                recorder.mark(number, "start")
            yield group
            for recorder in self._recorders:
                recorder.mark(number, "stop")
