"""A discrete-event model of compute, memory and the links, under the runtime's rules.

Writes go in the order issued and free memory when done. Reads are admitted by deadline once there is
room, and a tensor still being written when its read is admitted simply stays. An operator waits for its
inputs, for room, and for the host to launch it. A tensor is not written to a tier that still has its copy.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np

from teraio_lightning.planner.lifetimes import Floats, Ints, Workload
from teraio_lightning.planner.plan import Machine, Prediction
from teraio_lightning.planner.relaxation import SSD, STAY
from teraio_lightning.planner.schedule import Schedule
from teraio_lightning.planner.trace import KINDS, LAUNCH_QUEUE, Kind

LINKS = ("SSD write", "SSD read", "host write", "host read")

_WARM_UP_OPS = 12_000
_HERE, _WRITING, _AWAY, _READING = range(4)


class Shipment(NamedTuple):
    """One simulated transfer."""

    link: int  # into LINKS
    tensor: int
    start: float  # seconds into the step
    end: float


@dataclass(frozen=True)
class Outcome:
    """What a simulated steady step did."""

    prediction: Prediction
    stalls: Floats  # before each operator
    memory: Ints  # during each operator
    shipments: list[Shipment]
    departures: list[
        tuple[int, int, int]
    ]  # operator, tensor, and the bytes that left (or, negative, returned)
    admitted: Schedule  # with each read where there was room for it, and without moves that freed nothing


def simulate(workload: Workload, machine: Machine, schedule: Schedule) -> Outcome:
    """One steady step, after a run-up through the end of the step before."""
    run = _Run(workload, machine, schedule)
    length = len(workload.seconds)
    run_up = max(length - _WARM_UP_OPS, 0)
    run.start_at(run_up)
    run.advance(run_up, length, 0)
    origin = run.now
    run.start_counting()
    run.advance(0, length, length)

    tensors = workload.trace.tensors
    traffic: list[dict[Kind, int]] = [dict.fromkeys(KINDS, 0) for _ in LINKS]
    for link, tensor, _, _ in run.shipments:
        traffic[link][tensors[tensor].kind] += tensors[tensor].size
    pause = max(sum(traffic[0].values()) / (machine.write_cap or inf) - (run.now - origin), 0)
    prediction = Prediction(
        seconds=run.now - origin + pause,
        ideal_seconds=workload.trace.ideal_seconds,
        stall_seconds=sum(run.stalls) + pause,
        demand=workload.peak_demand,
        peak=max(max(run.memory), min(max(run.memory) + workload.dormant, machine.memory)),
        ssd_written=traffic[0],
        ssd_read=traffic[1],
        host_written=traffic[2],
        host_read=traffic[3],
        recomputed=workload.recomputed,
        host_seconds=run.waited_for_host,
    )
    shipments = [
        Shipment(link, tensor, start - origin, end - origin) for link, tensor, start, end in run.shipments
    ]
    fates, fetch_at, chosen = schedule.fates.copy(), schedule.fetch_at.copy(), np.flatnonzero(schedule.fates)
    fetch_at[chosen] = workload.periods.end[chosen] - np.array(run.lead, np.int64)
    fates[chosen[np.array(run.useless, bool)]] = STAY
    stalls, memory = np.array(run.stalls), np.array(run.memory)
    return Outcome(prediction, stalls, memory, shipments, run.departures, Schedule(fates, fetch_at))


class _Run:
    """Owns the simulated clock, memory and links."""

    def __init__(self, workload: Workload, machine: Machine, schedule: Schedule) -> None:
        chosen = np.flatnonzero(schedule.fates)
        periods, self.length = workload.periods, len(workload.seconds)
        self.capacity = machine.memory
        self.seconds, self.demand = workload.seconds.tolist(), workload.demand.tolist()
        self.tensor, self.size, self.start, self.end, self.read_back, self.version, self.frozen = (
            column[chosen].tolist() for column in periods
        )
        self.fetch_at = schedule.fetch_at[chosen].tolist()
        self.link = np.where(schedule.fates[chosen] == SSD, 0, 2).tolist()  # for writes; the next one reads
        self.rates = (machine.ssd_write, machine.ssd_read, machine.host_link, machine.host_link)
        self.slowdowns = (2 / machine.ssd_duplex - 1, 2 / machine.host_duplex - 1)  # while both ways are busy
        ends = np.concatenate([periods.start[chosen], schedule.fetch_at[chosen]]) % self.length
        starting = np.bincount(ends, minlength=self.length) * workload.trace.move_seconds / 2
        self.launch_seconds = (workload.host_seconds + starting).tolist()
        self.launched = self.waited_for_host = 0.0
        self.started = deque([0.0], LAUNCH_QUEUE)

        self.leaving, self.fetching, self.ending = (defaultdict[int, list[int]](list) for _ in range(3))
        first_of_version: dict[int, int] = {}
        for move, version in enumerate(self.version):
            self.leaving[self.start[move]].append(move)
            self.ending[self.end[move] % self.length].append(move)
            if self.read_back[move]:
                self.fetching[self.fetch_at[move] % self.length].append(move)
            if not self.frozen[move]:
                first_of_version.setdefault(version, move)
        self.changed = set(first_of_version.values())
        self.last_of_version = {version: move for move, version in enumerate(self.version)}
        self.unsaved: set[int] = set()  # versions without a copy on the SSD
        self.host_room = machine.host_memory  # less what is away there
        self.spare_copies: dict[int, int] = {}  # in host RAM, of versions that are here; the oldest first
        self.spare_bytes = 0
        self.lead = [end - fetch_at for end, fetch_at in zip(self.end, self.fetch_at, strict=True)]
        self.useless = [False] * len(chosen)

        self.state = [_HERE] * len(chosen)
        self.now, self.away = 0.0, 0
        self.due: list[tuple[int, int]] = []  # reads that wait for room
        self.queues: list[list[tuple[int, int, int]]] = [[] for _ in LINKS]
        self.ticket = [0] * len(chosen)  # tells a move's queued transfer from one that was cancelled
        self.tickets = 0
        self.active: list[tuple[int, int]] = [(0, -1)] * len(LINKS)
        self.done_at = [inf] * len(LINKS)
        self.next_done = inf
        self.shipments: list[tuple[int, int, float, float]] = []
        self.departures: list[tuple[int, int, int]] = []
        self.position = 0  # of the next operator to start
        self.stalls, self.memory = [0.0] * self.length, [0] * self.length

    def start_at(self, position: int) -> None:
        for move, start in enumerate(self.start):
            unrolled = position if start < position else position + self.length
            if unrolled <= (self.fetch_at[move] if self.read_back[move] else self.end[move]):
                self._become(move, _AWAY)

    def start_counting(self) -> None:
        self.shipments.clear()
        self.position = 0
        self.launched, self.waited_for_host = self.now, 0.0  # the host waits for the device between steps
        away = (move for move, state in enumerate(self.state) if state == _AWAY)
        self.departures = [(0, self.tensor[move], self.size[move]) for move in away]

    def advance(self, first: int, stop: int, base: int) -> None:
        state, due, capacity = self.state, self.due, self.capacity
        for position in range(first, stop):
            if (launched := self.launched) > self.now:
                self.now, self.waited_for_host = launched, self.waited_for_host + launched - self.now
            self.launched = max(launched, self.started[0]) + self.launch_seconds[position]
            self.started.append(self.now)
            demand, arrival = self.demand[position], self.now
            if position in self.fetching:
                for move in self.fetching[position]:
                    heapq.heappush(due, (base + position + self.end[move] - self.fetch_at[move], move))
            ending = self.ending.get(position, ())
            for move in ending:
                if not self.read_back[move]:
                    self._forget(move)
            while self.next_done <= self.now:
                self._complete()
            while True:
                if due:
                    self._admit(demand, base + position)
                if demand - self.away <= capacity and not (ending and any(state[move] for move in ending)):
                    break
                if self.next_done == inf:  # one operator alone exceeds the memory
                    if not due or due[0][0] > base + position:
                        break
                    self._admit(-inf, base + position, only_needed=True)
                else:
                    self.now = self.next_done
                    self._complete()
            self.stalls[position], self.memory[position] = self.now - arrival, demand - self.away
            self.now += self.seconds[position]
            self.position = position + 1
            if position in self.leaving:
                while self.next_done <= self.now:
                    self._complete()
                for move in self.leaving[position]:
                    self._leave(move)

    def _leave(self, move: int) -> None:
        version = self.version[move]
        on_host = self._take_spare_copy(version) and move not in self.changed
        if move in self.changed:
            self.unsaved.add(version)
        if not on_host if self.link[move] else version in self.unsaved:
            self._become(move, _WRITING)
            self._enqueue(self.link[move], 0, move)
        else:
            self._become(move, _AWAY)

    def _take_spare_copy(self, version: int) -> bool:
        self.spare_bytes -= (size := self.spare_copies.pop(version, 0))
        return size > 0

    def _become(self, move: int, state: int) -> None:
        size, before = self.size[move], self.state[move]
        if change := size * ((state == _AWAY) - (before == _AWAY)):
            self.away += change
            self.departures.append((self.position, self.tensor[move], change))
        self.state[move] = state
        if self.link[move] and (before == _HERE) != (state == _HERE):
            self.host_room += size if state == _HERE else -size
            version = self.version[move]
            if state == _HERE and (self.frozen[move] or self.last_of_version[version] != move):
                self._take_spare_copy(version)
                self.spare_copies[version] = size
                self.spare_bytes += size
            while self.spare_copies and self.spare_bytes > self.host_room:
                self._take_spare_copy(next(iter(self.spare_copies)))

    def _forget(self, move: int) -> None:
        self._become(move, _HERE)
        self.ticket[move] = 0

    def _admit(self, demand: float, position: int, only_needed: bool = False) -> None:
        while self.due and not (only_needed and self.due[0][0] > position):
            deadline, move = self.due[0]
            if self.state[move] == _AWAY:
                if demand - self.away + self.size[move] > self.capacity:
                    return
                self._become(move, _READING)
                # A stream copies in the order of its queue, so only a drive's reads have a priority.
                self._enqueue(self.link[move] + 1, 0 if self.link[move] else deadline, move)
                self.lead[move], self.useless[move] = max(deadline - position, 0), False
            else:
                self.useless[move] = True
                self._forget(move)
            heapq.heappop(self.due)

    def _enqueue(self, link: int, priority: int, move: int) -> None:
        self.tickets += 1
        self.ticket[move] = self.tickets
        heapq.heappush(self.queues[link], (priority, self.tickets, move))
        if self.done_at[link] == inf:
            self._serve(link, self.now)

    def _serve(self, link: int, time: float) -> None:
        queue = self.queues[link]
        self.done_at[link] = inf
        while queue:
            _, ticket, move = heapq.heappop(queue)
            if ticket == self.ticket[move]:
                self.active[link] = move, ticket
                seconds = self.size[move] / self.rates[link]
                if (opposite := self.done_at[link ^ 1]) < inf:
                    delay = min(seconds, max(opposite - time, 0)) * self.slowdowns[link // 2]
                    self.done_at[link ^ 1], seconds = opposite + delay, seconds + delay
                self.done_at[link] = time + seconds
                self.shipments.append((link, self.tensor[move], time, self.done_at[link]))
                if link < 2:  # it takes its share of the host tier's link
                    self.done_at[link + 2] += self.size[move] / self.rates[link + 2]
                break
        self.next_done = min(self.done_at)

    def _complete(self) -> None:
        link = self.done_at.index(self.next_done)
        move, ticket = self.active[link]
        if ticket == self.ticket[move]:
            if self.state[move] == _WRITING:
                self._become(move, _AWAY)
                if link == 0:
                    self.unsaved.discard(self.version[move])
            else:
                self._become(move, _HERE)
        self._serve(link, self.next_done)
