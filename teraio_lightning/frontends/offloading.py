"""`offload`: the runtime around any PyTorch code."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from teraio_lightning.config import OPTIONS, TeraIOConfig, parse_option, reject_unknown
from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.hooks import Hooks
from teraio_lightning.planner.files import StoredPlan
from teraio_lightning.reporting.output import check_writable, write_report
from teraio_lightning.resources import Rank
from teraio_lightning.session import Session


class OffloadStats(NamedTuple):
    """The run so far. Bytes moved are totals, and the times are those of the last step."""

    steps: int = 0
    planned: bool = False
    budget_bytes: int = 0
    peak_bytes: int = 0
    ssd_read_bytes: int = 0
    ssd_written_bytes: int = 0
    host_read_bytes: int = 0
    host_written_bytes: int = 0
    recomputed_bytes: int = 0
    unplanned_fetches: int = 0
    step_seconds: float = 0.0
    stall_seconds: float = 0.0


@contextmanager
def offload(*, report: str | Path | None = None, **options: Any) -> Iterator[Offloading]:
    """Trains whatever runs inside within a memory budget, with the same bits.

    It serves the first GPU that the code uses, or else the CPU.

    Args:
        report: Where to write the HTML page about the plan, at the end.
        **options: Those of `TeraIOStrategy`. One that is left out comes from its `TERAIO_*` variable.
    """
    reject_unknown(options, [*OPTIONS, "report"])
    offloading = Offloading(TeraIOConfig.from_options(**options), report)
    try:
        try:
            yield offloading
        finally:
            offloading._close()
    finally:
        offloading._session.gives_way = lambda: True  # even if an exception kept `_close` from starting


class Offloading:
    """What `offload` yields: a session, and the hooks that find its batches and steps."""

    _current: ClassVar[Offloading | None] = None  # the latest, which may have ended
    of_run: ClassVar[Offloading | None] = None  # the one that `teraio run` has started

    def __init__(
        self,
        config: TeraIOConfig,
        report: str | Path | None = None,
        device: torch.device | None = None,
        rank: Rank | None = None,
        on_first_use: Callable[[], object] | None = None,
    ) -> None:
        """`on_first_use` is called when any model first runs, which in a mere launcher is never."""
        if config.profile_epochs:
            raise ConfigError("Only Lightning's Trainer has epochs for profile_epochs. Set profile_steps.")
        self._report = None if report is None else parse_option("plan_file", report, "report")
        if self._report:
            check_writable(self._report)
        Offloading._make_way()
        if Session.current:
            raise ConfigError('Trainer(strategy="teraio") is already offloading this code. Keep one of them.')
        self._rank = rank
        device = device or (None if torch.cuda.device_count() else torch.device("cpu"))
        session = self._session = Session(config, device, rank, log=self._log, all_or_none=True)
        self._hooks, self._patches = Hooks(session), ExitStack()
        session.on_update, session.on_end = self._hooks.finder.after_update, self._end
        self._hooks.finder.on_first_use, self._has_handed_over = on_first_use, False
        self._patches.enter_context(self._hooks.installed())
        Offloading._current = self

    @property
    def stats(self) -> OffloadStats:
        if not hasattr(self._session, "steps"):
            return OffloadStats()
        stats = self._session.stats
        times = (stats.measured.seconds, stats.measured.stall_seconds) if stats.measured else (0.0, 0.0)
        totals = stats.budget, stats.peak, *stats.traffic, stats.recomputed, stats.unplanned_fetches
        return OffloadStats._make(
            (stats.steps, bool(stats.plan or self._session.steps.inference_plan), *totals, *times)
        )

    def mark_step(self) -> None:
        """Ends a training step. After the first call, nothing else does."""
        if self._session.is_open and Offloading._current is self:
            self._hooks.finder.mark_step()

    @classmethod
    def hand_over_to_a_trainer(cls) -> None:
        """Under `teraio run`, a Trainer or a Fabric that names a strategy takes over."""
        if (run := cls.of_run) and run._session is Session.current and not run._has_handed_over:
            run._hooks.finder.note_use()
            run._has_handed_over, run._session.on_end = True, run._patches.close
            run._session.close(for_good=True)
        cls._make_way()

    @classmethod
    def watch_for_the_run(cls, session: Session) -> None:
        """The run's flags, such as `--report`, then apply to that one's session."""
        if (run := cls.of_run) and run._has_handed_over:
            run._watch(session)

    def _watch(self, session: Session) -> None:
        def end(before: Callable[[], None] = session.on_end) -> None:
            before()
            if session.stats.steps:  # a Trainer also has sessions for building and for testing a model
                self._conclude()

        self._session, session.on_end = session, end
        if Offloading._current is self:
            Offloading._current = None

    @classmethod
    def _make_way(cls) -> None:
        Session.make_way()
        if cls._current and cls._current._session is Session.current:
            raise ConfigError(
                "offload() or `teraio run` is already offloading this code, so remove the inner offload() "
                'or strategy="teraio". Options go to the outer one.'
            )

    def _log(self, text: str) -> None:
        if not (self._rank or Rank.from_launcher()).number:
            with suppress(OSError, ValueError):  # a closed terminal is no reason to lose the run
                print(f"teraio: {text}", file=sys.stderr, flush=True)

    def _close(self) -> None:
        session = self._session
        if session is Session.current:  # or else this is a forked child, or it has given way
            session.close()
            if hasattr(session, "memory") and session.memory.loss:
                session.refuse_saving()
                if sys.exception() is None:  # or it would hide the error that ended training
                    raise session.memory.loss

    def _end(self) -> None:
        Offloading._current = None
        self._patches.close()
        if self._session.is_open:
            if sys.exception() is None:
                self._hooks.finder.finish()
            self._conclude()

    def _conclude(self) -> None:
        """Once training is over."""
        stats, is_launcher = self._session.stats, self._hooks.finder.on_first_use
        if not self._report or is_launcher or (self._rank or Rank.from_launcher()).number:
            return
        if not (stats.trace and stats.plan):
            self._log("training ended before a plan was made, so there is no report. Train for more steps.")
            return
        write_report(StoredPlan("", stats.budget, stats.trace, stats.plan, stats.typical), self._report)
        self._log(f"report written to {self._report}")
