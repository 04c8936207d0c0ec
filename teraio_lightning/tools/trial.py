"""`teraio run --stop-after N`: trains for a few real steps, and then says what would make them faster."""

from __future__ import annotations

import gc
import io
import multiprocessing
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from teraio_lightning.config import TeraIOConfig
from teraio_lightning.frontends.offloading import Offloading
from teraio_lightning.resources import Rank
from teraio_lightning.session import Session


class Trial(Offloading):
    """Offloads like any run, but profiles afresh, is never refused for its wear, and ends the process."""

    def __init__(
        self, config: TeraIOConfig, report: str | None, *, on_first_use: Callable[[], object], steps: int
    ) -> None:
        def start() -> None:
            on_first_use()
            if self._session.is_open:
                self._try(self._session)

        super().__init__(config, report, on_first_use=start)
        self._steps = steps

    def _watch(self, session: Session) -> None:
        super()._watch(session)
        self._try(session)

    def _try(self, session: Session) -> None:
        session.steps.is_trial, session.steps.after_step = True, self._after_step

    def _after_step(self) -> None:
        if not self._session.is_ending and self._session.stats.steps >= self._steps:
            self._session.end_training()
            _end_the_process()

    def _conclude(self) -> None:
        """Also called if the script ends by itself before the last step."""
        super()._conclude()
        session = self._session
        if self._hooks.finder.on_first_use or Rank.from_launcher().number:
            return
        session.memory.exclusively(session.steps.stop)  # which prints the measured time, and saves the plan
        stats, path = session.stats, session.config.plan_file
        self._log(f"stopping after step {stats.steps}")
        if not (stats.trace and stats.plan):
            self._log("that was too soon for a plan. Most jobs need --stop-after 5 to measure one too.")
            return
        from teraio_lightning.tools.estimation.result import advise_on_run  # which imports Lightning

        self._log(advise_on_run(stats.trace, stats.plan, stats.budget, recompute=session.config.recompute))
        self._log(f"`teraio estimate {shlex.quote(str(path))}` tries other RAM, drives and budgets.")


def _end_the_process() -> NoReturn:
    """Raising SystemExit would run the script's `finally` blocks and exit handlers.

    Those often save the model, and would replace a real run's result by one of a few steps. So the process
    ends without them, once its logs are flushed and its DataLoader workers have been told to end.
    """
    for item in gc.get_objects():
        if issubclass(type(item), (io.TextIOWrapper, io.BufferedWriter)):
            with suppress(OSError, ValueError):  # closed
                item.flush()
    for worker in multiprocessing.active_children():
        worker.terminate()
    os._exit(0)
