"""The core's one door. It knows no training framework."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import torch

from teraio_lightning.config import DEFAULT_HOST_SHARE, TeraIOConfig, resolve
from teraio_lightning.devices import open_device
from teraio_lightning.devices.cpu import free_host_memory
from teraio_lightning.dispatch.patches import intercepting
from teraio_lightning.dispatch.runner import OperatorRunner
from teraio_lightning.dispatch.signals import Signals
from teraio_lightning.dispatch.waiting import WaitingMode
from teraio_lightning.errors import OffloadError
from teraio_lightning.execution.controller import StepController
from teraio_lightning.execution.cpu_launcher import CpuLauncher
from teraio_lightning.execution.cuda_launcher import CudaLauncher
from teraio_lightning.execution.feedback import Feedback, causes
from teraio_lightning.execution.meter import Meter
from teraio_lightning.execution.plan_cache import PlanCache, describe_job
from teraio_lightning.execution.plan_maker import PlanMaker
from teraio_lightning.execution.recorder import Recorder
from teraio_lightning.memory.adoption import adopt, named_state
from teraio_lightning.memory.budget import SLICE
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.shortage import BatchSize
from teraio_lightning.memory.teardown import isolate_from_parent, tear_down
from teraio_lightning.optim.early_update import EarlyUpdate
from teraio_lightning.optim.sliced_update import sliced_update, starting_early
from teraio_lightning.planning.measurement import Measurement
from teraio_lightning.planning.plan import Plan
from teraio_lightning.planning.summary import explain, summarise
from teraio_lightning.planning.trace import Trace
from teraio_lightning.storage.store import Store, Traffic
from teraio_lightning.tracking.registry import StorageRegistry
from teraio_lightning.units import format_size

_LONGEST_STEP = 1024  # batches; ends the trace of a loop that never steps its optimizers


class Rank(NamedTuple):
    """This process's place in the job."""

    number: int = 0
    world_size: int = 1
    local: int = 0
    local_count: int = 1


class Stats(NamedTuple):
    """The run so far. Sizes are bytes."""

    budget: int
    usable: int  # by tracked tensors
    peak: int
    traffic: Traffic
    unplanned_fetches: int
    recomputed: int
    early_slices: int
    steps: int
    trace: Trace | None  # of a training step
    plan: Plan | None
    measured: Measurement | None  # the last typical step under that plan


class Offloader:
    """Owns one run of offloading, from its construction until `close`. A process has one at a time.

    offloader.register(model, [optimizer])
    for batch in batches:
        with offloader.microbatch(batch):
            model(batch).backward()
            with offloader.step(optimizer):
                optimizer.step()
    """

    current: ClassVar[Offloader | None] = None

    def __init__(
        self,
        config: TeraIOConfig,
        device: torch.device,
        rank: Rank = Rank(),  # noqa: B008
        *,
        occupied: int = 0,
        log: Callable[[str], object] = str,
        warn: Callable[[str], object] = warnings.warn,
        mode: WaitingMode | None = None,
    ) -> None:
        """`occupied` is what the model already takes, which counts as free for it.

        A `mode` that the caller has entered serves in place of a new one.
        """
        self.config, self.thread, self._rank, self._log = config, threading.get_ident(), rank, log
        self.store = _open_store(config, device, rank, log)
        processor = self.store.device
        budget = resolve(config.memory_budget, processor.free_memory(rank.local_count) + occupied)
        processor.start(budget)
        registry = StorageRegistry(processor.torch_device, config.min_tensor_size)
        memory = self.memory = MemoryManager(registry, self.store, budget)
        runner = self._runner = OperatorRunner(
            memory, (CudaLauncher if processor.allocator else CpuLauncher)(memory)
        )
        self._planner = PlanMaker(memory, log, config)
        self._cache = PlanCache(config, rank.number, processor.describe(), budget, warn)
        self._controller = StepController(
            runner.step,
            memory,
            runner.recomputer,
            lambda: Recorder(memory, self._adopt, distributed=rank.world_size > 1),
            self._planner,
        )
        self._meter, self.signals = Meter(memory, config.write_cap), Signals(memory.lock, runner.step)
        self._feedback, self._early = Feedback(), EarlyUpdate(runner)
        self.on_step: list[Callable[[Measurement], None]] = []
        self._modules: WeakKeyDictionary[torch.nn.Module, None] = WeakKeyDictionary()
        runner.models = self._modules
        self._optimizers: WeakKeyDictionary[torch.optim.Optimizer, None] = WeakKeyDictionary()
        self._index, self._window, self._stepped = 0, 1, False  # of the running training batch
        self._measured: Measurement | None = None
        self._interception = ExitStack()
        memory.check_device()
        self._interception.enter_context(intercepting(runner, mode))
        Offloader.current = self

    def register(
        self, module: torch.nn.Module | None, optimizers: Iterable[torch.optim.Optimizer] = ()
    ) -> None:
        """Takes charge of their tensors, and names them in reports. Call it again once they have new ones."""
        if module is not None:
            self._modules[module] = None
        self._optimizers.update(dict.fromkeys(optimizers))
        if self._optimizers:
            self._cache.load()  # so that a damaged file is reported before training
        self._adopt()

    def step(self, optimizer: torch.optim.Optimizer, *, early: bool = True) -> AbstractContextManager[None]:
        """Surrounds `optimizer.step`. With `early`, the update may start in its closure's backward pass."""
        self._optimizers[optimizer], self._stepped = None, True
        early = early and self._rank.world_size == 1
        return sliced_update(self._runner, self._early, optimizer, self._adopt, may_start_early=early)

    def backward(self, optimizer: torch.optim.Optimizer | None) -> AbstractContextManager[None]:
        """Surrounds a backward pass. The update may start in it, if that optimizer's `step` comes next."""
        if optimizer is None or self._rank.world_size > 1:
            return nullcontext()
        return starting_early(self._runner, self._early, optimizer)

    @contextmanager
    def microbatch(self, batch: Any, **options: Any) -> Iterator[None]:
        """Surrounds one training batch, with the `step` that follows it if one does."""
        self.start_microbatch(batch, **options)
        yield
        self.end_microbatch()

    def start_microbatch(
        self,
        batch: Any,
        *,
        window: int = 1,
        first: bool = False,
        last: bool | None = None,
        precision: str = "",
        clips: bool = False,
    ) -> None:
        """A step usually has `window` batches; `first` and `last` say where this one is known to stand.

        `precision` and `clips` only tell stored plans apart.
        """
        self._index, self._window, self._stepped = 0 if first else self._index, window, False
        self._start_batch(batch)
        with self.memory.lock.between_operators():
            if not self._cache.fingerprint:
                self._follow_stored_plan(batch, (precision, window, clips, self._rank.world_size))
            training = self._controller.training
            if self._index == 0:
                self._meter.start()
                if training.plan is None and (training.steps + 1).bit_count() == 1:
                    self._log(f"profiling step {training.steps + 1}")
            self._controller.start_training_batch(self._index, last=last, window=window)
            more_batches = self._index + 1 < window if last is None else not last
            self._runner.casts.start_batch(active=self.memory.residency.offloading, more_batches=more_batches)

    def end_microbatch(
        self,
        *,
        ends_step: bool | None = None,
        shortest: int = 1,
        may_freeze: bool | None = None,
        number: int | None = None,
    ) -> None:
        """A step of fewer than `shortest` batches is not planned for. Users know this one by `number`."""
        self._early.discard()
        self._end_batch()
        training = self._controller.training
        self._index += 1
        typical = self._index >= shortest
        ends_step = self._stepped if ends_step is None else ends_step
        ends_step = ends_step or self._index >= max(_LONGEST_STEP, self._window)
        if ends_step:
            self._index = 0
            measured = self._meter.stop()
            self._measured = measured if typical else self._measured
            for listener in self.on_step:
                listener(measured)
        if may_freeze is None:
            may_freeze = training.steps + 1 >= (self.config.profile_steps or 0)
        with self.memory.lock.between_operators():
            self._runner.casts.end_batch(ends_step=ends_step)
            frozen = self._controller.end_training_batch(
                ends_step=ends_step, typical=typical, may_freeze=may_freeze
            )
            if ends_step and typical and not frozen:
                frozen = self._learn_from(measured)
        if frozen and training.trace and training.plan:
            self._measured = None
            self._announce(training.plan, f"plan frozen after step {number or training.steps}")
            self._cache.save(training.trace, training.plan)

    def start_evaluation(self, batch: Any, kind: Hashable) -> None:
        """Starts a batch without training. Each `kind` gets a plan of its own."""
        self._start_batch(batch)
        with self.memory.lock.between_operators():
            self._controller.start_evaluation_batch(kind)

    def end_evaluation(self) -> None:
        self._end_batch()
        with self.memory.lock.between_operators():
            self._controller.end_evaluation_batch()

    def check_budget(self) -> None:
        """Raises if an operator has exceeded the budget. Within a marked batch, that happens at once."""
        self._runner.check_budget()

    @property
    def stats(self) -> Stats:
        counters, training = self.memory.counters, self._controller.training
        return Stats(
            self.memory.budget.total,
            self.memory.budget.limit,
            max(counters.peak, counters.earlier_peak),
            self.store.traffic(),
            counters.unplanned_fetches,
            counters.recomputed_bytes,
            counters.early_slices,
            training.steps,
            training.trace,
            training.plan,
            self._measured,
        )

    def close(
        self, move_to_cpu: Callable[[bool], None] | None = lambda fits: None, *, stay_if_room: bool = False
    ) -> None:
        """Leaves ordinary tensors behind; see `tear_down`. Without `move_to_cpu`, the process is ending."""
        memory, training = self.memory, self._controller.training
        try:
            self._controller.stop()
            self._runner.casts.clear()
            self._early.discard()
            self._runner.step.batch = None
            self._explain(self._measured and self._feedback.untold())
            memory.residency.write_failure = self._runner.step.interruption = None
            memory.device.cache = None
            if move_to_cpu:
                with memory.lock.between_operators(), suppress(OffloadError):  # `memory.loss` has it
                    self._runner.recomputer.restore_all()
                tear_down(memory, move_to_cpu, stay_if_room=stay_if_room)
        finally:
            Offloader.current = None
            memory.lock.disabled = True  # a graph built earlier may still carry the mode
            self._interception.close()
            self.signals.restore()
            memory.device.stop()
            self.store.close()
        if self._measured and training.trace and training.plan:
            self._cache.save(training.trace, training.plan, self._measured)

    def _start_batch(self, batch: Any) -> None:
        self.signals.run_postponed()
        self._runner.step.batch = BatchSize.of(batch)

    def _end_batch(self) -> None:
        try:
            self.check_budget()
        finally:
            self._runner.step.batch = None

    def _adopt(self) -> None:
        adopt(self.memory, named_state(list(self._modules), list(self._optimizers)))

    def _learn_from(self, step: Measurement) -> bool:
        """Returns whether that gave a new plan."""
        training = self._controller.training
        if not (training.plan and (training.plan.moves or training.plan.recipes)):
            return False
        self._explain(self._feedback.note(training.plan, step))
        if rates := self._feedback.take_rates():
            self._planner.rates |= rates
            training.plan_again()
        return bool(rates)

    def _explain(self, step: Measurement | None) -> None:
        if step and (plan := self._controller.training.plan):
            lines = explain(plan, step, sum(file.drive.size for file in self.store.files))
            self._log("\n  ".join([*lines, *(f"slower since {cause}" for cause in causes(plan, step))]))

    def _follow_stored_plan(self, batch: Any, settings: object) -> None:
        cache = self._cache
        cache.load()
        cache.identify(describe_job(list(self._modules), self._optimizers, batch, settings))
        self.memory.budget.slice_size = int(cache.budget * SLICE)
        stored, cache.stored = cache.stored, None
        if stored is None:
            return
        if stored.fingerprint != cache.fingerprint:
            self._log("the stored plan is for another model, batch or setting, and will be replaced.")
            return
        trace, plan = stored.trace, stored.plan
        if not self._planner.still_suits(plan):
            cache.save(trace, plan := self._planner.plan(trace, "the stored trace for this machine"))
        named = {record.label: record for record in self.memory.registry.records.values() if record.label}
        self._controller.training.follow(
            trace, plan, [named.pop((t.kind, t.name), None) for t in trace.tensors]
        )
        self._announce(plan, "profiling skipped, using the stored trace")

    def _announce(self, plan: Plan, headline: str) -> None:
        paths = zip(self.store.files, self.store.paths, strict=True) if plan.moves else ()
        lines = [f"{file.drive.directory}: {path}" for file, path in paths]
        self._log("\n  ".join([headline, *summarise(plan, self.memory.budget.total), *lines]))


def _open_store(
    config: TeraIOConfig, device: torch.device, rank: Rank, log: Callable[[str], object]
) -> Store:
    processor, free = open_device(device), free_host_memory() // rank.local_count
    default = 0 if processor.reads_host else DEFAULT_HOST_SHARE
    others = (other for other in range(rank.local_count) if other != rank.local)
    store = Store(
        processor,
        config.directories(rank.local),
        host_memory=resolve(default if config.host_memory is None else config.host_memory, free),
        bandwidth=config.ssd_bandwidth,
        backend=config.backend,
        checksums=config.checksums,
        on_calibration=lambda directory: log(f"measuring the drive under {directory}"),
        shared_with=[directory for other in others for directory in config.directories(other)],
    )
    if store.host.capacity > free:
        warnings.warn(
            f"host_memory is {format_size(store.host.capacity)}, but this rank has only "
            f"{format_size(free)} of free RAM. If the tier fills, the kernel ends the job.",
            stacklevel=3,
        )
    return store


def _after_fork() -> None:
    if Offloader.current:
        Offloader.current._controller.stop()
        isolate_from_parent(Offloader.current.memory)
        Offloader.current = None


os.register_at_fork(after_in_child=_after_fork)
