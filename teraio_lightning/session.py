"""The lifecycle of offloading, which every entry point shares: start, batch, step, close.

    session = Session(config, device)
    session.register(model)
    for batch in batches:
        with session.batch(batch):
            model(batch).backward()
            optimizer.step()
    session.close()

A session outlives `close` for as long as any tensor needs it. So a teardown that is interrupted, or that
never comes before the process exits, leaves a model that can still be read and saved.
"""

from __future__ import annotations

import atexit
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from packaging.version import Version

from teraio_lightning.backends.integrity import guard_storage
from teraio_lightning.backends.store import Store
from teraio_lightning.config import TeraIOConfig, resolve
from teraio_lightning.errors import ConfigError
from teraio_lightning.gate import library as gate
from teraio_lightning.gate.shared import EVICTED, FETCHING
from teraio_lightning.intercept.checkpoints import Checkpoints
from teraio_lightning.intercept.guards import Guards
from teraio_lightning.intercept.interpreter import collect_if_overdue, keeping_user_code_out
from teraio_lightning.intercept.loading import Loading, refuse_accelerates_offload
from teraio_lightning.intercept.pointers import refuse_unseen_optimizer
from teraio_lightning.intercept.saving import saving_piecemeal
from teraio_lightning.intercept.signals import Signals
from teraio_lightning.memory.adoption import adopt, named_state
from teraio_lightning.memory.host_pressure import HostPressure
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.registry import storages_in
from teraio_lightning.memory.shortage import BatchSize
from teraio_lightning.memory.teardown import Teardown
from teraio_lightning.resources import Rank, host_memory, open_store
from teraio_lightning.runtime.executor import Executor
from teraio_lightning.runtime.steps import Stats, Steps
from teraio_lightning.runtime.updates import Updates, restore_groups
from teraio_lightning.torch_private import NEWEST_TESTED, changed_layouts, tree_leaves, version_of
from teraio_lightning.units import format_size


class Session:
    """Owns one run of offloading. A process has one at a time."""

    current: ClassVar[Session | None] = None

    # Once the device is known
    store: Store
    memory: MemoryManager
    executor: Executor
    steps: Steps

    def __init__(
        self,
        config: TeraIOConfig,
        device: torch.device | None,
        rank: Rank | None = None,
        *,
        occupied: int = 0,
        log: Callable[[str], object] = str,
        warn: Callable[[str], object] = warnings.warn,
        all_or_none: bool = False,
    ) -> None:
        """Without a `device`, it serves the first GPU that an operator uses. Asking CUDA now would fix that.

        `occupied` is what the model already takes, which counts as free for it. For `all_or_none`, see
        `Teardown.run`.
        """
        Session.make_way()
        assert Session.current is None, "each entry point has its own message for this"
        _check_a_newer_pytorch()
        gate.load()
        self.config, self.thread, self._rank = config, threading.get_ident(), rank
        self._log, self._warn = partial(gate.postpone, log), warn
        self._occupied, self._all_or_none = occupied, all_or_none
        self.is_open = False  # whether the device is known
        self.is_ending = False  # whether training is over
        self.gives_way: Callable[[], bool] = bool  # whether another session may close this one
        self.on_update: Callable[[torch.optim.Optimizer], None] = lambda _: None
        self.on_end: Callable[[], None] = lambda: None  # called once, when training is over
        self._modules: WeakKeyDictionary[torch.nn.Module, None] = WeakKeyDictionary()
        self._optimizers: WeakKeyDictionary[torch.optim.Optimizer, None] = WeakKeyDictionary()
        self.updates = Updates(self._before_update, self._after_update)
        self.signals, self._loading = Signals(self.updates.is_updating), Loading(self._scratch, self._device)
        self._guards: Guards | None = None
        self._pressure: HostPressure | None = None
        self._final_stats: Stats | None = None
        self._installed = ExitStack()
        Session.current, gate.handlers.wake, gate.handlers.idle = self, self._wake, self._on_idle
        try:
            gate.locked(gate.start)
            self._installed.enter_context(keeping_user_code_out())
            self._installed.enter_context(saving_piecemeal())
            for part in (self.signals, self.updates, self._loading):
                self._installed.enter_context(part.installed())
            if device:
                self.open(device)
        except BaseException:
            self._release()
            raise

    @classmethod
    def make_way(cls) -> None:
        """Closes the present session if it is only there for tensors that outlived it."""
        if (session := cls.current) and session.gives_way():
            session.close(for_good=True)

    def open(self, device: torch.device) -> None:
        gate.locked(self._open, device)

    def register(
        self, module: torch.nn.Module | None, optimizers: Iterable[torch.optim.Optimizer] = ()
    ) -> None:
        """Takes charge of their tensors, and names them in reports. Call it again once they have new ones."""
        if module is not None:
            self._modules[module] = None
        self._optimizers.update(dict.fromkeys(optimizers))
        if self._optimizers:
            self.steps.plan_file.load()  # so that a damaged file is reported before training
        self.memory.exclusively(self._adopt)

    @contextmanager
    def batch(self, batch: Any, **options: Any) -> Iterator[None]:
        """Surrounds one training batch, with the optimizer's step that follows it if one does."""
        self.start_batch(batch, **options)
        yield
        self.steps.end_batch()

    def start_batch(self, batch: Any, module: torch.nn.Module | None = None, **options: Any) -> None:
        """A stored plan is known by the `module`, or else by all. For the options, see `Steps`."""
        self._between_batches()
        if self._loading.has_spilled:
            self.register(None)
        size, leaves, modules = (
            BatchSize.of(batch),
            tree_leaves(batch),
            self._modules if module is None else [module],
        )
        self.memory.exclusively(partial(self.steps.start_batch, size, leaves, modules, **options))

    def start_evaluation(self, batch: Any, key: Hashable, name: str, wait: int = 0) -> None:
        self._between_batches()
        self.memory.exclusively(self.steps.start_evaluation, BatchSize.of(batch), key, name, wait)

    def end_evaluation(self) -> None:
        self.memory.exclusively(self.steps.end_evaluation)

    def check_budget(self) -> None:
        """Raises if an operator has exceeded the budget. Within a marked batch, that happens at once."""
        self.memory.exclusively(self.executor.shortfalls.raise_deferred)

    @property
    def stats(self) -> Stats:
        return self._final_stats or self.steps.stats()

    def close(self, *, for_good: bool = False) -> None:
        """Makes all tensors ordinary, and then lets go of everything. It may be called again if it fails.

        For `for_good`, see `Teardown.run`.
        """
        if Session.current is not self:
            return
        try:
            self.end_training()
        finally:
            if not self.is_open or self.memory.exclusively(self._tear_down, for_good):
                self._release()
            self.signals.run_waiting(between_batches=True)

    def refuse_saving(self) -> None:
        """After a loss, for a closed model: it cannot be saved until it has been loaded again."""
        for _, _, tensor in named_state(list(self._modules), list(self._optimizers)):
            for storage in storages_in(tensor):
                guard_storage(storage, partial(_has_changed, weakref.ref(tensor), version_of(tensor)))

    def _between_batches(self) -> None:
        self.signals.run_waiting(between_batches=True)
        has_garbage, self.steps.has_left_garbage = self.steps.has_left_garbage, False
        collect_if_overdue(fully=has_garbage)

    def _open(self, device: torch.device) -> None:
        rank = self._rank = self._rank or Rank.from_launcher()
        self.executor = self._make_executor(device, rank)
        self.memory, self.store = self.executor.memory, self.executor.memory.store
        self.executor.shortfalls.models = self._modules
        self.executor.batch.is_updating = self.updates.is_updating
        self.memory.budget.on_first_error = self._log
        self.steps = Steps(
            self.executor,
            self.config,
            rank,
            self._adopt,
            self._optimizers,
            self._log,
            self._warn,
        )
        checkpoints = Checkpoints(self.executor)
        if self.config.override_checkpointing:
            self._installed.enter_context(checkpoints.installed())
        self._guards = Guards(self.executor, checkpoints.writes)
        self._installed.enter_context(self._guards.installed())
        self.is_open = True
        self.memory.check_device()
        self._pressure = HostPressure(
            self.memory, host_memory(self.config, self.store.device, rank), rank.local_count, self._log
        )
        files = f"files in {self.store.describe()}" if self.store.files else "no files"
        host = format_size(self.store.host.capacity)
        budget = format_size(self.memory.budget.total)
        self._log(f"budget {budget} on {self.store.device.torch_device}, host tier {host}, {files}")

    def _make_executor(self, device: torch.device, rank: Rank) -> Executor:
        store = open_store(self.config, device, rank, self._log)
        self._installed.callback(store.close)
        processor = store.device
        budget = resolve(self.config.memory_budget, processor.free_memory(rank.local_count) + self._occupied)
        self._installed.callback(processor.stop)
        processor.start(budget)
        executor = Executor(MemoryManager(store, budget, self.config.min_tensor_size))
        gate.native.decorate_allocator()
        return executor

    def _wake(self, reason: str, records: list[int], numbers: list[int]) -> Any:
        if reason == "first_use":  # of the GPU with that index
            return self._open(
                torch.device("cuda", torch.cuda.current_device() if numbers[0] < 0 else numbers[0])
            )
        return self.memory.recovering(self.executor.wake, reason, records, numbers)

    def _on_idle(self) -> None:
        if self._guards:
            self._guards.pointers.returns += 1
        self.signals.run_waiting()

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._optimizers:
            refuse_accelerates_offload(self._modules, optimizer)
            refuse_unseen_optimizer(optimizer)
        # While recording, this names the gradients, which the step's end may no longer see.
        if optimizer not in self._optimizers or self.executor.batch.recorders or self._loading.has_spilled:
            self.register(None, [optimizer])

    def _after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self.steps.has_updated = True
        self.on_update(optimizer)
        self.signals.run_waiting()

    def _adopt(self) -> None:
        self._loading.has_spilled = False
        if adopt(self.memory, named_state(list(self._modules), list(self._optimizers))):
            self.executor.shortfalls.forget_deferred()

    def _device(self) -> torch.device:
        if self.is_open:
            return self.memory.registry.device
        return torch.device("cuda", torch.cuda.current_device())

    def _scratch(self) -> Path:
        for directory in self.config.directories((self._rank or Rank.from_launcher()).local):
            directory.mkdir(parents=True, exist_ok=True)
            return directory
        raise FileNotFoundError("there is no offload directory")

    def end_training(self) -> None:
        """From here on the session only fetches and evicts on demand."""
        self.gives_way, self.is_ending = lambda: True, True
        on_end, self.on_end = self.on_end, lambda: None
        try:
            on_end()
        finally:
            if self._pressure:
                self._pressure.stop()
            if self.is_open:
                self.memory.exclusively(self.steps.stop)

    def _tear_down(self, for_good: bool) -> bool:
        for optimizer in list(self._optimizers):
            restore_groups(optimizer)  # in case its step has raised
        gate.native.clear_casts(True)
        self.memory.residency.write_failure = None
        self.executor.recomputer.restore_all()
        self._final_stats = self.steps.stats()
        state = (tensor for _, _, tensor in named_state(list(self._modules), list(self._optimizers)))
        done = Teardown(self.memory, self._log).run(state, all_or_none=self._all_or_none, for_good=for_good)
        self._final_stats = self._final_stats._replace(traffic=self.memory.residency.traffic())
        self.is_open = not done
        return done

    def _release(self) -> None:
        gate.locked(self._stop_gate)
        Session.current = None

    def _stop_gate(self) -> None:
        gate.stop()
        gate.handlers.wake = None
        self._installed.close()


def _check_a_newer_pytorch() -> None:
    if Version(torch.__version__).release[:2] > Version(NEWEST_TESTED).release and (
        changed := changed_layouts()
    ):
        raise ConfigError(
            f"PyTorch {torch.__version__} has changed {' and '.join(changed)}, which teraio relies on. "
            f'Upgrade teraio, or run: pip install "torch=={NEWEST_TESTED}.*"'
        )


def _has_changed(tensor: Callable[[], torch.Tensor | None], version: int) -> bool:
    return (alive := tensor()) is not None and version_of(alive) != version


@atexit.register
def _at_exit() -> None:
    """Later exit handlers may still use the model, so the session stays, and does without its threads."""
    if session := Session.current:
        try:
            session.end_training()
        finally:
            if session.is_open:
                session.memory.exclusively(session.store.threads.close)
                session.memory.exclusively(session.store.host.stop_pinning)


def _open_on_cpu() -> Session | None:
    """A forked child cannot use its parent's GPU, so only on the CPU can it read offloaded tensors."""
    session = Session.current
    return session if session and session.is_open and session.memory.device.reads_host else None


_inherited: list[Session] = []  # a child lacks the pinned parts of their memory, and so must not free it


def _after_fork_in_child() -> None:
    gate.after_fork()
    if session := _open_on_cpu():
        for record in list(session.memory.registry.wrapped.values()):
            away = record.state in (EVICTED, FETCHING) and not record.host_end
            if away and record.ssd_copy and (storage := record()) is not None:
                session.store.guard(storage, record.ssd_copy)
    if session := Session.current:
        _inherited.append(session)
        Session.current = None
        session.signals.forget_waiting()


def _before_fork() -> None:
    if session := _open_on_cpu():
        gate.locked(session.store.forks.note_exits)  # or each DataLoader worker would leave a pipe open
        session.store.forks.before_fork()


def _after_fork_in_parent() -> None:
    if session := _open_on_cpu():
        session.store.forks.after_fork_in_parent()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
