"""A training job as the estimator sees it, and its trace."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningModule

from teraio_lightning.planner.parallel import exchange_seconds
from teraio_lightning.planner.trace import Trace
from teraio_lightning.planner.variations import with_batches
from teraio_lightning.tools.estimation.models import Setup, from_config
from teraio_lightning.tools.estimation.roofline import GPUS, Gpu
from teraio_lightning.tools.estimation.tracing import DISTINCT_BATCHES, quiet, trace_module
from teraio_lightning.torch_private import tree_leaves


@dataclass(frozen=True)
class Job:
    """Owns all that shapes a trace. `model` is a LightningModule, a real run's trace, or else a config."""

    model: Any
    batch: Any
    batches: int  # in a step
    precision: str
    clip: float | None
    setup: Setup
    gpu: Gpu
    devices: int
    budget: int
    overrides: bool = True  # its gradient checkpointing

    @classmethod
    def of_run(cls, trace: Trace, budget: int) -> Job:
        """A trace has its own times, so the card is never asked. It does not tell its tensors' types."""
        return cls(trace, None, len(trace.batch_starts), "bf16-true", None, Setup(), GPUS["h100"], 1, budget)

    @property
    def is_config(self) -> bool:
        """Whether the estimator builds the model, and so can try it in other set-ups."""
        return not isinstance(self.model, (LightningModule, Trace))

    @property
    def tokens(self) -> int | None:
        """In a step on all GPUs, if the batch has rows of integers."""
        leaves = (leaf for leaf in tree_leaves(self.batch) if isinstance(leaf, torch.Tensor))
        rows = next((leaf for leaf in leaves if leaf.dim() == 2 and not leaf.is_floating_point()), None)
        return None if rows is None else rows.numel() * self.batches * self.devices

    @cached_property
    def trace(self) -> Trace:
        """Of a step with at most `DISTINCT_BATCHES`, unless it is a real run's."""
        trace = self.model if isinstance(self.model, Trace) else self._traced()
        return trace if self.overrides else replace(trace, regions=())

    def _traced(self) -> Trace:
        with quiet():
            half = self.precision != "32-true"
            module = from_config(self.model, self.setup, half=half) if self.is_config else self.model
        trace = trace_module(
            module,
            self.batch,
            self.gpu,
            budget=self.budget,
            batches=min(self.batches, DISTINCT_BATCHES),
            devices=self.devices,
            precision=self.precision,
            gradient_clip_val=self.clip,
        )
        return self.with_8_bit_state(trace) if self.setup.optimizer == "adamw-8bit" else trace

    def shortened(self, trace: Trace) -> tuple[Trace, int]:
        """A trace with one batch of each kind, and how many more middle batches the step has."""
        trace = with_batches(trace, min(self.batches, DISTINCT_BATCHES + 1))
        return trace, self.batches - len(trace.batch_starts)

    def exchange_seconds(self, trace: Trace, link: float) -> float:
        """What a whole step spends on collectives, however few of its batches the trace has."""
        return (
            exchange_seconds(trace, self.devices, link, sharded=True) * self.batches / len(trace.batch_starts)
        )

    def with_8_bit_state(self, trace: Trace) -> Trace:
        itemsize = 2 if self.precision == "bf16-true" else 4
        tensors = (
            t._replace(size=t.size // itemsize) if t.kind == "optimizer state" else t for t in trace.tensors
        )
        return replace(trace, tensors=tuple(tensors))

    def split(self, rows: int) -> Job:
        """The same sequences a step, in batches of that many."""
        before, length = self.batch.shape
        batch = self.batch.new_zeros(rows, length)
        return replace(self, batch=batch, batches=self.batches * before // rows)
