"""Keeps the step's trace in `plan_file` or the user's cache, so that a later run need not profile."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch.nn.parameter import is_lazy

from teraio_lightning.config import TeraIOConfig
from teraio_lightning.errors import ConfigError
from teraio_lightning.memory.budget import SLICE
from teraio_lightning.planner.files import StoredPlan, StoredTrace, load_trace, save_plan
from teraio_lightning.planner.measurement import Measurement
from teraio_lightning.planner.plan import Plan
from teraio_lightning.planner.trace import Trace

_SIMILAR_BUDGET = 0.25
_MOST_CACHED = 32  # jobs


def describe_job(
    modules: list[torch.nn.Module],
    optimizers: Iterable[torch.optim.Optimizer],
    leaves: list[object],
    settings: object,
) -> tuple[Any, ...]:
    """What shapes a trace. Stored fingerprints hash this, so a change here discards every user's plan."""
    parameters = (pair for module in modules for pair in module.named_parameters())
    return (
        [(name, is_lazy(p) or p.shape, p.dtype, p.requires_grad) for name, p in parameters],
        [type(child).__name__ for module in modules for child in module.modules()],
        [(type(o).__name__, o.defaults.get("foreach"), o.defaults.get("fused")) for o in optimizers],
        [(leaf.shape, leaf.dtype) for leaf in leaves if isinstance(leaf, torch.Tensor)],
        settings,
    )


class PlanCache:
    """Owns one rank's plan file, and the fingerprint that says which job it is for."""

    def __init__(
        self, config: TeraIOConfig, rank: int, device: str, budget: int, warn: Callable[[str], object]
    ) -> None:
        path = config.plan_file
        self._path: Path | None = path.with_suffix(f".rank{rank}{path.suffix}") if path and rank else path
        self._config, self._device, self._warn = config, device, warn
        self.budget = budget  # by which updates are sliced: the stored plan's, if that is followed
        self.fingerprint = ""  # until the first training batch
        self.stored: StoredTrace | None = None
        self._rank, self.reads_cache = rank, not (config.profile_steps or config.profile_epochs)

    def load(self) -> None:
        if self._path and self._path.exists() and not (self.stored or self.fingerprint):
            self.stored = load_trace(self._path)

    def identify(self, job: tuple[Any, ...]) -> None:
        """A share of the free memory differs between runs, so a similar budget counts as the same."""
        if not self._config.plan_file:
            self._look_in_cache(job)
            return
        stored = self.stored
        similar = stored and self._is_similar(stored)
        # Released fingerprints include a flag that no longer makes a difference to the trace.
        if (
            stored
            and similar
            and stored.fingerprint in (self._hash(job, stored.budget, f) for f in (False, True))
        ):
            self.budget, self.fingerprint = stored.budget, stored.fingerprint
        else:
            self.fingerprint = self._hash(job, self.budget, False)

    def save(self, trace: Trace, plan: Plan, measured: Measurement | None = None) -> None:
        stored = StoredPlan(self.fingerprint, self.budget, trace, plan, measured)
        if self._path and self._config.plan_file:
            try:
                save_plan(self._path, stored)
            except OSError as error:
                self._warn(f"The plan was not saved: {error}. Set plan_file to a writable path.")
        elif self._path and (plan.moves or plan.recipes):
            with suppress(OSError, ConfigError):  # many containers have no writable home
                save_plan(self._path, stored)
                for old in sorted(self._path.parent.glob("*.json"), key=os.path.getmtime)[:-_MOST_CACHED]:
                    old.unlink()

    def _look_in_cache(self, job: tuple[Any, ...]) -> None:
        """A restart seldom begins with the same batch, so only its rough size is part of the name."""
        parameters, modules, optimizers, batch, settings = job
        rough = [(len(shape), shape.numel().bit_length(), dtype) for shape, dtype in batch]
        rough_job = (
            parameters,
            modules,
            optimizers,
            rough,
            settings,
            self._rank,
            sys.argv[0],
            self._config.override_checkpointing,
        )
        self.fingerprint = self._hash(rough_job, 0, False)
        self._path = platformdirs.user_cache_path("teraio") / "traces" / f"{self.fingerprint[:32]}.json"
        with suppress(ConfigError):  # there is none, or it is damaged
            if self.reads_cache and self._is_similar(stored := load_trace(self._path)):
                self.stored, self.budget = stored, stored.budget

    def _is_similar(self, stored: StoredTrace) -> bool:
        return abs(stored.budget - self.budget) <= self.budget * _SIMILAR_BUDGET

    def _hash(self, job: tuple[Any, ...], budget: int, flag: bool) -> str:
        setup = torch.__version__, self._device, self._config.min_tensor_size, int(budget * SLICE), flag
        return hashlib.sha256(repr((*job, setup)).encode()).hexdigest()
