"""The callback that logs what offloading costs."""

from __future__ import annotations

from functools import partial

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from teraio_lightning.callbacks.base import TeraIOCallback, offloader_of
from teraio_lightning.offloader import Offloader
from teraio_lightning.planning.measurement import Measurement
from teraio_lightning.planning.plan import Plan
from teraio_lightning.units import format_size

_SLOW = 0.7  # of the planned bandwidth
_EXTRA_STALL = 0.1  # of the step
_SLOW_STEPS = 3  # running


class OffloadMonitor(TeraIOCallback):
    """Logs step time, stall time, peak memory, bytes by tier and unplanned fetches under `teraio/`.

    It follows the Trainer's `log_every_n_steps`, adds an entry to the progress bar, and warns once if the
    drive is slower than the plan assumes, or the CUDA allocator keeps running out.
    """

    def __init__(self) -> None:
        self._slow_steps = self._refused_steps = 0
        self._warned = False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if offloader := offloader_of(trainer):
            offloader.on_step.append(partial(self._note, trainer, offloader))

    def _note(self, trainer: Trainer, offloader: Offloader, step: Measurement) -> None:
        plan = offloader.stats.plan
        state = f"stall {step.stall_seconds / step.seconds:.0%}" if plan else "profiling"
        if step.ooms or step.cache_flushes:
            state += f", {step.ooms} OOMs, {step.cache_flushes} flushes"
        trainer.progress_bar_metrics["teraio"] = f"{format_size(step.peak)}, {state}"  # type: ignore[assignment]
        interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if interval and trainer.global_step % interval == 0:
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
                "teraio/usable_bytes": offloader.stats.usable,
            }
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step - 1)
        if plan and not self._warned:
            self._check_drive(offloader, plan, step)
        if plan:
            self._check_allocator(step)

    def _check_allocator(self, step: Measurement) -> None:
        if self._refused_steps >= _SLOW_STEPS:
            return
        self._refused_steps = self._refused_steps + 1 if step.ooms or step.cache_flushes else 0
        if self._refused_steps == _SLOW_STEPS:
            rank_zero_warn(
                f"The CUDA allocator keeps running out ({step.ooms} OOMs and {step.cache_flushes} cache "
                "flushes in the last step), and waits for the GPU each time. Remove your own settings from "
                "PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, stop other jobs on this GPU, or use "
                "smaller batches."
            )

    def _check_drive(self, offloader: Offloader, plan: Plan, step: Measurement) -> None:
        planned = {"SSD read": plan.machine.ssd_read, "SSD write": plan.machine.ssd_write}
        slow = [
            (link, rate) for link in planned if (rate := step.rate(link)) and rate < planned[link] * _SLOW
        ]
        hurts = step.stall_seconds > plan.prediction.stall_seconds + step.seconds * _EXTRA_STALL
        self._slow_steps = self._slow_steps + 1 if slow and hurts else 0
        if self._slow_steps == _SLOW_STEPS:
            self._warned = True
            link, rate = min(slow, key=lambda pair: pair[1])
            rank_zero_warn(
                f"{link}s in {offloader.store.describe()} run at {format_size(rate)}/s, and the plan assumes "
                f"{format_size(planned[link])}/s. Stop other jobs on that drive, add one to offload_dirs, or "
                f'set ssd_bandwidth="{format_size(rate)}/s" so that the plan allows for it.'
            )
