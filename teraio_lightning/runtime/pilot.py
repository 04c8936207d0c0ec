"""Decides, batch by batch, what is recorded, when a plan is made, and which plan is replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from teraio_lightning.planning.lifetimes import Lifetimes
from teraio_lightning.planning.plan import Plan
from teraio_lightning.planning.trace import Trace
from teraio_lightning.runtime.blocks import Block
from teraio_lightning.runtime.engine import Engine
from teraio_lightning.runtime.recorder import Recorder, Recording
from teraio_lightning.runtime.replay import Replay

_MOST_UNSTEADY_STEPS = 3
_PATIENCE = 3  # troubled steps before recording again; doubles each time, so that replanning cannot thrash
_STEPS_RECORDED_AGAIN = 4
_TROUBLE = 0.02  # of the budget, moved outside the plan in one step
_LESS_MEMORY, _MORE_MEMORY = 0.98, 1.06  # times what the plan was made for
_SHRUNK, _SHRUNK_STEPS = 0.75, 8  # this share of the planned demand, for this many steps running
_FEWEST_BATCHES_FOR_A_BATCH_PLAN = 4


class Batch(NamedTuple):
    """Where a training batch stands in its optimizer step."""

    number: int
    last: bool | None  # not known under manual optimization
    regular_length: int  # of a step; 1 where that is not known


@dataclass
class _Best:
    recording: Recording
    demand: int


class Routine:
    """One kind of work that repeats: a training step, a micro-batch, an evaluation batch."""

    def __init__(self, pilot: Pilot, *, wait_until_steady: bool, recompute: bool) -> None:
        self._pilot, self._engine = pilot, pilot.engine
        self._wait_until_steady, self._recompute = wait_until_steady, recompute
        self.replay: Replay | None = None
        self.recorder: Recorder | None = None
        self.trace: Trace | None = None
        self.plan: Plan | None = None
        self.steps = 0
        self._best: _Best | None = None
        self._to_record = 0
        self._troubled = self._shrunk = 0
        self._patience = _PATIENCE
        self._unplanned = self._demand = 0

    def start_step(self) -> None:
        self._unplanned = self._demand = 0
        self._stop_recording()
        if self.plan is None or self._to_record:
            self._engine.deferred.run_all(self._engine.replay)
            self._pilot.label_state()
            self.recorder = Recorder(
                self._engine.table, self._engine.device, distributed=self._pilot.distributed
            )
            self._engine.residency.on_death.append(self.recorder.died)

    def note_batch(self, unplanned_bytes: int, demand: int) -> None:
        self._unplanned += unplanned_bytes
        self._demand = max(self._demand, demand)

    def end_step(self, *, typical: bool = True, may_freeze: bool = True) -> bool:
        """Returns whether a plan was frozen."""
        recorder = self._stop_recording()
        if not typical:
            return False
        self.steps += 1
        troubled = self._unplanned > self._engine.room.budget * _TROUBLE or self._memory_has_changed()
        if recorder is None:
            self._watch(troubled)
            return False
        self._pilot.label_state()
        recording = recorder.finish()
        if self.plan is None:
            usable = not self._wait_until_steady or self.steps >= _MOST_UNSTEADY_STEPS
            if recording and (usable or recording.steady):
                self._consider(recording)
        else:
            self._to_record -= 1
            if recording and recording.steady and (troubled or self._shrunk):
                self._consider(recording)
        if self._best is None or self._to_record or not may_freeze:
            return False
        (trace, blocks, _), self._best = self._best.recording, None
        self.follow(trace, self._pilot.make_plan(trace, self._recompute), blocks)
        return True

    def follow(self, trace: Trace, plan: Plan, blocks: Sequence[Block | None]) -> None:
        self.trace, self.plan = trace, plan
        self._troubled, self._shrunk = -1, 0  # the first step under a plan starts from another state
        engine = self._engine
        # In a memory that is half full each operator's growth matters, and a trace tells it most cheaply.
        needed = plan.moves or plan.recipes or 2 * plan.prediction.demand > plan.machine.memory
        self.replay = Replay(trace, plan, engine.room, engine.recomputer, blocks) if needed else None

    def _memory_has_changed(self) -> bool:
        """Untracked tensors, other streams' pools and other processes take from what a plan may use."""
        if self.plan is None or not (self.plan.moves or self.plan.recipes):
            return False
        return not _LESS_MEMORY <= self._engine.room.limit / self.plan.machine.memory <= _MORE_MEMORY

    def _watch(self, troubled: bool) -> None:
        assert self.plan is not None
        self._troubled += troubled or self._troubled < 0
        demand = self.plan.prediction.demand
        smaller = demand > self.plan.machine.memory and self._demand < demand * _SHRUNK
        self._shrunk = self._shrunk + 1 if smaller else 0
        if self._troubled >= self._patience or self._shrunk >= max(_SHRUNK_STEPS, self._patience):
            self._shrunk *= self._troubled < self._patience
            self._to_record, self._troubled = _STEPS_RECORDED_AGAIN, 0
            self._patience *= 2

    def _consider(self, recording: Recording) -> None:
        """Keeps the most demanding step, since its plan also serves the smaller ones."""
        trace = recording.trace
        demand = Lifetimes(trace).plain.peak_demand
        if self._best and _same_work(self._best.recording.trace, trace):
            pairs = zip(trace.ops, self._best.recording.trace.ops, strict=True)
            ops = tuple(op._replace(seconds=min(op.seconds, earlier.seconds)) for op, earlier in pairs)
            self._best = _Best(recording._replace(trace=replace(trace, ops=ops)), demand)
        elif self._best is None or demand >= self._best.demand:
            self._best = _Best(recording, demand)

    def _stop_recording(self) -> Recorder | None:
        recorder, self.recorder = self.recorder, None
        if recorder:
            self._engine.residency.reap()
            self._engine.residency.on_death.remove(recorder.died)
        return recorder


def _same_work(first: Trace, second: Trace) -> bool:
    def outline(trace: Trace) -> list[tuple[str, int]]:
        return [(op.name, sum(trace.tensors[slot].size for slot in op.outputs)) for op in trace.ops]

    return outline(first) == outline(second)


class Pilot:
    def __init__(
        self,
        engine: Engine,
        make_plan: Callable[[Trace, bool], Plan],
        label_state: Callable[[], None],
        *,
        recompute: bool,
        distributed: bool,
    ) -> None:
        self.engine, self.make_plan, self.label_state, self.distributed = (
            engine,
            make_plan,
            label_state,
            distributed,
        )
        self.training = Routine(self, wait_until_steady=True, recompute=recompute)
        # A long step takes long to profile, so meanwhile its batches follow the plan of one of them.
        self._micro_batch: Routine | None = Routine(self, wait_until_steady=False, recompute=recompute)
        self._evaluations: dict[object, Routine] = {}
        self._evaluating: Routine | None = None
        self._unplanned = 0

    def start_training_batch(self, batch: Batch) -> None:
        training, micro_batch = self.training, self._micro_batch
        if batch.number == 0:
            self.engine.room.forget_overhead()
            training.start_step()
        recorders = [training.recorder]
        if training.plan or not micro_batch:
            self._start(recorders, training.replay, batch)
            return
        if (
            batch.number == 1
            and batch.regular_length >= _FEWEST_BATCHES_FOR_A_BATCH_PLAN
            and not micro_batch.plan
        ):
            micro_batch.start_step()
        self._start([*recorders, micro_batch.recorder], micro_batch.replay, Batch(0, True, 1))

    def end_training_batch(self, *, ends_step: bool, typical: bool, may_freeze: bool) -> bool:
        """Returns whether the plan of the whole step was frozen."""
        self._end(self.training)
        if self._micro_batch and self._micro_batch.recorder:
            self._micro_batch.end_step(typical=not ends_step)
        if not ends_step:
            return False
        self.engine.recorders = []
        frozen = self.training.end_step(typical=typical, may_freeze=may_freeze)
        if frozen:
            self._micro_batch = None
        return frozen

    def start_evaluation_batch(self, kind: object) -> None:
        if kind not in self._evaluations:
            self._evaluations[kind] = Routine(self, wait_until_steady=False, recompute=False)
        self.engine.deferred.run_all(self.engine.replay)
        routine = self._evaluating = self._evaluations[kind]
        routine.start_step()
        self._start([routine.recorder], routine.replay, Batch(0, True, 1))

    def end_evaluation_batch(self) -> None:
        routine, self._evaluating = self._evaluating, None
        if routine:
            self._end(routine)
            self.engine.recorders = []
            routine.end_step()

    def _start(self, recorders: list[Recorder | None], replay: Replay | None, batch: Batch) -> None:
        engine, counters = self.engine, self.engine.room.counters
        engine.recorders = [recorder for recorder in recorders if recorder]
        for recorder in engine.recorders:
            recorder.start_batch()
        resumed = engine.replay is not replay
        engine.replay = engine.room.foresight = replay
        if replay:
            replay.start_batch(batch.number, last=batch.last, resumed=resumed)
        self._unplanned, counters.peak_demand = counters.unplanned_bytes, 0

    def _end(self, routine: Routine) -> None:
        counters = self.engine.room.counters
        routine.note_batch(counters.unplanned_bytes - self._unplanned, counters.peak_demand)
