"""The callback that tells the runtime where steps end, and when the plan may be frozen."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from teraio_lightning.callbacks.base import TeraIOCallback, session_of
from teraio_lightning.config import TeraIOConfig, parse_option
from teraio_lightning.errors import ConfigError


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
        self._global_step = self._first_epoch = 0
        self._new_epoch = False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_epoch = trainer.current_epoch

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._new_epoch = True

    def describe_batch(self, trainer: Trainer, batch_idx: int) -> dict[str, Any]:
        """For the strategy, as it starts a training batch: where that stands in its step."""
        self._global_step, window = trainer.global_step, trainer.accumulate_grad_batches
        automatic = trainer.lightning_module.automatic_optimization
        new_epoch, self._new_epoch = self._new_epoch, False
        return {
            "window": window,
            "first": automatic and new_epoch,
            "last": (batch_idx + 1) % window == 0 or _ends_epoch(trainer, batch_idx) if automatic else None,
            "precision": trainer.precision,
            "wants_profile": bool(self._steps or self._epochs),
            "clips": bool(trainer.gradient_clip_val),
        }

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if session := session_of(trainer):
            session.steps.end_batch(
                ends_step=trainer.global_step != self._global_step,
                # An epoch may end, or a resumed run begin, on a short window.
                shortest=int(
                    min(trainer.accumulate_grad_batches, trainer.num_training_batches, batch_idx + 1)
                ),
                may_freeze=self._profiled_enough(trainer, session.config, session.stats.steps, batch_idx),
                number=trainer.global_step,
            )

    def _profiled_enough(self, trainer: Trainer, config: TeraIOConfig, done: int, batch_idx: int) -> bool:
        steps, epochs = self._steps, self._epochs
        if steps is None and epochs is None:
            steps, epochs = config.profile_steps, config.profile_epochs
        if epochs:
            return bool(trainer.current_epoch - self._first_epoch + _ends_epoch(trainer, batch_idx) >= epochs)
        return done + 1 >= (steps or 0)


def _ends_epoch(trainer: Trainer, batch_idx: int) -> bool:
    return trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
