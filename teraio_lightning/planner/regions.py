"""Chooses which of a script's checkpointed functions run only once, and keep what they save for backward.

The trace shows the script's own way, in which backward runs each of them a second time. The choice starts
from the trace with every region kept. There the linear program may recompute all of a region's tensors at the
cost of its second pass, beside its usual choices for each tensor. So the function is one more recipe.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import inf

import numpy as np

from teraio_lightning.planner.lifetimes import Lifetimes, Workload
from teraio_lightning.planner.plan import Machine, Plan
from teraio_lightning.planner.planner import (
    NEXT_TO_NOTHING,
    make_plan,
    plan_for,
    rough_relaxation,
    rough_seconds,
    without_a_needless_drive,
)
from teraio_lightning.planner.recompute import Cost
from teraio_lightning.planner.relaxation import Bundle
from teraio_lightning.planner.schedule import least_memory
from teraio_lightning.planner.trace import Trace
from teraio_lightning.planner.variations import with_regions_kept

_LEAST_GAIN, _LEAST_GAIN_FOR_RAM = 1.01, 1.05  # times the speed of the script's own way
_RESERVE, _MARGIN = 0.04, 0.1  # of the memory and of the links' time, which the choice leaves unused
_CRUMBS = 0.02  # of the memory: so little RAM, for what rounding leaves over, counts as none


def plan_with_regions(trace: Trace, machine: Machine, *, recompute: bool = True) -> Plan:
    """The script's own way, unless keeping regions is faster and writes no more to the drive."""
    own = make_plan(trace, machine, recompute=recompute)
    if own.prediction.seconds < trace.ideal_seconds * _LEAST_GAIN or not trace.regions:
        return own
    written = sum(own.prediction.ssd_written.values())
    cap = min(written / own.prediction.seconds + NEXT_TO_NOTHING, machine.write_cap or inf)
    # A job that fits leaves the drive alone.
    ample = replace(machine, write_cap=cap, ssd_read=machine.ssd_read * bool(own.moves))
    if any(own.prediction.ssd_read.values()):  # where what compaction evicts is slow to come back
        ample = replace(ample, memory=int(machine.memory * (1 - _RESERVE)))
    excess = max(own.prediction.demand - machine.memory, 0) + int(machine.memory * _CRUMBS)
    modest = replace(ample, host_memory=min(excess, machine.host_memory))
    for chosen, plan in _plans(trace, ample, modest, recompute):
        expected, least = plan.prediction, _LEAST_GAIN if chosen == modest else _LEAST_GAIN_FOR_RAM
        has_nowhere_to_go = plan.moves and not (chosen.host_memory or chosen.ssd_read)
        writes_more = sum(expected.ssd_written.values()) > written + NEXT_TO_NOTHING * expected.seconds
        is_possible = not (has_nowhere_to_go or writes_more) and expected.peak <= machine.memory
        if is_possible and expected.seconds * least <= own.prediction.seconds:
            return replace(
                plan,
                machine=machine,
                prediction=replace(expected, ideal_seconds=trace.ideal_seconds),
                checkpointed_seconds=own.prediction.seconds,
            )
    return own


def rough_seconds_with_regions(
    trace: Trace, machine: Machine, *, recompute: bool, more_batches: int = 0
) -> float:
    """As `rough_seconds`, for the best choice of regions."""
    lifetimes = Lifetimes(with_regions_kept(trace, _numbers(trace)))
    if not trace.regions or least_memory(lifetimes.plain) > machine.memory:
        return rough_seconds(Lifetimes(trace), machine, recompute=recompute, more_batches=more_batches)
    return _Choice(trace, lifetimes, machine, recompute, more_batches).bound


def _numbers(trace: Trace) -> tuple[int, ...]:
    return tuple(sorted({region.number for region in trace.regions}))


def _plans(trace: Trace, ample: Machine, modest: Machine, recompute: bool) -> Iterator[tuple[Machine, Plan]]:
    """The most promising first. `modest` has no more RAM than the script's own way takes."""
    numbers = _numbers(trace)
    lifetimes = Lifetimes(with_regions_kept(trace, numbers))
    if lifetimes.plain.peak_demand <= modest.memory:
        yield modest, replace(plan_for(lifetimes, modest, recompute), kept=numbers)
        return
    for with_recipes in (True, False) if recompute else (False,):
        choices = {each: _Choice(trace, lifetimes, each, with_recipes) for each in {ample, modest}}
        bound = choices[ample].bound
        machine = ample if bound * _LEAST_GAIN_FOR_RAM <= choices[modest].bound else modest
        if not (kept := choices[machine].kept()):
            return
        del choices  # and their solvers
        mixed = lifetimes if len(kept) == len(numbers) else Lifetimes(with_regions_kept(trace, kept))
        plan = plan_for(mixed, without_a_needless_drive(mixed, machine), with_recipes)
        yield machine, replace(plan, kept=kept, bound_seconds=min(bound, plan.bound_seconds))


class _Choice:
    """Owns the linear program in which each region may be kept or not."""

    def __init__(
        self, trace: Trace, kept: Lifetimes, machine: Machine, recompute: bool, more_batches: int = 0
    ) -> None:
        machine = without_a_needless_drive(kept, machine)
        self._relaxation = rough_relaxation(kept, machine, recompute, more_batches)
        bundles = sorted(_bundles(trace, self._relaxation.whole).items())
        self._columns = {number: self._relaxation.add_alternative(some) for number, some in bundles}
        self.bound = self._relaxation.bound()

    def kept(self) -> tuple[int, ...]:
        """Rounds towards running twice, which needs less memory, and carries each error into the next."""
        shares = self._relaxation.solve(_RESERVE, _MARGIN)[list(self._columns.values())]
        twice = np.diff(np.ceil(np.cumsum(shares).round(2)), prepend=0)
        return tuple(
            number for number, runs_twice in zip(self._columns, twice, strict=True) if not runs_twice
        )


def _bundles(trace: Trace, kept: Workload) -> dict[int, list[Bundle]]:
    """By the regions' numbers: the idle periods in `kept` that each one's second pass would spare."""
    periods, by_tensor, bundles = kept.periods, defaultdict(list), defaultdict(list)
    for index, tensor in enumerate(periods.tensor.tolist()):
        by_tensor[tensor].append(index)
    left_out, launches = 0, trace.launches
    for region in trace.regions:
        # What lives on anyway, such as the function's result, is not spared.
        brief = {first for _, first in region.twins if (trace.tensors[first].dies or inf) < region.start}
        start, length = region.start - left_out, region.stop - region.start
        spanning = [
            i for first in brief for i in by_tensor[first] if periods.start[i] < start <= periods.end[i]
        ]
        cost = Cost(trace.second_pass_seconds(region), sum(launches[region.start : region.stop]))
        bundles[region.number].append(Bundle(spanning, cost))
        left_out += length
    return bundles
