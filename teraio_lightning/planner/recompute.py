"""Which activations could be made again instead of kept, from what, and at what cost."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from statistics import median

import numpy as np

from teraio_lightning.planner.lifetimes import Workload
from teraio_lightning.planner.plan import Recipe
from teraio_lightning.planner.trace import Trace

_LONGEST_RECIPE = 12  # operators
_SHORTEST_PERIOD = 8  # operators
_SMALL_SOURCE = 1 / 16  # of the tensor: a source this small is kept alive rather than made again


def candidates(workload: Workload) -> dict[int, Recipe]:
    """A recipe for each activation's longest idle period, by the period's index."""
    trace, periods = workload.trace, workload.periods
    changes: dict[int, list[int]] = defaultdict(list)
    for position, op in enumerate(trace.ops):
        for tensor in op.writes:
            changes[tensor].append(position)
    lengths = periods.end - periods.start
    usable = np.flatnonzero(
        periods.read_back & (lengths >= _SHORTEST_PERIOD) & (periods.end < len(trace.ops))
    )
    usable = usable[np.array([t.kind == "activations" for t in trace.tensors], bool)[periods.tensor[usable]]]
    usable = usable[np.argsort(lengths[usable], kind="stable")]
    longest = dict(zip(periods.tensor[usable].tolist(), usable.tolist(), strict=True))
    recipes = {}
    for tensor, index in longest.items():
        recipe = _recipe(trace, changes, tensor, int(periods.start[index]), int(periods.end[index]))
        if recipe:
            recipes[index] = recipe
    return recipes


def _recipe(
    trace: Trace, changes: dict[int, list[int]], tensor: int, after: int, until: int
) -> Recipe | None:
    ops: set[int] = set()
    sources: set[int] = set()
    wanted = [tensor]
    while wanted:
        made = wanted.pop()
        born = trace.tensors[made].born
        if born is None or born > after or made not in trace.ops[born].outputs:
            return None
        if changes.get(made, (until,))[0] < until:
            return None
        if not trace.ops[born].replayable or len(ops) == _LONGEST_RECIPE:
            return None
        if born in ops:
            continue
        ops.add(born)
        for source in trace.ops[born].inputs:
            record, changed = trace.tensors[source], changes.get(source, ())
            if bisect_right(changed, born) != bisect_left(changed, until):
                return None
            if record.born is not None and record.born > born:  # left over from the step before
                return None
            alive = record.dies is None or record.dies >= until
            if alive or record.size <= trace.tensors[tensor].size * _SMALL_SOURCE:
                sources.add(source)
            else:
                wanted.append(source)
    return Recipe(tensor, after, until, tuple(sorted(ops)), tuple(sorted(sources)))


def costs(trace: Trace, recipes: dict[int, Recipe]) -> dict[int, float]:
    """Seconds for each recipe. Alike ones get their median, so that timing noise decides nothing.

    Results that one operator makes together share its time.
    """
    alike: dict[object, list[int]] = defaultdict(list)
    for index, recipe in recipes.items():
        producers = [trace.ops[position] for position in recipe.ops]
        shape = tuple((op.name, *(trace.tensors[t].size for t in op.inputs + op.outputs)) for op in producers)
        alike[shape].append(index)
    seconds = {}
    for indices in alike.values():
        typical = median(sum(trace.ops[position].seconds for position in recipes[i].ops) for i in indices)
        seconds.update(dict.fromkeys(indices, typical))
    for siblings in _made_together(recipes):
        sizes = {index: trace.tensors[recipes[index].tensor].size for index in siblings}
        for index, size in sizes.items():
            seconds[index] *= size / sum(sizes.values())
    return seconds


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
