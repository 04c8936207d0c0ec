"""Runs one operator under the budget: `acquire` before its kernel, and `commit` after.

The gate wakes this only if the plan has an action there, the operator is not the one that the plan expects,
or an input or the room for the result is missing. Guards, compiled regions and recomputation come through
the same two calls. The profiler only watches them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from teraio_lightning.errors import BudgetError
from teraio_lightning.gate.library import native, traced
from teraio_lightning.gate.shared import (
    ACQUIRE,
    ACQUIRED,
    ANSWER,
    ANSWERED,
    AUTOCAST,
    COMMIT,
    DESCRIBE,
    MATCHED,
    POINTER,
    REFUSED,
    REPLAYED,
    SCOPED,
    TO_HOST,
    TRACED,
    UNTRACKED,
    WANTS_COMMIT,
    Facts,
    shared,
)
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.shortage import BatchSize, Shortage
from teraio_lightning.runtime.call import Call
from teraio_lightning.runtime.casts import CastCache
from teraio_lightning.runtime.collectives import Collectives
from teraio_lightning.runtime.forecast import Forecaster, forecast
from teraio_lightning.runtime.operators import (
    DIRECT_ACCESS,
    RECORD_STREAM,
    SET_STORAGE,
    Operator,
    grows_storage,
)
from teraio_lightning.runtime.recompute import Recomputer
from teraio_lightning.runtime.settings import Settings
from teraio_lightning.runtime.splitting import join_results, runs_within, split_call
from teraio_lightning.runtime.step import RunningStep
from teraio_lightning.runtime.timer import Stamps
from teraio_lightning.runtime.workspaces import Workspaces
from teraio_lightning.torch_private import Storage

Records = list[StorageRecord]


class Executor:
    """Owns the order in which memory, plan, recomputation and recorders learn of an operator."""

    def __init__(self, memory: MemoryManager) -> None:
        self.memory, self.step = memory, RunningStep()
        self._settings = Settings(memory.registry.device.type)
        self.recomputer, self.casts = Recomputer(memory, self._settings), CastCache(memory)
        self.models: Iterable[torch.nn.Module] = ()  # for the advice in a BudgetError
        self.on_pointer: Callable[[StorageRecord], None] = lambda _: None  # the guards' part
        self.regions: dict[int, Callable[[list[Any]], Any]] = {}  # see compiled.py
        self.has_hook: bool = native.has_hook()
        self._registry, self._residency, self._device = memory.registry, memory.residency, memory.device
        self.collectives, self._forecaster = Collectives(memory.pins), Forecaster(memory)
        self._workspaces = Workspaces(memory) if memory.device.allocator else None
        self._operators: dict[int, Operator] = {}  # by the address of their facts
        self._running: dict[int, Call] = {}  # by thread, between `acquire` and `commit`
        self._shortage: Shortage | None = None

    def wake(self, reason: int, facts: int, flags: int, keys: list[int], written: list[int]) -> int:
        """Called by the gate, which holds the lock. Returns flags to add to the call's."""
        if reason == DESCRIBE:
            described = Facts.from_address(facts)
            op = self._operators[facts] = Operator.named(described.name.decode())
            op.tell(described, capped=self._workspaces is not None, has_hook=self.has_hook)
            return 0
        at, thread = self._registry.at, threading.get_ident()
        records = [at(key) for key in keys]
        if reason == POINTER:
            self.on_pointer(records[0])
            return 0
        call = self._running.pop(thread, None) if flags & ACQUIRED else None
        if reason == COMMIT:
            self.commit(call, records) if call else self._account(self._operators[facts], records)
            return 0
        call = call or Call(self._operators[facts], flags, records, [at(key) for key in written])
        if reason == ANSWER:
            return self._answer(call)
        if reason == ACQUIRE and not self._acquire_for_gate(call):
            return call.flags
        assert reason in (ACQUIRE, REFUSED)
        if reason == REFUSED:
            self._retry(call)
        self._running[thread] = call
        return call.flags | ACQUIRED | WANTS_COMMIT

    def acquire(self, call: Call, growth: int | None = None) -> None:
        """Makes the inputs resident and the room for `growth` bytes, and outdates what the writes outdate."""
        memory, step = self.memory, self.step
        is_traced = call.flags & TRACED
        prefetcher, recording = step.prefetcher if is_traced else None, is_traced and step.recorders
        if recording:
            host_gap, shared.host_nanoseconds, arrival = (
                shared.host_nanoseconds / 1e9,
                0,
                self._device.stamp(),
            )
        self._catch_up(is_traced)
        planned = prefetcher.before_operator(call) if prefetcher else None
        if growth is None and (growth := planned) is None:
            growth = self._forecaster.growth(call)
        call.growth = growth

        self.recomputer.before_write(call.written)
        memory.make_resident(call.inputs, growth)
        if memory.budget.needed or self._shortage:
            self._note_shortage(call, growth)
            if is_traced and step.batch is not None and not step.is_updating():
                self.check_budget()
        for record in call.written:
            record.version += 1
            record.exposures += call.exposes
            (self._residency.expose if call.exposes else self._residency.mark_dirty)(record)
            record.watched = record.exposed
        if call.flags & TO_HOST:
            memory.verify(wait=True)
        if prefetcher:
            if shared.now >= shared.wake_at:
                prefetcher.prefetch(growth)
            if (sources := prefetcher.sources_at.get(shared.position)) is not None:
                call.captured = self.recomputer.capture(call, sources)

        if self._workspaces and call.op is not DIRECT_ACCESS:
            self._workspaces.prepare(call, planned=planned is not None)
        elif growth >= shared.min_size:
            memory.before_allocation(growth)
        if prefetcher and planned is None:
            prefetcher.note_forecast(call)
        if recording:  # neither compaction nor a late host is part of the operator's time
            self._device.fall_behind()
            call.stamps = arrival, host_gap, self._device.is_copying(), self._device.stamp()

    def commit(self, call: Call, outputs: Records, results: Callable[[], Any] | None = None) -> None:
        """Takes note of what the kernel did. `results` gives what it returned, unless the gate has that."""
        op, results = call.op, results or native.values
        if call.stamps:
            arrival, host_gap, copying, start = call.stamps
            end = self._device.stamp()
            stamps = Stamps(arrival, start, end, host_gap, self._device.has_passed(start), copying)
        if self._workspaces and call.counters:
            self._workspaces.measure(call, outputs, results)
        if self._device.is_on_side_stream() or op.name == RECORD_STREAM:
            for record in call.inputs + outputs:
                record.on_side_stream = True
        if op.name == SET_STORAGE:
            for record in call.written:
                native.refresh(record.key)
        if op.collective:
            self.collectives.started(call, outputs, results())
        if call.captured:
            self.recomputer.attach(call.captured, results(), outputs, call.workspace)
        if call.guessed:
            self._forecaster.learn(op, outputs)
        if call.stamps:
            # Weights are rarely changed through pointers, and a checksum tells when they are.
            written = [record for record in call.written if not (call.exposes and record.is_weight)]
            replayable = op.replayable and not call.flags & (UNTRACKED | SCOPED * (not self.has_hook))
            # The workspace is an upper bound, which must not make the step look impossible.
            workspace = min(call.workspace, max(shared.limit - call.given - call.growth, 0) // 2)
            for recorder in self.step.recorders:
                recorder.note(
                    op.name, call.inputs, outputs, written, replayable, self.step.is_updating(), stamps
                )
                recorder.note_workspace(workspace)
        self._account(op, outputs)

    def access(self, records: Records, *, writes: bool) -> None:
        """Makes storages resident for code that uses them without an operator. The caller pins them."""
        call = self.python_call(DIRECT_ACCESS, records, records if writes else [])
        call.arguments, call.exposes = ((), {}), True
        self.acquire(call, 0)
        self.finish_python_call(call, [], tuple)

    def replace_memory(self, storage: Storage, growth: int, action: Callable[[], Any]) -> Any:
        """Runs what gives a storage other memory. To a trace, that is a death and a birth."""
        if (record := self._registry.find(storage)) is None:
            return action()
        call = self.python_call(DIRECT_ACCESS, [record], [record])
        call.arguments = (), {}
        self.acquire(call, growth)
        if record.on_side_stream:
            self._device.record_streams(storage)
        result = self.memory.refusals.retrying(action, "Resizing a storage")
        native.forget(record.key)
        (reborn := self._registry.track(storage)).offloadable &= bool(growth)  # shared memory must stay
        reborn.stays_resizable = True
        self.finish_python_call(call, [reborn], tuple)
        return result

    def python_call(self, op: Operator, inputs: Records, written: Records) -> Call:
        """For what is no operator to the gate, but is one to the trace."""
        return Call(op, TRACED * native.trains() | SCOPED * native.pin_in_scope(0), inputs, written)

    def finish_python_call(self, call: Call, outputs: Records, results: Callable[[], Any]) -> None:
        if call.flags & TRACED and self.step.prefetcher:
            self.step.prefetcher.after_python_call(outputs)
        self.commit(call, outputs, results)

    def check_budget(self) -> None:
        """Raises if an operator has exceeded the budget. Between batches and in an update, that waits."""
        if self._shortage:
            raise self._take_error()

    def refusal(self, call: Call) -> BudgetError:
        """The error for a call that the allocator refuses, although nothing more can leave."""
        budget = self.memory.budget
        if (pinned := self.memory.pinned_bytes() - call.given) > budget.total / 2:
            return budget.out_of_memory(call.op.name, pinned)
        budget.needed = max(call.given + call.growth + budget.overhead, budget.total)
        self._note_shortage(call, call.growth)
        return self._take_error()

    def _acquire_for_gate(self, call: Call) -> bool:
        """Adds what the gate cannot tell from the schema. Returns whether the call needs its `commit`."""
        op, registry = call.op, self._registry
        if op.uninitialized and not call.flags & (MATCHED | REPLAYED) and self._can_wait_for_memory(call):
            call.answer(self.recomputer.allocate_on_first_use(call))
            call.flags |= ANSWERED
            shared.position = -1 if call.flags & TRACED else shared.position
            return False
        if op.unscales and "grad_scale" in call.arguments[1]:
            call.written += registry.gather(call.arguments[0][1])
        elif op.name == SET_STORAGE and grows_storage(*call.arguments[0]):
            grown = [record] if (record := registry.find(call.arguments[0][1])) else []
            call.inputs, call.written = call.inputs + grown, call.written + grown
            call.given += sum(record.size for record in grown)
        elif op.library and not self.has_hook:  # nothing would show a write that its schema does not declare
            call.written, call.exposes = call.inputs, True
        elif op.collective:
            call.arguments  # noqa: B018 (`commit` needs them, and by then the gate has only the results)
        self.acquire(call, 0 if op.library else None)
        needs_commit = call.stamps or call.captured or call.counters or call.guessed or call.undo
        return bool(needs_commit or op.collective or op.name in (SET_STORAGE, RECORD_STREAM)) or (
            self._device.is_on_side_stream()
        )

    def _answer(self, call: Call) -> int:
        """Runs the operator in another way if that is better: in parts, or from the cache of casts."""
        op, (args, kwargs) = call.op, call.arguments
        if not op.per_tensor:
            if (cast := self.casts.cast(call, partial(traced, partial(op.kernel, *args, **kwargs)))) is None:
                return 0
            call.answer(cast)
            return ANSWERED
        lists = [value for value in args if isinstance(value, list) and value]
        if len(set(map(len, lists))) != 1:  # the operator will say what is wrong
            return 0
        sizes = [
            sum(record.size for record in self._registry.gather(row)) for row in zip(*lists, strict=True)
        ]
        if len(runs := runs_within(sizes, shared.slice_size)) == 1:
            return 0
        parts = split_call(op, args, kwargs, runs)
        with self._settings.applied(self._settings.read(autocast=bool(call.flags & AUTOCAST))):
            results = [traced(partial(op.kernel, *some, **named)) for some, named in parts]
        call.answer(join_results(results))
        return ANSWERED

    def _retry(self, call: Call) -> None:
        """The allocator has refused the kernel. Takes back what that did, and frees more memory."""
        assert self._workspaces is not None
        if not (call.undo or call.op.repeatable):
            raise self.refusal(call)
        self.memory.make_resident(call.inputs)
        call.ways_to_free = call.ways_to_free or self.memory.refusals.ways_to_free(call.op.name)
        try:
            next(call.ways_to_free)
        except BudgetError as error:
            raise self.refusal(call) from error
        finally:
            if call.undo and not any(record.state for record in call.written):
                call.undo()
        self._workspaces.start_measuring(call)

    def _account(self, op: Operator, outputs: Records) -> None:
        memory = self.memory
        if shared.recording or shared.resident > min(shared.peak, shared.limit):
            self._residency.collect(small_too=bool(shared.recording))
        for record in outputs:
            record.last_use = shared.clock
        shared.peak = max(shared.peak, shared.resident)
        memory.after_allocation()
        if memory.budget.needed:
            call = Call(op, 0, outputs, [])
            call.arguments = ((), {})
            self._note_shortage(call, sum(record.size for record in outputs))

    def _note_shortage(self, call: Call, growth: int) -> None:
        needed, self.memory.budget.needed = self.memory.budget.needed, 0
        if needed > (self._shortage.needed if self._shortage else 0):
            self._shortage = Shortage.of(call.op.name, call.arguments, growth, needed, self._registry)

    def _take_error(self) -> BudgetError:
        shortage, self._shortage = self._shortage, None
        assert shortage is not None
        return shortage.error(self.memory.budget, self._registry, self.step.batch or BatchSize(), self.models)

    def _catch_up(self, is_traced: int) -> None:
        """Deals with what has happened since Python was last awake."""
        residency, step = self._residency, self.step
        if shared.troubled and is_traced and not step.is_updating():
            error, residency.write_failure, shared.troubled = residency.write_failure, None, False
            if error:
                raise error
        if self.memory.pins.active:
            self.memory.pins.release_finished()
        if shared.recording or shared.deaths:
            residency.collect(small_too=bool(shared.recording))
        self._device.is_on_side_stream()  # a new stream must first wait for the others
        if step.prefetcher and is_traced:
            step.prefetcher.start_evictions()

    def _can_wait_for_memory(self, call: Call) -> bool:
        """Whether an empty tensor is better left without memory until it is used, which it may never be.

        Within a step, unseen kernels may write to it, so there only what could never fit waits.
        """
        if self._device.reads_host:  # untouched host memory is free as it is
            return False
        size = forecast(call.op, *call.arguments, self._registry.device) or 0
        in_step = self.step.prefetcher or self.step.recorders or call.flags & SCOPED
        return size >= shared.min_size and size + (0 if in_step else shared.resident) > shared.limit
