"""Compiles a plan into the table that the gate follows. gate/plan.h declares the same rows for C++."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from teraio_lightning.planner.plan import Plan
from teraio_lightning.planner.trace import WORKSPACE, Trace
from teraio_lightning.runtime.operators import NUMBERS

HOST_TIER, DRIVE, NOWHERE = range(3)
_LAST_BIT = 62  # of `Expected.kept`, which stands for all later inputs too


class Expected(NamedTuple):
    """One operator."""

    number: int  # stands for its name
    first_slot: int  # in the list of slots, which has these three runs for each operator:
    inputs: int
    outputs: int
    restores: int  # the storages that are recomputed just before it
    growth: int  # the bytes of its results and workspace in the trace, which prefetches leave free
    kept: int  # -1 unless a recipe runs it again. Then a bit for each input that the recipe keeps alive
    first_eviction: int  # this and the next are the rows of the storages that leave after it
    evictions: int
    link_bytes: int  # what the link carries in its time; see Note [Pacing copies] in gate/link.h


class Eviction(NamedTuple):
    """One idle period of one storage. Its times are positions in the step that it leaves in."""

    slot: int
    destination: int
    fetch_at: int  # -1 if it is not read again
    until: int


class Table:
    """Owns the arrays that the gate reads while it follows the plan."""

    def __init__(self, trace: Trace, plan: Plan) -> None:
        leaving, restores = defaultdict[int, list[Eviction]](list), defaultdict[int, list[int]](list)
        sources = defaultdict[int, set[int]](set)
        for tensor, after, fetch_at, until, tier in plan.moves:
            destination = HOST_TIER if tier == "host" else DRIVE
            leaving[after].append(Eviction(tensor, destination, -1 if fetch_at is None else fetch_at, until))
        for recipe in plan.recipes:
            leaving[recipe.after].append(Eviction(recipe.tensor, NOWHERE, -1, recipe.until))
            restores[recipe.until].append(recipe.tensor)
            for position in recipe.ops:
                sources[position].update(recipe.sources)
        workspaces = {t.born: t.size for t in trace.tensors if t.name == WORKSPACE and not t.movable}
        # Stalls and recipes take time too.
        rate = plan.machine.host_link * plan.prediction.seconds / (trace.seconds or 1)

        self.expected, self.evictions, slots = list[Expected](), list[Eviction](), list[int]()
        for at, op in enumerate(trace.ops):
            runs, evictions = (op.inputs, op.outputs, restores.get(at, ())), leaving.get(at, ())
            growth = workspaces.get(at, 0) + sum(trace.tensors[slot].size for slot in op.outputs)
            kept = _bits(op.inputs, sources[at]) if at in sources else -1
            row = (
                NUMBERS[op.name],
                len(slots),
                *map(len, runs),
                growth,
                kept,
                len(self.evictions),
                len(evictions),
            )
            self.expected.append(Expected._make((*row, int(op.seconds * rate))))
            self.evictions += evictions
            slots += [slot for run in runs for slot in run]

        # The gate raises each of these to the largest that the slot's storage has had.
        self.sizes = np.array([tensor.size for tensor in trace.tensors], np.int64)
        self._are_activations = np.array([tensor.kind == "activations" for tensor in trace.tensors], bool)
        self._traced_activations = max(self.sizes[self._are_activations].sum(), 1)
        self._arrays = (
            *(np.array(rows, np.int64) for rows in (self.expected, slots, self.evictions)),
            self.sizes,
        )
        self._header = np.array(
            [*(a.ctypes.data for a in self._arrays), len(trace.ops), len(self.sizes)], np.int64
        )
        self.address: int = self._header.ctypes.data

    def growth(self) -> float:
        """How many times as large as in the trace the step's activations have been."""
        return float(self.sizes[self._are_activations].sum() / self._traced_activations)

    def evictions_after(self, position: int) -> range:
        """Their rows."""
        expected = self.expected[position]
        return range(expected.first_eviction, expected.first_eviction + expected.evictions)


def _bits(inputs: tuple[int, ...], kept: set[int]) -> int:
    return sum({1 << min(at, _LAST_BIT) for at, slot in enumerate(inputs) if slot in kept})
