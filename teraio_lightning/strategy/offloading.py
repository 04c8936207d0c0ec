"""What both strategies add to their Lightning base class."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.optim import Optimizer
from typing_extensions import override

from teraio_lightning.callbacks.profiler import LifetimeProfiler
from teraio_lightning.config import TeraIOConfig
from teraio_lightning.devices import open_device
from teraio_lightning.errors import ConfigError, OffloadError
from teraio_lightning.patching import environment_default
from teraio_lightning.runtime.adoption import adopt, named_state
from teraio_lightning.runtime.session import Rank, Session
from teraio_lightning.storage import integrity
from teraio_lightning.strategy.checkpoints import StreamingCheckpointIO
from teraio_lightning.torch_private import Storage, is_wrapper, parts_of, storage_of, tree_leaves


class Offloading(ParallelStrategy):
    config: TeraIOConfig
    # Open from the model's construction to teardown. None also while working inside another trainer's.
    session: Session | None = None
    # Why the model in memory is not to be trusted, since an earlier session: it may be half updated.
    _loss: OffloadError | None = None

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = StreamingCheckpointIO()
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        if isinstance(io, AsyncCheckpointIO):
            raise ConfigError(
                "AsyncCheckpointIO reads a copy of the whole model on another thread, where offloading "
                "cannot follow. Remove the plugin: teraio streams checkpoints to disk."
            )
        self._checkpoint_io = io

    @override
    def connect(self, model: LightningModule) -> None:
        if model is not self.lightning_module:
            self._loss = None
        super().connect(model)
        callbacks = model.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, LifetimeProfiler) for callback in callbacks):
            savers = (index for index, callback in enumerate(callbacks) if isinstance(callback, Checkpoint))
            callbacks.insert(next(savers, len(callbacks)), LifetimeProfiler())

    @contextmanager
    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Covers `configure_model` and `init_module`, so that a model spills as it is built."""
        running = (
            self.lightning_module is not None and self.lightning_module.trainer.state.status == "running"
        )
        opened = self._open_session() is not None and not running
        try:
            # Otherwise Transformers loads weights on threads of its own, whose operators no mode sees.
            with (
                super().tensor_init_context(empty_init),
                environment_default("HF_DEACTIVATE_ASYNC_LOAD", "1"),
            ):
                yield
        finally:
            # A GPU tensor has no form that is usable without the session, so there it stays open for `fit`.
            if (
                opened
                and self.session
                and (self.root_device.type == "cpu" or not self.session.room.residency.offloading)
            ):
                self._close_session(lambda fits: None)

    @override
    def setup(self, trainer: Trainer) -> None:
        self._open_session()
        session = Session.current
        assert session is not None and self.lightning_module is not None
        integrity.verify(_storages_in(list(self.lightning_module.parameters())))
        if self.session:
            self.session.check_space(_state_bytes(self.lightning_module, training=trainer.state.fn == "fit"))
        self._adopt()
        self._setup_model_and_more(trainer)
        self._adopt()

    def _setup_model_and_more(self, trainer: Trainer) -> None:
        super().setup(trainer)

    @override
    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._open_session()
        self._adopt()
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        self._loss = None
        self._adopt()
        return checkpoint

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._adopt()

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        if loss := self._loss or (self.session and self.session.room.loss):
            message = f"{filepath} was not saved, since the model may be damaged or half updated. {loss}"
            if not isinstance(sys.exception(), OffloadError):
                raise OffloadError(message)
            rank_zero_warn(message)  # a second error would keep Lightning from tearing down
            return
        if self.session and self.config.checksums:
            self.session.verify_copies()
        integrity.verify(_storages_in(checkpoint))
        self._write_checkpoint(checkpoint, filepath, storage_options)

    def _write_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any
    ) -> None:
        super().save_checkpoint(checkpoint, filepath, storage_options)

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        assert self.lightning_module is not None
        session = Session.current
        automatic = self.session is not None and self.lightning_module.automatic_optimization
        with session.optimizer_step(optimizer, automatic=automatic) if session else nullcontext():
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    @override
    def on_train_start(self) -> None:
        if self.session:  # not earlier: Lightning's own handlers are installed just before this
            self.session.signals.watch(getattr(self.cluster_environment, "requeue_signal", None))

    on_validation_start = on_test_start = on_predict_start = on_train_start

    @override
    def teardown(self) -> None:
        self._close_session(self._release_device)

    def _release_device(self, fits: bool) -> None:
        super().teardown()

    def _open_session(self) -> Session | None:
        """Returns the session if this call opened it."""
        if Session.current:
            if Session.current.thread != threading.get_ident():
                raise ConfigError(
                    "Another thread is already training with teraio. Use one process for each job."
                )
            return None
        module = self.lightning_module
        on_host = _state_bytes(module, training=False) if module and self.root_device.type == "cpu" else 0
        rank = Rank(self.local_rank, len(self.parallel_devices or [None]), self.world_size)
        self.session = Session(self.config, open_device(self.root_device), rank, on_host)
        self.session.state = lambda: (
            named_state(self.lightning_module, self.optimizers) if self.lightning_module else ()
        )
        self.session.show_progress = lambda text: rank_zero_info(f"teraio: {text}")
        self.session.open()
        return self.session

    def _close_session(self, release_device: Callable[[bool], None]) -> None:
        session, self.session = self.session, None
        if session:
            session.close(release_device)
            self._loss = self._loss or session.room.loss
            if (
                session.room.loss and sys.exception() is None
            ):  # or it would hide the error that ended training
                raise session.room.loss
        else:
            release_device(True)

    def _adopt(self) -> None:
        if Session.current and self.lightning_module:
            adopt(Session.current.engine, named_state(self.lightning_module, self.optimizers))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"session": None}


def _storages_in(tree: Any) -> Iterator[Storage]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, torch.Tensor) and not torch.nn.parameter.is_lazy(leaf):
            yield from (storage_of(part) for part in parts_of(leaf) if not is_wrapper(part))


def _state_bytes(module: torch.nn.Module, *, training: bool) -> int:
    """Weights and gradients. The optimizer's state is not known before its first step."""
    return sum(
        part.nbytes * (1 + (training and parameter.requires_grad))
        for parameter in module.parameters()
        if not torch.nn.parameter.is_lazy(parameter)
        for part in parts_of(parameter)
    )
