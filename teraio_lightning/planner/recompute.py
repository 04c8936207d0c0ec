"""Which activations could be made again instead of kept, from what, and at what cost."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from teraio_lightning.planner.lifetimes import Lifetimes, Workload, spread
from teraio_lightning.planner.plan import Recipe
from teraio_lightning.planner.trace import Trace

_LONGEST_RECIPE = 64  # operators; recipes that are each other's sources reach back any distance
_SHORTEST_PERIOD = 8  # operators
_SMALL_SOURCE = 1 / 16  # of the tensor: a source this small is kept alive rather than made again
_NECK = 8  # operators on either side, over which a checkpoint's place is the narrowest


class Cost(NamedTuple):
    """What one recipe takes."""

    seconds: float
    host_seconds: float


class Candidates:
    """A recipe for each activation's longest idle period, and the checkpoints that those recipes need.

    A residual stream dies block by block, so what is made from it would have to be made from the network's
    input. As in gradient checkpointing, it is kept alive instead. `workload` is the step with those kept.
    """

    def __init__(self, lifetimes: Lifetimes) -> None:
        self._lifetimes, self._trace = lifetimes, lifetimes.trace
        self._changes: dict[int, list[int]] = defaultdict(list)
        for position, op in enumerate(self._trace.ops):
            for tensor in op.writes:
                self._changes[tensor].append(position)
        found = (self._recipe(tensor, *period) for tensor, period in self._longest_periods.items())
        recipes = self._worth_their_checkpoints([recipe for recipe in found if recipe])
        self.workload = self._with_checkpoints(recipes)
        periods = self.workload.periods
        keys = zip(periods.tensor.tolist(), periods.start.tolist(), strict=True)
        index_of = {key: index for index, key in enumerate(keys)}
        self.recipes = {index_of[r.tensor, r.after]: r for r in recipes}  # by their periods in `workload`
        self.costs = _costs(self._trace, self.recipes)

    @cached_property
    def _longest_periods(self) -> dict[int, tuple[int, int]]:
        periods, trace = self._lifetimes.plain.periods, self._trace
        lengths = periods.end - periods.start
        activations = np.array([t.kind == "activations" for t in trace.tensors], bool)[periods.tensor]
        usable = np.flatnonzero(
            activations & periods.read_back & (lengths >= _SHORTEST_PERIOD) & (periods.end < len(trace.ops))
        )
        usable = usable[np.argsort(lengths[usable], kind="stable")]
        columns = (column[usable].tolist() for column in (periods.tensor, periods.start, periods.end))
        return {tensor: (start, end) for tensor, start, end in zip(*columns, strict=True)}

    @cached_property
    def _checkpoints(self) -> set[int]:
        """The activations that cross the network's narrowest places, and that operators fan out from."""
        lifetimes, length = self._lifetimes, len(self._trace.ops)
        needed_until, uses = lifetimes.born.copy(), np.zeros_like(lifetimes.born)
        for position, op in enumerate(self._trace.ops):
            for tensor in op.inputs:
                if position <= self._longest_periods.get(tensor, (length,))[0] or self._is_brief(tensor):
                    needed_until[tensor], uses[tensor] = position, uses[tensor] + 1
        activations = np.array([t.kind == "activations" for t in self._trace.tensors], bool)
        passing = np.flatnonzero(activations & (lifetimes.born >= 0) & (needed_until > lifetimes.born))
        width = spread(length, lifetimes.born[passing], needed_until[passing], lifetimes.size[passing])
        least = sliding_window_view(np.pad(width, _NECK, "edge"), 2 * _NECK + 1).min(1)
        necks = np.flatnonzero(width <= least)
        crosses = np.searchsorted(necks, needed_until[passing]) > np.searchsorted(
            necks, lifetimes.born[passing]
        )
        return set(passing[crosses & (uses[passing] > 1) & lifetimes.movable[passing]].tolist())

    def _is_brief(self, tensor: int) -> bool:
        """Whether it dies within the pass that made it, having at most waited for a branch of its block."""
        born, dies = self._trace.tensors[tensor][4:6]
        return born is not None and dies is not None and dies - born <= 2 * _LONGEST_RECIPE

    def _recipe(self, tensor: int, after: int, until: int) -> Recipe | None:
        trace, changes = self._trace, self._changes
        ops: set[int] = set()
        sources: set[int] = set()
        wanted, small = [tensor], trace.tensors[tensor].size * _SMALL_SOURCE
        while wanted:
            made = wanted.pop()
            born = trace.tensors[made].born
            if born is None or born > after or made not in trace.ops[born].outputs:
                return None
            if changes.get(made, (until,))[0] < until:
                return None
            if born in ops:
                continue
            if not trace.ops[born].replayable or len(ops) == _LONGEST_RECIPE:
                return None
            ops.add(born)
            for source in trace.ops[born].inputs:
                record, changed = trace.tensors[source], changes.get(source, ())
                if bisect_right(changed, born) != bisect_left(changed, until):
                    return None
                if record.born is not None and record.born > born:  # left over from the step before
                    return None
                alive = record.dies is None or record.dies >= until
                if alive or record.size <= small or source in self._checkpoints:
                    sources.add(source)
                else:
                    wanted.append(source)
        return Recipe(tensor, after, until, tuple(sorted(ops)), tuple(sorted(sources)))

    def _kept_for(self, recipe: Recipe) -> list[int]:
        dies = self._lifetimes.dies
        return [s for s in recipe.sources if s in self._checkpoints and dies[s] < recipe.until]

    def _worth_their_checkpoints(self, recipes: list[Recipe]) -> list[Recipe]:
        """Without those that keep more alive than they and their like can drop."""
        sizes, freed = self._lifetimes.size, defaultdict[int, int](int)
        for recipe in recipes:
            for source in self._kept_for(recipe):
                freed[source] += sizes[recipe.tensor]
        return [r for r in recipes if all(freed[source] > sizes[source] for source in self._kept_for(r))]

    def _with_checkpoints(self, recipes: list[Recipe]) -> Workload:
        ops, tensors = list(self._trace.ops), list(self._trace.tensors)
        last_use = {s: r.until for r in sorted(recipes, key=lambda r: r.until) for s in self._kept_for(r)}
        if not last_use:
            return self._lifetimes.plain
        for source, until in last_use.items():
            tensors[source] = tensors[source]._replace(dies=until)
            ops[until] = ops[until]._replace(inputs=(*ops[until].inputs, source))
        return Lifetimes(replace(self._trace, ops=tuple(ops), tensors=tuple(tensors))).plain


def _costs(trace: Trace, recipes: dict[int, Recipe]) -> dict[int, Cost]:
    """Alike recipes get their median time, so that timing noise decides nothing.

    Results that one operator makes together share its time.
    """
    alike: dict[object, list[int]] = defaultdict(list)
    for index, recipe in recipes.items():
        shape = trace.tensors[recipe.tensor].size, *(trace.ops[position].name for position in recipe.ops)
        alike[shape, tuple(sorted(trace.tensors[source].size for source in recipe.sources))].append(index)
    costs = {}
    for indices in alike.values():
        typical = median(sum(trace.ops[position].seconds for position in recipes[i].ops) for i in indices)
        costs.update(
            dict.fromkeys(indices, Cost(typical, len(recipes[indices[0]].ops) * trace.replay_seconds))
        )
    for siblings in _made_together(recipes):
        sizes = {index: trace.tensors[recipes[index].tensor].size for index in siblings}
        for index, size in sizes.items():
            costs[index] = Cost._make(seconds * size / sum(sizes.values()) for seconds in costs[index])
    return costs


def all_or_none(trace: Trace, recipes: dict[int, Recipe], chosen: set[int]) -> set[int]:
    """Of results that are made together, since some of them would cost as much as all."""
    for siblings in _made_together(recipes):
        vote = sum(trace.tensors[recipes[i].tensor].size * (1 if i in chosen else -1) for i in siblings)
        (chosen.update if vote > 0 else chosen.difference_update)(siblings)
    return chosen


def _made_together(recipes: dict[int, Recipe]) -> list[list[int]]:
    together = defaultdict(list)
    for index, recipe in recipes.items():
        together[recipe.until, recipe.ops].append(index)
    return [indices for indices in together.values() if len(indices) > 1]


def combine(trace: Trace, chosen: Iterable[Recipe], largest_group: int) -> tuple[Recipe, ...]:
    """Makes recipes work together, given the cheapest first.

    A dropped source must come back before what is made from it. So that one use cannot bring back a
    whole network, a recipe is refused when it would join more than `largest_group` bytes.
    """
    accepted: dict[int, Recipe] = {}
    users: dict[int, list[int]] = defaultdict(list)
    leader: dict[int, int] = {}
    group_size: dict[int, int] = {}

    def group_of(tensor: int) -> int:
        while leader[tensor] != tensor:
            leader[tensor] = leader[leader[tensor]]
            tensor = leader[tensor]
        return tensor

    for recipe in chosen:
        groups = {group_of(other) for other in (*recipe.sources, *users[recipe.tensor]) if other in accepted}
        size = trace.tensors[recipe.tensor].size + sum(group_size[group] for group in groups)
        if size <= largest_group or not groups:
            accepted[recipe.tensor], group_size[recipe.tensor] = recipe, size
            leader.update(dict.fromkeys((*groups, recipe.tensor), recipe.tensor))
            for source in recipe.sources:
                users[source].append(recipe.tensor)

    for recipe in sorted(accepted.values(), key=lambda recipe: -recipe.ops[-1]):
        needs = [accepted[user].until for user in users[recipe.tensor] if user in accepted]
        until = min([recipe.until, *(need for need in needs if need > recipe.after)])
        if until - recipe.after > 1:
            accepted[recipe.tensor] = recipe._replace(until=until)
        else:
            del accepted[recipe.tensor]
    return tuple(accepted.values())
