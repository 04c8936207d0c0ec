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
