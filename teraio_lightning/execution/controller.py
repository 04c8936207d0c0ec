"""Groups batches into steps, and tells each batch what records it and which plan it follows."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable
from functools import partial

from teraio_lightning.execution.phase import Phase
from teraio_lightning.execution.plan_maker import PlanMaker
from teraio_lightning.execution.prefetcher import Prefetcher
from teraio_lightning.execution.recompute import Recomputer
from teraio_lightning.execution.recorder import Recorder
from teraio_lightning.execution.step import RunningStep
from teraio_lightning.memory.manager import MemoryManager

_FEWEST_BATCHES_FOR_A_BATCH_PLAN = 4
_NEVER = 1 << 30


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
        self._unplanned = 0
        self._gc_thresholds = gc.get_threshold()

    def start_training_batch(self, index: int, *, last: bool | None, window: int) -> None:
        """`index` counts within the step, which usually has `window` batches."""
        training, microbatch = self.training, self._microbatch
        if index == 0:
            self._memory.forget_overhead()
            training.start_step()
        if training.plan or not microbatch:
            self._start([training.recorder], training.prefetcher, index, last)
            return
        # A window that was not known to be long shows itself in time.
        long = _FEWEST_BATCHES_FOR_A_BATCH_PLAN
        if index == (1 if window >= long else long) and not microbatch.plan:
            microbatch.start_step()
        self._start([training.recorder, microbatch.recorder], microbatch.prefetcher)

    def end_training_batch(self, *, ends_step: bool, typical: bool, may_freeze: bool) -> bool:
        """Returns whether the plan of the whole step was frozen."""
        self._end(self.training)
        if self._microbatch and self._microbatch.recorder:
            self._microbatch.end_step(typical=not ends_step)
        if not ends_step:
            return False
        self._record_with([])
        frozen = self.training.end_step(typical=typical, may_freeze=may_freeze)
        if frozen:
            self._microbatch = None
        return frozen

    def start_evaluation_batch(self, kind: Hashable) -> None:
        if kind not in self._evaluations:
            self._evaluations[kind] = self._new_evaluation()
        phase = self._evaluating = self._evaluations[kind]
        phase.start_step()
        self._start([phase.recorder], phase.prefetcher)

    def end_evaluation_batch(self) -> None:
        phase, self._evaluating = self._evaluating, None
        if phase:
            self._end(phase)
            self._record_with([])
            phase.end_step()

    def stop(self) -> None:
        self._record_with([])
        self._step.prefetcher = self._memory.lookahead = None
        self._memory.slack = 0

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
        step.prefetcher = self._memory.lookahead = prefetcher
        if prefetcher:
            prefetcher.start_batch(index, last=last, resumed=resumed)
        self._memory.slack = 0
        if not (prefetcher or step.recorders):
            self._memory.renew_slack()
        self._unplanned, counters.peak_demand = counters.unplanned_bytes, 0

    def _record_with(self, recorders: list[Recorder]) -> None:
        """Full garbage collections wait meanwhile: each would add a third of a second to some operator."""
        if recorders and not self._step.recorders:
            self._gc_thresholds = gc.get_threshold()
            gc.set_threshold(*self._gc_thresholds[:2], _NEVER)
        elif self._step.recorders and not recorders:
            gc.set_threshold(*self._gc_thresholds)
        self._step.recorders = recorders

    def _end(self, phase: Phase) -> None:
        counters = self._memory.counters
        phase.note_batch(counters.unplanned_bytes - self._unplanned, counters.peak_demand)
