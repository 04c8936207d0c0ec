"""The callback that tells the runtime where batches and steps begin and end."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.nn.parameter import is_lazy
from typing_extensions import override

from teraio_lightning.callbacks.base import TeraIOCallback, session_of
from teraio_lightning.config import parse_option
from teraio_lightning.errors import ConfigError
from teraio_lightning.planning.files import StoredPlan, load_plan, save_plan
from teraio_lightning.planning.measurement import Measurement
from teraio_lightning.planning.plan import Plan
from teraio_lightning.planning.summary import summarise
from teraio_lightning.planning.trace import Trace
from teraio_lightning.runtime.engine import SLICE
from teraio_lightning.runtime.pilot import Batch
from teraio_lightning.runtime.session import Session
from teraio_lightning.torch_private import tree_leaves

_LONGEST_MANUAL_STEP = 1024  # batches; ends the trace of a module that never steps its optimizers
_SAME_MEMORY = 0.05
_SIMILAR_BUDGET = 0.25


class LifetimeProfiler(TeraIOCallback):
    """Records operator times and tensor lifetimes during the first steps, then freezes the plan.

    The strategies add one unless you pass your own. Profiling steps are ordinary training steps.

    Args:
        profile_steps: Profile at least this many optimizer steps. Overrides the strategy's options.
        profile_epochs: Profile this many epochs instead.
    """

    def __init__(self, profile_steps: int | None = None, profile_epochs: int | None = None) -> None:
        if profile_steps is not None and profile_epochs is not None:
            raise ConfigError("Both profile_steps and profile_epochs are set. Keep one of them.")
        self._steps = None if profile_steps is None else parse_option("profile_steps", profile_steps)
        self._epochs = None if profile_epochs is None else parse_option("profile_epochs", profile_epochs)
        self._index = self._global_step = self._first_epoch = self._budget = 0
        self._fingerprint = ""
        self._stored: StoredPlan | None = None
        self._measured: Measurement | None = None

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._index, self._fingerprint, self._stored, self._measured = 0, "", None, None
        if (session := session_of(trainer)) and (path := _plan_path(trainer, session)) and path.exists():
            self._stored = load_plan(path)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_epoch = trainer.current_epoch

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.automatic_optimization:
            self._index = 0

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not (session := session_of(trainer)):
            return
        self._global_step = trainer.global_step
        window = trainer.accumulate_grad_batches
        last = None
        if pl_module.automatic_optimization:
            last = (batch_idx + 1) % window == 0 or _ends_epoch(trainer, batch_idx)
        session.signals.run_postponed()
        with session.engine.between_operators():
            if not self._fingerprint:
                self._identify_run(trainer, session, batch)
                self._follow_stored_plan(trainer, session)
            if self._index == 0:
                session.meter.start()
                step = session.pilot.training.steps + 1
                if session.pilot.training.plan is None and step.bit_count() == 1:
                    session.show_progress(f"profiling step {step}")
            session.pilot.start_training_batch(Batch(self._index, last, window))

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not (session := session_of(trainer)):
            return
        self._index += 1
        ends_step = trainer.global_step != self._global_step or self._index >= max(
            _LONGEST_MANUAL_STEP, trainer.accumulate_grad_batches
        )
        # An epoch may end, or a resumed run begin, on a short window.
        typical = self._index >= min(
            trainer.accumulate_grad_batches, trainer.num_training_batches, batch_idx + 1
        )
        if ends_step:
            self._index = 0
            session.check_budget()
            measured = session.meter.stop()
            self._measured = measured if typical else self._measured
        with session.engine.between_operators():
            may_freeze = self._profiled_enough(trainer, session, batch_idx)
            frozen = session.pilot.end_training_batch(
                ends_step=ends_step, typical=typical, may_freeze=may_freeze
            )
        routine = session.pilot.training
        if frozen and routine.trace and routine.plan:
            self._measured = None
            _announce(session, routine.plan, f"plan frozen after step {trainer.global_step}")
            self._save(trainer, session, routine.trace, routine.plan)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if session := session_of(trainer):
            session.check_budget()
            routine = session.pilot.training
            if self._measured and routine.trace and routine.plan:
                self._save(trainer, session, routine.trace, routine.plan)

    @override
    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if session := session_of(trainer):
            session.signals.run_postponed()
            with session.engine.between_operators():
                session.pilot.start_evaluation_batch((trainer.state.stage, dataloader_idx))

    @override
    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if session := session_of(trainer):
            if trainer.state.fn != "fit":  # training will need more, and says how much
                session.check_budget()
            with session.engine.between_operators():
                session.pilot.end_evaluation_batch()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def _profiled_enough(self, trainer: Trainer, session: Session, batch_idx: int) -> bool:
        steps, epochs = self._steps, self._epochs
        if steps is None and epochs is None:
            steps, epochs = session.config.profile_steps, session.config.profile_epochs
        if epochs:
            return bool(trainer.current_epoch - self._first_epoch + _ends_epoch(trainer, batch_idx) >= epochs)
        return session.pilot.training.steps + 1 >= (steps or 0)

    def _identify_run(self, trainer: Trainer, session: Session, batch: Any) -> None:
        """A share of the free memory differs between runs, and the budget decides how updates are sliced."""
        stored, self._budget = self._stored, session.budget
        if (
            stored
            and abs(stored.budget - session.budget) <= session.budget * _SIMILAR_BUDGET
            and stored.fingerprint == _fingerprint(trainer, session, batch, stored.budget)
        ):
            self._budget, session.engine.slice_size = stored.budget, int(stored.budget * SLICE)
        self._fingerprint = _fingerprint(trainer, session, batch, self._budget)

    def _follow_stored_plan(self, trainer: Trainer, session: Session) -> None:
        stored, self._stored = self._stored, None
        if stored is None:
            return
        if stored.fingerprint != self._fingerprint:
            rank_zero_info(
                "teraio: the stored plan is for another model, batch or setting, and will be replaced."
            )
            return
        plan = stored.plan
        if not _suits(plan, session):
            plan = session.plan_for(stored.trace, session.config.recompute)
            self._save(trainer, session, stored.trace, plan)
        named = {block.label: block for block in session.engine.table.blocks.values() if block.label}
        blocks = [named.pop((tensor.kind, tensor.name), None) for tensor in stored.trace.tensors]
        session.pilot.training.follow(stored.trace, plan, blocks)
        _announce(session, plan, "profiling skipped, using the stored trace")

    def _save(self, trainer: Trainer, session: Session, trace: Trace, plan: Plan) -> None:
        if path := _plan_path(trainer, session):
            try:
                save_plan(path, StoredPlan(self._fingerprint, self._budget, trace, plan, self._measured))
            except OSError as error:
                rank_zero_warn(f"The plan was not saved: {error}. Set plan_file to a writable path.")


def _ends_epoch(trainer: Trainer, batch_idx: int) -> bool:
    return trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches


def _plan_path(trainer: Trainer, session: Session) -> Path | None:
    path = session.config.plan_file
    return (
        path.with_suffix(f".rank{trainer.global_rank}{path.suffix}") if path and trainer.global_rank else path
    )


def _fingerprint(trainer: Trainer, session: Session, batch: Any, budget: int) -> str:
    module = trainer.lightning_module
    facts = (
        [(name, is_lazy(p) or p.shape, p.dtype, p.requires_grad) for name, p in module.named_parameters()],
        [type(child).__name__ for child in module.modules()],
        [(type(o).__name__, o.defaults.get("foreach"), o.defaults.get("fused")) for o in trainer.optimizers],
        [(leaf.shape, leaf.dtype) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)],
        (
            trainer.precision,
            trainer.accumulate_grad_batches,
            bool(trainer.gradient_clip_val),
            trainer.world_size,
        ),
        (
            torch.__version__,
            session.device.describe(),
            session.config.min_tensor_size,
            int(budget * SLICE),
            session.config.defer_update,
        ),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _suits(plan: Plan, session: Session) -> bool:
    if not plan.moves and not plan.recipes:
        return plan.prediction.demand <= session.room.limit
    machine = session.machine()
    similar_memory = 0 <= machine.memory - plan.machine.memory <= machine.memory * _SAME_MEMORY
    similar_host = abs(machine.host_memory - plan.machine.host_memory) <= machine.host_memory * _SAME_MEMORY
    same_drives = (machine.ssd_read, machine.ssd_write) == (plan.machine.ssd_read, plan.machine.ssd_write)
    return similar_memory and similar_host and same_drives and (session.config.recompute or not plan.recipes)


def _announce(session: Session, plan: Plan, headline: str) -> None:
    lines = summarise(plan, session.budget)
    if plan.moves:
        lines += [
            f"{file.drive.directory}: {path}"
            for file, path in zip(session.store.files, session.store.paths, strict=True)
        ]
    rank_zero_info("\n  ".join([f"teraio: {headline}", *lines]))
