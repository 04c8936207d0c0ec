"""A choice of idle periods to spend away, made to fit every operator."""

from __future__ import annotations

import heapq
from typing import NamedTuple

import numpy as np

from teraio_lightning.planner.lifetimes import Flags, Ints, Workload, spread
from teraio_lightning.planner.plan import Machine, Move
from teraio_lightning.planner.relaxation import HOST, SSD, STAY


class Schedule(NamedTuple):
    """One entry for each of the workload's periods."""

    fates: Ints
    fetch_at: Ints


def to_moves(workload: Workload, schedule: Schedule) -> tuple[Move, ...]:
    periods = workload.periods
    chosen = np.flatnonzero(schedule.fates)
    chosen = chosen[np.argsort(periods.start[chosen], kind="stable")]
    columns = (
        periods.tensor,
        periods.start,
        schedule.fetch_at,
        periods.end,
        periods.read_back,
        schedule.fates,
    )
    return tuple(
        Move(tensor, start, fetch_at if read_back else None, end, "ssd" if fate == SSD else "host")
        for tensor, start, fetch_at, end, read_back, fate in zip(
            *(c[chosen].tolist() for c in columns), strict=True
        )
    )


def from_moves(workload: Workload, moves: tuple[Move, ...]) -> Schedule:
    """Raises KeyError for a move that is not one of the workload's idle periods."""
    periods = workload.periods
    keys = zip(periods.tensor.tolist(), periods.start.tolist(), periods.end.tolist(), strict=True)
    index_of = {key: index for index, key in enumerate(keys)}
    schedule = Schedule(np.zeros_like(periods.end), periods.end.copy())
    for move in moves:
        index = index_of[move.tensor, move.after, move.until]
        schedule.fates[index] = SSD if move.tier == "ssd" else HOST
        schedule.fetch_at[index] = move.until if move.fetch_at is None else move.fetch_at
    return schedule


def away(workload: Workload, chosen: Flags) -> Ints:
    """Bytes at each operator if the chosen periods were away from their start to their end."""
    periods = workload.periods
    return spread(len(workload.seconds), periods.start[chosen] + 1, periods.end[chosen], periods.size[chosen])


def working_set(workload: Workload) -> Ints:
    """What each operator needs when everything idle is away."""
    return workload.demand - away(workload, np.ones(len(workload.periods.size), bool))


def least_memory(workload: Workload) -> int:
    return int(working_set(workload).max())


def make_fit(workload: Workload, machine: Machine, fates: Ints, spare: Ints | int = 0) -> Ints:
    """Evicts the longest periods wherever memory is short, and sends to the SSD what the host cannot hold.

    `spare` bytes are to stay free at each operator.
    """
    fates = fates.copy()
    room = machine.memory - workload.demand + away(workload, fates != STAY) - spare
    to_host = not machine.ssd_read or (machine.host_memory and machine.host_link > machine.ssd_write)
    fates[_relieve(workload, room, fates == STAY)] = HOST if to_host else SSD
    if machine.ssd_read:
        passing = (fates == HOST) & ~workload.periods.frozen
        host_room = machine.host_memory - away(workload, passing)
        fates[_relieve(workload, host_room, passing)] = SSD
        fates[_frozen_on_the_drive(workload, fates, int(host_room.min()))] = SSD
    return fates


def _frozen_on_the_drive(workload: Workload, fates: Ints, host_room: int) -> Flags:
    """A frozen tensor has one tier. Where the host's is too small, those that are read least leave it."""
    periods = workload.periods
    chosen: Flags = periods.frozen & (fates != STAY)
    on_drive = np.isin(periods.tensor, periods.tensor[chosen & (fates == SSD)])
    at_home = np.flatnonzero(chosen & ~on_drive)
    tensors, first, reads = np.unique(periods.tensor[at_home], return_index=True, return_counts=True)
    # Ties are shuffled, since neighbours would all fall due on the drive at once.
    order = np.lexsort((np.random.default_rng(0).random(len(tensors)), -reads))
    surplus = tensors[order][np.cumsum(periods.size[at_home[first]][order]) > host_room]
    chosen &= on_drive | np.isin(periods.tensor, surplus)
    return chosen


def _relieve(workload: Workload, room: Ints, candidates: Flags) -> list[int]:
    """Picks candidates until no operator has negative room, or none that covers it is left."""
    short = np.flatnonzero(room < 0)
    if not len(short):
        return []
    periods, length = workload.periods, len(room)
    indices = np.flatnonzero(candidates)
    wrapping = indices[periods.end[indices] > length]
    shifts = np.repeat([length, 0], [len(wrapping), len(indices)])
    indices = np.concatenate([wrapping, indices])
    starts, ends = periods.start[indices] - shifts, periods.end[indices] - shifts
    useful = np.searchsorted(short, ends) > np.searchsorted(short, starts, "right")
    waiting = sorted(
        zip(*(column[useful].tolist() for column in (starts, ends, indices)), strict=True), reverse=True
    )
    covering: list[tuple[int, int, int]] = []
    picked: dict[int, None] = {}
    for position in short.tolist():
        while room[position] < 0:
            while waiting and waiting[-1][0] < position:
                start, end, index = waiting.pop()
                heapq.heappush(covering, (start - end, end, index))
            if not covering:
                break
            _, end, index = heapq.heappop(covering)
            if end > position and index not in picked:
                picked[index] = None
                start, end = periods.start[index], periods.end[index]
                room[start + 1 : end] += periods.size[index]
                room[: max(end - length, 0)] += periods.size[index]
    return list(picked)
