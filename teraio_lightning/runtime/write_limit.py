"""Holds a run to what it may write: `max_ssd_writes`, or else the default allowance of the system's drive."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable
from math import inf
from types import FrameType

import torch

from teraio_lightning.backends.store import Store
from teraio_lightning.config import TeraIOConfig
from teraio_lightning.errors import ConfigError
from teraio_lightning.frames import package_of
from teraio_lightning.mounts import is_system_drive
from teraio_lightning.planner import wear
from teraio_lightning.planner.measurement import STALL
from teraio_lightning.planner.plan import Plan
from teraio_lightning.planner.trace import Trace

_LIGHTNINGS_DEFAULT_EPOCHS = 1000  # which stands for no limit
_SHORT_RUN = 1 / 50  # of the system drive's initial allowance. A run that writes less is not told of wear


class WriteLimit:
    """Owns this rank's allowance, and the time at which it began."""

    def __init__(
        self, store: Store, config: TeraIOConfig, local_ranks: int, warn: Callable[[str], object]
    ) -> None:
        self._store, self._config, self._warn = store, config, warn
        self._warning, self._may_refuse = "", True
        self._start, self._before = time.perf_counter(), 0
        self._allowance = wear.Allowance(0, config.write_cap) if config.write_cap else None
        self._is_default = not config.max_ssd_writes and any(
            is_system_drive(file.drive.directory) for file in store.files
        )
        if self._is_default:
            self._allowance = wear.Allowance._make(part / local_ranks for part in wear.SYSTEM_DRIVE)
        self.sparing = wear.SPARING_UNDER_ALLOWANCE if self._is_default else wear.SPARING

    def start_step(self) -> None:
        """`max_ssd_writes` holds for each step, and the default for the whole run."""
        if not self._is_default:
            self._start, self._before = time.perf_counter(), self._store.traffic().ssd_written

    def pace(self) -> None:
        """Waits until the writes are within the allowance. Writes go on finishing meanwhile."""
        waiting = time.perf_counter()
        while (
            self._allowance
            and (rest := self._allowance.seconds_needed(self._written()) - self._elapsed()) > 0
        ):
            time.sleep(rest)
            self._store.threads.note(STALL, waiting)
            waiting = time.perf_counter()

    def refuses(self, plan: Plan) -> bool:
        """Whether the steps that are known to be left would use up the default allowance."""
        return self._seconds_allowed(plan) < _steps_left() * plan.prediction.seconds < inf

    def judge(
        self, trace: Trace, plan: Plan, optimizers: Iterable[torch.optim.Optimizer], *, is_trial: bool
    ) -> None:
        """Prepares a warning if the plan wears a drive, and raises if it is sure to use up the allowance."""
        # A later plan must not end a run that has work to lose.
        may_refuse, self._may_refuse = self._may_refuse and not is_trial, False
        seconds, written = plan.prediction.seconds, sum(plan.prediction.ssd_written.values())
        daily = wear.terabytes_a_day(written, seconds)
        message = f"Offloading to {self._store.describe()} means {wear.describe_wear(daily)}."
        if (lasts := self._seconds_allowed(plan)) == inf:
            self._warning = message if written / seconds > wear.SYSTEM_DRIVE.rate else ""
            return
        if (steps := _steps_left()) * seconds <= lasts:
            self._warning = ""
            return
        assert self._allowance is not None
        parameters = (
            p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
        )
        in_fp32 = any(parameter.dtype == torch.float32 for parameter in parameters)
        remedies = wear.describe_remedies(
            trace, plan.machine, in_fp32=in_fp32, recompute=self._config.recompute
        )
        message += f" {wear.describe_allowance(self._allowance, lasts)} {remedies}"
        if steps < inf and may_refuse:
            raise ConfigError(
                f"The {steps:,} steps that are left would write {steps * written / 1e12:,.3g} TB. {message}"
            )
        self._warning = f"{message} Once it reaches the cap, steps wait so as to stay within it."
        self.warn_if_due(at_once=is_trial)

    def warn_if_due(self, *, at_once: bool = False) -> None:
        is_long = self._store.traffic().ssd_written > wear.SYSTEM_DRIVE.initial * _SHORT_RUN
        if self._warning and (is_long or at_once):
            warning, self._warning = self._warning, ""
            self._warn(warning)

    def _seconds_allowed(self, plan: Plan) -> float:
        """Until training under that plan has used up the default allowance. Infinite if there is none."""
        if not (self._is_default and self._allowance):
            return inf
        rate = sum(plan.prediction.ssd_written.values()) / plan.prediction.seconds
        return self._allowance.lasts(rate, self._written(), self._elapsed())

    def _written(self) -> int:
        return self._store.traffic().ssd_written - self._before

    def _elapsed(self) -> float:
        return time.perf_counter() - self._start


def _steps_left() -> float:
    """Asks Lightning's or Hugging Face's Trainer, if one is among the callers. Infinite if unknown."""
    frame: FrameType | None = sys._getframe()
    while frame:
        package = package_of(frame)
        trainer = (
            frame.f_locals.get("self")
            if package in ("lightning", "pytorch_lightning", "transformers")
            else None
        )
        if trainer is not None and hasattr(type(trainer), "estimated_stepping_batches"):
            is_open_ended = trainer.max_steps < 0 and trainer.max_epochs == _LIGHTNINGS_DEFAULT_EPOCHS
            may_stop = any(type(each).__name__ in ("Timer", "EarlyStopping") for each in trainer.callbacks)
            steps: float = inf if is_open_ended or may_stop else trainer.estimated_stepping_batches
            return steps - int(trainer.global_step) if steps > 0 else inf
        if (
            package == "transformers"
            and (most := getattr(getattr(trainer, "state", None), "max_steps", 0)) > 0
        ):
            return int(most - trainer.state.global_step)  # type: ignore[union-attr]
        frame = frame.f_back
    return inf
