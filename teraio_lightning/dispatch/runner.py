"""The full path of one operator: make its storages resident, launch it, and account for what it did."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from math import inf
from typing import Any

import torch

from teraio_lightning.dispatch.collectives import Collectives
from teraio_lightning.errors import BudgetError
from teraio_lightning.execution.casts import CastCache
from teraio_lightning.execution.launcher import Launcher
from teraio_lightning.execution.recompute import Recomputer
from teraio_lightning.execution.step import RunningStep
from teraio_lightning.execution.timer import Stamps
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.shortage import BatchSize, Shortage
from teraio_lightning.operators.compiled import describe_region
from teraio_lightning.operators.facts import Operator, grows_storage
from teraio_lightning.operators.forecast import forecast
from teraio_lightning.operators.splitting import join_results, runs_within, split_call
from teraio_lightning.torch_private import is_faking, tree_leaves
from teraio_lightning.tracking.record import StorageRecord

Records = list[StorageRecord]


def direct_access(*tensors: torch.Tensor, action: Callable[[], Any] = tuple) -> Any:
    """Stands in the trace for code that uses memory without an operator."""
    return action()


DIRECT_ACCESS = Operator(direct_access)


class OperatorRunner:
    """Owns the order in which memory, plan, recomputation and recorders learn of an operator."""

    def __init__(self, memory: MemoryManager, launcher: Launcher) -> None:
        self.memory, self.launcher = memory, launcher
        self.step, self.recomputer = RunningStep(), Recomputer(memory, launcher)
        self._registry, self._residency, self._device = memory.registry, memory.residency, memory.device
        self._collectives, self.casts = Collectives(memory.pins), CastCache(memory)
        self._last_return = 0.0
        self._shortage: Shortage | None = None
        self.models: Iterable[torch.nn.Module] = ()  # for the advice in a BudgetError

    def run(
        self,
        op: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        growth: int | None = None,
        exposed: Callable[[Records], None] | None = None,
    ) -> Any:
        """The caller holds the lock. `exposed` receives the operands, before anything could evict them."""
        memory, launcher, pins = self.memory, self.launcher, self.memory.pins
        prefetcher, recorders = self.step.prefetcher, self.step.recorders
        if recorders:
            host_gap, arrival = time.perf_counter() - self._last_return, self._device.stamp()
        self._catch_up()
        if op.compiled:
            op = describe_region(op, args[0])
        if op.uninitialized and self._can_wait_for_memory(op, args, kwargs):
            return self.recomputer.allocate_on_first_use(op, args, kwargs)
        inputs, written, untracked = self._operands(op, args, kwargs)

        traced = prefetcher.before_operator(op.name, inputs) if prefetcher else None
        if growth is None and (growth := traced) is None:
            growth = launcher.expected_growth(op, args, kwargs, inputs) if memory.is_tight() else 0
        self.recomputer.before_write(written)
        memory.make_resident(inputs, growth)
        if memory.budget.needed or self._shortage:
            self._note_shortage(op, args, growth)
            if self.step.batch is not None and not self.step.updating:
                self.check_budget()
        for record in written:
            record.version += inf if exposed and not record.offloadable else 1
            (self._residency.expose if exposed else self._residency.mark_dirty)(record)
        call = None
        if prefetcher:
            if prefetcher.matcher.now >= prefetcher.wake_at:
                prefetcher.prefetch(growth)
            if (sources := prefetcher.sources_at.get(prefetcher.matcher.position)) is not None:
                call = self.recomputer.capture(op, args, kwargs, sources)

        given = sum([record.size for record in inputs])
        if recorders:
            if self._device.runs_ahead:  # neither compaction nor a late host is part of the operator's time
                memory.before_allocation(growth)
                self._device.fall_behind()
            copying, start = self._device.is_copying(), self._device.stamp()
        try:
            result = launcher.launch(op, args, kwargs, given, growth)
        except BudgetError as refusal:
            memory.budget.needed = max(given + growth + memory.budget.overhead, memory.budget.total)
            self._note_shortage(op, args, growth)
            raise self._take_error() from refusal
        if recorders:
            stamps = Stamps(
                arrival, start, self._device.stamp(), host_gap, self._device.has_passed(start), copying
            )

        made_here = op.name == "aten.lift_fresh.default"  # by `torch.tensor`, just before this operator
        outputs = launcher.track_outputs(op, inputs, result, () if made_here else untracked)
        for record in written:
            self._residency.note_resizing(record)
        if exposed:
            exposed(inputs + outputs)
        elif op.collective:
            self._collectives.started(op, args, inputs, outputs, result)
        if pins.scope:
            pins.add(outputs, pins.scope)
        if call:
            self.recomputer.attach(call, result, outputs)
        if exposed:  # weights are rarely changed that way, and a checksum tells when they are
            written = [record for record in written if not record.is_weight]
        for recorder in recorders:
            replayable = op.replayable and not untracked and not pins.scope
            recorder.note(op.name, inputs, outputs, written, replayable, self.step.updating, stamps)
            if launcher.workspace:  # an upper bound, which must not make the step look impossible
                room = max(memory.budget.limit - given - growth, 0)
                recorder.note_workspace(min(launcher.workspace, room // 2))
        if outputs:
            launcher.account(op, outputs)
            if memory.budget.needed:
                self._note_shortage(op, args, sum(record.size for record in outputs))
        if prefetcher:
            prefetcher.after_operator(outputs)
        if recorders:
            self._last_return = time.perf_counter()
        return result

    def run_in_parts(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For `foreach` and fused operators, which would need all their tensors at once."""
        self._residency.collect()
        lists = [value for value in args if isinstance(value, (list, tuple)) and value]
        if len(set(map(len, lists))) != 1:  # the operator will say what is wrong
            return self.run(op, args, kwargs)
        sizes = [
            sum(record.size for record in self._registry.gather(row)) for row in zip(*lists, strict=True)
        ]
        runs = runs_within(sizes, self.memory.budget.slice_size)
        if len(runs) == 1:
            return self.run(op, args, kwargs)
        return join_results([self.run(op, *part) for part in split_call(op, args, kwargs, runs)])

    def expose(self, tensors: list[torch.Tensor], exposed: Callable[[Records], None]) -> None:
        """Makes tensors resident for code that may read or write them unseen."""
        with self.memory.lock.between_operators() as possible:
            if possible:
                self.run(DIRECT_ACCESS, tuple(tensors), {}, 0, exposed)

    def check_budget(self) -> None:
        """Raises if an operator has exceeded the budget. Between batches and in an update, that waits."""
        if self._shortage:
            raise self._take_error()

    def _note_shortage(self, op: Operator, args: Any, growth: int) -> None:
        needed, self.memory.budget.needed = self.memory.budget.needed, 0
        if needed > (self._shortage.needed if self._shortage else 0):
            self._shortage = Shortage.of(op.name, args, growth, needed, self._registry)

    def _take_error(self) -> BudgetError:
        shortage, self._shortage = self._shortage, None
        assert shortage is not None
        return shortage.error(self.memory.budget, self._registry, self.step.batch or BatchSize(), self.models)

    def _catch_up(self) -> None:
        """Deals with what has happened since the last operator."""
        step, residency = self.step, self._residency
        if (error := step.interruption or residency.write_failure) and not step.updating:
            step.interruption = residency.write_failure = None
            raise error
        if self.memory.pins.active:
            self.memory.pins.release_finished()
        if self._registry.dead or self._registry.pending:
            residency.collect()
        self._device.is_on_side_stream()  # a new stream must first wait for the others

    def _can_wait_for_memory(self, op: Operator, args: Any, kwargs: Any) -> bool:
        """Whether an empty tensor is better left without memory until it is used, which it may never be.

        Within a step, unseen kernels may write to it, so there only what could never fit waits.
        """
        if self._device.reads_host or is_faking():  # untouched host memory is free as it is
            return False
        registry = self._registry
        size = forecast(op, args, kwargs, registry.device) or 0
        in_step = self.step.prefetcher or self.step.recorders or self.memory.pins.scope
        return (
            size >= registry.min_size
            and size + (0 if in_step else registry.resident) > self.memory.budget.limit
        )

    def _operands(
        self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Records, Records, list[int]]:
        """What the operator uses, what it may change, and the storages among them that are not tracked."""
        registry = self._registry
        untracked: list[int] = []
        if op.shape_only:
            return [], [], untracked
        if op.opaque:
            inputs = registry.gather(tree_leaves((args, kwargs)), untracked)
            written = [record for record in inputs if not (op.spares_weights and record.is_weight)]
            return inputs, [] if op.spares_inputs else written, untracked
        inputs = registry.gather((*args, *kwargs.values()) if kwargs else args, untracked)
        if op.name == "aten.set_.source_Storage_storage_offset" and grows_storage(*args):
            grown = [record] if (record := registry.find(args[1])) else []
            return inputs + grown, inputs + grown, untracked
        if not op.written:
            return inputs, [], untracked
        places = op.written if "grad_scale" in kwargs else op.written_unless_scaled
        written = registry.gather([args[at] if at < len(args) else kwargs.get(name) for at, name in places])
        return inputs, written, untracked
