"""Groups batches into steps, and tells each batch what records it and which plan it follows."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

from teraio_lightning.gate.shared import shared
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.planner.plan import Plan
from teraio_lightning.runtime.phase import Phase
from teraio_lightning.runtime.plan_maker import PlanMaker
from teraio_lightning.runtime.prefetcher import Prefetcher
from teraio_lightning.runtime.recompute import Recomputer
from teraio_lightning.runtime.recorder import Recorder
from teraio_lightning.runtime.step import RunningStep

_FEWEST_BATCHES_FOR_A_BATCH_PLAN = 4


class StepController:
    """Owns the phases, and is the only one to change whom the running step is recorded by or follows."""

    def __init__(
        self,
        step: RunningStep,
        memory: MemoryManager,
        recomputer: Recomputer,
        new_recorder: Callable[[], Recorder],
        planner: PlanMaker,
    ) -> None:
        self._step, self._memory = step, memory
        new_phase = partial(Phase, memory, recomputer, new_recorder)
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
        self._record_with([])
        self._follow(None)
        shared.plentiful = 0

    def _start(
        self,
        recorders: list[Recorder | None],
        prefetcher: Prefetcher | None,
        index: int = 0,
        last: bool | None = True,
    ) -> None:
        step, counters = self._step, self._memory.counters
        self._record_with([recorder for recorder in recorders if recorder])
        for recorder in step.recorders:
            recorder.start_batch()
        resumed = step.prefetcher is not prefetcher
        self._follow(prefetcher)
        if prefetcher:
            prefetcher.start_batch(index, last=last, resumed=resumed)
        shared.plentiful = 0 if prefetcher else self._memory.plentiful_below()
        self._unplanned, self._misses, shared.peak_demand = counters.unplanned_bytes, counters.misses, 0

    def _follow(self, prefetcher: Prefetcher | None) -> None:
        if (previous := self._step.prefetcher) is prefetcher:
            return
        self._step.prefetcher = self._memory.lookahead = None
        if previous:
            previous.matcher.leave()
        if prefetcher:
            prefetcher.matcher.enter()
        self._step.prefetcher = self._memory.lookahead = prefetcher

    def _record_with(self, recorders: list[Recorder]) -> None:
        self._step.recorders, shared.recording = recorders, bool(recorders)

    def _end(self, phase: Phase) -> None:
        if self._step.prefetcher:
            self._step.prefetcher.start_evictions()
        self._memory.residency.collect(small_too=True)
        counters = self._memory.counters
        unplanned, misses = counters.unplanned_bytes - self._unplanned, counters.misses - self._misses
        phase.note_batch(unplanned, misses, shared.peak_demand)
