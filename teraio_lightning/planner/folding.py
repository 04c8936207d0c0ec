"""A step of many alike batches as three: the first, one that stands for all in the middle, and the last."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from teraio_lightning.planner.lifetimes import Ints, Periods, Workload


class Folding:
    """Owns the short workload, and where each operator and period of the whole one lies in it."""

    def __init__(self, whole: Workload, more_batches: int = 0) -> None:
        """With `more_batches`, it stands for a step with that many more of the middle ones."""
        self.seconds = float(whole.seconds.sum())
        periods, length = whole.periods, len(whole.seconds)
        self.workload, self.repeats = whole, 1  # of its second batch
        self.position_of, self.period_of = np.arange(length), np.arange(len(periods.size))
        self.kept = self.period_of  # the periods that the short workload has
        # For each period that leads into the second batch, the one that leads out of it. They share a fate.
        self.sequels: dict[int, int] = {}
        starts = whole.batch_starts
        if not _middle_is_alike(whole):
            return
        width, cut = starts[2] - starts[1], starts[-1] - starts[2]
        inside = (self.position_of >= starts[2]) & (self.position_of < starts[-1])
        self.position_of = np.where(
            inside,
            starts[1] + (self.position_of - starts[1]) % width,
            self.position_of - cut * (self.position_of >= starts[-1]),
        )
        # What the second batch leaves to the third goes to the last, which takes the third's place.
        as_end = np.where(inside, self.position_of + width, self.position_of)
        self.kept = np.flatnonzero(~inside[periods.start])
        short = Periods(*(column[self.kept] for column in periods))  # type: ignore[arg-type]
        end = as_end[short.end % length] + short.end // length * (length - cut)
        short = short._replace(start=self.position_of[short.start], end=end)
        into, out = (np.flatnonzero((short.start < edge) & (end >= edge)) for edge in starts[1:3])
        leaving = dict(zip(short.tensor[out].tolist(), out.tolist(), strict=True))
        pairs = zip(into.tolist(), map(leaving.get, short.tensor[into].tolist()), strict=True)
        self.sequels = {first: second for first, second in pairs if second not in (None, first)}
        deciding = np.append(np.arange(len(self.kept)), -1)
        deciding[list(self.sequels.values())] = list(self.sequels)
        self.period_of = deciding[_counterparts(periods, self.position_of, self.kept)]
        self.repeats = len(starts) - 2 + more_batches
        self.seconds += more_batches * float(whole.seconds[starts[1] : starts[2]].sum())
        self.workload = replace(
            whole,
            seconds=whole.seconds[~inside],
            demand=whole.demand[~inside],
            periods=short,
            host_seconds=whole.host_seconds[~inside],
            batch_starts=starts[:3],
        )


def _middle_is_alike(workload: Workload) -> bool:
    starts, ops = workload.batch_starts, workload.trace.ops
    if len(starts) < 4 or len(set(np.diff(starts[1:]))) > 1 or not starts[0] < starts[1] < starts[2]:
        return False
    names = [op.name for op in ops[starts[1] : starts[-1]]]
    return names == names[: starts[2] - starts[1]] * (len(starts) - 2)


def _counterparts(periods: Periods, position_of: Ints, kept: Ints) -> Ints:
    """For each period, the kept one that begins at the same operator of its batch; -1 if there is none."""
    order = np.lexsort((periods.tensor, periods.size, periods.end, periods.start))
    starts = periods.start[order]
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - np.searchsorted(starts, starts)
    ranks = int(rank.max(initial=0)) + 1
    keys = position_of[periods.start] * ranks + rank
    table = np.full(len(position_of) * ranks, -1)
    table[keys[kept]] = np.arange(len(kept))
    return table.take(keys)
