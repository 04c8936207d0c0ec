"""What a plan's writes do to a drive, how much of that is allowed by default, and what would avoid them."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

import numpy as np

from teraio_lightning.planner.lifetimes import Lifetimes
from teraio_lightning.planner.plan import Machine
from teraio_lightning.planner.recompute import Candidates, combine
from teraio_lightning.planner.trace import Trace
from teraio_lightning.units import SECONDS_A_DAY, format_duration, format_size

ENDURANCE = 1200  # terabytes that a consumer drive of 2 TB is rated to write
# How many times as long a plan without steady writes may take, and still be chosen. Under the default
# allowance the faster plan would soon be paced, so there it is worth as much as recomputing everything costs.
SPARING, SPARING_UNDER_ALLOWANCE = 1.1, 1.5
_SLACK = 1.15  # of the host tier: fragmentation, and tensors in transit


class Allowance(NamedTuple):
    """What a run may write: so many bytes at once, and so many more each second."""

    initial: float
    rate: float

    def seconds_needed(self, written: float) -> float:
        """How long a run must have lasted to write that much."""
        return (written - self.initial) / self.rate

    def lasts(self, rate: float, written: float = 0, elapsed: float = 0) -> float:
        """The seconds until writing at `rate` has used it up."""
        left = max(self.initial + self.rate * elapsed - written, 0)
        return left / (rate - self.rate) if rate > self.rate else inf


SYSTEM_DRIVE = Allowance(10e12, 3e12 / SECONDS_A_DAY)  # at that rate a drive rated 1,200 TBW lasts a year


def terabytes_a_day(written: float, seconds: float) -> float:
    return written / seconds * SECONDS_A_DAY / 1e12


def describe_wear(terabytes: float, endurance: float = ENDURANCE) -> str:
    if terabytes < 0.01:
        return "next to nothing is written"
    days = endurance / terabytes
    life = f"a drive rated {endurance:,.0f} TBW lasts {days:,.{int(days < 10)}f} days"
    return f"{terabytes:,.3g} TB written a day, so {life}"


def describe_allowance(allowance: Allowance, seconds: float) -> str:
    """`seconds` is how long it lasts."""
    initial, daily = allowance.initial / 1e12, allowance.rate * SECONDS_A_DAY / 1e12
    return (
        f"On the system's drive, a run may write {initial:.3g} TB and then {daily:.3g} TB a day. "
        f'This job reaches that after {format_duration(seconds)}. max_ssd_writes="unlimited" lifts the cap.'
    )


def describe_remedies(trace: Trace, machine: Machine, *, in_fp32: bool, recompute: bool) -> str:
    """The host RAM with which nothing is written, as the job is and after each change that lowers it."""
    lifetimes = Lifetimes(trace)
    found, sizes = Candidates(lifetimes), lifetimes.size
    order = sorted(
        found.recipes, key=lambda index: found.costs[index].seconds / sizes[found.recipes[index].tensor]
    )
    recipes = combine(trace, map(found.recipes.__getitem__, order), machine.memory // 2) if recompute else ()
    workload, kinds = lifetimes.workload(recipes), np.array([tensor.kind for tensor in trace.tensors])
    frozen = lifetimes.dormant.copy()
    frozen[workload.periods.tensor[workload.periods.frozen]] = True
    changing = workload.demand - lifetimes.demand(frozen & ~lifetimes.dormant)
    state = lifetimes.demand(kinds == "optimizer state")
    trained = lifetimes.demand((kinds != "activations") & ~frozen)
    savings = {"as it is": 0 * state, "an 8-bit optimizer": state * (3 / 4 if in_fp32 else 1 / 2)}
    if in_fp32:
        savings |= {"pure bf16": trained / 2, "both": trained / 2 + state / 4}
    needs = {
        name: max((changing - less).max() * _SLACK - machine.memory, 0) for name, less in savings.items()
    }
    now = needs.pop("as it is")
    changes = [f"{format_size(need)} with {name}" for name, need in needs.items() if need < 0.9 * now]
    return (
        f"Writing nothing would take a host tier of about {format_size(now)}, where this one has "
        f"{format_size(machine.host_memory)}{''.join(f'; {change}' for change in changes)}."
    )
