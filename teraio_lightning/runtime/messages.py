"""Tells the user of each new plan, of how its steps went, and of the whole run."""

from __future__ import annotations

from collections.abc import Callable

from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.shortage import BatchSize
from teraio_lightning.planner.measurement import Measurement
from teraio_lightning.planner.summary import advise_on_batch_size, describe_run, explain, summarise
from teraio_lightning.runtime.plan_maker import PlanMaker
from teraio_lightning.runtime.step_kind import StepKind


class Messages:
    """Owns the run's totals."""

    def __init__(
        self,
        memory: MemoryManager,
        planner: PlanMaker,
        rank: tuple[int, int, int, int],
        log: Callable[[str], object],
    ) -> None:
        self._memory, self._planner, self._log = memory, planner, log
        self._ranks_to_compare = rank[1] if rank[3] > 1 else 0  # until the first plan has done so
        self._steps, self.samples, self._seconds, self._waited = 0, 0, 0.0, 0.0

    def add(self, step: Measurement) -> None:
        self._steps += 1
        self._seconds += step.seconds + step.seconds_before
        self._waited += step.stall_seconds

    def announce(self, kind: StepKind, headline: str, size: BatchSize) -> None:
        trace, plan, store = kind.trace, kind.plan, self._memory.store
        assert trace is not None and plan is not None
        paths = zip(store.files, store.paths, strict=True) if plan.moves else ()
        lines = [f"{file.drive.directory}: {path}" for file, path in paths]
        ranks, self._ranks_to_compare = self._ranks_to_compare, 0
        if plan.moves and ranks:
            lines.append(self._planner.compare_with_sharding(trace, plan, ranks))
        self._log("\n  ".join([headline, *self._summarise(kind, size, trains=True), *lines]))

    def announce_inference(self, kind: StepKind, size: BatchSize) -> None:
        self._log(
            "\n  ".join([f"inference planned for {kind.name}", *self._summarise(kind, size, trains=False)])
        )

    def explain_if_due(self, kind: StepKind, *, is_last: bool = False) -> None:
        if kind.plan and (step := kind.history.take_news(is_last=is_last)):
            disk_space = sum(file.drive.size for file in self._memory.store.files)
            self._log("\n  ".join(explain(kind.plan, step, disk_space)))

    def finish(self, kind: StepKind) -> None:
        self.explain_if_due(kind, is_last=True)
        if self._steps:
            self._log(describe_run(self._steps, self.samples, self._seconds, self._waited))

    def _summarise(self, kind: StepKind, size: BatchSize, *, trains: bool) -> list[str]:
        assert kind.trace is not None and kind.plan is not None
        flops = self._memory.device.matmul_rate()
        advice = advise_on_batch_size(kind.trace, kind.plan, size.tokens, flops, trains=trains)
        return [*summarise(kind.plan, self._memory.budget.total), *advice]
