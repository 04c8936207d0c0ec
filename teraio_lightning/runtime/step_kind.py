"""The state machine that decides when a step is recorded, and when its plan is made or made again.

    WAITING ------> PROFILING ------> FOLLOWING <------> RECORDING_AGAIN
            seen    |   ^    a steady     ^      steps leave the plan; four are recorded,
            enough  |   |    step         |      and the largest is planned for
       ^            |   | stale           | it fits
       +------------+   +--- CHECKING ----+
       too long, or absent    a stored trace starts here, and so does another kind's

A run has one machine for each kind of step: the usual training step, steps with other weights or of another
size (runtime/kinds.py), each evaluation loop, and one batch of a long step while that is profiled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from teraio_lightning.gate.shared import EVICTED
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.planner.lifetimes import Lifetimes
from teraio_lightning.planner.measurement import Measurement
from teraio_lightning.planner.plan import Plan
from teraio_lightning.planner.trace import Trace
from teraio_lightning.planner.variations import (
    counterparts,
    with_first_weights_throughout,
    with_largest_batch_throughout,
    with_regions_kept,
    with_sizes,
)
from teraio_lightning.runtime.history import History
from teraio_lightning.runtime.plan_maker import PlanMaker
from teraio_lightning.runtime.prefetcher import Prefetcher
from teraio_lightning.runtime.recorder import Recorder, Recording
from teraio_lightning.runtime.timer import Launch, with_faster_host

_MOST_UNSTEADY_STEPS = 3
_PATIENCE = 3  # steps to wait before recording again; doubles each time, so recording cannot thrash
_STEPS_RECORDED_AGAIN = 4
_MOST_RECORDED_IN_VAIN = 4  # steps that were recorded for this kind, and turned out to be of another
_LONG_STALLS = 15.0  # seconds in a profiled step, which are worth making a plan that lasts one step
_OFF_PLAN = 0.02  # of the budget, moved outside the plan in one step
_OTHER_OPERATORS = 0.01  # of the trace's, that the plan did not expect in one step
_STALE = 0.25  # likewise, in the first step under a stored trace
# Times their traced size. Beyond the first, activations are planned for again, and beyond the second, timed.
_GROWN, _MUCH_GROWN = 1.01, 1.5
_LESS_MEMORY, _MORE_MEMORY = 0.98, 1.06  # times what the plan was made for
_FASTER, _FASTER_SECONDS = 0.05, 0.05  # a host that shortens the step by less is not worth another plan
_SHRUNK, _SHRUNK_STEPS = 0.75, 8  # this share of the planned memory, for this many steps running


class State(Enum):
    WAITING = auto()  # has no plan, and is not recorded
    PROFILING = auto()  # is recorded, and has no plan or a provisional one
    CHECKING = auto()  # follows the trace of another run, or of another kind, for the first time
    FOLLOWING = auto()  # follows its plan, and is compared with it
    RECORDING_AGAIN = auto()  # follows its plan, and is recorded too


@dataclass
class Deviation:
    """How far the running step has left its plan."""

    unplanned_bytes: int = 0
    misses: int = 0  # operators that the plan did not expect
    demand: int = 0  # the most bytes that were alive

    def add(self, batch: Deviation) -> None:
        self.unplanned_bytes += batch.unplanned_bytes
        self.misses += batch.misses
        self.demand = max(self.demand, batch.demand)


class StepKind:
    """Owns the state, trace and plan of one kind of step. Each step is a call of `begin` and one of `end`."""

    def __init__(
        self,
        memory: MemoryManager,
        planner: PlanMaker,
        new_recorder: Callable[[], Recorder],
        name: str,
        *,
        trains: bool = True,
        is_whole_step: bool = False,
        wait: int = 0,
        explain: Callable[[StepKind], object] = id,
    ) -> None:
        """Recording starts after `wait` steps. A kind that `is_whole_step` includes the optimizer's update.

        `explain` is called whenever a measured step has been added to the history.
        """
        self._memory, self._planner, self._new_recorder = memory, planner, new_recorder
        self.name, self._trains, self._is_whole_step = name, trains, is_whole_step
        self.state, self._countdown = (State.WAITING if wait else State.PROFILING), wait
        self.steps, self._explain = 0, explain
        self.trace: Trace | None = None
        self.plan: Plan | None = None
        self.prefetcher: Prefetcher | None = None
        self.recorder: Recorder | None = None
        self.deviation, self.history = Deviation(), History()
        self._launches: Sequence[Launch] = ()  # of the trace, until the host's own speed has been measured
        self._host_seconds = 0.0  # that the plan expects the host to take for a step, by those launches
        self._records: Sequence[StorageRecord | None] = ()  # of the trace's tensors, when the plan was made
        self._best: tuple[Recording, int] | None = None  # with the memory that it needs
        self._off_plan = self._shrunk = self._recorded = self._in_vain = 0  # steps
        self._host_tier = 0  # its usable size when the plan was made
        self._patience, self._may_keep = _PATIENCE, is_whole_step

    def begin(self) -> None:
        self.abandon()
        # A stored plan may keep regions, whose two passes this run has yet to compare.
        audits = self.state is State.CHECKING and self.plan and self.plan.kept
        if audits or self.state in (State.PROFILING, State.RECORDING_AGAIN):
            self.recorder = self._new_recorder()

    def abandon(self) -> None:
        """Forgets the step that has begun."""
        recorder, self.recorder, self.deviation = self.recorder, None, Deviation()
        if recorder:
            recorder.stop()

    def end_as_another_kind(self) -> None:
        self._in_vain += self.recorder is not None
        self.abandon()
        if self._in_vain >= _MOST_RECORDED_IN_VAIN:
            self._wait()

    def end(
        self, measured: Measurement | None = None, *, may_freeze: bool = True, settled: bool = True
    ) -> bool:
        """Returns whether there is a new plan. A step after one of another kind is not `settled`."""
        recorder, deviation, before = self.recorder, self.deviation, self.plan
        self.abandon()
        self.steps += 1
        if before and measured:
            self.history.last = measured
        match self.state:
            case State.WAITING:
                self._countdown -= 1
                self.state = State.WAITING if self._countdown else State.PROFILING
            case State.PROFILING if recorder:
                self._profile(recorder, measured, may_freeze)
            case State.CHECKING:
                self._check(deviation, None if recorder else measured)
            case State.FOLLOWING if settled:
                self._watch(deviation)
                if measured and self.plan is before:
                    self._learn_from(measured)
            case State.RECORDING_AGAIN if recorder:
                self._record_again(recorder, deviation, may_freeze)
        return self.plan is not None and self.plan is not before

    def try_plan(self, trace: Trace, plan: Plan, records: Sequence[StorageRecord | None]) -> None:
        """For a trace of another run or of another kind, which the next step may prove wrong."""
        self._follow(trace, plan, records)
        self.state, self._may_keep = State.CHECKING, True

    def _wait(self) -> None:
        self.state, self._countdown, self._in_vain = State.WAITING, self._patience, 0
        self._patience *= 2

    def _profile(self, recorder: Recorder, measured: Measurement | None, may_freeze: bool) -> None:
        """The first step as a rule creates the optimizer's state, so later ones will not look like it."""
        if recorder.is_full:
            self._wait()
            return
        recording, self._recorded = recorder.finish(), self._recorded + 1
        has_waited = not self._is_whole_step or self._recorded >= _MOST_UNSTEADY_STEPS
        if recording and (recording.steady or has_waited):
            self._consider(recording)
        if self._best and may_freeze:
            self._freeze(self.name)
        elif recording and measured and measured.stall_seconds > _LONG_STALLS and self.plan is None:
            plan = self._planner.plan(recording.trace, "the first step, to speed up the rest of profiling")
            self._follow(recording.trace, plan, recording.records)

    def _check(self, deviation: Deviation, measured: Measurement | None) -> None:
        assert self.trace is not None
        self.state, self._off_plan = State.FOLLOWING, 0
        batches = 1 if self._is_whole_step else len(self.trace.batch_starts)
        if deviation.misses * batches > _STALE * len(self.trace.ops):
            self.state, self.plan, self.trace, self.prefetcher = State.PROFILING, None, None, None
        elif measured:
            self.history.add(measured)

    def _watch(self, deviation: Deviation) -> None:
        """Recording is slow, so it is kept for steps that the trace no longer describes."""
        assert self.plan is not None and self.trace is not None
        has_other_operators = deviation.misses > _OTHER_OPERATORS * len(self.trace.ops)
        differs = self._is_off_plan(deviation) and (
            not self.prefetcher or has_other_operators or self._growth() > _MUCH_GROWN
        )
        self._off_plan += differs or self._memory_has_changed() or self._off_plan < 0
        demand = self.plan.prediction.demand
        smaller = demand > self.plan.machine.memory and deviation.demand < demand * _SHRUNK
        self._shrunk = self._shrunk + 1 if smaller else 0
        is_off = self._off_plan >= self._patience
        if not (is_off or self._shrunk >= max(_SHRUNK_STEPS, self._patience)):
            return
        self._patience *= 2
        if is_off and not differs and self._memory_has_changed():
            self._plan_again("since the usable memory has changed")
            return
        self._shrunk *= not is_off
        self.state, self._countdown, self._off_plan = State.RECORDING_AGAIN, _STEPS_RECORDED_AGAIN, 0

    def _learn_from(self, step: Measurement) -> None:
        """Plans again from the same trace, if measured steps show that this would gain."""
        plan, history, planner = self.plan, self.history, self._planner
        if not (plan and (plan.moves or plan.recipes or history.compares)):
            return
        history.add(step)
        self._explain(self)
        if history.steps and self._correct_the_hosts_speed(step, is_last_try=history.steps > 2):
            self._plan_again("for the host's measured speed")
        elif history.is_other_way_faster(self._growth(), lengths_vary=planner.lengths_vary):
            self._may_keep, way = not plan.kept, "with" if plan.kept else "without"
            self._plan_again(f"{way} the second passes of its checkpoints, since steps were slower than that")
        elif (rates := history.take_rates()) or (rates is not None and self._growth() > _GROWN):
            planner.rates |= rates
            self._plan_again("for the measured rates" if rates else "for the longest batch so far")

    def _record_again(self, recorder: Recorder, deviation: Deviation, may_freeze: bool) -> None:
        recording, self._countdown = recorder.finish(), self._countdown - 1
        keeps = self.plan and self.plan.kept  # so its steps were not like those that are now recorded
        if recording and recording.steady and (self._is_off_plan(deviation) or self._shrunk or keeps):
            self._consider(recording)
        if self._countdown <= 0 and not self._best:
            self.state = State.FOLLOWING
        elif self._countdown <= 0 and may_freeze:
            self._freeze(f"{self.name} again, since its operators or sizes have changed")

    def _consider(self, recording: Recording) -> None:
        """Keeps the step that needs the most memory, since its plan also serves the smaller ones."""
        trace = with_largest_batch_throughout(with_first_weights_throughout(recording.trace))
        recording = recording._replace(trace=trace)
        demand = Lifetimes(trace).plain.peak_demand
        if self._best and _outline(self._best[0].trace) == _outline(trace):
            pairs = zip(trace.ops, self._best[0].trace.ops, strict=True)
            ops = tuple(op._replace(seconds=min(op.seconds, earlier.seconds)) for op, earlier in pairs)
            self._best = recording._replace(trace=replace(trace, ops=ops)), demand
        elif self._best is None or demand >= self._best[1]:
            self._best = recording, demand

    def _freeze(self, reason: str) -> None:
        assert self._best is not None
        (trace, records, _, self._launches), self._best = self._best[0], None
        plan = self._planner.plan(trace, reason, training=self._trains, keeps=self._may_keep)
        self._follow(trace, plan, records)
        self.state = State.FOLLOWING

    def _plan_again(self, cause: str) -> None:
        """From the same trace, with the largest sizes that its tensors have had since."""
        assert self.trace is not None
        trace, records, growth = self.trace, self._records, self._growth()
        if self.prefetcher:
            # Kept regions' second passes have not run, so their tensors are taken to grow like the rest.
            sizes = zip(self.prefetcher.table.sizes.tolist(), trace.tensors, strict=True)
            trace = with_sizes(trace, [seen or int(tensor.size * growth) for seen, tensor in sizes])
            records = self.prefetcher.matcher.records()
        reason = f"{self.name} again, {cause}"
        self._follow(
            trace, self._planner.plan(trace, reason, training=self._trains, keeps=self._may_keep), records
        )

    def _follow(self, trace: Trace, plan: Plan, records: Sequence[StorageRecord | None]) -> None:
        self.trace, self.plan, self._records = trace, plan, records
        self.history.start(plan)
        self._off_plan, self._shrunk = -1, 0  # the first step under a plan starts from another state
        trace, demand, memory = with_regions_kept(trace, plan.kept), plan.prediction.demand, self._memory
        # Without moves, a plan still tells what to evict if a longer batch comes.
        self.prefetcher = (
            Prefetcher(trace, plan, records, memory) if demand > memory.budget.plentiful else None
        )
        if self._launches:
            launching = Lifetimes(trace).workload(plan.recipes).host_seconds.sum()
            self._host_seconds = launching + len(plan.moves) * trace.move_seconds
        self._host_tier = memory.store.host.usable
        if self._is_whole_step and demand > plan.machine.memory + self._host_tier and memory.store.files:
            # The plan counts on the host tier, so what the step never uses must not stay there.
            # Counterparts stay where their own steps will look for them, since it has left room for those.
            in_host = {move.tensor for move in plan.moves if move.tier == "host"}
            stay = {theirs for ours, theirs in counterparts(trace).items() if ours in in_host}
            unused = (records[slot] for slot in Lifetimes(trace).dormant.nonzero()[0] if slot not in stay)
            memory.move_to_drive([record for record in unused if record and record.state == EVICTED])

    def _correct_the_hosts_speed(self, step: Measurement, *, is_last_try: bool) -> bool:
        """Recording slows the host, and a plan that takes it for slow counts on overlap that it does not get.

        A planned step's processor time is at least the host's, and a pause may have added to it.
        Returns whether the trace has changed.
        """
        launches, self._launches = self._launches, () if is_last_try else self._launches
        if not (launches and self.trace) or (scale := step.processor_seconds / self._host_seconds) >= 1:
            return False
        if self.trace.host_seconds * (1 - scale) < _least_gain(self.trace):  # the GPU waits while this runs
            return False
        faster = with_faster_host(self.trace, launches, scale)
        if self.trace.seconds - faster.seconds < _least_gain(self.trace):
            return False
        self.trace, self._launches = faster, ()
        return True

    def _growth(self) -> float:
        """How many times as large as in the trace the step's activations have been."""
        return self.prefetcher.table.growth() if self.prefetcher else 1.0

    def _is_off_plan(self, deviation: Deviation) -> bool:
        return deviation.unplanned_bytes > self._memory.budget.total * _OFF_PLAN

    def _memory_has_changed(self) -> bool:
        """Untracked tensors, other streams' pools and other processes take from what a plan may use."""
        if self.plan is None or not (self.plan.moves or self.plan.recipes):
            return False
        machine, memory = self.plan.machine, self._memory
        shares = (
            memory.budget.limit / machine.memory,
            (memory.store.host.usable + 1) / (self._host_tier + 1),
        )
        return not all(_LESS_MEMORY <= share <= _MORE_MEMORY for share in shares)


def _least_gain(trace: Trace) -> float:
    return max(_FASTER * trace.seconds, _FASTER_SECONDS)


def _outline(trace: Trace) -> list[tuple[str, int]]:
    return [(op.name, sum(trace.tensors[slot].size for slot in op.outputs)) for op in trace.ops]
