"""Runs a real Trainer on a fake copy of a module, and returns the trace of one steady step."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.blocks import repeated_blocks
from teraio_lightning.gate.library import locked
from teraio_lightning.gate.shared import LAST_BATCH, MORE_BATCHES, NO_REUSE
from teraio_lightning.intercept.checkpoints import Checkpoints
from teraio_lightning.memory.adoption import adopt, named_state
from teraio_lightning.memory.budget import slice_for
from teraio_lightning.planner.parallel import with_state_scaled
from teraio_lightning.planner.trace import TensorRecord, Trace
from teraio_lightning.planner.variations import with_batches
from teraio_lightning.runtime.recorder import Recorder
from teraio_lightning.runtime.updates import Updates
from teraio_lightning.tools.estimation.fake import FakeExecutor, simulating
from teraio_lightning.tools.estimation.roofline import Gpu

DISTINCT_BATCHES = 3  # of a step: the first, the last, and those between
_GATHERED_BLOCKS = 2  # under FSDP: the one that runs, and the next


def trace_module(
    module: LightningModule,
    batch: Any,
    gpu: Gpu,
    *,
    budget: int,
    batches: int,
    devices: int,
    **settings: Any,
) -> Trace:
    """`settings` go to the Trainer. With several `devices`, this is one rank's step under FSDP."""
    with quiet(), torch.random.fork_rng(devices=[]), simulating(gpu) as executor, ExitStack() as stack:
        slice_for(budget * devices)
        module, traced = executor.copy_of(module), min(batches, DISTINCT_BATCHES)
        recording = _Recording(executor, traced, reuse_casts=devices == 1)
        updates = Updates(lambda _: recording.label(module.trainer), lambda _: None)
        executor.batch.is_updating = updates.is_updating
        stack.enter_context(updates.installed())
        stack.enter_context(Checkpoints(executor).installed())
        Trainer(
            accelerator="cpu",
            devices=1,
            barebones=True,
            callbacks=[recording],
            max_epochs=2,
            limit_val_batches=0,
            accumulate_grad_batches=traced if module.automatic_optimization else 1,
            **settings,
        ).fit(module, _Batches(batch, traced))
    if recording.trace is None:
        raise ConfigError(
            "training_step ran no operator on the example batch, so there is nothing to estimate."
        )
    trace = with_batches(recording.trace, batches)
    return trace if devices == 1 else _sharded(trace, module, devices)


class _Batches:
    """One batch for the first epoch, which creates the optimizer's state, then a whole step's."""

    def __init__(self, batch: Any, count: int) -> None:
        self._batch, self._counts = batch, [count, 1]

    def __iter__(self) -> Iterator[Any]:
        yield from [self._batch] * self._counts.pop()


class _Recording(Callback):
    """Owns the trace of the second epoch."""

    def __init__(self, executor: FakeExecutor, batches: int, *, reuse_casts: bool) -> None:
        self._executor, self._batches, self._reuse_casts = executor, batches, reuse_casts
        self.trace: Trace | None = None

    def label(self, trainer: Trainer) -> None:
        locked(adopt, self._executor.memory, named_state([trainer.lightning_module], trainer.optimizers))

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        settings = self._executor.batch
        if batch_idx == 0:
            self.label(trainer)
            if trainer.current_epoch:
                label = partial(self.label, trainer)
                recorder = locked(partial(Recorder, self._executor.memory, label, distributed=False))
                self._executor.record_with([recorder])
        settings.audits, settings.regions = bool(settings.recorders), 0
        for recorder in settings.recorders:
            recorder.start_batch()
        more_batches = trainer.current_epoch > 0 and batch_idx + 1 < self._batches
        casting = MORE_BATCHES if more_batches else LAST_BATCH
        self._executor.reuse_casts(casting if self._reuse_casts else NO_REUSE)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._executor.batch.recorders and batch_idx + 1 == self._batches:
            recorder = self._executor.batch.recorders.pop()
            locked(recorder.stop)
            recording = locked(recorder.finish)
            self.trace = recording and recording.trace


def _sharded(trace: Trace, module: LightningModule, devices: int) -> Trace:
    trace = with_state_scaled(trace, 1 / devices)
    block = max((sum(p.nbytes for p in block.parameters()) for block in repeated_blocks(module)), default=0)
    gathered = TensorRecord(block * _GATHERED_BLOCKS, "activations", "gathered blocks", movable=False)
    return replace(trace, tensors=(*trace.tensors, gathered), regions=())  # those that gather run twice


@contextmanager
def quiet() -> Iterator[None]:
    """What libraries say about this Trainer and model would be about the wrong machine."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
