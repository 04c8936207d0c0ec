"""`offload`: the runtime around any PyTorch code."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from teraio_lightning.automatic.hooks import Hooks
from teraio_lightning.config import OPTIONS, TeraIOConfig, parse_option, reject_unknown
from teraio_lightning.dispatch.waiting import WaitingMode
from teraio_lightning.errors import ConfigError
from teraio_lightning.offloader import Offloader, Rank
from teraio_lightning.patching import environment_default
from teraio_lightning.planning.files import StoredPlan
from teraio_lightning.reporting.output import check_writable, write_report
from teraio_lightning.torch_private import has_storage, storage_of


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
        yield offloading
    finally:
        offloading._close()


class Offloading:
    """What `offload` yields. Owns the hooks and, once the device is known, the offloader."""

    _current: ClassVar[Offloading | None] = None

    def __init__(
        self,
        config: TeraIOConfig,
        report: str | Path | None = None,
        device: torch.device | None = None,
        rank: Rank | None = None,
        *,
        gives_way: bool = False,
    ) -> None:
        """With `gives_way`, it is closed when anything else wants to offload."""
        if config.profile_epochs:
            raise ConfigError("Only Lightning's Trainer has epochs for profile_epochs. Set profile_steps.")
        self._report = None if report is None else parse_option("plan_file", report, "report")
        if self._report:
            check_writable(self._report)
        Offloading._make_way()
        if Offloader.current:
            raise ConfigError('Trainer(strategy="teraio") is already offloading this code. Keep one of them.')
        self._config, self._rank, self._gives_way = config, rank, gives_way
        self._offloader: Offloader | None = None
        self._hooks = Hooks(lambda: self._open(torch.device("cpu")))
        self._mode = WaitingMode(self._open)
        with ExitStack() as stack:
            # Otherwise Transformers loads weights on threads of its own, whose operators no mode sees.
            stack.enter_context(environment_default("HF_DEACTIVATE_ASYNC_LOAD", "1"))
            stack.enter_context(self._hooks.installed())
            stack.enter_context(self._mode)
            if device or not torch.cuda.device_count():
                self._open(device or torch.device("cpu"))
            self._patches = stack.pop_all()
        Offloading._current = self
        atexit.register(self._close, at_exit=True)

    @property
    def stats(self) -> OffloadStats:
        if self._offloader is None:
            return OffloadStats()
        stats = self._offloader.stats
        times = (stats.measured.seconds, stats.measured.stall_seconds) if stats.measured else (0.0, 0.0)
        totals = stats.budget, stats.peak, *stats.traffic, stats.recomputed, stats.unplanned_fetches
        return OffloadStats._make((stats.steps, stats.plan is not None, *totals, *times))

    def mark_step(self) -> None:
        """Ends a training step. After the first call, nothing else does."""
        if self._hooks.loop and Offloading._current is self:
            self._hooks.loop.mark_step()

    @classmethod
    def _make_way(cls) -> None:
        if cls._current and not cls._current._gives_way:
            raise ConfigError(
                "offload() or `teraio run` is already offloading this code, so remove the inner offload() "
                'or strategy="teraio". Options go to the outer one.'
            )
        if cls._current:
            cls._current._close()

    def _open(self, device: torch.device) -> None:
        rank = self._rank = self._rank or _rank_from_launcher()
        self._offloader = Offloader(self._config, device, rank, log=self._log, mode=self._mode)
        self._offloader.signals.watch(None)
        self._hooks.connect(self._offloader)

    def _log(self, text: str) -> None:
        if self._rank and not self._rank.number:
            print(f"teraio: {text}", file=sys.stderr, flush=True)

    def _close(self, *, at_exit: bool = False) -> None:
        if Offloading._current is not self:
            return
        Offloading._current, offloader = None, self._offloader
        atexit.unregister(self._close)
        with self._patches:
            if offloader is None or offloader is not Offloader.current:  # or this is a forked child
                return
            try:
                if self._hooks.loop and sys.exception() is None:
                    self._hooks.loop.finish()
            finally:
                offloader.close(None if at_exit else self._move_to_cpu, stay_if_room=True)
        if offloader.memory.loss and sys.exception() is None and not at_exit:
            raise offloader.memory.loss
        self._write_report(offloader)

    def _move_to_cpu(self, fits: bool) -> None:
        assert self._offloader is not None
        registry = self._offloader.memory.registry
        if fits or registry.device.type == "cpu":
            return
        self._log(f"the tensors do not fit on {registry.device} without offloading, so they move to the CPU")
        plain = (torch.Tensor, torch.nn.Parameter)
        tensors = [item for item in gc.get_objects() if type(item) in plain]
        gradients = [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        with torch.no_grad():
            for tensor in (*tensors, *gradients):
                if has_storage(tensor) and registry.find(storage_of(tensor)):
                    tensor.data = tensor.cpu()

    def _write_report(self, offloader: Offloader) -> None:
        stats = offloader.stats
        if not self._report or (self._rank and self._rank.number):
            return
        if not (stats.trace and stats.plan):
            self._log("training ended before a plan was made, so there is no report. Train for more steps.")
            return
        stored = StoredPlan("", stats.budget, stats.trace, stats.plan, stats.measured)
        write_report(stored, self._report, recompute=self._config.recompute)
        self._log(f"report written to {self._report}")


def _rank_from_launcher() -> Rank:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    number = torch.distributed.get_rank() if distributed else int(os.environ.get("RANK", 0))
    size = torch.distributed.get_world_size() if distributed else int(os.environ.get("WORLD_SIZE", 1))
    count = int(os.environ.get("LOCAL_WORLD_SIZE", min(size, torch.cuda.device_count() or size)))
    return Rank(number, size, max(int(os.environ.get("LOCAL_RANK", number % count)), 0), count)
