"""What teraio's callbacks share."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override
from wrapt import when_imported

from teraio_lightning.errors import ConfigError
from teraio_lightning.session import Session


def session_of(trainer: Trainer) -> Session | None:
    """That of the trainer's strategy. None while it works inside another trainer's."""
    session: Session | None = getattr(trainer.strategy, "session", None)
    return session


def step_to_log_at(trainer: Trainer) -> int | None:
    """Where Lightning logs this batch's loss, if it does. `global_step` would count each optimizer."""
    return (
        trainer.fit_loop.epoch_loop._batches_that_stepped
        if trainer._logger_connector.should_update_logs
        else None
    )


class TeraIOCallback(Callback):
    """Refuses any other strategy."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not hasattr(trainer.strategy, "session"):
            raise ConfigError(f'{type(self).__name__} needs Trainer(strategy="teraio") or "teraio_fsdp".')


@when_imported("pytorch_lightning.callbacks.callback")
def _serve_both_packages(module: Any) -> None:
    """Its LightningCLI accepts only its own kind of callback."""
    TeraIOCallback.__bases__ += (module.Callback,)
