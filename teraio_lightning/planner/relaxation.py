"""The LP relaxation: a linear program that bounds every plan and says what a good one evicts.

Memory is checked at a few hundred sample operators only, tensors are divisible, and each link is one
queue of bytes. Every real plan is a solution, so the optimum is a lower bound on step time. Periods that
cover the same samples are interchangeable and share their variables, which keeps the program's size
independent of the trace's.

With S the chosen bytes whose period covers sample k, and T the time since the sample before:

    S - unwritten[k] - prefetched[k] >= demand[k] - memory
    unwritten[k]  >= unwritten[k-1]  + bytes that became idle and need a write - write rate * T
    prefetched[k] <= prefetched[k-1] - bytes that fell due + read rate * T

The host tier's link also carries the SSD's bytes, and a link's two directions may share its time. The step
lasts at least as long as the host takes to launch it, with its moves and recipes. A frozen tensor has one
home: in the host tier it takes its room all the time, so that it is never written again.

Alike batches in the middle of a step are planned as one, which counts as often as it repeats, and must leave
the queues as it found them.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from teraio_lightning.planner.folding import Folding
from teraio_lightning.planner.lifetimes import Floats, Ints, Workload
from teraio_lightning.planner.plan import Machine
from teraio_lightning.planner.program import Program
from teraio_lightning.planner.recompute import Cost

STAY, SSD, HOST, RECOMPUTE = range(4)
_WRITE, _READ = range(2)

_SAMPLES_A_BATCH, _FEWEST_SAMPLES, _MOST_SAMPLES = 16, 192, 512
_OUTER_SHARE = 1 / 6  # of the fewest samples: the least that the first and the last batch each get
# Seconds of step time that a second of link time is worth. Writes wear the drive; the others break ties.
WRITE_PRICE, _READ_PRICE, _HOST_PRICE = 0.03, 5e-4, 1e-4
_RECOMPUTE_PRICE = 2e-3
_COST_RESOLUTION = 1.3  # recomputation costs within this factor share a variable
_LEAST_OVERRUN = 1e-3  # that is no rounding error, in hundredths of the memory
_OVERRUN_PRICE = 1e3  # of exceeding memory where one operator alone does


class _Span(NamedTuple):
    """A period, as the samples see it."""

    first: int
    length: int
    read_back: bool
    cost_class: int | None
    sequel: tuple[_Span, bool] | None = None  # which shares its fate, and whether that needs a write


class _Decision(NamedTuple):
    """The variables that send one span of a group somewhere, and the periods they decide on."""

    periods: list[int]
    columns: dict[int, list[int]]  # by fate


class Bundle(NamedTuple):
    """Periods that can only be recomputed all together: what one call of a checkpointed function saves."""

    periods: list[int]
    cost: Cost


class Choice(NamedTuple):
    """A solution, rounded to whole tensors."""

    fates: Ints  # of each period
    durations: Floats  # of each operator, with its share of the stalls


class Relaxation:
    """Owns the program for one workload and machine, and its solver."""

    def __init__(
        self,
        workload: Workload,
        machine: Machine,
        costs: Mapping[int, Cost] | None = None,
        more_batches: int = 0,
        samples: int = 0,
    ) -> None:
        """`costs` has what recomputing takes, for the periods that allow it."""
        folding = self._folding = Folding(workload, more_batches)
        self.whole, self._workload, self._machine = workload, folding.workload, machine
        costs = costs or {}
        self._costs = {
            short: costs[index] for short, index in enumerate(folding.kept.tolist()) if index in costs
        }
        self._recomputable = list(costs)
        self._samples = _choose_samples(folding.workload, samples or _FEWEST_SAMPLES)
        self._weights = np.ones(len(self._samples))
        if folding.repeats > 1:
            starts = folding.workload.batch_starts
            self._weights[(self._samples >= starts[1]) & (self._samples < starts[2])] = folding.repeats
        # In these units the solver's tolerances are far below anything that matters.
        self._bytes = max(machine.memory, 1) / 100
        self._seconds = float(folding.workload.seconds.sum()) / len(self._samples)
        self._program = Program()
        self._prices: dict[int, float] = {}
        self._capacities: dict[int, float] = {}  # of the links, by row
        self._host_rows: list[int] = []
        self._decisions: list[_Decision] = []
        self._homes: list[tuple[int, list[int]]] = []  # for frozen groups: the variable, a period of each
        self._places: dict[int, tuple[_Span, int]] = {}  # each period's span, and the row of its group's size
        self._add_samples()
        for (frozen, spans, _), members in self._groups().items():
            self._add_group(frozen, spans, members)

    def bound(self) -> float:
        """The least seconds that any plan's step can take."""
        values = self._program.solve()
        if not self._machine.ssd_read and values[self._overrun].max() > _LEAST_OVERRUN:
            return math.inf  # the host tier is too small
        lost = self._program.objective() - _OVERRUN_PRICE * values[self._overrun] @ self._weights
        return float(self._folding.seconds + max(float(lost), 0.0) * self._seconds)

    def add_alternative(self, bundles: list[Bundle]) -> int:
        """Offers to recompute these, all to the same extent. Returns where that stands in a `solve`."""
        program, sizes, kept = self._program, self.whole.periods.size, self._folding.kept
        entries, total = Counter({program.row(upper=1): 1.0}), 0.0
        for periods, cost in bundles:
            dues = []
            for index, short in zip(periods, np.searchsorted(kept, periods).tolist(), strict=True):
                if short in self._places and kept[short] == index:
                    (span, whole), size = self._places[short], sizes[index] / self._bytes
                    entries.update(
                        {
                            row: size * value
                            for row, value in (self._cover(span, RECOMPUTE) | {whole: 1}).items()
                        }
                    )
                    dues.append(span.first + span.length)
            if dues:
                time, price = self._time_of(np.array(cost) / self._seconds, min(dues) % len(self._samples))
                entries.update(time)
                total += price
        self._prices[column := program.column(entries, cost=total)] = _RECOMPUTE_PRICE * total
        return column

    def solve(self, reserve: float, margin: float) -> Floats:
        """The best solution when shares of memory and of the links' time are set aside.

        Tensors are whole, and a link that is planned to be always busy turns each pause into a stall.
        """
        program = self._program
        program.add_costs(self._prices)
        self._prices = {}
        spare, host = (
            size / self._bytes for size in (reserve * self._machine.memory, self._machine.host_memory)
        )
        for row, excess in zip(self._memory_rows, self._excess, strict=True):
            program.set_bounds(row, lower=excess + spare)
        for row in self._host_rows:
            program.set_bounds(row, upper=max(host - spare, host * (1 - reserve)))
        for row, capacity in self._capacities.items():
            program.set_bounds(row, upper=capacity * (1 - margin))
        return program.solve()

    def choose(self, reserve: float, margin: float) -> Choice:
        """Rounds what `solve` gives."""
        values, length = self.solve(reserve, margin), len(self._workload.seconds)
        widths = np.diff(self._samples, prepend=self._samples[-1] - length)
        stalls = np.roll(np.repeat(values[self._stalls] * self._seconds / widths, widths), self._samples[-1])
        fates = np.append(self._round(values * self._bytes), STAY)[self._folding.period_of]
        impossible = fates == RECOMPUTE
        impossible[self._recomputable] = False
        fates[impossible] = STAY
        return Choice(fates, self.whole.seconds + stalls[self._folding.position_of])

    def _add_samples(self) -> None:
        program, machine, count = self._program, self._machine, len(self._samples)
        clock = np.concatenate([[0], np.cumsum(self._workload.seconds)])
        durations = (
            np.diff(clock[self._samples], prepend=clock[self._samples[-1]] - clock[-1]) / self._seconds
        )
        self._excess = (self._workload.demand[self._samples] - machine.memory) / self._bytes
        self._memory_rows = [program.row(lower=excess) for excess in self._excess]
        self._overrun = [
            program.column({row: 1}, cost=_OVERRUN_PRICE * weight)
            for row, weight in zip(self._memory_rows, self._weights, strict=True)
        ]
        cap = (machine.write_cap or 0) * self._seconds / self._bytes
        self._cap_row = program.row(upper=cap * float(durations @ self._weights) if cap else math.inf)
        launches = self._workload.host_seconds.sum() / self._workload.seconds.sum()
        self._launch_row = program.row(upper=max(1 - launches, 0) * float(durations @ self._weights))
        rates = {SSD: (machine.ssd_write, machine.ssd_read)} if machine.ssd_read else {}
        if machine.host_memory:
            rates[HOST] = (machine.host_link, machine.host_link)
        self._rates = {
            tier: [rate * self._seconds / self._bytes for rate in pair] for tier, pair in rates.items()
        }
        self._link_rows = {
            tier: [[self._add_link_row(rate * duration) for duration in durations] for rate in pair]
            for tier, pair in self._rates.items()
        }
        duplexes = {SSD: machine.ssd_duplex, HOST: machine.host_duplex}
        self._duplex_rows = {
            tier: [self._add_link_row(duplexes[tier] * duration) for duration in durations]
            for tier in rates
            if duplexes[tier] < 2
        }
        # S is a running sum, so that a span touches the rows at its two ends and none between.
        self._sum_rows = {fate: [program.row(0, 0) for _ in range(count)] for fate in (*rates, RECOMPUTE)}
        self._extra_time = [
            {
                rows[k]: -rate
                for tier, pair in self._rates.items()
                for rate, rows in zip(pair, self._link_rows[tier], strict=True)
            }
            | {rows[k]: -duplexes[tier] for tier, rows in self._duplex_rows.items()}
            | {self._cap_row: -cap * self._weights[k], self._launch_row: -self._weights[k]}
            for k in range(count)
        ]
        self._stalls = [program.column(*pair) for pair in zip(self._extra_time, self._weights, strict=True)]
        queues: list[list[int]] = [[] for _ in self._samples]
        for k, memory in enumerate(self._memory_rows):
            following = (k + 1) % count
            for fate, rows in self._sum_rows.items():
                away = program.column({memory: 1, rows[k]: 1} | ({rows[following]: -1} if following else {}))
                if fate == HOST:
                    self._host_rows.append(
                        program.row(upper=machine.host_memory / self._bytes, entries={away: 1})
                    )
            for tier in self._link_rows:
                for way, sign in ((_WRITE, -1), (_READ, 1)):
                    queue = self._on_link(tier, way, k, sign) | self._on_link(tier, way, following, -sign)
                    queues[k].append(program.column({memory: -1} | ({} if following == k else queue)))
        self._homes_row = program.row(0, 0)
        program.column({self._homes_row: -1} | dict.fromkeys(self._host_rows, 1))
        if len(repeated := np.flatnonzero(self._weights > 1)):
            for before, after in zip(queues[repeated[0] - 1], queues[repeated[-1]], strict=True):
                program.row(0, 0, {before: 1, after: -1})

    def _add_link_row(self, capacity: float) -> int:
        self._capacities[row := self._program.row(upper=capacity)] = capacity
        return row

    def _on_link(self, tier: int, way: int, sample: int, value: float) -> dict[int, float]:
        entries = {}
        for link in self._link_rows.keys() & {tier, HOST}:
            entries[self._link_rows[link][way][sample]] = value
            if link in self._duplex_rows:
                entries[self._duplex_rows[link][sample]] = value / self._rates[link][way]
        return entries

    def _groups(self) -> dict[tuple[bool, tuple[_Span, ...], int], list[list[int]]]:
        """Versions that the samples cannot tell apart, each as the list of its periods."""
        periods, count = self._workload.periods, len(self._samples)
        unrolled = np.concatenate([self._samples, self._samples + len(self._workload.seconds)])
        first = np.searchsorted(unrolled, periods.start, "right")
        covered = np.searchsorted(unrolled, periods.end, "left") - first
        sequels = {
            index: (
                _Span(
                    int(first[sequel]) % count, int(covered[sequel]), bool(periods.read_back[sequel]), None
                ),
                bool(periods.version[sequel] != periods.version[index]),
            )
            for index, sequel in self._folding.sequels.items()
            if covered[sequel]
        }
        seen = np.setdiff1d(np.flatnonzero(covered), list(self._folding.sequels.values()))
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
                None
                if cost is None
                else math.floor(math.log(max(cost.seconds, 1e-12) / size, _COST_RESOLUTION))
            )
            _, spans, indices = versions.setdefault(version, (frozen, [], []))
            spans.append(_Span(start, length, read_back, cost_class, sequels.get(index)))
            indices.append(index)
        # A move takes the host as long for a small tensor as for a large one, so sizes matter if it is busy.
        workload, groups = self._workload, defaultdict(list)
        is_busy = (
            workload.host_seconds.sum() + len(seen) * workload.trace.move_seconds > workload.seconds.sum()
        )
        for frozen, spans, indices in versions.values():
            size_class = int(periods.size[indices[0]]).bit_length() // 2 if is_busy else 0
            groups[frozen, tuple(spans), size_class].append(indices)
        return groups

    def _add_group(self, frozen: bool, spans: tuple[_Span, ...], members: list[list[int]]) -> None:
        program, sizes = self._program, self._workload.periods.size
        members.sort(key=lambda indices: -sizes[indices[0]])
        total = sum(int(sizes[indices[0]]) for indices in members) / self._bytes
        written: dict[int, int] = {}  # variables: how much of the group earlier spans have put in each tier
        home = None  # the variable for how much of a frozen group lives in the host tier
        if frozen and len(self._rates) == 2:
            home = program.column({self._homes_row: 1})
            self._homes.append((home, [indices[0] for indices in members]))
        for position, span in enumerate(spans):
            periods = [indices[position] for indices in members]
            whole, columns = program.row(upper=total), {}
            self._places.update(dict.fromkeys(periods, (span, whole)))
            add_flow = partial(self._add_flow, span, moves=len(members) / total, has_home=home is not None)
            for tier in self._rates:
                rows = {whole: 1.0}
                if home is not None:
                    upper, sign = (0, -1) if tier == HOST else (total, 1)
                    rows[program.row(upper=upper, entries={home: sign})] = 1
                columns[tier] = [add_flow(tier, rows, writes=not frozen)]
                earlier = columns[tier][:1]
                if tier in written:
                    unchanged = program.row(upper=0, entries={written[tier]: -1})
                    columns[tier].append(add_flow(tier, {whole: 1, unchanged: 1}, writes=False))
                    earlier.append(written[tier])
                if not frozen and position + 1 < len(spans):
                    written[tier] = program.column({program.row(0, 0, dict.fromkeys(earlier, -1)): 1})
            if span.cost_class is not None:
                cheapest = min(periods, key=lambda index: self._costs[index].seconds / sizes[index])
                entries, cost = self._time_of(
                    np.array(self._costs[cheapest]) / sizes[cheapest] * self._bytes / self._seconds,
                    (span.first + span.length) % len(self._samples),
                )
                columns[RECOMPUTE] = [
                    program.column(entries | self._cover(span, RECOMPUTE) | {whole: 1}, cost=cost)
                ]
                self._prices[columns[RECOMPUTE][0]] = _RECOMPUTE_PRICE * cost
            self._decisions.append(_Decision(periods, columns))

    def _time_of(self, cost: Floats, due: int) -> tuple[dict[int, float], float]:
        """The entries and the price of a `Cost`, in the program's units, that is spent before that sample."""
        seconds, launches = cost.tolist()
        entries = {row: value * seconds for row, value in self._extra_time[due].items()}
        entries[self._launch_row] += launches * self._weights[due]
        return entries, seconds * self._weights[due]

    def _add_flow(
        self, span: _Span, tier: int, rows: dict[int, float], *, writes: bool, moves: float, has_home: bool
    ) -> int:
        """`moves` is how many tensors one unit of the flow is. With a home, its room is counted there."""
        write_rate, read_rate = self._rates[tier]
        entries, price = Counter(rows), 0.0
        for part, written in filter(None, [(span, writes), span.sequel]):
            entries.update(self._cover(part, SSD if has_home else tier))
            launches = moves * self._workload.trace.move_seconds / self._seconds * self._weights[part.first]
            entries[self._launch_row] += launches
            if written:
                weight = self._weights[part.first]
                entries.update(self._on_link(tier, _WRITE, part.first, 1))
                entries[self._cap_row] += weight * (tier == SSD)
                price += weight * (WRITE_PRICE if tier == SSD else _HOST_PRICE) / write_rate
            if part.read_back:
                due = (part.first + part.length) % len(self._samples)
                entries.update(self._on_link(tier, _READ, due, 1))
                price += self._weights[due] * (_READ_PRICE if tier == SSD else _HOST_PRICE) / read_rate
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
        carried: dict[tuple[int, bool], float] = defaultdict(float)  # by fate, and whether frozen
        # Only a part of a tensor can be back in time if its period is brief, and that is not rounded up.
        clock = np.cumsum(np.tile(self._workload.seconds, 3)) / self._seconds
        idle = (clock[periods.end - 1] - clock[periods.start]) * self._bytes
        is_brief = {RECOMPUTE: idle < 0} | {
            tier: idle * rates[_READ] < 2 * periods.size for tier, rates in self._rates.items()
        }
        homes, room = {}, 0.0  # of frozen versions
        for column, indices in self._homes:
            room += amounts[column]
            for index in indices:
                homes[versions[index]] = HOST if sizes[index] <= 2 * room else SSD
                room -= sizes[index] * (homes[versions[index]] == HOST)
        for indices, columns in self._decisions:
            for fate in (RECOMPUTE, SSD, HOST):
                wanted = sum(amounts[column] for column in columns.get(fate, ()))
                if wanted < 1:
                    continue
                free = [i for i in indices if fates[i] == STAY and homes.get(versions[i], fate) == fate]
                if wanted < sum(sizes[index] for index in indices if fates[index] == STAY) - 1:
                    free.sort(key=lambda index: _affinity(copied.get(versions[index]), fate))
                    kind, taken = (fate, bool(periods.frozen[indices[0]])), []
                    wanted += carried[kind]
                    # Writes under a cap are rounded down, and all else to the nearest.
                    rounding = 1 if kind == (SSD, False) and self._machine.write_cap else 2
                    for index in free:
                        if sizes[index] <= (1 if is_brief[fate][index] else rounding) * wanted:
                            taken.append(index)
                            wanted -= sizes[index]
                    free, carried[kind] = taken, wanted
                else:  # all leave, each for its home
                    free = [index for index in indices if fates[index] == STAY]
                for index in free:
                    fates[index] = homes.get(versions[index], fate)
                if fate != RECOMPUTE:
                    copied.update(dict.fromkeys((versions[index] for index in free), fate))
        return np.array(fates, np.int64)


def _affinity(copied_to: int | None, fate: int) -> int:
    """Low for what already has a copy where it would go, and high for what has one elsewhere."""
    return 1 if copied_to is None else 2 * (copied_to != fate)


def _choose_samples(workload: Workload, fewest: int) -> Ints:
    """The fullest operator of each stretch. Stretches are short where time passes or bytes fall due."""
    periods, length = workload.periods, len(workload.seconds)
    count = min(max(_SAMPLES_A_BATCH * len(workload.batch_starts), fewest), _MOST_SAMPLES)
    lasting = periods.end - periods.start > length / count
    due = np.bincount(periods.end[lasting] % length, periods.size[lasting], length)
    progress = np.cumsum(workload.seconds / workload.seconds.sum() + due / max(due.sum(), 1))
    marks = np.linspace(0, progress[-1], count, endpoint=False)
    # The update's traffic falls on these two, however many batches lie between.
    starts, least = [*workload.batch_starts, length], int(fewest * _OUTER_SHARE)
    for start, stop in (starts[:2], starts[-2:]):
        low, high = progress[start] if start else 0, progress[max(stop - 1, start)]
        if np.count_nonzero(inside := (marks >= low) & (marks < high)) < least:
            marks = np.concatenate([marks[~inside], np.linspace(low, high, least, endpoint=False)])
    edges = np.unique(np.searchsorted(progress, marks))
    stretches = zip(edges.tolist(), [*edges[1:].tolist(), length], strict=True)
    samples = np.array([start + int(workload.demand[start:stop].argmax()) for start, stop in stretches])
    # A repeated batch is compared with the one before it where they end.
    return np.union1d(samples, [start - 1 for start in starts[1:3] if start > 0] * (len(starts) == 4)).astype(
        int
    )
