"""Groups batches into steps, and tells each batch what records it and which plan it follows."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

from teraio_lightning.gate.library import native
from teraio_lightning.planner.plan import Plan
from teraio_lightning.runtime.executor import Executor
from teraio_lightning.runtime.phase import Phase
from teraio_lightning.runtime.plan_maker import PlanMaker
from teraio_lightning.runtime.prefetcher import Prefetcher
from teraio_lightning.runtime.recorder import Recorder

_FEWEST_BATCHES_FOR_A_BATCH_PLAN = 4


class StepController:
    """Owns the phases, and is the only one to change whom the running step is recorded by or follows."""

    def __init__(self, executor: Executor, new_recorder: Callable[[], Recorder], planner: PlanMaker) -> None:
        self._step, self._memory, self._record_with = executor.step, executor.memory, executor.record_with
        new_phase = partial(Phase, executor.memory, new_recorder)
        self.training = new_phase(planner.plan, "the training step", wait_until_steady=True)
        # A long step takes long to profile, so meanwhile its batches follow the plan of one of them.
        self._microbatch: Phase | None = new_phase(
            planner.plan, "one batch, to speed up the rest of profiling"
        )
        self._new_evaluation = partial(
            new_phase, partial(planner.plan, training=False), "a batch of evaluation"
        )
        self._evaluations: dict[Hashable, Phase] = {}
        self._evaluating: Phase | None = None
        self._unplanned = self._misses = 0  # the counters as the batch began

    def start_training_batch(self, index: int, *, last: bool | None, window: int) -> None:
        """`index` counts within the step, which usually has `window` batches."""
        training, microbatch = self.training, self._microbatch
        if index == 0:
            self._memory.forget_overhead()
            if training.plan:
                self._memory.defragment_after_flushes()
            training.start_step()
        self._step.audits, self._step.regions = training.recorder is not None, 0
        plan = training.plan
        self._step.kept = plan.kept if plan else ()
        self._step.plan_writes = bool(plan and any(plan.prediction.ssd_written.values()))
        if training.plan or not microbatch:
            self._start([training.recorder], training.prefetcher, index, last)
            return
        # If the accumulation count is unknown, record the fifth microbatch.
        long = _FEWEST_BATCHES_FOR_A_BATCH_PLAN
        if index == (1 if window >= long else long) and not microbatch.plan:
            microbatch.start_step()
        self._start([training.recorder, microbatch.recorder], microbatch.prefetcher)

    def end_training_batch(
        self, *, ends_step: bool, typical: bool, may_freeze: bool, is_urgent: bool
    ) -> bool:
        """Returns whether the plan of the whole step was frozen."""
        self._end(self.training)
        self._step.audits, self._step.kept = False, ()
        if self._microbatch and self._microbatch.recorder:
            self._microbatch.end_step(typical=not ends_step)
        if not ends_step:
            return False
        self._record_with([])
        frozen = self.training.end_step(typical=typical, may_freeze=may_freeze, is_urgent=is_urgent)
        if frozen:
            self._microbatch = None
        return frozen

    def start_evaluation_batch(self, kind: Hashable) -> None:
        if kind not in self._evaluations:
            self._evaluations[kind] = self._new_evaluation()
        phase = self._evaluating = self._evaluations[kind]
        phase.start_step()
        self._start([phase.recorder], phase.prefetcher)

    def end_evaluation_batch(self) -> Plan | None:
        """Returns its plan, if that has just been frozen."""
        phase, self._evaluating = self._evaluating, None
        if not phase:
            return None
        self._end(phase)
        self._record_with([])
        return phase.plan if phase.end_step() else None

    def stop(self) -> None:
        self._step.audits, self._step.kept = False, ()
        self._record_with([])
        self._follow(None)
        self._memory.budget.split_always(True)

    def _start(
        self,
        recorders: list[Recorder | None],
        prefetcher: Prefetcher | None,
        index: int = 0,
        last: bool | None = True,
    ) -> None:
        step = self._step
        self._record_with([recorder for recorder in recorders if recorder])
        for recorder in step.recorders:
            recorder.start_batch()
        resumed = step.prefetcher is not prefetcher
        self._follow(prefetcher)
        if prefetcher:
            prefetcher.start_batch(index, last=last, resumed=resumed)
        self._memory.budget.split_always(prefetcher is not None)
        self._unplanned, self._misses = self._off_plan()
        native.reset_peak_demand()

    def _off_plan(self) -> tuple[int, int]:
        """The bytes that have moved outside any plan, and the operators that none expected."""
        counters = self._memory.counters
        return counters.unplanned_bytes + self._memory.residency.totals()[2], counters.misses

    def _follow(self, prefetcher: Prefetcher | None) -> None:
        if (previous := self._step.prefetcher) is prefetcher:
            return
        self._step.prefetcher = self._memory.lookahead = None
        if previous:
            previous.matcher.leave()
        if prefetcher:
            prefetcher.matcher.enter()
        self._step.prefetcher = self._memory.lookahead = prefetcher

    def _end(self, phase: Phase) -> None:
        native.start_evictions()
        self._memory.residency.collect(small_too=True)
        unplanned, misses = self._off_plan()
        phase.note_batch(unplanned - self._unplanned, misses - self._misses, self._memory.budget.peak_demand)
