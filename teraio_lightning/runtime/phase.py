"""Decides when a repeating piece of work is recorded, and when its plan is made or made again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.planner.lifetimes import Lifetimes
from teraio_lightning.planner.plan import Plan
from teraio_lightning.planner.trace import Trace
from teraio_lightning.planner.variations import with_largest_batch_throughout
from teraio_lightning.runtime.prefetcher import Prefetcher
from teraio_lightning.runtime.recompute import Recomputer
from teraio_lightning.runtime.recorder import Recorder, Recording

_MOST_UNSTEADY_STEPS = 3
_PATIENCE = 3  # steps off the plan before recording again; doubles each time, so replanning cannot thrash
_STEPS_RECORDED_AGAIN = 4
_OFF_PLAN = 0.02  # of the budget, moved outside the plan in one step
_LESS_MEMORY, _MORE_MEMORY = 0.98, 1.06  # times what the plan was made for
_SHRUNK, _SHRUNK_STEPS = 0.75, 8  # this share of the planned demand, for this many steps running


class Phase:
    """Owns the trace and plan of one kind of work: a training step, a microbatch, an evaluation batch."""

    def __init__(
        self,
        memory: MemoryManager,
        recomputer: Recomputer,
        new_recorder: Callable[[], Recorder],
        make_plan: Callable[[Trace, str], Plan],
        name: str,
        *,
        wait_until_steady: bool = False,
    ) -> None:
        self._memory, self._recomputer = memory, recomputer
        self._new_recorder, self._make_plan = new_recorder, make_plan
        self._wait_until_steady, self._name = wait_until_steady, name
        self.prefetcher: Prefetcher | None = None
        self.recorder: Recorder | None = None
        self.trace: Trace | None = None
        self.plan: Plan | None = None
        self.steps = 0
        self._best: tuple[Recording, int] | None = None  # with its demand
        self._to_record = self._off_plan = self._shrunk = 0  # steps
        self._patience = _PATIENCE
        self._unplanned = self._demand = 0  # bytes, in this step

    def start_step(self) -> None:
        self._unplanned = self._demand = 0
        if self.recorder:
            self.recorder.stop()
        self.recorder = self._new_recorder() if self.plan is None or self._to_record else None

    def note_batch(self, unplanned_bytes: int, demand: int) -> None:
        self._unplanned += unplanned_bytes
        self._demand = max(self._demand, demand)

    def end_step(self, *, typical: bool = True, may_freeze: bool = True) -> bool:
        """Returns whether a plan was frozen."""
        recorder, self.recorder = self.recorder, None
        if recorder:
            recorder.stop()
        if not typical:
            return False
        self.steps += 1
        off_plan = self._unplanned > self._memory.budget.total * _OFF_PLAN or self._memory_has_changed()
        if recorder is None:
            self._watch(off_plan)
            return False
        recording = recorder.finish()
        if self.plan is None:
            usable = not self._wait_until_steady or self.steps >= _MOST_UNSTEADY_STEPS
            if recording and (usable or recording.steady):
                self._consider(recording)
        else:
            self._to_record -= 1
            if recording and recording.steady and (off_plan or self._shrunk):
                self._consider(recording)
        if self._best is None or self._to_record or not may_freeze:
            return False
        (trace, records, _), self._best = self._best[0], None
        reason = f"{self._name} again, since {self._cause(trace)}" if self.plan else self._name
        self.follow(trace, self._make_plan(trace, reason), records)
        return True

    def follow(self, trace: Trace, plan: Plan, records: Sequence[StorageRecord | None]) -> None:
        self.trace, self.plan = trace, plan
        self._off_plan, self._shrunk = -1, 0  # the first step under a plan starts from another state
        # Unless memory is plentiful each operator's growth matters, and a trace tells it most cheaply.
        needed = plan.prediction.demand > self._memory.plentiful_below()
        self.prefetcher = Prefetcher(trace, plan, records, self._memory, self._recomputer) if needed else None

    def plan_again(self) -> None:
        trace = self.trace
        assert trace is not None and self.prefetcher is not None
        records = self.prefetcher.matcher.records()[: len(trace.tensors)]
        self.follow(trace, self._make_plan(trace, f"{self._name} again, for the measured rates"), records)

    def _cause(self, trace: Trace) -> str:
        if self._memory_has_changed():
            return "the usable memory has changed"
        if self.trace and _outline(self.trace) == _outline(trace):
            return "tensors kept moving outside the plan"
        return "its operators or sizes have changed"

    def _memory_has_changed(self) -> bool:
        """Untracked tensors, other streams' pools and other processes take from what a plan may use."""
        if self.plan is None or not (self.plan.moves or self.plan.recipes):
            return False
        return not _LESS_MEMORY <= self._memory.budget.limit / self.plan.machine.memory <= _MORE_MEMORY

    def _watch(self, off_plan: bool) -> None:
        assert self.plan is not None
        self._off_plan += off_plan or self._off_plan < 0
        demand = self.plan.prediction.demand
        smaller = demand > self.plan.machine.memory and self._demand < demand * _SHRUNK
        self._shrunk = self._shrunk + 1 if smaller else 0
        if self._off_plan >= self._patience or self._shrunk >= max(_SHRUNK_STEPS, self._patience):
            self._shrunk *= self._off_plan < self._patience
            self._to_record, self._off_plan = _STEPS_RECORDED_AGAIN, 0
            self._patience *= 2

    def _consider(self, recording: Recording) -> None:
        """Keeps the most demanding step, since its plan also serves the smaller ones."""
        trace = with_largest_batch_throughout(recording.trace)
        recording = recording._replace(trace=trace)
        demand = Lifetimes(trace).plain.peak_demand
        if self._best and _outline(self._best[0].trace) == _outline(trace):
            pairs = zip(trace.ops, self._best[0].trace.ops, strict=True)
            ops = tuple(op._replace(seconds=min(op.seconds, earlier.seconds)) for op, earlier in pairs)
            self._best = recording._replace(trace=replace(trace, ops=ops)), demand
        elif self._best is None or demand >= self._best[1]:
            self._best = recording, demand


def _outline(trace: Trace) -> list[tuple[str, int]]:
    return [(op.name, sum(trace.tensors[slot].size for slot in op.outputs)) for op in trace.ops]
