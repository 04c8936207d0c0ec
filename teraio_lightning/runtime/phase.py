"""Decides when a repeating piece of work is recorded, and when its plan is made or made again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from teraio_lightning.gate.shared import EVICTED
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.planner.lifetimes import Lifetimes
from teraio_lightning.planner.plan import Plan
from teraio_lightning.planner.trace import Trace
from teraio_lightning.planner.variations import with_largest_batch_throughout, with_regions_kept, with_sizes
from teraio_lightning.runtime.prefetcher import Prefetcher
from teraio_lightning.runtime.recorder import Recorder, Recording
from teraio_lightning.runtime.timer import Launch, with_faster_host

_MOST_UNSTEADY_STEPS = 3
_PATIENCE = 3  # steps off the plan before recording again; doubles each time, so replanning cannot thrash
_STEPS_RECORDED_AGAIN = 4
_OFF_PLAN = 0.02  # of the budget, moved outside the plan in one step
_OTHER_OPERATORS = 0.01  # of the trace's, that the plan did not expect in one step
_STALE = 0.25  # likewise, in the first step under a stored trace
_GROWN = 1.5  # times its traced size: beyond that, a tensor's operators are timed again
_LESS_MEMORY, _MORE_MEMORY = 0.98, 1.06  # times what the plan was made for
_FASTER, _FASTER_SECONDS = 0.05, 0.05  # a host that shortens the step by less is not worth another plan
_SHRUNK, _SHRUNK_STEPS = 0.75, 8  # this share of the planned demand, for this many steps running


class Phase:
    """Owns the trace and plan of one kind of work: a training step, a microbatch, an evaluation batch."""

    def __init__(
        self,
        memory: MemoryManager,
        new_recorder: Callable[[], Recorder],
        make_plan: Callable[..., Plan],
        name: str,
        *,
        wait_until_steady: bool = False,
    ) -> None:
        self._memory = memory
        self._new_recorder, self._make_plan = new_recorder, make_plan
        self._wait_until_steady, self._name = wait_until_steady, name
        self.prefetcher: Prefetcher | None = None
        self.recorder: Recorder | None = None
        self.trace: Trace | None = None
        self.plan: Plan | None = None
        self.steps = 0
        self._launches: Sequence[Launch] = ()  # of the trace, until the host's own speed has been measured
        self._records: Sequence[StorageRecord | None] = ()  # of the trace's tensors, when the plan was made
        self._best: tuple[Recording, int] | None = None  # with its demand
        self._to_record = self._off_plan = self._shrunk = 0  # steps
        self._patience = _PATIENCE
        self._unplanned = self._demand = self._misses = 0  # in this step
        self._is_untried = False  # its trace was stored by another run
        self._is_provisional = False  # its trace is of a first step, and the next is recorded too
        self._needs_audit = False  # its plan keeps regions, whose two passes this run has not compared yet
        self.may_keep = wait_until_steady  # whether its plans may keep regions
        self.was_recorded = False  # the last step, which made that slow

    @property
    def is_profiling(self) -> bool:
        return self.plan is None or self._is_provisional

    def start_step(self) -> None:
        self._unplanned = self._demand = self._misses = 0
        if self.recorder:
            self.recorder.stop()
        self.was_recorded = self.is_profiling or self._needs_audit or self._to_record > 0
        self.recorder = self._new_recorder() if self.was_recorded else None

    def note_batch(self, unplanned_bytes: int, misses: int, demand: int) -> None:
        self._unplanned, self._misses = self._unplanned + unplanned_bytes, self._misses + misses
        self._demand = max(self._demand, demand)

    def end_step(self, *, typical: bool = True, may_freeze: bool = True, is_urgent: bool = False) -> bool:
        """Returns whether a plan was frozen. If one `is_urgent`, it is made even from an unsteady step."""
        recorder, self.recorder = self.recorder, None
        if recorder:
            recorder.stop()
        if not typical:
            return False
        self.steps += 1
        off_plan = self._unplanned > self._memory.budget.total * _OFF_PLAN
        if recorder is None:
            return self._watch(off_plan)
        if self._needs_audit:
            self._needs_audit = False
            return False
        recording, is_first = recorder.finish(), self.is_profiling
        if is_first:
            usable = not self._wait_until_steady or self.steps >= _MOST_UNSTEADY_STEPS
            if recording and (usable or recording.steady):
                self._consider(recording)
            elif recording and is_urgent and self.plan is None:
                plan = self._make_plan(recording.trace, "the first step, to speed up the rest of profiling")
                self.follow(recording.trace, plan, recording.records)
                self._is_provisional = True
        else:
            self._to_record -= 1
            keeps = self.plan and self.plan.kept  # whose steps were not the ones that have been recorded
            if recording and recording.steady and (off_plan or self._shrunk or keeps):
                self._consider(recording)
        if self._best is None or self._to_record or not may_freeze:
            return False
        (trace, records, _, self._launches), self._best, self._is_provisional = self._best[0], None, False
        reason = self._name if is_first else f"{self._name} again, since its operators or sizes have changed"
        self.follow(trace, self._make_plan(trace, reason, keeps=self.may_keep), records)
        return True

    def follow(
        self, trace: Trace, plan: Plan, records: Sequence[StorageRecord | None], *, is_stored: bool = False
    ) -> None:
        self.trace, self.plan, self._records, self._is_untried = trace, plan, records, is_stored
        self._needs_audit, trace = is_stored and bool(plan.kept), with_regions_kept(trace, plan.kept)
        self._off_plan, self._shrunk = -1, 0  # the first step under a plan starts from another state
        # Without moves, a plan still tells what to evict if a longer batch comes.
        needed = plan.prediction.demand > self._memory.budget.plentiful
        self.prefetcher = Prefetcher(trace, plan, records, self._memory) if needed else None
        if (
            self._wait_until_steady
            and plan.prediction.demand > plan.machine.memory + plan.machine.host_memory
        ):
            self._clear_host_tier(trace, records)

    def plan_again(self, cause: str) -> None:
        """From the same trace, with the largest sizes that its tensors have had since."""
        assert self.trace is not None
        trace, records, growth = self.trace, self._records, self.growth()
        if self.prefetcher:
            # Kept regions' second passes have not run, so their tensors are taken to grow like the rest.
            sizes = zip(self.prefetcher.table.sizes.tolist(), trace.tensors, strict=True)
            trace = with_sizes(trace, [seen or int(tensor.size * growth) for seen, tensor in sizes])
            records = self.prefetcher.matcher.records()
        self.follow(
            trace, self._make_plan(trace, f"{self._name} again, {cause}", keeps=self.may_keep), records
        )

    def correct_the_hosts_speed(self, processor_seconds: float, *, is_last_try: bool) -> bool:
        """Recording slows the host, and a plan that takes it for slow counts on overlap that it does not get.

        A planned step's processor time is at least the host's, and a pause may have added to it.
        Returns whether that gave a new plan.
        """
        launches, self._launches = self._launches, () if is_last_try else self._launches
        if not (launches and self.trace and self.plan):
            return False
        followed, plan = with_regions_kept(self.trace, self.plan.kept), self.plan
        expected = Lifetimes(followed).workload(plan.recipes).host_seconds.sum()
        if (scale := processor_seconds / (expected + len(plan.moves) * followed.move_seconds)) >= 1:
            return False
        faster = with_faster_host(self.trace, launches, scale)
        if self.trace.seconds - faster.seconds < max(_FASTER * self.trace.seconds, _FASTER_SECONDS):
            return False
        self.trace, self._launches = faster, ()
        self.plan_again("for the host's measured speed")
        return True

    def growth(self) -> float:
        """How many times as large as in the trace the step's activations have been."""
        if not self.prefetcher:
            return 1.0
        return self.prefetcher.table.growth()

    def _clear_host_tier(self, trace: Trace, records: Sequence[StorageRecord | None]) -> None:
        """The plan counts on all of it, so what the step never uses must not stay there."""
        unused = (records[slot] for slot in Lifetimes(trace).dormant.nonzero()[0])
        if self._memory.store.files:
            self._memory.move_to_drive([record for record in unused if record and record.state == EVICTED])

    def _memory_has_changed(self) -> bool:
        """Untracked tensors, other streams' pools and other processes take from what a plan may use."""
        if self.plan is None or not (self.plan.moves or self.plan.recipes):
            return False
        machine, memory = self.plan.machine, self._memory
        shares = (
            memory.budget.limit / machine.memory,
            (memory.store.host.usable + 1) / (machine.host_memory + 1),
        )
        return not all(_LESS_MEMORY <= share <= _MORE_MEMORY for share in shares)

    def _watch(self, off_plan: bool) -> bool:
        """Recording is slow, so it is kept for steps that the trace no longer describes."""
        assert self.plan is not None and self.trace is not None
        missed, is_untried, self._is_untried = self._misses / len(self.trace.ops), self._is_untried, False
        if is_untried and missed > _STALE:
            self.plan = self.trace = self.prefetcher = None
            return False
        differs = off_plan and (not self.prefetcher or missed > _OTHER_OPERATORS or self.growth() > _GROWN)
        self._off_plan += differs or self._memory_has_changed() or self._off_plan < 0
        demand = self.plan.prediction.demand
        smaller = demand > self.plan.machine.memory and self._demand < demand * _SHRUNK
        self._shrunk = self._shrunk + 1 if smaller else 0
        is_off = self._off_plan >= self._patience
        if not (is_off or self._shrunk >= max(_SHRUNK_STEPS, self._patience)):
            return False
        self._patience *= 2
        if is_off and not differs and self._memory_has_changed():
            self.plan_again("since the usable memory has changed")
            return True
        self._shrunk *= not is_off
        self._to_record, self._off_plan = _STEPS_RECORDED_AGAIN, 0
        return False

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
