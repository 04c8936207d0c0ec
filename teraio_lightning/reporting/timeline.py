"""A plan's simulated step, laid out in time."""

from __future__ import annotations

import numpy as np

from teraio_lightning.planner.files import StoredPlan
from teraio_lightning.planner.lifetimes import Ints, Lifetimes
from teraio_lightning.planner.measurement import STALL, Span
from teraio_lightning.planner.schedule import from_moves
from teraio_lightning.planner.simulator import LINKS, simulate
from teraio_lightning.planner.trace import KINDS, Kind


class Timeline:
    """The simulated step that the charts show."""

    def __init__(self, stored: StoredPlan) -> None:
        plan = stored.plan
        self.trace = trace = stored.followed
        lifetimes = Lifetimes(trace)
        workload = lifetimes.workload(plan.recipes)
        outcome = simulate(workload, plan.machine, from_moves(workload, plan.moves))
        self.ops, self.durations = workload.trace.ops, workload.seconds
        self.starts = np.cumsum(outcome.stalls + workload.seconds) - workload.seconds
        self.ideal_starts = np.cumsum(lifetimes.seconds) - lifetimes.seconds
        self.memory = outcome.memory

        kinds = np.array([KINDS.index(tensor.kind) for tensor in trace.tensors], np.int64)
        self.before = {kind: lifetimes.demand(kinds == index) for index, kind in enumerate(KINDS)}
        away = np.zeros((len(KINDS), len(self.ops) + 1), np.int64)
        positions, tensors, sizes = np.array(outcome.departures, np.int64).reshape(-1, 3).T
        np.add.at(away, (kinds[tensors], positions), sizes)
        self.after: dict[Kind, Ints] = {
            kind: lifetimes.demand((kinds == index) & ~lifetimes.dormant) - np.cumsum(away[index, :-1])
            for index, kind in enumerate(KINDS)
            if kind != "activations"
        }
        self.after["activations"] = self.memory - sum(self.after.values())

        self.tensors = [shipment.tensor for shipment in outcome.shipments]  # of the first spans
        self.spans = [
            Span(LINKS[link], start, end, trace.tensors[slot].size)
            for link, slot, start, end in outcome.shipments
        ]
        stalled = np.flatnonzero(outcome.stalls)
        waits = zip(self.starts[stalled].tolist(), outcome.stalls[stalled].tolist(), strict=True)
        self.spans += [Span(STALL, end - seconds, end, 0) for end, seconds in waits]
