"""The callback that logs what offloading costs."""

from __future__ import annotations

from functools import partial

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from teraio_lightning.callbacks.base import TeraIOCallback, session_of, step_to_log_at
from teraio_lightning.planner.measurement import Measurement
from teraio_lightning.session import Session
from teraio_lightning.units import format_size


class OffloadMonitor(TeraIOCallback):
    """Logs step time, stall time, peak memory, bytes by tier and unplanned fetches under `teraio/`.

    It follows the Trainer's `log_every_n_steps`, and adds an entry to the progress bar.
    """

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if session := session_of(trainer):
            session.steps.on_step.append(partial(self._note, trainer, session))

    def _note(self, trainer: Trainer, session: Session, step: Measurement) -> None:
        plan = session.stats.plan
        state = f"stall {step.stall_seconds / step.seconds:.0%}" if plan else "profiling"
        if step.ooms or step.cache_flushes:
            state += f", {step.ooms} OOMs, {step.cache_flushes} flushes"
        trainer.progress_bar_metrics["teraio"] = f"{format_size(step.peak)}, {state}"  # type: ignore[assignment]
        metrics = {
            "teraio/step_seconds": step.seconds,
            "teraio/stall_seconds": step.stall_seconds,
            "teraio/peak_bytes": step.peak,
            "teraio/ssd_read_bytes": step.ssd_read,
            "teraio/ssd_written_bytes": step.ssd_written,
            "teraio/host_read_bytes": step.host_read,
            "teraio/host_written_bytes": step.host_written,
            "teraio/recomputed_bytes": step.recomputed,
            "teraio/unplanned_fetches": step.unplanned_fetches,
            "teraio/ooms": step.ooms,
            "teraio/cache_flushes": step.cache_flushes,
            "teraio/usable_bytes": session.stats.usable,
        }
        values = torch.tensor(list(metrics.values()), dtype=torch.float64, device="cpu")
        trainer.callback_metrics.update(zip(metrics, values.unbind(), strict=True))
        if (axis := step_to_log_at(trainer)) is not None:
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=axis)
