"""The planner: the LP relaxation chooses what to evict, and the simulator chooses among its roundings."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from teraio_lightning.planning import recompute as recomputation
from teraio_lightning.planning.early_update import movable_slices, with_early_slices
from teraio_lightning.planning.lifetimes import Lifetimes, Workload
from teraio_lightning.planning.plan import Machine, Plan, Recipe
from teraio_lightning.planning.relaxation import RECOMPUTE, Relaxation
from teraio_lightning.planning.schedule import (
    Schedule,
    from_moves,
    least_memory,
    make_fit,
    to_moves,
)
from teraio_lightning.planning.simulator import Outcome, simulate
from teraio_lightning.planning.timing import time_reads
from teraio_lightning.planning.trace import Trace

# In the order tried: the share of memory that the LP relaxation leaves unused, and the reads' slack.
_ROUNDINGS = ((0.04, 0.01), (0.1, 0.01), (0.015, 0.0), (0.065, 0.1), (0.2, 0.0), (0.0, 0.05))
# Likewise: that share while recipes are chosen, and the share that recipes which need each other may fill.
_RECOMPUTINGS = ((0.1, 0.2), (0.1, 0.1), (0.04, 0.2), (0.18, 0.1))
_SIMULATED_OPS = 150_000  # long steps get fewer tries, and vary less between them
_CLOSE_ENOUGH = 1.0005  # times the bound
_CLOSE_ENOUGH_WITH_RECIPES = 1.015  # each further try takes another program
_EQUALLY_FAST = 1.0005
_WORTHWHILE = 1.02  # what recomputation, and moving the update, must each gain


class _Candidate(NamedTuple):
    """A simulated plan."""

    workload: Workload
    recipes: tuple[Recipe, ...]
    schedule: Schedule
    outcome: Outcome

    @property
    def seconds(self) -> float:
        return self.outcome.prediction.seconds

    def beats(self, other: _Candidate) -> bool:
        if max(self.seconds, other.seconds) > min(self.seconds, other.seconds) * _EQUALLY_FAST:
            return self.seconds < other.seconds
        ours, theirs = (sum(c.outcome.prediction.ssd_written.values()) for c in (self, other))
        return ours * _EQUALLY_FAST < theirs


class _Approach:
    """One choice of mechanisms besides offloading."""

    def __init__(
        self,
        lifetimes: Lifetimes,
        machine: Machine,
        recompute: bool,
        early: tuple[int, ...] = (),
    ) -> None:
        self._lifetimes, self._machine = lifetimes, machine
        self.early = early
        self.handicap = _WORTHWHILE ** (bool(early) + recompute)
        self._workload = lifetimes.plain
        self._recipes = recomputation.candidates(self._workload) if recompute else {}
        self._costs = recomputation.costs(lifetimes.trace, self._recipes)
        self._relaxation = Relaxation(self._workload, machine, self._costs)
        self.bound = self._relaxation.bound()
        self._close_enough = self.bound * (_CLOSE_ENOUGH_WITH_RECIPES if recompute else _CLOSE_ENOUGH)
        self._candidates = (
            self._with_recipes() if recompute else self._roundings(self._workload, (), self._relaxation)
        )

    @cached_property
    def first(self) -> _Candidate:
        return next(self._candidates)

    def best(self) -> _Candidate:
        best = self.first
        for _ in range(_SIMULATED_OPS // len(self._workload.seconds) - 1):
            if best.seconds <= self._close_enough:
                break
            if (candidate := next(self._candidates, None)) is None:
                break
            if candidate.beats(best):
                best = candidate
        return best

    def could_beat(self, score: float) -> bool:
        return self._close_enough * self.handicap < score

    def with_recomputation(self) -> _Approach:
        return _Approach(self._lifetimes, self._machine, True, self.early)

    def release(self) -> None:
        """Frees the solvers, which are most of the planner's memory."""
        del self._candidates, self._relaxation

    def _with_recipes(self) -> Iterator[_Candidate]:
        """Recipes change their sources' idle periods, so once they are fixed the rest is chosen again."""
        machine, sizes, searches = self._machine, self._workload.periods.size, []
        for reserve, largest_group in _RECOMPUTINGS:
            chosen = np.flatnonzero(
                self._relaxation.choose(reserve * machine.memory).fates == RECOMPUTE
            ).tolist()
            chosen.sort(key=lambda index: self._costs[index] / sizes[index])
            wanted = map(self._recipes.__getitem__, chosen)
            recipes = recomputation.combine(
                self._lifetimes.trace, wanted, int(largest_group * machine.memory)
            )
            workload = self._lifetimes.workload(recipes)
            search = self._roundings(workload, recipes, Relaxation(workload, machine))
            yield (first := next(search))
            searches.append((first.seconds, search))
        searches.sort(key=lambda pair: pair[0])
        for candidates in zip(*(search for _, search in searches), strict=True):
            yield from candidates

    def _roundings(
        self, workload: Workload, recipes: tuple[Recipe, ...], relaxation: Relaxation
    ) -> Iterator[_Candidate]:
        machine = self._machine
        first, *others = _ROUNDINGS
        # Recipes were chosen with room to spare, so after them the small reserves are the likelier.
        for reserve, slack in (first, *(sorted(others, key=sum) if recipes else others)):
            choice = relaxation.choose(reserve * machine.memory)
            schedule = time_reads(
                workload, machine, make_fit(workload, machine, choice.fates), choice.durations, slack
            )
            yield _Candidate(workload, recipes, schedule, simulate(workload, machine, schedule))


@contextmanager
def _without_collection() -> Iterator[None]:
    """Planning makes millions of tuples, and each collection would walk them and all of PyTorch."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def make_plan(trace: Trace, machine: Machine, *, recompute: bool = True) -> Plan:
    lifetimes = Lifetimes(trace)
    workload = lifetimes.plain
    if workload.demand.max() <= machine.memory:
        nothing = from_moves(workload, ())
        return Plan(machine, (), (), simulate(workload, machine, nothing).prediction, trace.seconds)

    # Where one operator exceeds the memory, evicting everything everywhere would not help.
    approaches, bound = _approaches(
        lifetimes, replace(machine, memory=max(machine.memory, least_memory(workload))), recompute
    )
    chosen, best = _fastest(approaches)
    if machine.host_memory:
        # On a stream, a read that is issued before there is room holds up compute until there is.
        schedule = best.outcome.admitted
        best = best._replace(schedule=schedule, outcome=simulate(best.workload, machine, schedule))
    return Plan(
        machine,
        to_moves(best.workload, best.schedule),
        best.recipes,
        replace(best.outcome.prediction, ideal_seconds=trace.seconds, demand=workload.peak_demand),
        bound,
        chosen.early,
    )


def _fastest(approaches: list[_Approach]) -> tuple[_Approach, _Candidate]:
    """First tries vary, so an approach with a better bound stays in the running after a worse one."""
    leader, *others = sorted(approaches, key=lambda approach: approach.bound * approach.handicap)
    finalists = [leader]
    for other in others:
        score = finalists[0].first.seconds * finalists[0].handicap
        if other.could_beat(score) and other.first.seconds * other.handicap < score:
            finalists.insert(0, other)
        else:
            other.release()
    chosen, best = finalists[0], finalists[0].best()
    for other in finalists[1:]:
        score = best.seconds * chosen.handicap
        if other.could_beat(score) and (candidate := other.best()).seconds * other.handicap < score:
            chosen, best = other, candidate
    for finalist in finalists:
        finalist.release()
    return chosen, best


def least_seconds(trace: Trace, machine: Machine, *, recompute: bool = True) -> float:
    """No plan's step is faster."""
    return _approaches(Lifetimes(trace), machine, recompute)[1]


def _approaches(lifetimes: Lifetimes, machine: Machine, recompute: bool) -> tuple[list[_Approach], float]:
    """Adds mechanisms until little is left to gain. Returns a bound that also holds for those left out."""
    trace, ideal = lifetimes.trace, lifetimes.trace.seconds
    approaches = [_Approach(lifetimes, machine, recompute=False)]

    def bound() -> float:
        return min(approach.bound for approach in approaches)

    def room_to_gain() -> bool:
        return bound() > ideal * _WORTHWHILE

    if recompute:
        if not room_to_gain():
            return approaches, ideal
        approaches.append(approaches[0].with_recomputation())
    recomputing_pays = bound() * _WORTHWHILE < approaches[0].bound
    if not (early := movable_slices(trace)):
        return approaches, bound()
    if not room_to_gain():
        return approaches, ideal
    order = Lifetimes(with_early_slices(trace, early))
    if least_memory(order.plain) <= machine.memory:
        approaches.append(_Approach(order, machine, recomputing_pays, early))
        if recompute and not recomputing_pays:  # it may pay once the update has moved
            if not room_to_gain():
                return approaches, ideal
            approaches.append(approaches[-1].with_recomputation())
    return approaches, bound()
