"""The callback that writes the plan's report."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from teraio_lightning.callbacks.base import TeraIOCallback, session_of
from teraio_lightning.errors import ConfigError
from teraio_lightning.planner.files import StoredPlan
from teraio_lightning.planner.measurement import Measurement
from teraio_lightning.planner.plan import Plan
from teraio_lightning.reporting.output import check_writable, write_report
from teraio_lightning.session import Session

_STEPS_TO_SETTLE = 2


class PlanReport(TeraIOCallback):
    """Writes an HTML page about each plan, and a Perfetto trace beside it, once a steady step is measured.

    Args:
        path: Where the page goes. Default: teraio-report.html in the Trainer's `default_root_dir`.
    """

    def __init__(self, path: str | Path | None = None) -> None:
        self._path = path
        self._plan: Plan | None = None
        self._steps = 0  # under that plan
        self._measured: Measurement | None = None

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._plan = None
        if trainer.is_global_zero and (session := session_of(trainer)):
            check_writable(self._target(trainer))
            session.steps.on_step.append(partial(self._note, trainer, session))

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (trainer.is_global_zero and (session := session_of(trainer))):
            return
        plan = session.stats.plan
        if plan is None:
            rank_zero_warn(
                "Training ended before a plan was made, so there is no report. Train for more steps."
            )
        elif plan is not self._plan or self._steps < _STEPS_TO_SETTLE:
            self._write(trainer, session, self._measured if plan is self._plan else None)

    def _note(self, trainer: Trainer, session: Session, step: Measurement) -> None:
        plan = session.stats.plan
        self._steps = self._steps + 1 if plan is self._plan else 1
        self._plan, self._measured = plan, step
        if plan and self._steps == _STEPS_TO_SETTLE:
            self._write(trainer, session, step)

    def _write(self, trainer: Trainer, session: Session, measured: Measurement | None) -> None:
        stats, path = session.stats, self._target(trainer)
        assert stats.trace and stats.plan
        stored = StoredPlan("", stats.budget, stats.trace, stats.plan, measured)
        try:
            write_report(stored, path)
        except ConfigError as error:  # no reason to lose the run
            rank_zero_warn(str(error))
        else:
            rank_zero_info(f"teraio: report written to {path}")

    def _target(self, trainer: Trainer) -> Path:
        return Path(self._path or Path(trainer.default_root_dir, "teraio-report.html")).expanduser()
