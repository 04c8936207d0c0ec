"""Tries a job in other set-ups and on other hardware, and ranks the changes by their gain."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple

from teraio_lightning.planner.plan import Machine
from teraio_lightning.planner.planner import USUAL_LOSS
from teraio_lightning.planner.regions import rough_seconds_with_regions
from teraio_lightning.planner.trace import Trace
from teraio_lightning.tools.estimation.job import Job
from teraio_lightning.tools.estimation.tracing import DISTINCT_BATCHES
from teraio_lightning.tools.progress import progress_bar
from teraio_lightning.units import format_size

_WORTH_SAYING = 1.02
_LORA_RANK = 16
_MANY_TOKENS = 1 << 18  # a step, beyond which the update hardly counts
_SPLITS_TRIED = 2  # as a rule; only the progress bar relies on it


class Change(NamedTuple):
    """One thing that would help."""

    change: str
    tokens_per_second: float | None  # None if the batch has no tokens
    speedup: float | None  # None if the job does not fit without it
    changes_numerics: bool


class Advice(NamedTuple):
    """The best split of a step's sequences, if there is a better one, and other changes by falling gain."""

    split: Change | None
    changes: list[Change]


class Adviser:
    """Owns the job as given, and the coarse bound that changes to it are compared by."""

    def __init__(self, job: Job, machine: Machine, demand: int, seconds: float, *, recompute: bool) -> None:
        """`seconds` is the planned step, or infinite if the job does not fit."""
        self._job, self._machine, self._demand, self._recompute = job, machine, demand, recompute
        self._now = self._seconds(job, machine)
        self._planned = seconds

    def advise(self) -> Advice:
        trials = list(self._trials())
        with progress_bar("trying other set-ups", len(trials) + _SPLITS_TRIED) as bar:
            split = self._best_split() if self._job.is_config and self._job.tokens else None
            bar.update(_SPLITS_TRIED)
            found = []
            for trial in trials:
                found.append(trial())
                bar.update()
        return Advice(split, [change for _, change in sorted(filter(None, found), key=lambda pair: pair[0])])

    def what_if(self) -> dict[str, float]:
        """The speed-up from each change of hardware, and from a larger step, however small it is."""
        return {
            text: self._change(text, job, self._seconds(job, machine, trace), False).speedup or 1
            for text, job, machine, trace in self._with_more()
        }

    def _with_more(self) -> Iterator[tuple[str, Job, Machine, Trace | None]]:
        """More drives, more RAM and more batches a step. None of them helps a job that does not fit."""
        job, machine = self._job, self._machine
        if self._now == inf:
            return
        for factor in (2, 4) if machine.ssd_read else ():
            faster = replace(
                machine, ssd_read=machine.ssd_read * factor, ssd_write=machine.ssd_write * factor
            )
            yield f"{factor}x the SSDs ({format_size(faster.ssd_read)}/s)", job, faster, None
        excess = self._demand - machine.memory - machine.host_memory
        for extra in (excess // 2, excess) if excess > 0 else ():
            larger = replace(machine, host_memory=machine.host_memory + extra)
            yield f"{format_size(larger.host_memory)} of host RAM", job, larger, None
        if (job.tokens or 0) < _MANY_TOKENS and not isinstance(job.model, Trace):
            batches = job.batches * max(_MANY_TOKENS // job.tokens if job.tokens else 4, 2)
            trace = job.trace if job.batches >= DISTINCT_BATCHES else None
            yield (
                f"a larger step: accumulate {batches} batches",
                replace(job, batches=batches),
                machine,
                trace,
            )

    def _trials(self) -> Iterator[Callable[[], tuple[float, Change] | None]]:
        job, setup, attempt = self._job, self._job.setup, self._attempt
        for text, other, machine, trace in self._with_more():
            yield partial(attempt, text, other, numerics=other is not job, machine=machine, trace=trace)
        if job.precision != "bf16-true":
            yield partial(attempt, "pure bf16", replace(job, precision="bf16-true"), numerics=True)
        if not job.is_config:
            return
        if not setup.chunked_loss:
            yield partial(
                attempt,
                "a chunked loss",
                replace(job, setup=setup._replace(chunked_loss=True)),
                numerics=True,
            )
        if not setup.lora_rank:
            lora = replace(job, setup=setup._replace(lora_rank=_LORA_RANK))
            yield partial(attempt, f"LoRA of rank {_LORA_RANK}", lora, numerics=True)
        elif not setup.load_in_4bit:
            packed = replace(job, setup=setup._replace(load_in_4bit=True))
            yield partial(attempt, "a 4-bit base", packed, numerics=True)
        if setup.optimizer == "adamw" and not setup.lora_rank:
            yield partial(
                attempt, "an 8-bit optimizer", job, numerics=True, trace=job.with_8_bit_state(job.trace)
            )

    def _best_split(self) -> Change | None:
        """Larger batches are faster until they no longer fit, so this climbs from the given size."""
        rows, best, fastest = len(self._job.batch), self._job, self._now
        total = rows * self._job.batches
        sizes = [size for size in range(1, total + 1) if total % size == 0]
        for candidates in (
            [s for s in sizes if s > rows and fastest < inf],
            [s for s in sizes if s < rows][::-1],
        ):
            for size in candidates if best is self._job else ():
                seconds = self._seconds(job := self._job.split(size), self._machine)
                if seconds * _WORTH_SAYING < fastest:
                    best, fastest = job, seconds
                elif fastest < inf:
                    break
        if best is self._job:
            return None
        return self._change(f"batches of {len(best.batch)}, accumulating {best.batches}", best, fastest, True)

    def _attempt(
        self,
        text: str,
        job: Job,
        *,
        numerics: bool,
        machine: Machine | None = None,
        trace: Trace | None = None,
    ) -> tuple[float, Change] | None:
        """With its place in the ranking. None if it does not help."""
        seconds = self._seconds(job, machine or self._machine, trace)
        alike = seconds * self._job.batches / job.batches
        change = self._change(text, job, seconds, numerics)
        helps = alike * _WORTH_SAYING < self._now and (change.speedup or inf) > _WORTH_SAYING
        return (-change.speedup if change.speedup else alike, change) if helps else None

    def _change(self, text: str, job: Job, seconds: float, numerics: bool) -> Change:
        # The same trace loses as much against its bound on any machine. Of another, nothing is known.
        seconds *= self._planned / self._now if job is self._job and self._now < inf else USUAL_LOSS
        work = (job.tokens or job.batches) / (self._job.tokens or self._job.batches)
        speedup = work * self._planned / seconds if self._now < inf else None
        return Change(text, job.tokens and job.tokens / seconds, speedup, numerics)

    def _seconds(self, job: Job, machine: Machine, trace: Trace | None = None) -> float:
        trace, more = job.shortened(trace or job.trace)
        bound = rough_seconds_with_regions(trace, machine, recompute=self._recompute, more_batches=more)
        return bound + job.exchange_seconds(trace, machine.host_link)
