"""Groups batches into steps, and hands each to the state machine of its kind (runtime/step_kind.py)."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

import torch

from teraio_lightning.backends.store import Traffic
from teraio_lightning.config import TeraIOConfig
from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import LAST_BATCH, MORE_BATCHES, NO_REUSE
from teraio_lightning.memory.budget import slice_for
from teraio_lightning.memory.shortage import BatchSize
from teraio_lightning.planner.measurement import Measurement
from teraio_lightning.planner.plan import Plan
from teraio_lightning.planner.trace import Trace
from teraio_lightning.runtime.call import Records
from teraio_lightning.runtime.executor import Executor
from teraio_lightning.runtime.kinds import Kinds, Place
from teraio_lightning.runtime.messages import Messages
from teraio_lightning.runtime.meter import Meter
from teraio_lightning.runtime.plan_cache import PlanCache, describe_job
from teraio_lightning.runtime.plan_maker import PlanMaker
from teraio_lightning.runtime.prefetcher import Prefetcher
from teraio_lightning.runtime.recorder import Recorder
from teraio_lightning.runtime.step_kind import Deviation, State, StepKind
from teraio_lightning.runtime.write_limit import WriteLimit
from teraio_lightning.torch_private import in_backward
from teraio_lightning.units import format_size

_LONGEST_STEP = 1024  # batches; ends the step of a loop that never updates its weights
_MANY_OPERATORS = 2000
_FEWEST_BATCHES_FOR_A_BATCH_PLAN = 4


class Stats(NamedTuple):
    """The run so far. Sizes are bytes."""

    budget: int
    usable: int  # by tracked tensors
    peak: int
    traffic: Traffic
    unplanned_fetches: int
    recomputed: int
    steps: int
    trace: Trace | None  # of the most frequent kind of training step
    plan: Plan | None
    measured: Measurement | None  # the last typical step under that plan
    typical: Measurement | None  # the median of the last few, which a checkpoint's pause does not sway


class Steps:
    """Owns the place in the running step. All but `end_batch` and `stats` are called with the gate's lock."""

    def __init__(
        self,
        executor: Executor,
        config: TeraIOConfig,
        rank: tuple[int, int, int, int],
        adopt: Callable[[], None],
        optimizers: Iterable[torch.optim.Optimizer],
        log: Callable[[str], object],
        warn: Callable[[str], object],
    ) -> None:
        """`rank` is as in the session's `Rank`. `adopt` labels the model's tensors."""
        memory = self._memory = executor.memory
        self._executor, self._config, self._world_size, self._log = executor, config, rank[1], log
        self._optimizers, self._write_limit = optimizers, WriteLimit(memory.store, config, rank[3], warn)
        self._planner = PlanMaker(memory, log, config, self._write_limit.sparing)
        self.plan_file = PlanCache(config, rank[0], memory.device.describe(), memory.budget.total, warn)
        self._messages, self._meter = Messages(memory, self._planner, rank, log), Meter(memory)
        new_recorder = partial(Recorder, memory, adopt, distributed=rank[1] > 1)
        self._new_kind = partial(
            StepKind, memory, self._planner, new_recorder, explain=self._messages.explain_if_due
        )
        self._kinds = Kinds(self._new_kind)
        self._main = self._kinds.main
        # A long step takes long to profile, so meanwhile its batches follow the plan of one of them.
        self._one_batch = self._new_kind("one batch, to speed up the rest of profiling")
        self._evaluations: dict[Hashable, StepKind] = {}
        executor.batch.on_miss = self._after_miss

        self.count = 0  # of typical steps
        self.index, self.window = 0, 1  # of the running batch in its step, and the step's usual length
        self._last: bool | None = None  # whether that batch ends its step, if that is known
        self._kind = self._previous = self._main  # of the running training batch, and of the one before
        self._place: Place = self._main, 0  # whose plan it follows
        self._begun: list[StepKind] = []  # with this batch, beside the main kind
        self._is_mixed = False  # some batch of this step was not of the main kind
        self._evaluating: StepKind | None = None
        self._counted = Deviation()  # the run's totals as the batch began
        self._size = self._first_size = BatchSize()

        self.on_step: list[Callable[[Measurement], None]] = []  # called before a step is learned from
        self.after_step: Callable[[], object] = tuple
        self.inference_plan: Plan | None = None  # the latest, as long as nothing has been trained
        self.has_updated = False  # whether an optimizer has stepped in the running batch
        self.has_left_garbage = False  # recording and planning have, enough to set off a full collection soon
        self.is_trial = False  # the run ends after a few steps, and is to show what the job is like today
        self._stopped = False

    @property
    def is_training(self) -> bool:
        """Whether a training batch is running."""
        return self._executor.batch.size is not None and not self._evaluating

    @property
    def is_evaluating(self) -> bool:
        return self._evaluating is not None

    def start_batch(
        self,
        size: BatchSize,
        leaves: list[object],
        modules: Iterable[torch.nn.Module],
        *,
        window: int | None = None,
        first: bool = False,
        last: bool | None = None,
        precision: str = "",
        wants_profile: bool = False,
        clips: bool = False,
    ) -> None:
        """A step usually has `window` batches; `first` and `last` say where this one is known to stand.

        The `modules`, `precision` and `clips` only tell stored plans apart. With `wants_profile`, no cached
        one is used.
        """
        self.index, self.window = 0 if first else self.index, window or self.window
        self._last, self.has_updated, self._evaluating = last, False, None
        self._size, self._first_size = size, self._first_size if self.plan_file.fingerprint else size
        self._planner.lengths_vary |= size != self._first_size
        if not self.plan_file.fingerprint:
            self.plan_file.reads_cache &= not wants_profile
            settings = precision, self.window, clips, self._world_size
            self._follow_stored_plan(describe_job(list(modules), self._optimizers, leaves, settings))
            if self._main.trace and not window:
                self.window = len(self._main.trace.batch_starts)
        sizes = [leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if self.index == 0:
            self._start_step()
        self._previous, clock = self._kind, self._memory.residency.clock
        self._kind, guide = self._kinds.start_batch(sizes, clock, self._kind, is_whole_step=self.window == 1)
        self._begin_kinds()
        self._executor.batch.audits = any(kind.recorder for kind in (self._main, *self._begun))
        guide = guide if guide.plan else self._one_batch
        self._start(size, [self._main, *self._begun], (guide, self._batch_in(guide.prefetcher)))
        more_batches = self.index + 1 < self.window if last is None else not last
        self._reuse_casts(MORE_BATCHES if more_batches else LAST_BATCH)

    def end_batch(
        self,
        *,
        ends_step: bool | None = None,
        shortest: float = 1,
        may_freeze: bool | None = None,
        is_timed: bool = True,
        number: int | None = None,
    ) -> None:
        """A step of fewer than `shortest` batches is not planned for. Users know this one by `number`.

        A step that is not `is_timed` has gone on beyond its update, as the last of a script does.
        """
        exclusively, measured = self._memory.exclusively, None
        exclusively(self._stop_batch)
        self.index += 1
        self._messages.samples += self._size.rows * is_timed
        typical, is_too_long = self.index >= shortest, self.index >= max(_LONGEST_STEP, self.window)
        if ends_step := (self.has_updated if ends_step is None else ends_step) or is_too_long:
            self.index = 0
            self._write_limit.pace()
            measured = exclusively(self._meter.stop)
        if measured and is_timed:
            self._messages.add(measured)
            for listener in self.on_step:
                listener(measured)
        if may_freeze is None:
            may_freeze = self.count + 1 >= (self._config.profile_steps or 0)
        exclusively(self._end_kinds, ends_step, typical, measured if is_timed else None, may_freeze, number)
        if ends_step:
            self.after_step()

    def start_evaluation(self, size: BatchSize, key: Hashable, name: str, wait: int) -> None:
        """Starts a batch without training. Each `key` gets a plan of its own, after `wait` batches."""
        if key not in self._evaluations:
            self._evaluations[key] = self._new_kind(
                f"a pass of {name} without training", trains=False, wait=wait
            )
        kind = self._evaluating = self._evaluations[key]
        kind.begin()
        self._size = size
        self._start(size, [kind], (kind, 0))

    def end_evaluation(self) -> None:
        kind, self._evaluating = self._evaluating, None
        self._stop_batch()
        if kind is None:
            return
        kind.deviation.add(self._take_deviation())
        self._executor.record_with([])
        if kind.end() and kind.plan and not (self.count or self._optimizers):
            self.inference_plan = kind.plan
            self._messages.announce_inference(kind, self._size)

    def stop(self) -> None:
        self._executor.record_with([])
        self._follow(None)
        self._executor.batch.size, self._executor.batch.audits = None, False
        self._memory.budget.split_always(True)
        self._meter.stop_watching()
        self._executor.reuse_casts(NO_REUSE)
        stopped, self._stopped, main = self._stopped, True, self._main
        if not stopped:
            if main.trace and main.plan and main.history.last:
                self.plan_file.save(main.trace, main.plan, main.history.typical)
            self._messages.finish(self._most_frequent())

    def stats(self) -> Stats:
        counters, kind, budget = self._memory.counters, self._most_frequent(), self._memory.budget
        totals = self._memory.residency.totals()
        return Stats(
            budget.total,
            budget.limit,
            max(counters.peak, budget.peak),
            self._memory.residency.traffic(),
            totals.unplanned_fetches,
            totals.recomputed,
            self.count,
            kind.trace,
            kind.plan,
            kind.history.last,
            kind.history.typical,
        )

    def _most_frequent(self) -> StepKind:
        return max(self._kinds, key=lambda kind: kind.steps * bool(kind.plan))

    def _start_step(self) -> None:
        self._meter.start(in_detail=any(kind.history.may_tell_of_the_next for kind in self._kinds))
        self._write_limit.start_step()
        if self._main.state is State.PROFILING and (self.count + 1).bit_count() == 1:
            self._log(f"profiling step {self.count + 1}")
        self._memory.forget_overhead()
        if self._main.plan:
            self._memory.defragment_after_flushes()
        self._is_mixed = False

    def _begin_kinds(self) -> None:
        """The main kind's steps are whole ones. Each other kind begins and ends with a batch."""
        main, long = self._main, _FEWEST_BATCHES_FOR_A_BATCH_PLAN
        if self._kind is not main:
            self._leave_main()
        elif self.index == 0:
            main.begin()
        for kind in self._begun:  # of a batch that an exception has ended
            kind.abandon()
        self._begun = [
            kind for kind in dict.fromkeys([self._kind, self._kinds.awaited()]) if kind and kind is not main
        ]
        # If the accumulation count is unknown, the fifth batch is recorded.
        if not (main.plan or self._one_batch.plan) and self.index == (1 if self.window >= long else long):
            self._begun.append(self._one_batch)
        for kind in self._begun:
            kind.begin()

    def _leave_main(self) -> None:
        self._is_mixed = True
        self._main.abandon()

    def _start(self, size: BatchSize, kinds: list[StepKind], place: Place) -> None:
        self._executor.batch.size, self._executor.batch.regions = size, 0
        self._record(kinds)
        for recorder in self._executor.batch.recorders:
            recorder.start_batch()
        self._follow(place, is_new_step=self.index == 0 or (place[0] is not self._main and not place[1]))
        self._take_deviation()
        native.reset_peak_demand()

    def _record(self, kinds: list[StepKind]) -> None:
        self._executor.record_with(
            [kind.recorder for kind in kinds if kind.recorder and not kind.recorder.is_full]
        )

    def _batch_in(self, prefetcher: Prefetcher | None) -> int:
        return prefetcher.matcher.batch_for(self.index, last=self._last) if prefetcher else 0

    def _follow(self, place: Place | None, *, is_new_step: bool = False) -> None:
        settings, plan, prefetcher = (
            self._executor.batch,
            place and place[0].plan,
            place and place[0].prefetcher,
        )
        if not self._evaluating:
            self._place = place or self._place
            settings.plan_writes = bool(plan and any(plan.prediction.ssd_written.values()))
        settings.kept = plan.kept if plan else ()
        if resumed := (previous := settings.prefetcher) is not prefetcher:
            settings.prefetcher = self._memory.lookahead = None
            if previous:
                previous.matcher.leave()
            if prefetcher:
                prefetcher.matcher.enter()
            settings.prefetcher = self._memory.lookahead = prefetcher
        if place and prefetcher:
            prefetcher.start_batch(place[1], is_new_step=is_new_step, resumed=resumed)
        self._memory.budget.split_always(prefetcher is not None)

    def _after_miss(self, inputs: Records) -> bool:
        """Gradients and the optimizer's state say nothing of the kind, so only the forward pass counts."""
        is_forward = self.is_training and not (in_backward() or self._executor.batch.is_updating())
        if not (is_forward and self._main.state in (State.FOLLOWING, State.RECORDING_AGAIN)):
            return False
        place = self._kinds.after_miss(inputs, self._place, self._batch_in, is_whole_step=self.window == 1)
        if place is None:
            return False
        if self._kind.plan or not place[0].plan:  # or else this is a new size, which has borrowed the plan
            self._kind = place[0]
        if self._kind is not self._main:
            self._leave_main()
        self._record([self._main, *self._begun])
        self._follow(place, is_new_step=place[0] is not self._place[0])
        self._take_deviation()
        return True

    def _reuse_casts(self, casting: int) -> None:
        self._executor.reuse_casts(casting if self._memory.residency.offloading else NO_REUSE)

    def _stop_batch(self) -> None:
        settings = self._executor.batch
        try:
            self._executor.shortfalls.raise_deferred()
        finally:
            settings.size, settings.audits, settings.kept = None, False, ()
        native.start_evictions()
        self._memory.residency.collect(small_too=True)

    def _take_deviation(self) -> Deviation:
        """Since the last call."""
        memory, before = self._memory, self._counted
        moved = memory.counters.unplanned_bytes + memory.residency.totals().unplanned_bytes
        self._counted = Deviation(moved, memory.counters.misses)
        return Deviation(
            moved - before.unplanned_bytes, self._counted.misses - before.misses, memory.budget.peak_demand
        )

    def _end_kinds(
        self,
        ends_step: bool,
        typical: bool,
        measured: Measurement | None,
        may_freeze: bool,
        number: int | None,
    ) -> None:
        main, kind, begun, self._begun = self._main, self._kind, self._begun, []
        kind.deviation.add(self._take_deviation())
        if ends_step:
            self._memory.verify(wait=False)
            native.clear_casts(False)
        self._reuse_casts(LAST_BATCH)
        self._record([] if ends_step else [main])
        self.count += ends_step and typical
        for other in begun:
            if other is self._one_batch:
                other.abandon() if ends_step else other.end()
            elif other is not kind:
                other.end_as_another_kind()
        if kind is main and not ends_step:
            return
        if (ends_step and not typical) or (kind is main and self._is_mixed):
            kind.abandon()
            return
        measured = measured if kind is main or self.window == 1 else None
        if kind.end(measured, may_freeze=may_freeze, settled=kind is self._previous):
            self._announce(kind, f"plan frozen after step {number or self.count}")
        self._write_limit.warn_if_due()

    def _follow_stored_plan(self, job: tuple[object, ...]) -> None:
        file = self.plan_file
        file.load()
        file.identify(job)
        slice_for(file.budget)
        stored, file.stored = file.stored, None
        if stored is None or self.is_trial:
            return
        if stored.fingerprint != file.fingerprint:
            self._log("the stored plan is for another model, batch or setting, and will be replaced.")
            return
        trace = stored.trace
        plan = self._planner.plan(trace, "the stored trace", keeps=True)
        if self._write_limit.refuses(plan):  # the code may have changed since, perhaps on teraio's advice
            self._log("the stored trace would write too much to the drive, so the step is profiled again.")
            return
        named = {record.label: record for record in self._memory.registry.all() if record.label}
        self._main.try_plan(trace, plan, [named.pop((t.kind, t.name), None) for t in trace.tensors])
        self._announce(self._main, "profiling skipped, using the stored trace")

    def _announce(self, kind: StepKind, headline: str) -> None:
        trace, plan = kind.trace, kind.plan
        if trace is None or plan is None or kind.state is State.PROFILING:  # that plan is provisional
            return
        self.has_left_garbage = len(trace.ops) > _MANY_OPERATORS
        self._kinds.forget_comparisons()
        self._one_batch.prefetcher = None
        if kind is self._main:
            self.plan_file.save(trace, plan)
        self._messages.announce(
            kind, headline if kind is self._main else f"{headline}, for {kind.name}", self._size
        )
        if kind is self._main and (size := self._kinds.share_the_main_plan()):
            self._log(f"this plan also serves steps that use the other {format_size(size)} of like weights")
        self._write_limit.judge(trace, plan, self._optimizers, is_trial=self.is_trial)
