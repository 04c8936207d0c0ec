"""When to issue each read: late enough to leave room for writes, early enough to absorb jitter."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from teraio_lightning.planner.lifetimes import Floats, Ints, Workload, spread
from teraio_lightning.planner.plan import Machine
from teraio_lightning.planner.relaxation import HOST, SSD, STAY
from teraio_lightning.planner.schedule import Schedule, away

_JITTER = 0.5  # how much slower than planned a link may be, where there is room to allow for it
_LEAD = 1 / 8  # of a batch, times the slack
_LARGE, _NOTABLE_STALL = 1 / 32, 0.005  # of the memory, and of the step


def time_reads(
    workload: Workload, machine: Machine, fates: Ints, durations: Floats, slack: float
) -> Schedule:
    """Reads get the room that they need with `slack` first, and then whatever unfinished writes leave."""
    periods, length = workload.periods, len(durations)
    clock = np.concatenate([[0], np.cumsum(np.tile(durations, 3))])
    fates, fetch_at = admit_reads(
        workload, machine, fates, _latest_reads(workload, machine, fates, clock, slack)
    )
    gone = np.minimum(_writes_end(workload, machine, fates, clock), fetch_at)
    chosen = fates != STAY
    room = (
        machine.memory
        - workload.demand
        + spread(length, gone[chosen], fetch_at[chosen], periods.size[chosen])
    )
    wanted = np.maximum(_latest_reads(workload, machine, fates, clock, _JITTER), gone + 1)
    early = _bring_forward(workload, fates, fetch_at, wanted, room)
    return Schedule(fates, _with_gaps_for_the_drive(workload, machine, fates, early, clock, slack))


def room_for_late_reads(workload: Workload, machine: Machine, fates: Ints, stalls: Floats) -> Ints:
    """What must be free at each operator, for the large tensors that compute has waited for to come in time.

    The LP lets a tensor return in parts. A whole one needs all its room from the start of its read, and an
    embedding may be larger than the reserve which covers that for the others.
    """
    periods, length = workload.periods, len(workload.seconds)
    reserve, has_waited = int(machine.memory * _LARGE), stalls > workload.seconds.sum() * _NOTABLE_STALL
    late = (fates != STAY) & periods.read_back & (periods.size > reserve) & has_waited[periods.end % length]
    clock = np.concatenate([[0], np.cumsum(np.tile(workload.seconds, 2))])
    sizes, ends = periods.size[late], periods.end[late]
    starts = clock[ends] - sizes / np.where(fates[late] == SSD, machine.ssd_read, machine.host_link)
    first = np.maximum(np.searchsorted(clock, starts, "right") - 1, periods.start[late] + 1)
    taken = spread(length, first, ends, sizes)
    return taken + reserve * (taken > 0)  # since the others' reads go on meanwhile


def admit_reads(workload: Workload, machine: Machine, fates: Ints, wanted: Ints) -> Schedule:
    """Delays each read until its bytes fit from then on, and cancels moves that would never be away."""
    periods = workload.periods
    room = machine.memory - workload.demand + away(workload, fates != STAY)
    fetch_at = _bring_forward(workload, fates, periods.end, np.maximum(wanted, periods.start + 1), room)
    useless = fetch_at == periods.start + 1
    return Schedule(np.where(useless, STAY, fates), np.where(useless, periods.end, fetch_at))


def _latest_reads(workload: Workload, machine: Machine, fates: Ints, clock: Floats, slack: float) -> Ints:
    """When to issue each read so that it is on time, were links slower and deadlines nearer by `slack`."""
    periods, length = workload.periods, len(workload.seconds)
    lead = slack * _LEAD * clock[length] / len(workload.trace.batch_starts)
    fetch_at = periods.end.copy()
    for tier, rate in ((SSD, machine.ssd_read), (HOST, machine.host_link)):
        chosen = np.flatnonzero((fates == tier) & periods.read_back)
        chosen = chosen[np.argsort(periods.end[chosen] % length, kind="stable")]
        # Two steps' reads, packed backwards from their deadlines; the first step's feel the second's.
        due = periods.end[chosen] % length + length
        deadlines = clock[np.concatenate([due, due + length])] - lead
        busy = np.cumsum(np.tile(periods.size[chosen] * (1 + slack) / rate, 2))
        finish = np.minimum.accumulate((deadlines - busy)[::-1])[::-1] + busy
        begin = (finish - np.diff(busy, prepend=0))[: len(chosen)]
        fetch_at[chosen] -= due - (np.searchsorted(clock, begin, "right") - 1)
    return fetch_at


def _with_gaps_for_the_drive(
    workload: Workload, machine: Machine, fates: Ints, fetch_at: Ints, clock: Floats, slack: float
) -> Ints:
    """Spaces out the host tier's reads, where they are then still on time.

    After a peak of memory many would start at once. A copy engine stays with a stream that has copies ready,
    so what the drive has read would wait behind them all, although it is needed sooner.
    """
    periods, length, rate = workload.periods, len(workload.seconds), machine.host_link - machine.ssd_read
    if rate <= 0 or not (periods.read_back & (fates == SSD)).any():
        return fetch_at
    latest = _latest_reads(workload, replace(machine, host_link=rate), fates, clock, slack)
    chosen = np.flatnonzero((fates == HOST) & periods.read_back)
    chosen = chosen[np.lexsort((periods.end[chosen] - fetch_at[chosen], fetch_at[chosen] % length))]
    issued, seconds = fetch_at[chosen] % length, periods.size[chosen] / rate
    ahead = np.cumsum(seconds) - seconds
    starts = np.maximum.accumulate(clock[issued] - ahead) + ahead
    spaced = fetch_at.copy()
    spaced[chosen] += np.searchsorted(clock, starts, "right") - 1 - issued
    return np.maximum(np.minimum(spaced, latest), fetch_at)


def _writes_end(workload: Workload, machine: Machine, fates: Ints, clock: Floats) -> Ints:
    """The first operator for which each period's memory is free."""
    periods, length = workload.periods, len(workload.seconds)
    gone = periods.start + 1
    for tier, rate in ((SSD, machine.ssd_write), (HOST, machine.host_link)):
        chosen = np.flatnonzero((fates == tier) & ~periods.frozen)
        chosen = chosen[np.diff(periods.version[chosen], prepend=-1) != 0]  # the others find a copy there
        chosen = chosen[np.argsort(gone[chosen], kind="stable")]
        issued = clock[np.concatenate([gone[chosen], gone[chosen] + length])]
        seconds = np.tile(periods.size[chosen] / rate, 2)
        busy = np.cumsum(seconds)
        finish = np.maximum.accumulate(issued - busy + seconds) + busy
        gone[chosen] = np.searchsorted(clock, finish[len(chosen) :]) - length
    return gone


def _bring_forward(workload: Workload, fates: Ints, fetch_at: Ints, wanted: Ints, room: Ints) -> Ints:
    """Moves reads towards where they are wanted, the first due first, as far as `room` lasts."""
    periods, length = workload.periods, len(room)
    # Nothing is brought forward across the fullest operator, so that is where the step is cut open.
    cut = int(room.argmin())
    room = np.roll(room, -cut)
    chosen = np.flatnonzero((fates != STAY) & periods.read_back & (wanted < fetch_at))
    ends = (fetch_at[chosen] - cut - 1) % length + 1
    order = np.argsort(ends + periods.end[chosen] - fetch_at[chosen], kind="stable")
    chosen, ends = chosen[order], ends[order]
    blocked = 0  # a read that does not fit holds up those due later, as it does at run time
    gained = []
    columns = (ends, fetch_at[chosen] - wanted[chosen], periods.size[chosen])
    for end, lead, size in zip(*(column.tolist() for column in columns), strict=True):
        start = min(max(end - lead, blocked), end)
        (tight,) = (room[start:end] < size).nonzero()
        if len(tight):
            start = blocked = start + int(tight[-1]) + 1
        room[start:end] -= size
        gained.append(end - start)
    fetch_at = fetch_at.copy()
    fetch_at[chosen] -= np.array(gained, np.int64)
    return fetch_at
