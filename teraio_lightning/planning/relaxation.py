"""The LP relaxation: a linear program that bounds every plan and says what a good one evicts.

Memory is checked at a few hundred sample operators only, tensors are divisible, and each link is one
queue of bytes. Every real plan is a solution, so the optimum is a lower bound on step time. Periods that
cover the same samples are interchangeable and share their variables, which keeps the program's size
independent of the trace's.

With S the chosen bytes whose period covers sample k, and T the time since the sample before:

    S - unwritten[k] - prefetched[k] >= demand[k] - memory
    unwritten[k]  >= unwritten[k-1]  + bytes that became idle and need a write - write rate * T
    prefetched[k] <= prefetched[k-1] - bytes that fell due + read rate * T

The host tier's link also carries the SSD's bytes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from teraio_lightning.planning.lifetimes import Floats, Ints, Workload
from teraio_lightning.planning.plan import Machine
from teraio_lightning.planning.program import Program
from teraio_lightning.planning.trace import Trace

STAY, SSD, HOST, RECOMPUTE = range(4)
_WRITE, _READ = range(2)

_SAMPLES_A_BATCH, _FEWEST_SAMPLES, _MOST_SAMPLES = 16, 256, 512
_OUTER_SHARE = 1 / 6  # of the fewest samples: the least that the first and the last batch each get
# Seconds of step time that a second of link time is worth. Small, so that they only break ties.
_WRITE_PRICE, _READ_PRICE, _HOST_PRICE = 2e-3, 5e-4, 1e-4
_COST_RESOLUTION = 1.3  # recomputation costs within this factor share a variable
_OVERRUN_PRICE = 1e3  # of exceeding memory where one operator alone does


class _Span(NamedTuple):
    """A period, as the samples see it."""

    first: int
    length: int
    read_back: bool
    cost_class: int | None


class _Decision(NamedTuple):
    """The variables that send one span of a group somewhere, and the periods they decide on."""

    periods: list[int]
    columns: dict[int, list[int]]  # by fate


class Choice(NamedTuple):
    """A solution, rounded to whole tensors."""

    fates: Ints  # of each period
    durations: Floats  # of each operator, with its share of the stalls


class Relaxation:
    """Owns the program for one workload and machine, and its solver."""

    def __init__(
        self, workload: Workload, machine: Machine, costs: Mapping[int, float] | None = None
    ) -> None:
        """`costs` has the seconds that recomputing takes, for the periods that allow it."""
        self._workload, self._machine, self._costs = workload, machine, costs or {}
        self._samples = _choose_samples(workload)
        # In these units the solver's tolerances are far below anything that matters.
        self._bytes = max(machine.memory, 1) / 100
        self._seconds = float(workload.seconds.sum()) / len(self._samples)
        self._program = Program()
        self._prices: dict[int, float] = {}
        self._decisions: list[_Decision] = []
        self._add_samples()
        for (frozen, spans), members in self._groups().items():
            self._add_group(frozen, spans, members)

    def bound(self) -> float:
        """The least seconds that any plan's step can take."""
        values = self._program.solve()
        lost = self._program.objective() - _OVERRUN_PRICE * values[self._overrun].sum()
        return float(self._workload.seconds.sum() + max(lost, 0) * self._seconds)

    def choose(self, reserve: float) -> Choice:
        """The best solution when `reserve` bytes are set aside for tensors being whole."""
        program = self._program
        program.add_costs(self._prices)
        self._prices = {}
        program.set_lower(self._memory_rows, self._excess + reserve / self._bytes)
        values, length = program.solve(), len(self._workload.seconds)
        widths = np.diff(self._samples, prepend=self._samples[-1] - length)
        stalls = np.roll(np.repeat(values[self._stalls] * self._seconds / widths, widths), self._samples[-1])
        return Choice(self._round(values * self._bytes), self._workload.seconds + stalls)

    def _add_samples(self) -> None:
        program, machine, count = self._program, self._machine, len(self._samples)
        clock = np.concatenate([[0], np.cumsum(self._workload.seconds)])
        durations = (
            np.diff(clock[self._samples], prepend=clock[self._samples[-1]] - clock[-1]) / self._seconds
        )
        self._excess = (self._workload.demand[self._samples] - machine.memory) / self._bytes
        self._memory_rows = [program.row(lower=excess) for excess in self._excess]
        self._overrun = [program.column({row: 1}, cost=_OVERRUN_PRICE) for row in self._memory_rows]
        rates = {SSD: (machine.ssd_write, machine.ssd_read)}
        if machine.host_memory:
            rates[HOST] = (machine.host_link, machine.host_link)
        self._rates = {
            tier: [rate * self._seconds / self._bytes for rate in pair] for tier, pair in rates.items()
        }
        self._link_rows = {
            tier: [[program.row(upper=rate * duration) for duration in durations] for rate in pair]
            for tier, pair in self._rates.items()
        }
        # S is a running sum, so that a span touches the rows at its two ends and none between.
        self._sum_rows = {fate: [program.row(0, 0) for _ in range(count)] for fate in (*rates, RECOMPUTE)}
        self._extra_time = [
            {
                rows[k]: -rate
                for tier, pair in self._rates.items()
                for rate, rows in zip(pair, self._link_rows[tier], strict=True)
            }
            for k in range(count)
        ]
        self._stalls = [program.column(entries, cost=1) for entries in self._extra_time]
        for k, memory in enumerate(self._memory_rows):
            following = (k + 1) % count
            for fate, rows in self._sum_rows.items():
                capacity = machine.host_memory / self._bytes if fate == HOST else math.inf
                program.column(
                    {memory: 1, rows[k]: 1} | ({rows[following]: -1} if following else {}), upper=capacity
                )
            for tier in self._link_rows:
                for way, sign in ((_WRITE, -1), (_READ, 1)):
                    queue = self._on_link(tier, way, k, sign) | self._on_link(tier, way, following, -sign)
                    program.column({memory: -1} | ({} if following == k else queue))

    def _on_link(self, tier: int, way: int, sample: int, value: float) -> dict[int, float]:
        return {rows[way][sample]: value for link, rows in self._link_rows.items() if link in (tier, HOST)}

    def _groups(self) -> dict[tuple[bool, tuple[_Span, ...]], list[list[int]]]:
        """Versions that the samples cannot tell apart, each as the list of its periods."""
        periods, count = self._workload.periods, len(self._samples)
        unrolled = np.concatenate([self._samples, self._samples + len(self._workload.seconds)])
        first = np.searchsorted(unrolled, periods.start, "right")
        covered = np.searchsorted(unrolled, periods.end, "left") - first
        seen = np.flatnonzero(covered)
        versions: dict[int, tuple[bool, list[_Span], list[int]]] = {}
        columns = (
            seen,
            first[seen] % count,
            covered[seen],
            *(column[seen] for column in (periods.size, periods.read_back, periods.version, periods.frozen)),
        )
        for index, start, length, size, read_back, version, frozen in zip(
            *(c.tolist() for c in columns), strict=True
        ):
            cost = self._costs.get(index)
            cost_class = (
                None if cost is None else math.floor(math.log(max(cost, 1e-12) / size, _COST_RESOLUTION))
            )
            _, spans, indices = versions.setdefault(version, (frozen, [], []))
            spans.append(_Span(start, length, read_back, cost_class))
            indices.append(index)
        groups = defaultdict(list)
        for frozen, spans, indices in versions.values():
            groups[frozen, tuple(spans)].append(indices)
        return groups

    def _add_group(self, frozen: bool, spans: tuple[_Span, ...], members: list[list[int]]) -> None:
        program, sizes = self._program, self._workload.periods.size
        members.sort(key=lambda indices: -sizes[indices[0]])
        total = sum(int(sizes[indices[0]]) for indices in members) / self._bytes
        written: dict[int, int] = {}  # variables: how much of the group earlier spans have put in each tier
        for position, span in enumerate(spans):
            periods = [indices[position] for indices in members]
            whole, columns = program.row(upper=total), {}
            for tier in self._rates:
                columns[tier] = [self._add_flow(span, tier, {whole: 1}, writes=not frozen)]
                earlier = columns[tier][:1]
                if tier in written:
                    unchanged = program.row(upper=0, entries={written[tier]: -1})
                    columns[tier].append(self._add_flow(span, tier, {whole: 1, unchanged: 1}, writes=False))
                    earlier.append(written[tier])
                if not frozen and position + 1 < len(spans):
                    written[tier] = program.column({program.row(0, 0, dict.fromkeys(earlier, -1)): 1})
            if span.cost_class is not None:
                cost = (
                    min(self._costs[index] / sizes[index] for index in periods) * self._bytes / self._seconds
                )
                due = (span.first + span.length) % len(self._samples)
                entries = {row: value * cost for row, value in self._extra_time[due].items()}
                columns[RECOMPUTE] = [
                    program.column(entries | self._cover(span, RECOMPUTE) | {whole: 1}, cost=cost)
                ]
                self._prices[columns[RECOMPUTE][0]] = _WRITE_PRICE * cost
            self._decisions.append(_Decision(periods, columns))

    def _add_flow(self, span: _Span, tier: int, entries: dict[int, float], *, writes: bool) -> int:
        write_rate, read_rate = self._rates[tier]
        entries |= self._cover(span, tier)
        price = 0.0
        if writes:
            entries |= self._on_link(tier, _WRITE, span.first, 1)
            price += (_WRITE_PRICE if tier == SSD else _HOST_PRICE) / write_rate
        if span.read_back:
            entries |= self._on_link(tier, _READ, (span.first + span.length) % len(self._samples), 1)
            price += (_READ_PRICE if tier == SSD else _HOST_PRICE) / read_rate
        column = self._program.column(entries)
        self._prices[column] = price
        return column

    def _cover(self, span: _Span, fate: int) -> dict[int, float]:
        rows, stop = self._sum_rows[fate], span.first + span.length
        entries: dict[int, float] = defaultdict(float)
        entries[rows[span.first]] -= 1
        if stop > len(rows):
            entries[rows[0]] -= 1
        if stop != len(rows):
            entries[rows[stop % len(rows)]] += 1
        return entries

    def _round(self, amounts: Floats) -> Ints:
        """Turns bytes into whole tensors, largest first, carrying each error into the next choice."""
        periods = self._workload.periods
        sizes, versions = periods.size.tolist(), periods.version.tolist()
        fates = [STAY] * len(sizes)
        copied: dict[int, int] = {}  # the tier that each version was last sent to
        carried = dict.fromkeys((SSD, HOST, RECOMPUTE), 0.0)
        for indices, columns in self._decisions:
            for fate in (RECOMPUTE, SSD, HOST):
                wanted = sum(amounts[column] for column in columns.get(fate, ()))
                if wanted < 1:
                    continue
                free = [index for index in indices if fates[index] == STAY]
                if wanted < sum(sizes[index] for index in free) - 1:
                    free.sort(key=lambda index: _affinity(copied.get(versions[index]), fate))
                    wanted += carried[fate]
                    taken = []
                    for index in free:
                        if sizes[index] <= 2 * wanted:
                            taken.append(index)
                            wanted -= sizes[index]
                    free, carried[fate] = taken, wanted
                for index in free:
                    fates[index] = fate
                if fate != RECOMPUTE:
                    copied.update(dict.fromkeys((versions[index] for index in free), fate))
        return np.array(fates, np.int64)


def _affinity(copied_to: int | None, fate: int) -> int:
    """Low for what already has a copy where it would go, and high for what has one elsewhere."""
    return 1 if copied_to is None else 2 * (copied_to != fate)


def _choose_samples(workload: Workload) -> Ints:
    """The fullest operator of each stretch. Stretches are short where time passes or bytes fall due."""
    periods, length = workload.periods, len(workload.seconds)
    count = min(max(_SAMPLES_A_BATCH * len(workload.trace.batch_starts), _FEWEST_SAMPLES), _MOST_SAMPLES)
    lasting = periods.end - periods.start > length / count
    due = np.bincount(periods.end[lasting] % length, periods.size[lasting], length)
    progress = np.cumsum(workload.seconds / workload.seconds.sum() + due / max(due.sum(), 1))
    marks = np.linspace(0, progress[-1], count, endpoint=False)
    # The update's traffic falls on these two, however many batches lie between.
    starts, least = [*workload.trace.batch_starts, length], int(_FEWEST_SAMPLES * _OUTER_SHARE)
    for start, stop in (starts[:2], starts[-2:]):
        low, high = progress[start] if start else 0, progress[max(stop - 1, start)]
        if np.count_nonzero(inside := (marks >= low) & (marks < high)) < least:
            marks = np.concatenate([marks[~inside], np.linspace(low, high, least, endpoint=False)])
    edges = np.unique(np.searchsorted(progress, marks))
    stretches = zip(edges.tolist(), [*edges[1:].tolist(), length], strict=True)
    samples = np.array([start + int(workload.demand[start:stop].argmax()) for start, stop in stretches])
    return _alike_in_alike_batches(samples, workload.trace)


def _alike_in_alike_batches(samples: Ints, trace: Trace) -> Ints:
    """Otherwise every batch would split the weights into further groups."""
    if len(trace.batch_starts) < 3:
        return samples
    start, stop = trace.batch_starts[1:3]
    names, pattern = [op.name for op in trace.ops], samples[(samples >= start) & (samples < stop)] - start
    for other in trace.batch_starts[2:] if len(pattern) else ():
        if names[other : other + stop - start] == names[start:stop]:
            samples = np.union1d(
                samples[(samples < other) | (samples >= other + stop - start)], pattern + other
            )
    return samples
