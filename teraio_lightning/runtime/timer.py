"""Times operators as they would run with unlimited memory and without a recorder."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

import numpy as np

from teraio_lightning.backends import Device
from teraio_lightning.planner.trace import LAUNCH_QUEUE, Trace

# Between operators a rank may be waiting for another, which is not compute.
_LONGEST_SHARED_GAP = 1e-3
_SHORTEST_OP = 1e-6
# With its three events an operator takes four places in the launch queue, so older ones have ended. Keeping
# their events for longer would only bring the next full garbage collection nearer.
_UNTIMED_OPS = LAUNCH_QUEUE // 4
_LAUNCH_SECONDS = 1e-5  # of the host, for one kernel and the fast path
# Taken off for a full garbage collection. Timing it would take a Python callback, in which the exception of
# a signal handler is lost.
_COLLECTION_SECONDS = 1.0


class Stamps(NamedTuple):
    """Points of the device's work around one operator, and the host's time since the operator before."""

    arrival: Any
    runs: list[tuple[Any, Any]]  # the start and end of each part of it, between which it waited for memory
    host_gap: float
    synchronised: bool  # the host waited for it
    behind_copies: bool  # which were queued on the link as it began


class Stopwatch:
    """Takes the stamps of one operator."""

    def __init__(self, device: Device, host_gap: float) -> None:
        self._device, self._host_gap, self._arrival = device, host_gap, device.stamp()
        self._runs: list[tuple[Any, Any]] = []

    def start(self) -> None:
        self._device.fall_behind()  # a late host is no part of the operator's time
        self._behind_copies, self._start = self._device.is_copying(), self._device.stamp()

    def pause(self) -> None:
        self._runs.append((self._start, self._device.stamp()))

    def stop(self) -> Stamps:
        self.pause()
        synchronised = self._device.has_passed(self._start)
        return Stamps(self._arrival, self._runs, self._host_gap, synchronised, self._behind_copies)


class Launch(NamedTuple):
    """One operator, as a host that runs ahead of its device sees it."""

    host_seconds: float
    device_seconds: float
    synchronises: bool


def _waits(launches: Iterable[Launch]) -> Iterator[float]:
    """How long the device stands idle before each operator."""
    launched, finished = 0.0, deque([0.0], LAUNCH_QUEUE)
    for host_seconds, device_seconds, synchronises in launches:
        launched = max(launched + host_seconds, finished[0])
        yield (wait := max(launched - finished[-1], 0))
        finished.append(finished[-1] + wait + device_seconds)
        launched = finished[-1] if synchronises else launched


def with_faster_host(trace: Trace, launches: Sequence[Launch], scale: float) -> Trace:
    """The host takes `scale` times as long in all. `launches` are those that the trace was timed by.

    Recording empties the processor's caches, which adds about as much to a short launch as to a long one.
    """
    before = np.array([launch.host_seconds for launch in launches])
    after = np.maximum(before - before.mean() * (1 - scale), before * scale / 2)
    after *= before.sum() * scale / after.sum()
    faster = (launch._replace(host_seconds=new) for launch, new in zip(launches, after.tolist(), strict=True))
    waits = zip(trace.ops, _waits(launches), _waits(faster), strict=True)
    return replace(
        trace,
        ops=tuple(op._replace(seconds=max(op.seconds - old + new, _SHORTEST_OP)) for op, old, new in waits),
        host_seconds=float(after.sum()),
        launch_seconds=float(np.median(after)),
        host_shares=tuple(after.tolist()),
    )


class OperatorTimer:
    """Owns the stamps that have not been read yet.

    An operator's time includes the gap after it, in which kernels that are no operators may run.

    Recording makes enough objects to set off a full garbage collection, which takes half a second beside a
    large model. That time is left out, or the plan would count on hiding transfers behind one operator.
    """

    def __init__(self, device: Device, *, distributed: bool) -> None:
        self._device, self._longest_gap = device, _LONGEST_SHARED_GAP if distributed else inf
        # With each: whether the gap before it counts, and what to take off it and the gaps around it.
        self._unread: deque[tuple[Stamps, bool, float]] = deque()
        self._paused = True
        self._seconds: list[float] = []
        self.launches: list[Launch] = []  # if the host runs ahead
        self._collections = _full_collections()

    def pause(self) -> None:
        """The time until the next operator is not the step's own."""
        self._paused = True

    def add(self, stamps: Stamps) -> None:
        before, self._collections = self._collections, _full_collections()
        self._unread.append((stamps, not self._paused, (self._collections - before) * _COLLECTION_SECONDS))
        self._paused = False
        if len(self._unread) > _UNTIMED_OPS:
            self._read_one()

    def finish(self) -> list[float]:
        while self._unread:
            self._read_one()
        waits = _waits(self.launches)
        return [seconds + next(waits, 0) for seconds in self._seconds]

    def _read_one(self) -> None:
        between, (stamps, counts, collected) = self._device.seconds_between, self._unread.popleft()
        seconds = max(sum(between(*run) for run in stamps.runs) - collected, _SHORTEST_OP)
        if stamps.synchronised and stamps.behind_copies:  # what `item` and its like waited for was ours
            seconds = min(seconds, _LAUNCH_SECONDS)
        if self._unread and self._unread[0][1]:
            following, _, collected_next = self._unread[0]
            seconds += self._gap(between(stamps.runs[-1][1], following.arrival) - collected - collected_next)
        if self._device.runs_ahead:
            gap = self._gap(stamps.host_gap - collected) if counts else 0.0
            self.launches.append(Launch(gap + _LAUNCH_SECONDS, seconds, stamps.synchronised))
        self._seconds.append(seconds)

    def _gap(self, seconds: float) -> float:
        return min(max(seconds, 0.0), self._longest_gap)


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])
