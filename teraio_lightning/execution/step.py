"""What the step controller tells the operators that pass."""

from __future__ import annotations

from dataclasses import dataclass, field

from teraio_lightning.execution.prefetcher import Prefetcher
from teraio_lightning.execution.recorder import Recorder
from teraio_lightning.memory.shortage import BatchSize


@dataclass(slots=True)
class RunningStep:
    """Owns nothing: it names who records the running batch, and whose plan that follows."""

    recorders: list[Recorder] = field(default_factory=list)
    prefetcher: Prefetcher | None = None
    batch: BatchSize | None = None  # None between batches
    updating: bool = False  # failures wait meanwhile, so that no checkpoint holds half an optimizer step
    interruption: BaseException | None = None  # a Ctrl-C that waits
    operators: int = 0  # the user's so far, however many each of them became
