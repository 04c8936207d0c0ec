"""Memory demand and idle periods, as arrays that the planner and the simulator work on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from teraio_lightning.planner.plan import Recipe
from teraio_lightning.planner.trace import Trace

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Periods(NamedTuple):
    """Each is idle during the operators strictly between `start` and `end`.

    They are sorted by version, and within one by time.
    """

    tensor: Ints
    size: Ints
    start: Ints  # below the step's length
    end: Ints
    read_back: Flags  # false where the period ends in the tensor's death
    version: Ints  # equal for periods between which the tensor does not change
    frozen: Flags  # the tensor never changes, so it is written once and for all


@dataclass(frozen=True)
class Workload:
    """A step as arrays, with its recipes applied."""

    trace: Trace
    seconds: Floats  # of each operator, recomputation before it included
    demand: Ints  # at each operator if nothing moves, less what is dormant or dropped
    periods: Periods
    dormant: int  # bytes that the step never uses: they can leave once and stay away
    peak_demand: int  # with everything resident
    recomputed: int
    batch_starts: tuple[int, ...]
    host_seconds: Floats  # to launch each operator, likewise


def spread(length: int, first: Ints, stop: Ints, amount: Ints) -> Ints:
    """Sums amounts over ranges of operators, which may wrap around the step once."""
    steps = np.zeros(2 * length + 2, np.int64)
    np.add.at(steps, first, amount)
    np.subtract.at(steps, stop, amount)
    total = np.cumsum(steps)
    return total[:length] + total[length : 2 * length]


class Lifetimes:
    """The trace's tensors and their uses, from which a workload follows for any choice of recipes."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        tensors = trace.tensors
        self.seconds = np.array([op.seconds for op in trace.ops], float)
        self.size = np.array([t.size for t in tensors], np.int64)
        self.movable = np.array([t.movable for t in tensors], bool)
        self.born = np.array([-1 if t.born is None else t.born for t in tensors], np.int64)
        self.dies = np.array([-1 if t.dies is None else t.dies for t in tensors], np.int64)
        self._reads = _flatten([op.inputs for op in trace.ops])
        self._writes = _flatten([op.writes + op.outputs for op in trace.ops])
        used = np.zeros(len(tensors), bool)
        used[self._reads[0]] = True
        self.dormant = (self.born < 0) & ~used & self.movable

    def demand(self, chosen: Flags, dies: Ints | None = None) -> Ints:
        """Bytes of the chosen tensors that are allocated at each operator."""
        dies = self.dies if dies is None else dies
        mortal = chosen & (self.born >= 0)
        lasting = int(self.size[chosen & ~mortal].sum())
        return lasting + spread(len(self.seconds), self.born[mortal], dies[mortal] + 1, self.size[mortal])

    @cached_property
    def plain(self) -> Workload:
        return self.workload(())

    def workload(self, recipes: Sequence[Recipe]) -> Workload:
        length, ops = len(self.seconds), self.trace.ops
        seconds, dies, scratch = self.seconds.copy(), self.dies.copy(), np.zeros(length, np.int64)
        host_seconds = np.array(self.trace.launches)
        together: dict[tuple[int, tuple[int, ...]], int] = defaultdict(int)  # results of one operator
        for recipe in recipes:
            together[recipe.until, recipe.ops] += int(self.size[recipe.tensor])
        for (until, replayed), size in together.items():
            seconds[until] += sum(ops[index].seconds for index in replayed)
            host_seconds[until] += len(replayed) * self.trace.replay_seconds
            made = sum(self.size[tensor] for index in replayed for tensor in ops[index].outputs)
            scratch[until] = max(scratch[until], made - size)
        for recipe in recipes:
            for source in recipe.sources:
                if dies[source] >= 0:
                    dies[source] = max(dies[source], recipe.until)
        dropped, after, due = (np.array([r[field] for r in recipes], np.int64) for field in range(3))
        source, recipe_of = _flatten([recipe.sources for recipe in recipes])
        reads = np.concatenate([self._reads, [source, due[recipe_of]]], axis=1)
        writes = np.concatenate([self._writes, [dropped, due]], axis=1)
        periods = self._periods(reads, writes, dies)
        free = np.isin(periods.tensor * length + periods.start, dropped * length + after)
        absent = spread(length, after + 1, due, self.size[dropped])
        return Workload(
            trace=self.trace,
            seconds=seconds,
            demand=self.demand(~self.dormant, dies) + scratch - absent,
            periods=Periods(*(column[~free] for column in periods)),  # type: ignore[arg-type]
            dormant=int(self.size[self.dormant].sum()),
            peak_demand=int(self.demand(np.ones(len(self.size), bool)).max()),
            recomputed=int(self.size[dropped].sum()),
            batch_starts=self.trace.batch_starts,
            host_seconds=host_seconds,
        )

    def _periods(self, reads: Ints, writes: Ints, dies: Ints) -> Periods:
        length = len(self.seconds)
        tensor, at = np.concatenate([reads, writes], axis=1)
        changes = np.arange(len(tensor)) >= reads.shape[1]
        # Each tensor's uses are unrolled from its birth or, if it outlasts the step, from its first change.
        origin = np.full(len(self.size), length)
        np.minimum.at(origin, writes[0], writes[1])
        frozen = (origin == length) & (self.born < 0)
        origin = np.where(self.born >= 0, self.born, origin % length)
        at = at + length * (at < origin[tensor])
        order = np.lexsort((~changes, at, tensor))
        order = order[self.movable[tensor[order]]]
        tensor, at, changes = tensor[order], at[order], changes[order]

        first = np.diff(tensor, prepend=-1) != 0
        last = np.diff(tensor, append=-1) != 0
        mortal = self.born[tensor] >= 0
        end = np.roll(at, -1)
        end[last] = np.where(mortal[last], dies[tensor[last]] + 1, at[first] + length)
        version = np.cumsum(first | changes)
        idle = np.flatnonzero(end - at > 1)
        shift = at // length * length
        columns = (
            tensor,
            self.size[tensor],
            at - shift,
            end - shift,
            ~(last & mortal),
            version,
            frozen[tensor],
        )
        return Periods(*(column[idle] for column in columns))


def _flatten(rows: list[tuple[int, ...]]) -> Ints:
    """Two rows: every entry, and the index of the tuple it came from."""
    entries = np.fromiter(chain.from_iterable(rows), np.int64)
    return np.stack([entries, np.repeat(np.arange(len(rows)), [len(row) for row in rows])])
