"""Runs a real Trainer on a fake copy of a module, and returns the trace of one steady step."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from typing_extensions import override

from teraio_lightning.dispatch.mode import OffloadMode
from teraio_lightning.errors import ConfigError
from teraio_lightning.estimation.fake import FakeRunner
from teraio_lightning.estimation.roofline import Gpu
from teraio_lightning.execution.recorder import Recorder
from teraio_lightning.integrations.blocks import repeated_blocks
from teraio_lightning.memory.adoption import adopt, named_state
from teraio_lightning.memory.budget import SLICE
from teraio_lightning.optim.early_update import EarlyUpdate
from teraio_lightning.optim.sliced_update import sliced_update
from teraio_lightning.planning.trace import TensorRecord, Trace
from teraio_lightning.planning.variations import with_batches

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
    runner = FakeRunner(gpu)
    runner.memory.budget.slice_size = int(budget * SLICE) * devices
    module, traced = runner.copy_of(module), min(batches, DISTINCT_BATCHES)
    recording = _Recording(runner, traced, reuse_casts=devices == 1)
    with _quiet(), torch.random.fork_rng(devices=[]), OffloadMode(runner):
        Trainer(
            strategy=_Slicing(runner, recording.label),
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


class _Slicing(SingleDeviceStrategy):
    """Steps the optimizer as teraio would, and moves nothing."""

    def __init__(self, runner: FakeRunner, label: Callable[[Trainer], None]) -> None:
        super().__init__("cpu")
        self._runner, self._label = runner, label

    @override
    def optimizer_step(
        self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        module = self.lightning_module
        assert module is not None
        label = partial(self._label, module.trainer)
        early, may_start_early = EarlyUpdate(self._runner), module.automatic_optimization
        with sliced_update(self._runner, early, optimizer, label, may_start_early=may_start_early):
            return super().optimizer_step(optimizer, closure, model, **kwargs)


class _Recording(Callback):
    """Owns the trace of the second epoch."""

    def __init__(self, runner: FakeRunner, batches: int, *, reuse_casts: bool) -> None:
        self._runner, self._batches, self._reuse_casts = runner, batches, reuse_casts
        self.trace: Trace | None = None

    def label(self, trainer: Trainer) -> None:
        adopt(self._runner.memory, named_state([trainer.lightning_module], trainer.optimizers))

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        step = self._runner.step
        if batch_idx == 0:
            self.label(trainer)
            if trainer.current_epoch:
                step.recorders = [
                    Recorder(self._runner.memory, partial(self.label, trainer), distributed=False)
                ]
        for recorder in step.recorders:
            recorder.start_batch()
        more_batches = trainer.current_epoch > 0 and batch_idx + 1 < self._batches
        self._runner.casts.start_batch(active=self._reuse_casts, more_batches=more_batches)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._runner.step.recorders and batch_idx + 1 == self._batches:
            recorder = self._runner.step.recorders.pop()
            recorder.stop()
            recording = recorder.finish()
            self.trace = recording and recording.trace


def _sharded(trace: Trace, module: LightningModule, devices: int) -> Trace:
    """Communication is taken to hide behind compute."""
    shard = [tensor.kind != "activations" for tensor in trace.tensors]
    tensors = [
        t._replace(size=t.size // devices) if ours else t
        for t, ours in zip(trace.tensors, shard, strict=True)
    ]
    ops = (op._replace(seconds=op.seconds / devices) if op.updates else op for op in trace.ops)
    block = max((sum(p.nbytes for p in block.parameters()) for block in repeated_blocks(module)), default=0)
    gathered = TensorRecord(block * _GATHERED_BLOCKS, "weights", "gathered blocks", movable=False)
    return replace(trace, ops=tuple(ops), tensors=(*tensors, gathered), slices=())


@contextmanager
def _quiet() -> Iterator[None]:
    """What Lightning says about this Trainer would be about the wrong machine."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
