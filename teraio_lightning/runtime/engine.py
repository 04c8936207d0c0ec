"""The dispatch mode through which every operator passes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import Any

import torch

from teraio_lightning.runtime.blocks import DROPPED, Block
from teraio_lightning.runtime.collectives import Collectives
from teraio_lightning.runtime.cuda_launcher import CudaLauncher
from teraio_lightning.runtime.deferred_update import DeferredUpdate
from teraio_lightning.runtime.forecast import forecast
from teraio_lightning.runtime.launcher import Launch, launch_on_cpu
from teraio_lightning.runtime.operators import KNOWN, PLAIN_TENSORS, Operator, describe, grows_storage
from teraio_lightning.runtime.recompute import Recomputer
from teraio_lightning.runtime.recorder import Recorder
from teraio_lightning.runtime.replay import Replay
from teraio_lightning.runtime.room import Room
from teraio_lightning.runtime.shortcut import DECLINED, Shortcut
from teraio_lightning.runtime.splitting import join_results, runs_within, split_call
from teraio_lightning.torch_private import (
    OperatorMode,
    Storage,
    any_dispatches_itself,
    in_function_mode,
    is_faking,
    raw_kernels,
    tree_leaves,
)

SLICE = 1 / 16  # of the budget: the most that one part of a split operator or update touches
_NO_BLOCKS: list[Block] = []


def direct_access(*tensors: torch.Tensor, action: Callable[[], Any] = tuple) -> Any:
    """Stands in the trace for code that uses memory without an operator."""
    return action()


_DIRECT_ACCESS = Operator(direct_access)


class Engine(OperatorMode):
    def __init__(self, room: Room, launch: Launch | None = None) -> None:
        super().__init__()
        self.room, self.residency, self.table = room, room.residency, room.table
        self.device = room.residency.device
        self.recomputer = Recomputer(room, self._run_again)
        self.deferred = DeferredUpdate(room.residency, self._run_deferred)
        if launch is None:
            allocator = self.device.allocator
            launch = CudaLauncher(room, allocator).launch if allocator else partial(launch_on_cpu, room)
        self._launch, self._shortcut = launch, Shortcut(room, launch)
        self.may_defer = True
        self.operators_run = 0  # the user's, however many each of them became
        self.slice_size = int(room.budget * SLICE)
        self.replay: Replay | None = None
        self.recorders: list[Recorder] = []
        self.lock = threading.RLock()  # autograd runs backward on threads of its own
        self.busy = False  # inside an operator, on the thread that holds the lock
        self.passive = False  # in a forked child, which has no I/O threads
        self.updating = False  # a failure waits, so that no checkpoint holds half an optimizer step
        self.interruption: BaseException | None = None  # likewise
        self.compiled_overshoot = False
        self._held_results: list[Block] | None = None
        self._collectives = Collectives(room.holds)
        self._last_growth: dict[str, int] = {}  # of the operators that have no forecast

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        op = KNOWN.get(id(func)) or describe(func)
        if kwargs is None:
            kwargs = {}
        if types and any_dispatches_itself(types):
            return self._leave_to_subclass(op, args, kwargs)
        if op.is_view or self.passive:
            plain = op.is_view and type(args[0]) in PLAIN_TENSORS and not in_function_mode()
            return (op.quick if plain else op).kernel(*args, **kwargs)
        with self.lock:
            busy, self.busy = self.busy, True
            self.operators_run += 1
            try:
                if op.ordinary and not (
                    self.recorders
                    or self.interruption
                    or self.deferred.queue
                    or self._held_results is not None
                ):
                    result = self._shortcut.run(op, args, kwargs, self.replay)
                    if result is not DECLINED:
                        return result
                elif op.per_tensor:
                    return self._run_in_parts(op, args, kwargs)
                return self._run(op, args, kwargs)
            finally:
                self.busy = busy

    def expose(self, tensors: list[torch.Tensor], hold: Callable[[list[Block]], None]) -> None:
        """Makes tensors resident for code that may read or write them unseen, and lets it hold them."""
        with self.between_operators() as possible:
            if possible:
                self._run(_DIRECT_ACCESS, tuple(tensors), {}, hold, 0)

    def load(self, tensors: list[torch.Tensor]) -> None:
        """Makes tensors resident until the next operator."""
        with self.between_operators() as possible:
            if possible:
                blocks = self.table.gather(tensors)
                self.deferred.run_for(blocks, self.replay)
                self._make_resident(blocks, 0)

    def note_unseen_write(self, block: Block) -> None:
        """Whoever has its address may write to it before the next operator. If it is away, it stays away."""
        with self.between_operators() as possible:
            if not possible:
                return
            if block.feeds == self.recomputer.epoch:
                self.recomputer.restore_all()
            if block.state == DROPPED or block.queued_until > self.deferred.done:
                self.deferred.run_for([block], self.replay)
                self._make_resident([block], 0)
            self.residency.stop_moving(block)
            block.version += 1

    def finish_update(self) -> None:
        with self.between_operators() as possible:
            if possible:
                self.deferred.run_all(self.replay)

    def run_own(self, op: Operator, tensors: list[torch.Tensor], growth: int) -> Any:
        """Runs an operator of teraio's own as part of the step."""
        with self.between_operators():
            return self._run(op, tuple(tensors), {}, known_growth=growth)

    def surrender(self, storage: Storage, size: int, replace_memory: Callable[[], Any]) -> Any:
        """Runs something that gives a storage other memory. To a trace, that is a death and a birth."""
        with self.between_operators() as possible:
            block = self.table.find(storage)
            if not possible or block is None:
                return replace_memory()
            tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,), (1,))
            results = []

            def action() -> torch.Tensor:
                results.append(replace_memory())
                self.table.dead.append(block)
                return tensor

            def pin(blocks: list[Block]) -> None:
                for pinned in blocks:
                    pinned.movable = False

            self._run(_DIRECT_ACCESS, (tensor,), {"action": action}, pin, size)
            return results[0]

    def before_death(self, storage: Storage) -> None:
        """Called on any thread, and in the middle of anything, so it never waits."""
        if self.room.spares.wanted and not self.passive and self.lock.acquire(blocking=False):
            try:
                self.residency.salvage(storage)
            finally:
                self.lock.release()

    @contextmanager
    def between_operators(self) -> Iterator[bool]:
        """Gives the caller the table to itself. Yields false inside an operator, and in a forked child."""
        if self.passive:
            yield False
            return
        with self.lock, raw_kernels():
            busy, self.busy = self.busy, True
            try:
                if not busy:
                    self.residency.reap()
                yield not busy
            finally:
                self.busy = busy

    @contextmanager
    def holding_results(self) -> Iterator[None]:
        """What operators allocate meanwhile stays resident."""
        outer, held = self._held_results, list[Block]()
        self._held_results = held
        try:
            yield
        finally:
            self._held_results = outer
            for block in held:
                block.holds -= 1

    def _run(
        self,
        op: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        hold: Callable[[list[Block]], None] | None = None,
        known_growth: int | None = None,
    ) -> Any:
        table, replay, recorders = self.table, self.replay, self.recorders
        arrival = self.device.stamp() if recorders else None
        self._catch_up()
        if op.uninitialized and self._can_wait_for_memory(op, args, kwargs):
            return self.recomputer.allocate_on_first_use(op, args, kwargs)
        inputs, written, untracked = self._blocks_of(op, args, kwargs)

        deferred, deferrable = self.deferred, False
        if (recorders or deferred.queue or (replay and replay.plan.delays)) and not deferred.running:
            deferrable = not untracked and deferred.allows(op, args, inputs)
            if replay and replay.plan.delays and not recorders:
                if deferrable:
                    return deferred.add(op, args, kwargs, inputs)
                if not self.updating:
                    deferred.run_planned(replay)
            deferred.run_for(inputs, replay)

        growth = call = None
        if replay:
            growth = replay.locate(op.name, inputs)
            if replay.position in replay.restores_at:
                self._restore_planned(replay)
        if known_growth is not None:
            growth = known_growth
        elif growth is None:
            growth = self._guess_growth(op, args, kwargs, inputs) if self.room.is_tight() else 0
        if written:
            self._prepare_to_write(inputs, written, growth, unseen=hold is not None)
        else:
            self._make_resident(inputs, growth)
        if replay:
            if replay.now >= replay.wake_at:
                replay.prefetch(growth)
            if replay.position in replay.sources_at and self._held_results is None:
                call = self.recomputer.capture(op, args, kwargs, replay.sources_at[replay.position])

        if recorders and self.device.runs_ahead:  # compaction is no part of the operator's time
            self.room.expect_allocation(growth)
        start = self.device.stamp() if recorders else None
        given = sum([block.size for block in inputs])
        result = self._launch(op, args, kwargs, given, growth)
        end = self.device.stamp() if recorders else None

        if table.dead:  # a new storage may have the id of one that just died
            self.residency.reap()
        outputs = table.register(result, () if op.name == "aten.lift_fresh.default" else untracked)
        if self.device.runs_ahead:
            self._note_streams(op, inputs + outputs)
        if written:
            self._note_resizing(written)
        if hold:
            hold(inputs + outputs)
        elif op.collective:
            self._collectives.started(op, args, inputs, outputs, result)
        if self._held_results is not None:
            for block in outputs:
                block.holds += 1
            self._held_results += outputs
        if deferrable:
            deferred.involved.update(inputs, outputs)
        if call:
            self.recomputer.attach(call, result, outputs)
        for recorder in recorders:
            replayable = op.replayable and not untracked and self._held_results is None
            stamps = arrival, start, end
            recorder.note(op.name, inputs, outputs, written, replayable, self.updating, deferrable, stamps)
            if self.room.workspace:  # an upper bound, which must not make the step look impossible
                recorder.note_workspace(
                    min(self.room.workspace, max(self.room.limit - given - growth, 0) // 2)
                )
        if outputs:
            self._account(op, outputs)
        if replay and replay.position >= 0:
            replay.finish(outputs)
        return result

    def _catch_up(self) -> None:
        """Deals with what has happened since the last operator."""
        residency, holds = self.residency, self.room.holds
        if (error := self.interruption or residency.write_failure) and not self.updating:
            self.interruption = residency.write_failure = None
            raise error
        if holds.active:
            holds.release_finished()
        if self.table.dead:
            residency.reap()
        if self.device.runs_ahead:
            self.device.is_on_side_stream()

    def _note_streams(self, op: Operator, blocks: list[Block]) -> None:
        if self.device.is_on_side_stream() or op.name == "aten.record_stream.default":
            for block in blocks:
                block.on_side_stream = True

    def _can_wait_for_memory(self, op: Operator, args: Any, kwargs: Any) -> bool:
        """Whether an empty tensor is better left without memory until it is used, which it may never be.

        Within a step, unseen kernels may write to it, so there only what could never fit waits.
        """
        if self.device.reads_host or is_faking():  # untouched host memory is free as it is
            return False
        size = forecast(op, args, kwargs, self.table.device) or 0
        in_step = self.replay or self.recorders or self._held_results is not None
        return (
            size >= self.table.min_size and size + (0 if in_step else self.table.resident) > self.room.limit
        )

    def _blocks_of(
        self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Block], list[Block], list[int]]:
        """What the operator uses, what it may change, and the storages among them that are not tracked."""
        table = self.table
        untracked: list[int] = []
        if op.shape_only:
            return _NO_BLOCKS, _NO_BLOCKS, untracked
        if op.opaque:
            inputs = table.gather(tree_leaves((args, kwargs)), untracked)
            return inputs, inputs, untracked
        inputs = table.gather((*args, *kwargs.values()) if kwargs else args, untracked)
        if op.name == "aten.set_.source_Storage_storage_offset" and grows_storage(*args):
            grown = [block] if (block := table.find(args[1])) else []
            return inputs + grown, inputs + grown, untracked
        if not op.written:
            return inputs, _NO_BLOCKS, untracked
        places = op.written if "grad_scale" in kwargs else op.written_unless_scaled
        written = table.gather([args[at] if at < len(args) else kwargs.get(name) for at, name in places])
        return inputs, written, untracked

    def _prepare_to_write(self, inputs: list[Block], written: list[Block], growth: int, unseen: bool) -> None:
        for block in written:
            if block.feeds == self.recomputer.epoch:
                self.recomputer.restore_all()
        self._make_resident(inputs, growth)
        for block in written:
            block.version += inf if unseen and not block.movable else 1
            if block.saved:
                self.residency.changed(block)

    def _note_resizing(self, written: list[Block]) -> None:
        table = self.table
        for block in written:
            storage = block()
            if storage is not None and storage.nbytes() != block.size and table.find(storage) is block:
                self.residency.resized(block, storage.nbytes())
                block.movable = block.size >= table.min_size and table.is_own_memory(storage)

    def _run_deferred(self, op: Operator, args: Any, kwargs: Any) -> Any:
        """Its results are held meanwhile: no transfer may start on memory that is about to change hands."""
        updating, self.updating = self.updating, True
        try:
            with self.holding_results():
                return self._run(op, args, kwargs)
        finally:
            self.updating = updating

    def _make_resident(self, blocks: list[Block], growth: int) -> None:
        table = self.table
        table.tick = tick = table.tick + 1
        absent = 0
        for block in blocks:
            block.tick = tick
            absent |= block.state
        if absent & DROPPED:
            for block in blocks:
                if block.state == DROPPED:
                    self.recomputer.restore(block)
            self._make_resident(blocks, growth)
        elif absent or table.resident + growth > self.room.limit:
            self.room.prepare(blocks, growth)

    def _account(self, op: Operator, outputs: list[Block]) -> None:
        if op.name in self._last_growth:
            grown = sum(block.size for block in outputs)
            self._last_growth[op.name] = max(grown, self._last_growth[op.name] * 15 // 16)
        self.room.account(outputs)
        if op.compiled and self.table.resident > self.room.budget:
            self.compiled_overshoot = True

    def _guess_growth(self, op: Operator, args: Any, kwargs: Any, inputs: list[Block]) -> int:
        if is_faking():
            return 0
        growth = forecast(op, args, kwargs, self.table.device)
        if growth is None:  # a guess is no reason to wait, or to call the budget too small
            given = sum(block.size for block in inputs)
            guess = self._last_growth.setdefault(op.name, 0 if op.collective else 2 * given)
            return max(min(guess, (self.room.limit - given) // 2), 0)
        return growth

    def _restore_planned(self, replay: Replay) -> None:
        for slot in replay.restores_at[replay.position]:
            block = replay.block_of(slot)
            if block is not None and (storage := block()) is not None:
                if block.state == DROPPED:
                    self.recomputer.restore(block)
                block.origin = None
                del storage

    def _run_again(self, op: Operator, args: Any, kwargs: Any) -> Any:
        table = self.table
        inputs = table.gather([args, list(kwargs.values())])
        growth = self._guess_growth(op, args, kwargs, inputs)
        self._make_resident(inputs, growth)
        result = self._launch(op, args, kwargs, sum(block.size for block in inputs), growth)
        self.residency.reap()
        outputs = table.register(result)
        self._note_streams(op, inputs + outputs)
        if outputs:
            self._account(op, outputs)
        return result

    def _run_in_parts(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.residency.reap()
        lists = [value for value in args if isinstance(value, (list, tuple)) and value]
        if len(set(map(len, lists))) != 1:  # the operator will say what is wrong
            return self._run(op, args, kwargs)
        sizes = [sum(block.size for block in self.table.gather(row)) for row in zip(*lists, strict=True)]
        runs = runs_within(sizes, self.slice_size)
        if len(runs) == 1:
            return self._run(op, args, kwargs)
        return join_results([self._run(op, *part) for part in split_call(op, args, kwargs, runs)])

    def _leave_to_subclass(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A wrapper such as DTensor comes back with plain tensors. One with memory of its own may not."""
        if is_faking():  # DTensor working out shapes
            return op.kernel(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        with self.lock:
            self.residency.reap()
            subclassed = (
                tensor for tensor in tensors if type(tensor) not in (torch.Tensor, torch.nn.Parameter)
            )
            if not self.table.gather(subclassed):
                return NotImplemented
            self.expose(tensors, lambda _: None)
            return op.kernel(*args, **kwargs)
