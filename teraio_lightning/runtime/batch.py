"""What applies to the running batch: who records it, which plan it follows, and which regions it keeps."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from teraio_lightning.memory.shortage import BatchSize
from teraio_lightning.runtime.audit import Audit
from teraio_lightning.runtime.call import Records
from teraio_lightning.runtime.prefetcher import Prefetcher
from teraio_lightning.runtime.recorder import Recorder


@dataclass
class BatchSettings:
    """Plain data, which the executor reads at each operator. It decides nothing."""

    # `Steps` sets these.
    size: BatchSize | None = None  # None between batches
    recorders: list[Recorder] = field(default_factory=list)
    prefetcher: Prefetcher | None = None
    audits: bool = False  # whether checkpointed regions are, since the training step is recorded
    kept: Collection[int] = ()  # the numbers of those that the plan keeps
    plan_writes: bool = False  # to a drive, in every step
    # Is given the inputs of an operator that the plan does not have. Returns whether it has changed the plan.
    on_miss: Callable[[Records], bool] = lambda _: False

    # `Checkpoints` sets these.
    regions: int = 0  # that have begun in this batch
    audit: Audit | None = None  # while a pass of an audited one is running
    is_off_plan: bool = False  # the second pass of a region is running, which the plan has kept

    # Errors and signals wait while this is true, so that no checkpoint holds half an optimizer step.
    is_updating: Callable[[], bool] = bool
