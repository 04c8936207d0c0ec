"""Counts batches and steps, measures them, and tells the user of each new plan."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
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
from teraio_lightning.planner.summary import explain, summarise
from teraio_lightning.planner.trace import Trace
from teraio_lightning.runtime.controller import StepController
from teraio_lightning.runtime.executor import Executor
from teraio_lightning.runtime.feedback import Feedback
from teraio_lightning.runtime.meter import Meter
from teraio_lightning.runtime.plan_cache import PlanCache, describe_job
from teraio_lightning.runtime.plan_maker import PlanMaker
from teraio_lightning.runtime.recorder import Recorder
from teraio_lightning.runtime.write_limit import WriteLimit

_LONGEST_STEP = 1024  # batches; ends the trace of a loop that never steps its optimizers
_MANY_OPERATORS = 2000
_GROWN = 1.01  # times the activations that the plan was made for
_LONG_STALLS = 15.0  # seconds in a profiled step, which are worth making a plan that lasts one step


class Stats(NamedTuple):
    """The run so far. Sizes are bytes."""

    budget: int
    usable: int  # by tracked tensors
    peak: int
    traffic: Traffic
    unplanned_fetches: int
    recomputed: int
    steps: int
    trace: Trace | None  # of a training step
    plan: Plan | None
    measured: Measurement | None  # the last typical step under that plan


class Steps:
    """Its caller holds the gate's lock, except for `end_microbatch` and `stats`."""

    def __init__(
        self,
        executor: Executor,
        config: TeraIOConfig,
        rank: tuple[int, int, int, int],
        adopt: Callable[[], None],
        modules: Iterable[torch.nn.Module],
        optimizers: Iterable[torch.optim.Optimizer],
        log: Callable[[str], object],
        warn: Callable[[str], object],
    ) -> None:
        """`rank` is as in the session's `Rank`. `adopt` labels the model's tensors."""
        memory = self._memory = executor.memory
        self._executor, self._config, self._world_size, self._log = executor, config, rank[1], log
        self._modules, self._optimizers, self._shares_machine = modules, optimizers, rank[3] > 1
        self._write_limit, self._warn = WriteLimit(memory.store, config, rank[3]), warn
        self._planner = PlanMaker(memory, log, config, self._write_limit.sparing)
        self.plan_file = PlanCache(config, rank[0], memory.device.describe(), memory.budget.total, warn)
        self._controller = StepController(
            executor,
            lambda: Recorder(memory, adopt, distributed=rank[1] > 1),
            self._planner,
        )
        self._training = self._controller.training
        self._meter, self._feedback = Meter(memory), Feedback()
        self.on_step: list[Callable[[Measurement], None]] = []
        self.inference_plan: Plan | None = None  # the latest, as long as nothing has been trained
        self.has_updated = False  # whether an optimizer has stepped in the running batch
        self.has_left_garbage = False  # recording and planning have, enough to set off a full collection soon
        self.is_trial = False  # the run ends after a few steps, and is to show what the job is like today
        self._index, self._window = 0, 1  # of that batch in its step, and the step's usual length
        self._measured: Measurement | None = None
        self._first_size: BatchSize | None = None
        self._stopped = self._has_announced = False

    def start_microbatch(
        self,
        size: BatchSize,
        leaves: list[object],
        *,
        window: int = 1,
        first: bool = False,
        last: bool | None = None,
        precision: str = "",
        wants_profile: bool = False,
        clips: bool = False,
    ) -> None:
        """A step usually has `window` batches; `first` and `last` say where this one is known to stand.

        The batch's `leaves`, `precision` and `clips` only tell stored plans apart. With `wants_profile`, no
        cached one is used.
        """
        self._index, self._window, self.has_updated = 0 if first else self._index, window, False
        self._executor.step.batch, self._first_size = size, self._first_size or size
        self._planner.lengths_vary |= size != self._first_size
        if not self.plan_file.fingerprint:
            self.plan_file.reads_cache &= not wants_profile
            self._follow_stored_plan(leaves, (precision, window, clips, self._world_size))
        if self._index == 0:
            plan = self._training.plan
            self._meter.start(in_detail=plan is not None and self._feedback.may_tell_of_the_next(plan))
            self._write_limit.start_step()
            is_news = self._training.is_profiling and (self._training.steps + 1).bit_count() == 1
            if is_news and torch.is_grad_enabled():  # without gradients this may turn out to be inference
                self._log(f"profiling step {self._training.steps + 1}")
        self._controller.start_training_batch(self._index, last=last, window=window)
        more_batches = self._index + 1 < window if last is None else not last
        casting = MORE_BATCHES if more_batches else LAST_BATCH
        self._executor.reuse_casts(casting if self._memory.residency.offloading else NO_REUSE)

    def end_microbatch(
        self,
        *,
        ends_step: bool | None = None,
        shortest: int = 1,
        may_freeze: bool | None = None,
        number: int | None = None,
    ) -> None:
        """A step of fewer than `shortest` batches is not planned for. Users know this one by `number`."""
        exclusively, measured = self._memory.exclusively, None
        exclusively(self._end_batch)
        self._index += 1
        typical = self._index >= shortest
        if (self.has_updated if ends_step is None else ends_step) or self._index >= max(
            _LONGEST_STEP, self._window
        ):
            self._index = 0
            self._write_limit.pace()
            measured = exclusively(self._meter.stop)
            self._measured = measured if typical else self._measured
            for listener in self.on_step:
                listener(measured)
        if may_freeze is None:
            may_freeze = self._training.steps + 1 >= (self._config.profile_steps or 0)
        exclusively(self._end_training_batch, measured, typical, may_freeze, number)

    def start_evaluation(self, size: BatchSize, kind: Hashable) -> None:
        """Starts a batch without training. Each `kind` gets a plan of its own."""
        self._executor.step.batch = size
        self._controller.start_evaluation_batch(kind)

    def end_evaluation(self) -> None:
        self._end_batch()
        if (plan := self._controller.end_evaluation_batch()) and not (
            self._training.steps or self._optimizers
        ):
            self.inference_plan = plan
            self._log("\n  ".join(["inference planned", *summarise(plan, self._memory.budget.total)]))

    def stop(self) -> None:
        self._controller.stop()
        self._meter.stop_watching()
        self._executor.step.batch = None
        self._executor.reuse_casts(NO_REUSE)
        stopped, self._stopped = self._stopped, True
        if self._measured and self._training.trace and self._training.plan and not stopped:
            self.plan_file.save(self._training.trace, self._training.plan, self._measured)
            self._explain(self._feedback.untold())

    def stats(self) -> Stats:
        counters, training, budget = self._memory.counters, self._training, self._memory.budget
        recomputed, unplanned_fetches, _ = self._memory.residency.totals()
        return Stats(
            budget.total,
            budget.limit,
            max(counters.peak, budget.peak),
            self._memory.residency.traffic(),
            unplanned_fetches,
            recomputed,
            training.steps,
            training.trace,
            training.plan,
            self._measured,
        )

    def _end_batch(self) -> None:
        try:
            self._executor.shortfalls.raise_deferred()
        finally:
            self._executor.step.batch = None

    def _end_training_batch(
        self, step: Measurement | None, typical: bool, may_freeze: bool, number: int | None
    ) -> None:
        training, ends_step = self._training, step is not None
        if ends_step:
            self._memory.verify(wait=False)
            native.clear_casts(False)
        self._executor.reuse_casts(LAST_BATCH if self._memory.residency.offloading else NO_REUSE)
        frozen = self._controller.end_training_batch(
            ends_step=ends_step,
            typical=typical,
            may_freeze=may_freeze,
            is_urgent=bool(step and step.stall_seconds > _LONG_STALLS),
        )
        if step and typical and not frozen:
            frozen = self._learn_from(step)
        if frozen and training.trace and training.plan:
            self._measured, self.has_left_garbage = None, len(training.trace.ops) > _MANY_OPERATORS
            self.plan_file.save(training.trace, training.plan)
            self._announce(
                training.trace, training.plan, f"plan frozen after step {number or training.steps}"
            )

    def _learn_from(self, step: Measurement) -> bool:
        """Returns whether that gave a new plan."""
        training = self._training
        plan = training.plan
        if training.was_recorded or not (
            plan and (plan.moves or plan.recipes or self._feedback.compares(plan))
        ):
            return False
        self._explain(self._feedback.note(plan, step))
        steps = self._feedback.steps
        if steps and training.correct_the_hosts_speed(step.processor_seconds, is_last_try=steps > 2):
            return True
        if self._feedback.is_other_way_faster(training.growth(), lengths_vary=self._planner.lengths_vary):
            training.may_keep = not plan.kept
            way = "with" if plan.kept else "without"
            training.plan_again(
                f"{way} the second passes of its checkpoints, since steps were slower than that"
            )
            return True
        if (rates := self._feedback.take_rates()) is None or not (rates or training.growth() > _GROWN):
            return False
        self._planner.rates |= rates
        training.plan_again("for the measured rates" if rates else "for the longest batch so far")
        return True

    def _explain(self, step: Measurement | None) -> None:
        if step and (plan := self._training.plan):
            disk_space = sum(file.drive.size for file in self._memory.store.files)
            self._log("\n  ".join(explain(plan, step, disk_space)))

    def _follow_stored_plan(self, leaves: list[object], settings: object) -> None:
        file = self.plan_file
        file.load()
        file.identify(describe_job(list(self._modules), self._optimizers, leaves, settings))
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
        file.save(trace, plan)
        named = {record.label: record for record in self._memory.registry.all() if record.label}
        records = [named.pop((t.kind, t.name), None) for t in trace.tensors]
        self._training.follow(trace, plan, records, is_stored=True)
        self._announce(trace, plan, "profiling skipped, using the stored trace")

    def _announce(self, trace: Trace, plan: Plan, headline: str) -> None:
        store = self._memory.store
        paths = zip(store.files, store.paths, strict=True) if plan.moves else ()
        lines = [f"{file.drive.directory}: {path}" for file, path in paths]
        if plan.moves and self._shares_machine and not self._has_announced:
            lines.append(self._planner.compare_with_sharding(trace, plan, self._world_size))
        self._log("\n  ".join([headline, *summarise(plan, self._memory.budget.total), *lines]))
        # A later plan must not end a run that has work to lose.
        may_refuse, self._has_announced = not (self._has_announced or self.is_trial), True
        if warning := self._write_limit.judge(trace, plan, self._optimizers, may_refuse=may_refuse):
            self._warn(warning)
