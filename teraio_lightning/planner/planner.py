"""The planner: the LP relaxation chooses what to evict, and the simulator chooses among its roundings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from teraio_lightning.planner import recompute as recomputation
from teraio_lightning.planner.lifetimes import Floats, Ints, Lifetimes, Workload
from teraio_lightning.planner.plan import Machine, Plan, Recipe
from teraio_lightning.planner.relaxation import RECOMPUTE, WRITE_PRICE, Relaxation
from teraio_lightning.planner.schedule import (
    Schedule,
    from_moves,
    least_memory,
    make_fit,
    to_moves,
    working_set,
)
from teraio_lightning.planner.simulator import Outcome, simulate
from teraio_lightning.planner.timing import room_for_late_reads, time_reads
from teraio_lightning.planner.trace import Trace
from teraio_lightning.units import SECONDS_A_DAY

# In the order tried: the shares of memory and of link time that the LP leaves unused, and the reads' slack.
_ROUNDINGS = (
    *((0.04, 0.1, 0.01), (0.04, 0.0, 0.01), (0.1, 0.0, 0.01), (0.015, 0.0, 0.0)),
    *((0.065, 0.05, 0.1), (0.2, 0.0, 0.0), (0.0, 0.0, 0.05)),
)
# Likewise: those two while recipes are chosen, and the share that recipes which need each other may fill.
_RECOMPUTINGS = ((0.1, 0.15, 1.0), (0.08, 0.0, 0.2), (0.1, 0.3, 1.0))
_SIMULATED_OPS = 120_000  # long steps get fewer tries, and vary less between them
_OPS_A_PROGRAM = 25_000  # could be simulated in the time that solving a large one takes
_ROUGH_SAMPLES = 96
_CLOSE_ENOUGH = 1.0005  # times the bound
_CLOSE_ENOUGH_WITH_RECIPES = 1.015  # each further try takes another program
_WORTHWHILE = 1.02  # what recomputation must gain
_AMPLE = 0.9  # of the host tier
_NOTICEABLE = 1.005
NEXT_TO_NOTHING = 0.3e12 / SECONDS_A_DAY  # of writes, at which a consumer drive lasts ten years
USUAL_LOSS = 1.06  # a plan's seconds over its bound

_Choices = tuple[Workload, dict[int, Recipe], dict[int, recomputation.Cost]]
# What has been worked out for a trace, while that is being planned.
_candidates: WeakKeyDictionary[Lifetimes, _Choices] = WeakKeyDictionary()
_bounds: WeakKeyDictionary[Lifetimes, dict[tuple[Machine, bool, int], float]] = WeakKeyDictionary()


class _Candidate(NamedTuple):
    """A simulated plan."""

    workload: Workload
    recipes: tuple[Recipe, ...]
    schedule: Schedule
    outcome: Outcome

    @property
    def seconds(self) -> float:
        return self.outcome.prediction.seconds

    @property
    def written(self) -> int:
        return sum(self.outcome.prediction.ssd_written.values())

    def cost(self, machine: Machine) -> float:
        """Its time, and the price of the drive's wear."""
        return self.seconds + (self.written and WRITE_PRICE * self.written / machine.ssd_write)


class _Approach:
    """The search for a plan that only offloads, or for one that also recomputes."""

    def __init__(self, lifetimes: Lifetimes, machine: Machine, recompute: bool) -> None:
        self._lifetimes, self._machine = lifetimes, machine
        self.handicap = _WORTHWHILE if recompute else 1.0
        self._workload, self._recipes, self._costs = _choices(lifetimes, recompute)
        self.bound = _bound(lifetimes, machine, recompute)
        length = len(self._workload.seconds)
        self._tries = _SIMULATED_OPS // (length + min(4 * length, _OPS_A_PROGRAM) * recompute)
        self._close_enough = self.bound * (_CLOSE_ENOUGH_WITH_RECIPES if recompute else _CLOSE_ENOUGH)
        self._candidates = self._with_recipes() if recompute else self._roundings(self._workload, ())

    @cached_property
    def first(self) -> _Candidate:
        return next(self._candidates)

    def best(self) -> _Candidate:
        best = self.first
        for _ in range(self._tries - 1):
            if best.seconds <= self._close_enough:
                break
            if (candidate := next(self._candidates, None)) is None:
                break
            if candidate.cost(self._machine) < best.cost(self._machine):
                best = candidate
        return best

    def could_beat(self, score: float) -> bool:
        return self._close_enough * self.handicap < score

    def release(self) -> None:
        """Frees the solvers, which are most of the planner's memory."""
        del self._candidates

    def _with_recipes(self) -> Iterator[_Candidate]:
        """Recipes change their sources' idle periods, so once they are fixed the rest is chosen again."""
        machine, trace, searches = self._machine, self._lifetimes.trace, []
        sizes, relaxation = self._workload.periods.size, Relaxation(self._workload, machine, self._costs)
        for reserve, margin, largest_group in _RECOMPUTINGS:
            fates = relaxation.choose(reserve, margin).fates
            chosen = recomputation.all_or_none(
                trace, self._recipes, set(np.flatnonzero(fates == RECOMPUTE).tolist())
            )
            cheapest_first = sorted(
                chosen, key=lambda index: (self._costs[index].seconds / sizes[index], index)
            )
            workload, recipes = self._fitting(
                [self._recipes[index] for index in cheapest_first], int(largest_group * machine.memory)
            )
            search = self._roundings(workload, recipes)
            # A second rounding takes a fraction of the time that choosing the recipes did.
            yield (first := min(islice(search, 2), key=lambda candidate: candidate.cost(machine)))
            searches.append((first.seconds, search))
            if not chosen:
                break
        searches.sort(key=lambda pair: pair[0])
        for candidates in zip(*(search for _, search in searches), strict=True):
            yield from candidates

    def _fitting(self, wanted: list[Recipe], largest_group: int) -> tuple[Workload, tuple[Recipe, ...]]:
        """Gives up the dearest recipe wherever recipes need more memory at once than there is."""
        while True:
            recipes = recomputation.combine(self._lifetimes.trace, wanted, largest_group)
            workload = self._lifetimes.workload(recipes)
            crowded = set(np.flatnonzero(working_set(workload) > self._machine.memory).tolist())
            due = {recipe.tensor: recipe.until for recipe in recipes if recipe.until in crowded}
            dearest = set({due[r.tensor]: r.tensor for r in wanted if r.tensor in due}.values())
            if not dearest:
                return workload, recipes
            wanted = [recipe for recipe in wanted if recipe.tensor not in dearest]

    def _roundings(self, workload: Workload, recipes: tuple[Recipe, ...]) -> Iterator[_Candidate]:
        def timed(fates: Ints, durations: Floats, slack: float) -> _Candidate:
            schedule = time_reads(workload, machine, fates, durations, slack)
            return _Candidate(workload, recipes, schedule, simulate(workload, machine, schedule))

        machine, relaxation = self._machine, Relaxation(workload, self._machine)
        first, *others = _ROUNDINGS
        # Recipes were chosen with room to spare, so after them the small reserves are the likelier.
        for reserve, margin, slack in (first, *(sorted(others, key=sum) if recipes else others)):
            choice = relaxation.choose(reserve, margin)
            fates = make_fit(workload, machine, choice.fates)
            plain = timed(fates, choice.durations, slack)
            spare = room_for_late_reads(workload, machine, fates, plain.outcome.stalls)
            if not spare.any():
                yield plain
                continue
            roomy = timed(make_fit(workload, machine, fates, spare), choice.durations, slack)
            yield roomy if roomy.seconds < plain.seconds and roomy.written <= plain.written else plain


def make_plan(trace: Trace, machine: Machine, *, recompute: bool = True) -> Plan:
    """For the trace as it is. regions.py also considers leaving out the second passes of its checkpoints."""
    lifetimes = Lifetimes(trace)
    if (in_ram := without_a_needless_drive(lifetimes, machine)) is not machine:
        return replace(plan_for(lifetimes, in_ram, recompute), machine=machine)
    if plan := _plan_without_writes(lifetimes, machine, recompute):
        return plan
    free = plan_for(lifetimes, replace(machine, write_cap=None), recompute)
    if sum(free.prediction.ssd_written.values()) <= free.prediction.seconds * (machine.write_cap or inf):
        return replace(free, machine=machine)
    return replace(plan_for(lifetimes, machine, recompute), uncapped_seconds=free.prediction.seconds)


def without_a_needless_drive(lifetimes: Lifetimes, machine: Machine) -> Machine:
    """Its bytes cross the host tier's link, so beside an ample tier it only doubles the programs."""
    excess = lifetimes.plain.peak_demand - machine.memory
    is_ample = 0 < excess <= machine.host_memory * _AMPLE and machine.host_link >= machine.ssd_read
    return replace(machine, ssd_read=0, write_cap=None) if is_ample else machine


def _plan_without_writes(lifetimes: Lifetimes, machine: Machine, recompute: bool) -> Plan | None:
    """None if that is too slow. Planning twice would take too long, so bounds stand for the fastest plan."""
    if machine.sparing <= 1 or not machine.ssd_read or lifetimes.plain.demand.max() <= machine.memory:
        return None
    sparing = replace(machine, write_cap=min(NEXT_TO_NOTHING, machine.write_cap or inf))
    fastest, bound = (rough_seconds(lifetimes, each, recompute=recompute) for each in (machine, sparing))
    if not bound <= fastest * machine.sparing < inf:
        return None
    plan = plan_for(lifetimes, sparing, recompute)
    if plan.prediction.seconds > fastest * machine.sparing * USUAL_LOSS:
        return None
    uncapped = plan.prediction.seconds * fastest / bound if bound > fastest * _NOTICEABLE else None
    return replace(plan, machine=machine, uncapped_seconds=uncapped)


def _choices(lifetimes: Lifetimes, recompute: bool) -> _Choices:
    """What the LP chooses among: a workload's periods, and the recipes and costs of some of them."""
    if not recompute:
        return lifetimes.plain, {}, {}
    if lifetimes not in _candidates:
        _candidates[lifetimes] = (
            (found := recomputation.Candidates(lifetimes)).workload,
            found.recipes,
            found.costs,
        )
    return _candidates[lifetimes]


def plan_for(lifetimes: Lifetimes, machine: Machine, recompute: bool) -> Plan:
    """For just this machine, with its cap on writes."""
    trace, workload = lifetimes.trace, lifetimes.plain
    if workload.demand.max() <= machine.memory:
        nothing = from_moves(workload, ())
        return Plan(machine, (), (), simulate(workload, machine, nothing).prediction, trace.seconds)

    # Where one operator exceeds the memory, evicting everything everywhere would not help.
    approaches, bound = _approaches(
        lifetimes, replace(machine, memory=max(machine.memory, least_memory(workload))), recompute
    )
    best = _fastest(approaches)
    if machine.host_memory:
        # On a stream, a read that is issued before there is room holds up compute until there is.
        schedule = best.outcome.admitted
        best = best._replace(schedule=schedule, outcome=simulate(best.workload, machine, schedule))
    return Plan(
        machine,
        to_moves(best.workload, best.schedule),
        best.recipes,
        replace(best.outcome.prediction, demand=workload.peak_demand),
        min(bound, best.seconds),
    )


def _fastest(approaches: list[_Approach]) -> _Candidate:
    """First tries vary, so an approach with a better bound stays in the running after a worse one."""
    leader, *others = sorted(approaches, key=lambda approach: approach.bound * approach.handicap)
    finalists = [leader]
    for other in others:
        score = leader.first.seconds * leader.handicap
        if other.could_beat(score) and other.first.seconds * other.handicap < score:
            finalists.insert(0, other)
        else:
            other.release()
    best = finalists[0].best()
    for other in finalists[1:]:
        score = best.seconds * finalists[0].handicap
        if other.could_beat(score) and (candidate := other.best()).seconds * other.handicap < score:
            best = candidate
    for finalist in finalists:
        finalist.release()
    return best


def rough_seconds(
    lifetimes: Lifetimes, machine: Machine, *, recompute: bool = True, more_batches: int = 0
) -> float:
    """A coarse bound, for comparing set-ups; infinite if one cannot fit. See `Folding` for `more_batches`."""
    if least_memory(lifetimes.plain) > machine.memory:
        return inf
    return _bound(lifetimes, machine, recompute, more_batches)


def _bound(lifetimes: Lifetimes, machine: Machine, recompute: bool, more_batches: int = 0) -> float:
    known, key = _bounds.setdefault(lifetimes, {}), (machine, recompute, more_batches)
    if key not in known:
        known[key] = rough_relaxation(lifetimes, machine, recompute, more_batches).bound()
    return known[key]


def rough_relaxation(
    lifetimes: Lifetimes, machine: Machine, recompute: bool, more_batches: int = 0
) -> Relaxation:
    workload, _, costs = _choices(lifetimes, recompute)
    return Relaxation(workload, machine, costs, more_batches, _ROUGH_SAMPLES)


def _approaches(lifetimes: Lifetimes, machine: Machine, recompute: bool) -> tuple[list[_Approach], float]:
    """Those that are worth a search, and a bound that also holds for one that is left out."""
    offloading, ideal = _Approach(lifetimes, machine, recompute=False), lifetimes.trace.seconds
    if not recompute:
        return [offloading], offloading.bound
    if offloading.bound <= ideal * _WORTHWHILE:
        return [offloading], ideal
    recomputing = _Approach(lifetimes, machine, recompute=True)
    if recomputing.bound * _NOTICEABLE < offloading.bound:
        return [offloading, recomputing], recomputing.bound
    return [offloading], offloading.bound


def predicted_on(machine: Machine, trace: Trace, plan: Plan) -> Plan:
    """The same moves and recipes on a machine with other links. `trace` is the one that they are for."""
    workload = Lifetimes(trace).workload(plan.recipes)
    expected = simulate(workload, machine, from_moves(workload, plan.moves)).prediction
    expected = replace(expected, ideal_seconds=plan.prediction.ideal_seconds)
    bound = min(plan.bound_seconds, expected.seconds)
    return replace(plan, machine=machine, prediction=expected, bound_seconds=bound)
