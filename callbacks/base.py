"""What teraio's callbacks share."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override
from wrapt import when_imported

from teraio_lightning.errors import ConfigError
from teraio_lightning.offloader import Offloader


def offloader_of(trainer: Trainer) -> Offloader | None:
    """That of the trainer's strategy. None while it works inside another trainer's."""
    offloader: Offloader | None = getattr(trainer.strategy, "offloader", None)
    return offloader


class TeraIOCallback(Callback):
    """Refuses any other strategy."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not hasattr(trainer.strategy, "offloader"):
            raise ConfigError(f'{type(self).__name__} needs Trainer(strategy="teraio") or "teraio_fsdp".')


@when_imported("pytorch_lightning.callbacks.callback")
def _serve_both_packages(module: Any) -> None:
    """Its LightningCLI accepts only its own kind of callback."""
    TeraIOCallback.__bases__ += (module.Callback,)
