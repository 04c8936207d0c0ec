"""Per-batch state: the active recorders, the prefetcher, and whether an optimizer is updating."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from teraio_lightning.memory.shortage import BatchSize
from teraio_lightning.runtime.prefetcher import Prefetcher
from teraio_lightning.runtime.recorder import Recorder


@dataclass(slots=True)
class RunningStep:
    """What `StepController` and `Updates` tell the executor."""

    recorders: list[Recorder] = field(default_factory=list)
    prefetcher: Prefetcher | None = None
    batch: BatchSize | None = None  # None between batches
    # Errors and signals wait while this is true, so that no checkpoint holds half an optimizer step.
    is_updating: Callable[[], bool] = bool
