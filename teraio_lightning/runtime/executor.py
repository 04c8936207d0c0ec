"""What Python does when the gate wakes it. `Executor.handlers` lists every reason.

A step that follows its plan, and stays in RAM, needs almost none of this. The profiler needs `acquire` and
`commit` around every operator, and guards use those two for code that is no operator.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from teraio_lightning.gate.library import allocating, native, set_troubled, traced
from teraio_lightning.gate.shared import (
    AUTOCAST,
    FOR_A_FETCH,
    FOR_A_KERNEL,
    MATCHED,
    SCOPED,
    TO_HOST,
    TRACED,
    UNTRACKED,
    WANTS_COMMIT,
    Facts,
    orders,
    status,
)
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.refusals import Refusals
from teraio_lightning.runtime.batch import BatchSettings
from teraio_lightning.runtime.call import Call, Records
from teraio_lightning.runtime.collectives import Collectives
from teraio_lightning.runtime.operators import (
    DIRECT_ACCESS,
    RECORD_STREAM,
    SET_STORAGE,
    Operator,
    grows_storage,
)
from teraio_lightning.runtime.prefetcher import Prefetcher
from teraio_lightning.runtime.recompute import Recomputer
from teraio_lightning.runtime.recorder import Recorder
from teraio_lightning.runtime.shortfalls import Shortfalls
from teraio_lightning.runtime.splitting import join_results, runs_within, split_call
from teraio_lightning.runtime.timer import Stopwatch
from teraio_lightning.torch_private import Storage


class Executor:
    """Owns the order in which memory, plan and recorders learn of an operator."""

    def __init__(self, memory: MemoryManager) -> None:
        self.memory, self.batch = memory, BatchSettings()
        self.recomputer, self.collectives = Recomputer(memory), Collectives(memory.pins, memory.device)
        self.shortfalls = Shortfalls(memory, self.batch, self.recomputer)
        self.has_hook = bool(native.has_hook())
        self._registry, self._residency, self._device = memory.registry, memory.residency, memory.device
        self._operators: dict[int, Operator] = {}  # by the address of their facts
        self._stopwatches: dict[int, Stopwatch] = {}  # by thread, between `acquire` and `commit`
        self._host_nanoseconds = 0  # the gate's count at the last operator that was recorded
        residency, recomputer = self._residency, self.recomputer
        self.handlers: dict[str, Callable[..., Any]] = {
            # Around an operator
            "describe": self._describe,
            "split": self._split,
            "acquire": self._before_kernel,
            "commit": self._after_kernel,
            "pointer": lambda _: None,  # the guards' part
            # Memory is short
            "check_device": memory.check_device,
            "make_room": self._make_room_in_malloc,
            "room": self._choose_what_leaves,
            "room_for_prefetch": lambda *given: self._prefetcher().room_for_prefetch(*given),
            "reschedule": lambda record: self._prefetcher().schedule_fetch(record),
            "end_loans": memory.pins.release_finished,
            # The CUDA allocator refuses
            "free_more": Refusals(memory).free_more,
            "repack": lambda _: memory.empty_the_pool(),
            "refused": lambda *given: self.shortfalls.refused(self._running_call(), *given),
            "give_up": self._give_up,
            # The tiers
            "start_offloading": residency.start_offloading,
            "page_lock": residency.page_lock,
            "evict": residency.evict,
            "read": residency.read,
            "poll": residency.poll,
            "wait": memory.stall,
            "await_reads": self._await_reads,
            "cancel": residency.cancel_transfer,
            "outdate": residency.mark_dirty,
            # Recomputation
            "read_settings": recomputer.read_settings,
            "replay": recomputer.replay,
            "allocate_empty": recomputer.allocate_empty,
        }
        if compactor := memory.compactor:
            self.handlers["map_the_pool"] = compactor.map_the_pool
            self.handlers["substitute"] = compactor.substitute
            self.handlers["evict_from_the_way"] = compactor.evict_from_the_way

    def wake(self, reason: str, keys: list[int], numbers: list[int]) -> Any:
        """Called by the gate, which holds the lock."""
        return self.handlers[reason](*self._registry.wrap(keys), *numbers)

    @property
    def operators(self) -> int:
        """How many have been traced."""
        return status.operators

    def record_with(self, recorders: list[Recorder]) -> None:
        self.batch.recorders, orders.recording = recorders, bool(recorders)

    def reuse_casts(self, casting: int) -> None:
        """`casting` says whether the step has more batches, or is `NO_REUSE`. See gate/casts.h."""
        orders.casting = casting

    def simulate(self) -> None:
        """For estimates: the gate wakes Python before every operator, and tracks tensors without memory."""
        orders.simulated = True

    def acquire(self, call: Call) -> None:
        """Finds the call's place in the plan, makes its inputs resident, and outdates what it writes."""
        batch, is_traced, stopwatch = self.batch, call.flags & TRACED, None
        if is_traced and batch.recorders:
            before, self._host_nanoseconds = self._host_nanoseconds, status.host_nanoseconds
            stopwatch = Stopwatch(self._device, (self._host_nanoseconds - before) / 1e9)
        self._catch_up(is_traced)
        if is_traced and batch.prefetcher and not call.flags & MATCHED:
            is_found = batch.prefetcher.find(call, is_unexpected=batch.is_off_plan)
            if not is_found and batch.on_miss(call.inputs) and batch.prefetcher:
                batch.prefetcher.find(call, is_unexpected=False)
        native.acquire(call.inputs, call.written, call.flags, call.exposes)
        for record in call.written if call.exposes else ():
            record.exposures += 1
            self._residency.expose(record)
        self.shortfalls.check(call)
        if call.flags & TO_HOST:
            self.memory.verify(wait=True)
        if stopwatch:
            self._stopwatches[threading.get_ident()] = stopwatch
            stopwatch.start()

    def commit(self, call: Call) -> None:
        """Takes note of what the kernel did."""
        op, memory = call.op, self.memory
        stopwatch = self._stopwatches.pop(threading.get_ident(), None) if call.flags & TRACED else None
        stamps = stopwatch.stop() if stopwatch else None
        if self._device.is_on_side_stream() or op.name == RECORD_STREAM:
            for record in call.inputs + call.outputs:
                record.on_side_stream = True
        if op.collective:
            self.collectives.started(call, call.outputs, call.results())
        if stamps:
            # Weights are rarely changed through pointers, and a checksum tells when they are.
            written = [record for record in call.written if not (call.exposes and record.is_weight)]
            replayable = op.replayable and not call.flags & (UNTRACKED | SCOPED * (not self.has_hook))
            for recorder in self.batch.recorders:
                recorder.note(
                    op.name, call.inputs, call.outputs, written, replayable, self.batch.is_updating(), stamps
                )
                recorder.note_workspace(call.workspace)
                if recorder.is_full:
                    self.record_with([other for other in self.batch.recorders if other is not recorder])
            if self.batch.audit:
                self.batch.audit.note(call)
            self._residency.collect(small_too=True)
            native.note_peak()
        memory.after_allocation()
        self.shortfalls.check(call)

    def access(self, records: Records, *, writes: bool) -> None:
        """Makes storages resident for code that uses them without an operator. The caller pins them."""
        call = self._direct_access(records, records if writes else [])
        call.exposes = True
        self.acquire(call)
        self._commit_direct_access(call)

    def replace_memory(self, storage: Storage, stays_movable: bool, action: Callable[[], Any]) -> Any:
        """Runs what gives a storage other memory. To a trace, that is a death and a birth."""
        if (record := self._registry.find(storage)) is None:
            return action()
        self.acquire(call := self._direct_access([record], [record]))
        native.record_streams(record)
        record.loans += 1  # making room for the new memory must not move the old
        try:
            result = allocating(action)
        finally:
            record.loans -= 1
        native.forget(record)
        call.outputs.append(reborn := self._registry.track(storage))
        native.set_offloadable(reborn, reborn.offloadable and stays_movable)
        reborn.stays_resizable = True
        self._commit_direct_access(call)
        return result

    def _direct_access(self, inputs: Records, written: Records) -> Call:
        """For what is no operator to the gate, but is one to the trace."""
        call = Call(DIRECT_ACCESS, TRACED * native.trains() | SCOPED * native.in_scope(), inputs, written, [])
        call.arguments = (), {}
        return call

    def _commit_direct_access(self, call: Call) -> None:
        if call.flags & TRACED:
            native.pass_operator(call.outputs)
        self.commit(call)

    def _running_call(self) -> Call:
        facts, flags, most_allocated, inputs, written, *keys = native.describe_call()
        records, op = self._registry.wrap(keys), self._operators[facts]
        call = Call(
            op, flags, records[:inputs], records[inputs : inputs + written], records[inputs + written :]
        )
        if op.library and not self.has_hook:  # nothing would show a write that its schema does not declare
            call.written, call.exposes = call.inputs, True
        if (workspace := most_allocated - sum([record.size for record in call.outputs])) > 0:
            # The workspace must not make the step look impossible, as cuDNN's search for an algorithm would.
            call.workspace = min(workspace, max(orders.limit - call.given - most_allocated + workspace, 0))
        return call

    def _prefetcher(self) -> Prefetcher:
        assert self.batch.prefetcher is not None
        return self.batch.prefetcher

    def _call_if_any(self) -> Call | None:
        return self._running_call() if native.describe_call() else None

    def _describe(self, address: int) -> None:
        facts = Facts.from_address(address)
        self._operators[address] = Operator.named(facts.name.decode())
        self._operators[address].tell(facts, has_hook=self.has_hook)

    def _before_kernel(self) -> int:
        """Adds what the gate cannot tell from the schema. Returns flags to add to the call's."""
        call = self._running_call()
        op = call.op
        if op.unscales and "grad_scale" in call.arguments[1]:
            call.add_written(self._registry.gather(call.arguments[0][1]))
        elif op.name == SET_STORAGE and grows_storage(*call.arguments[0]):
            call.add_written([record] if (record := self._registry.find(call.arguments[0][1])) else [])
        self.acquire(call)
        wants_commit = orders.recording or op.collective or op.name == RECORD_STREAM
        return call.flags | WANTS_COMMIT * bool(wants_commit or self._device.is_on_side_stream())

    def _after_kernel(self) -> None:
        self.commit(self._running_call())

    def _split(self) -> bool:
        """Runs a `foreach` operator in parts, if it has several. Returns whether it did."""
        call = self._running_call()
        op, (args, kwargs) = call.op, call.arguments
        lists = [value for value in args if isinstance(value, list) and value]
        # Lists of different lengths are an error, which the operator will report.
        if len(set(map(len, lists))) != 1 or self.memory.pools.are_in_use:
            return False
        sizes = [
            sum(record.size for record in self._registry.gather(row)) for row in zip(*lists, strict=True)
        ]
        if len(runs := runs_within(sizes, orders.slice_size)) == 1:
            return False
        # The gate has switched autocast off for the runtime, and puts it back as it was.
        torch.set_autocast_enabled(self._registry.device.type, bool(call.flags & AUTOCAST))
        parts = split_call(op, args, kwargs, runs)
        call.answer(join_results([traced(partial(op.kernel, *some, **named)) for some, named in parts]))
        return True

    def _make_room_in_malloc(self, size: int) -> bool:
        """The time that this takes is no part of the kernel's."""
        if stopwatch := self._stopwatches.get(threading.get_ident()):
            stopwatch.pause()
        may_try = bool(native.make_room(size, FOR_A_KERNEL))
        if stopwatch:
            stopwatch.start()
        return may_try

    def _choose_what_leaves(self, size: int, need: int) -> bool:
        """Returns whether the allocation is to be tried."""
        if need == FOR_A_KERNEL and self.shortfalls.is_hopeless(self._call_if_any(), size):
            return False
        (self.memory.make_room if need == FOR_A_FETCH else self.memory.try_to_make_room)(size)
        return True

    def _await_reads(self, *records: StorageRecord) -> None:
        if refused := self.memory.await_reads(records):
            self._give_up(refused.size)

    def _give_up(self, size: int) -> None:
        raise self.shortfalls.error(self._call_if_any(), size)

    def _catch_up(self, is_traced: int) -> None:
        """Deals with what has happened since Python was last awake."""
        residency = self._residency
        if orders.troubled and is_traced and not self.batch.is_updating():
            error, residency.write_failure = residency.write_failure, None
            set_troubled(False)
            if error:
                raise error
        if orders.recording:
            residency.collect(small_too=True)
        self._device.is_on_side_stream()  # a new stream must first wait for the others
