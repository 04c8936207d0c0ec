"""What an estimate found, as numbers and as text."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any

from teraio_lightning.backends.cuda_allocator import FRAGMENTATION
from teraio_lightning.planner.files import StoredPlan, save_plan
from teraio_lightning.planner.parallel import describe_choice, seconds_the_other_way
from teraio_lightning.planner.plan import Plan
from teraio_lightning.planner.summary import summarise
from teraio_lightning.planner.trace import Trace
from teraio_lightning.planner.wear import (
    SPARING_UNDER_ALLOWANCE,
    SYSTEM_DRIVE,
    describe_allowance,
    describe_remedies,
    describe_wear,
    terabytes_a_day,
)
from teraio_lightning.tools.estimation.advice import Advice, Adviser, Change
from teraio_lightning.tools.estimation.job import Job
from teraio_lightning.tools.estimation.roofline import with_assumed_links
from teraio_lightning.units import SECONDS_A_DAY, format_duration, format_size

_HOPELESS, _FAST = 0.25, 0.9  # of ideal speed
_NOTHING_TRIED = "Offloading costs this job little, so no other set-up was tried."


@dataclass(frozen=True)
class Estimate:
    """Simulated figures for one GPU. `str` gives them as text, with the advice."""

    fits: bool
    demand: int  # bytes, without offloading
    step_seconds: float
    share_of_ideal: float
    terabytes_written_a_day: float
    tokens_per_second: float | None  # of all GPUs together; None if the batch has no tokens
    _stored: StoredPlan = field(repr=False)
    _job: Job = field(repr=False)
    _recompute: bool = field(repr=False)
    _tokens: int = field(repr=False)  # to train on
    _endurance: float = field(repr=False)  # terabytes

    @cached_property
    def what_if(self) -> dict[str, float]:
        """The share of ideal speed with more SSDs, more RAM or a larger step."""
        return {text: min(self.share_of_ideal * gain, 1) for text, gain in self._adviser.what_if().items()}

    def save(self, path: str | Path) -> None:
        """Writes the file that `teraio report` reads."""
        save_plan(Path(path).expanduser(), self._stored)

    def __str__(self) -> str:
        return f"{describe(self)}\n{describe_advice(self)}"

    @cached_property
    def _seconds_with_ddp(self) -> float:
        job, machine = self._job, self._stored.plan.machine
        trace, more = job.shortened(job.trace)
        return seconds_the_other_way(
            trace, machine, job.devices, sharded=True, recompute=self._recompute, more_batches=more
        )

    @cached_property
    def _adviser(self) -> Adviser:
        seconds, machine = self.step_seconds if self.fits else inf, self._stored.plan.machine
        return Adviser(self._job, machine, self.demand, seconds, recompute=self._recompute)

    @cached_property
    def _advice(self) -> Advice | None:
        is_fast = self.fits and _is_fast(self.share_of_ideal, self.terabytes_written_a_day)
        return None if is_fast else self._adviser.advise()


def describe(result: Estimate) -> str:
    plan, budget = result._stored.plan, result._stored.budget
    if not result.fits:
        needed = format_size(plan.prediction.peak / (1 - FRAGMENTATION))
        return f"Does not fit: one operator needs a budget of {needed}, not {format_size(budget)}."
    speed, share = f"{result.step_seconds:,.3g} s a step", f"{result.share_of_ideal:.0%} of ideal speed"
    if rate := result.tokens_per_second:
        duration = format_duration(result._tokens / rate)
        speed = f"{rate:,.0f} tokens/s, so {result._tokens:,} tokens take {duration}"
    verdict = "Fits, but is hopeless like this" if result.share_of_ideal < _HOPELESS else "Fits"
    lines = [f"{verdict}: {speed} ({share})."]
    if plan.moves:
        lines.append(f"SSD: {describe_wear(result.terabytes_written_a_day, result._endurance)}.")
    lasts = SYSTEM_DRIVE.lasts(result.terabytes_written_a_day * 1e12 / SECONDS_A_DAY)
    if lasts < inf and plan.machine.sparing == SPARING_UNDER_ALLOWANCE:
        in_fp32, trace = result._job.precision != "bf16-true", result._stored.trace
        lines.append(describe_allowance(SYSTEM_DRIVE, lasts))
        lines.append(describe_remedies(trace, plan.machine, in_fp32=in_fp32, recompute=result._recompute))
    shown, job = len(result._stored.trace.batch_starts), result._job
    if job.devices > 1:
        choice = describe_choice(job.devices, result.step_seconds, result._seconds_with_ddp, sharded=True)
        lines.append(f"{choice[0].upper()}{choice[1:]}.")
    lines.append(
        "Simulated, for each GPU"
        + (f" and a step of {shown} batches:" if shown < result._job.batches else ":")
    )
    return "\n  ".join(["\n".join(lines), *summarise(plan, budget)])


def describe_advice(result: Estimate) -> str:
    if result._advice is None:
        return _NOTHING_TRIED
    split, changes = result._advice
    lines = [f"Best split: {split.change}: {_gain(split)}."] if split else []
    if not split and result.fits and result._job.is_config:
        lines.append(
            f"Best split: as given, batches of {len(result._job.batch)}, accumulating {result._job.batches}."
        )
    if changes or not lines:
        lines.append(_describe_changes(changes, fits=result.fits))
    return "\n".join(lines)


def advise_on_run(trace: Trace, plan: Plan, budget: int, *, recompute: bool) -> str:
    """What would speed up a real run that follows this plan."""
    expected = plan.prediction
    written = terabytes_a_day(sum(expected.ssd_written.values()), expected.seconds)
    if _is_fast(expected.share_of_ideal, written):
        return _NOTHING_TRIED
    job, machine = Job.of_run(trace, budget), with_assumed_links(plan.machine)
    adviser = Adviser(job, machine, expected.demand, expected.seconds, recompute=recompute)
    return _describe_changes(adviser.advise().changes, fits=True)


def _is_fast(share_of_ideal: float, terabytes_written_a_day: float) -> bool:
    """Each other set-up takes seconds to try, which such a job has no need of."""
    return share_of_ideal >= _FAST and terabytes_written_a_day < 1


def _describe_changes(changes: list[Change], *, fits: bool) -> str:
    if not changes:
        if fits:
            return "Neither more RAM nor more drives would make it faster."
        return "Use shorter sequences, a larger budget, or more GPUs."
    rows = (f"  {_gain(change)}  {change.change}{' *' * change.changes_numerics}" for change in changes)
    return "\n".join(["What would help, roughly and each alone (* changes the numerics):", *rows])


def as_json(result: Estimate, *, advise: bool) -> dict[str, Any]:
    rate, written = result.tokens_per_second, result.terabytes_written_a_day
    split, changes = (advise and result._advice) or (None, [])
    return {name: value for name, value in vars(result).items() if not name.startswith("_")} | {
        "hopeless": result.fits and result.share_of_ideal < _HOPELESS,
        "tokens": result._tokens,
        "training_seconds": rate and result._tokens / rate,
        "drive_life_days": result._endurance / written if written else None,
        "step_seconds_with_ddp": result._seconds_with_ddp
        if result._job.devices > 1 and result.fits
        else None,
        "best_split": split and split._asdict(),
        "changes": [change._asdict() for change in changes],
    }


def _gain(change: Change) -> str:
    rate = f"{change.tokens_per_second:,.0f} tokens/s" if change.tokens_per_second else ""
    return ", ".join(filter(None, [f"{change.speedup:.2f}x" if change.speedup else "fits", rate]))
