"""The TERAIO paper's planner (arXiv 2506.06472, Algorithm 1), as the baseline.

It books transfers on the ideal timeline, best benefit per byte first. Its plans are simulated on our
runtime, which spares it the writes of unchanged tensors that it books.
"""

from __future__ import annotations

import numpy as np

from teraio_lightning.planner.lifetimes import Floats, Ints, Lifetimes, Workload
from teraio_lightning.planner.plan import Machine, Prediction
from teraio_lightning.planner.relaxation import HOST, SSD, STAY
from teraio_lightning.planner.schedule import make_fit
from teraio_lightning.planner.simulator import simulate
from teraio_lightning.planner.timing import admit_reads
from teraio_lightning.planner.trace import Trace

SLOTS = 2048  # of equal length, in which a step's bandwidth and memory are booked
SHORTLIST = 512  # benefits only fall, so the best few stay the best for a while


def algorithm1(trace: Trace, machine: Machine) -> Prediction:
    workload = Lifetimes(trace).plain
    bookings = Bookings(workload, machine)
    bookings.fill(SSD, machine.ssd_write, machine.ssd_read, np.inf)
    if machine.host_memory:
        bookings.fill(HOST, machine.host_link, machine.host_link, machine.host_memory)
    fates = make_fit(workload, machine, bookings.fates)  # what is left over stalls
    return simulate(workload, machine, admit_reads(workload, machine, fates, bookings.fetch_at)).prediction


class Link:
    def __init__(self, bytes_a_slot: float) -> None:
        self.free = np.full(SLOTS, bytes_a_slot)
        self.free_until = running_total(self.free)

    def book(self, slots: Ints, size: float) -> None:
        free = self.free[slots % SLOTS]
        self.free[slots % SLOTS] -= np.clip(size - (np.cumsum(free) - free), 0, free)
        self.free_until = running_total(self.free)


def running_total(by_slot: Floats) -> Floats:
    return np.concatenate([[0], np.cumsum(np.tile(by_slot, 2))])


class Bookings:
    def __init__(self, workload: Workload, machine: Machine) -> None:
        self.periods, self.slot_seconds = workload.periods, workload.seconds.sum() / SLOTS
        self.clock = running_total(workload.seconds) / self.slot_seconds
        self.first = np.minimum(np.round(self.clock[self.periods.start + 1]).astype(int), 2 * SLOTS)
        self.stop = np.minimum(np.round(self.clock[self.periods.end]).astype(int), 2 * SLOTS)
        running = np.searchsorted(self.clock, np.arange(SLOTS), "right") - 1
        self.excess = (np.maximum.reduceat(workload.demand, running) - machine.memory).astype(float)
        self.fates, self.fetch_at = np.full(len(self.first), STAY), self.periods.end.copy()

    def fill(self, tier: int, write_rate: float, read_rate: float, capacity: float) -> None:
        writes, reads = Link(write_rate * self.slot_seconds), Link(read_rate * self.slot_seconds)
        room, sizes = np.full(SLOTS, float(capacity)), self.periods.size
        waiting = np.flatnonzero(self.fates == STAY)
        while len(waiting):
            benefit = self.benefit(waiting, writes, reads)[0]
            order = np.argsort(-benefit, kind="stable")[: np.count_nonzero(benefit > 0)]
            shortlist, waiting = waiting[order[:SHORTLIST]], waiting[order[SHORTLIST:]]
            runner_up = benefit[order[SHORTLIST]] if len(waiting) else 1
            while len(shortlist):
                benefit, written, fetched = self.benefit(shortlist, writes, reads)
                best = int(benefit.argmax())
                if benefit[best] < runner_up:
                    break
                index, shortlist = shortlist[best], np.delete(shortlist, best)
                idle = np.arange(self.first[index], self.stop[index])
                if room[idle % SLOTS].min() < sizes[index]:
                    continue
                room[idle % SLOTS] -= sizes[index]
                writes.book(idle, sizes[index])
                reads.book(idle[::-1], sizes[index] * self.periods.read_back[index])
                self.excess[np.arange(written[best], fetched[best]) % SLOTS] -= sizes[index]
                self.fates[index] = tier
                self.fetch_at[index] = np.searchsorted(self.clock, fetched[best], "right") - 1
            waiting = np.concatenate([shortlist, waiting])

    def benefit(self, chosen: Ints, writes: Link, reads: Link) -> tuple[Floats, Ints, Ints]:
        """Per byte: the time over capacity from a write's earliest end to a read's latest start."""
        sizes, stop = self.periods.size[chosen], self.stop[chosen]
        written = np.searchsorted(writes.free_until, writes.free_until[self.first[chosen]] + sizes)
        fetched = np.searchsorted(reads.free_until, reads.free_until[stop] - sizes, "right") - 1
        fetched = np.where(self.periods.read_back[chosen], fetched, stop)
        over = running_total(self.excess > 0)
        return over[np.clip(fetched, 0, None)] - over[np.clip(written, 0, 2 * SLOTS)], written, fetched
