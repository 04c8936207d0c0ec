"""The callback that writes the plan's report."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from teraio_lightning.callbacks.base import TeraIOCallback, offloader_of
from teraio_lightning.errors import ConfigError
from teraio_lightning.offloader import Offloader
from teraio_lightning.planning.files import StoredPlan
from teraio_lightning.planning.measurement import Measurement
from teraio_lightning.planning.plan import Plan
from teraio_lightning.reporting.output import check_writable, write_report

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
        if trainer.is_global_zero and (offloader := offloader_of(trainer)):
            check_writable(self._target(trainer))
            offloader.on_step.append(partial(self._note, trainer, offloader))

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (trainer.is_global_zero and (offloader := offloader_of(trainer))):
            return
        plan = offloader.stats.plan
        if plan is None:
            rank_zero_warn(
                "Training ended before a plan was made, so there is no report. Train for more steps."
            )
        elif plan is not self._plan or self._steps < _STEPS_TO_SETTLE:
            self._write(trainer, offloader, self._measured if plan is self._plan else None)

    def _note(self, trainer: Trainer, offloader: Offloader, step: Measurement) -> None:
        plan = offloader.stats.plan
        self._steps = self._steps + 1 if plan is self._plan else 1
        self._plan, self._measured = plan, step
        if plan and self._steps == _STEPS_TO_SETTLE:
            self._write(trainer, offloader, step)

    def _write(self, trainer: Trainer, offloader: Offloader, measured: Measurement | None) -> None:
        stats, path = offloader.stats, self._target(trainer)
        assert stats.trace and stats.plan
        stored = StoredPlan("", stats.budget, stats.trace, stats.plan, measured)
        try:
            write_report(stored, path, recompute=offloader.config.recompute)
        except ConfigError as error:  # no reason to lose the run
            rank_zero_warn(str(error))
        else:
            rank_zero_info(f"teraio: report written to {path}")

    def _target(self, trainer: Trainer) -> Path:
        return Path(self._path or Path(trainer.default_root_dir, "teraio-report.html")).expanduser()
