"""Finds the running operator in a trace. Times count operators since the trace was first followed.

The gate does this by itself while each operator is the one at the cursor, from the tables that are built
here. Python searches when one is not. The place in the trace is kept in `shared`:

    cursor    the position of the operator expected next
    position  of the running operator, or -1 if the trace does not have it
    base      the time at which this step began
    now       base + position
"""

from __future__ import annotations

import ctypes
import itertools
from bisect import bisect_left, insort
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from math import inf

import numpy as np

from teraio_lightning.gate.shared import DEAD, shared
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import StorageRegistry
from teraio_lightning.planner.plan import Recipe
from teraio_lightning.planner.trace import WORKSPACE, Trace
from teraio_lightning.runtime.operators import NUMBERS

LOOKAHEAD = 6  # operators that may have been skipped
NEVER = 1 << 62


_entered: list[TraceMatcher] = []  # keeps alive the tables that the gate may be reading


class TraceMatcher:
    """Owns the place in the trace, and which storage stands in which of its tensors' slots."""

    def __init__(
        self,
        trace: Trace,
        recipes: Iterable[Recipe],
        records: Sequence[StorageRecord | None],
        registry: StorageRegistry,
    ) -> None:
        self.trace, self._ops, self.length, self._registry = trace, trace.ops, len(trace.ops), registry
        self._saved = list(records)  # the slots' storages, while the gate follows another trace or none
        self._bound = (ctypes.c_int64 * len(trace.tensors))()  # their keys, while it follows this one
        sizes = self.sizes = [tensor.size for tensor in trace.tensors]  # the largest seen; see `grow`
        self.given = [sum(sizes[slot] for slot in op.inputs) for op in trace.ops]
        self.growth = [sum(sizes[slot] for slot in op.outputs) for op in trace.ops]
        self.workspaces = {t.born: t.size for t in trace.tensors if t.name == WORKSPACE and not t.movable}
        self._lasting = [tensor.born is None for tensor in trace.tensors]
        self._uses: list[list[int]] = [[] for _ in trace.tensors]
        for position, op in enumerate(trace.ops):
            for slot in op.inputs:
                self._uses[slot].append(position)
        for recipe in recipes:
            for slot in recipe.sources:
                insort(self._uses[slot], recipe.until)
        self._base = -self.length
        self._batch = range(self.length)

    def build_tables(self, waking: Container[int], evicting: Container[int]) -> None:
        """Python is to wake before the operators at `waking`, and after those at `evicting`."""
        rows, slots = [], list[int]()
        for at, op in enumerate(self._ops):
            # Without inputs, nothing shows whether an operator's result is as large as it was.
            wakes = at in waking or (not op.inputs and self.growth[at] >= shared.min_size)
            sizes = self.given[at], self.growth[at], self.workspaces.get(at, 0)
            rows.append(
                (NUMBERS[op.name], len(slots), len(op.inputs), len(op.outputs), *sizes, wakes, at in evicting)
            )
            slots += op.inputs + op.outputs
        self._expected, self._slots = np.array(rows, np.int64), np.array(slots, np.int64)  # see shared.h

    def grow(self, inputs: list[StorageRecord], growth: int, workspace: int, *, with_twins: bool) -> None:
        """The running operator is larger than expected. From now on the gate expects it this large.

        Its twins are the same operator in the model's other blocks, which then need not wake Python.
        """
        at, sizes = shared.position, [record.size for record in inputs]
        scaled = self.workspaces.get(at, 0) * growth // max(self.growth[at], 1)
        for twin in self._twins[at] if with_twins else [at]:
            for slot, size in zip(self._ops[twin].inputs, sizes, strict=True):
                self.sizes[slot] = max(self.sizes[slot], size)
            given = self.given[twin] = max(sum(sizes), self.given[twin])
            self.growth[twin] = max(growth, self.growth[twin])
            self.workspaces[twin] = max(workspace, scaled, self.workspaces.get(twin, 0))
            self._expected[twin, 4:7] = given, self.growth[twin], self.workspaces[twin]

    @cached_property
    def _twins(self) -> list[list[int]]:
        """For each position, all that had the same operator on tensors of the same kinds and sizes."""
        groups: dict[object, list[int]] = {}
        outline = [(tensor.kind, tensor.size) for tensor in self.trace.tensors]
        twins = []
        for at, op in enumerate(self._ops):
            key = op.name, len(op.inputs), *(outline[slot] for slot in op.inputs + op.outputs)
            twins.append(groups.setdefault(key, []))
            twins[-1].append(at)
        return twins

    def enter(self) -> None:
        """Has the gate follow this trace."""
        shared.length = shared.cursor = self.length
        shared.base, shared.position, shared.passed, shared.wake_at = self._base, -1, -1, NEVER
        _entered[:] = [self]
        shared.bound, shared.slots = ctypes.addressof(self._bound), self._slots.ctypes.data
        shared.expected = self._expected.ctypes.data
        for slot, record in enumerate(self._saved):
            if record and record.key in self._registry.wrapped and record.state != DEAD:
                self.bind((slot,), [record])
        self._saved = []

    def leave(self) -> None:
        self._saved, self._base = self.records(), shared.base
        for record in self._registry.all():
            record.slot = -1
        ctypes.memset(self._bound, 0, ctypes.sizeof(self._bound))
        shared.expected, shared.bound, shared.passed = 0, 0, -1

    def records(self) -> list[StorageRecord | None]:
        """The storage in each slot."""
        return self._saved or [self.record_in(slot) for slot in range(len(self._bound))]

    def start_batch(self, index: int, *, last: bool | None) -> bool:
        """Returns whether the batch starts where the one before it ended."""
        starts = self.trace.batch_starts
        if index == 0:
            shared.base += self.length
        elif last or (last is None and index >= len(starts) - 1):
            index = len(starts) - 1
        else:
            index = min(index, max(len(starts) - 2, 0))
        continues = starts[index] == shared.cursor
        self._batch = range(starts[index], (*starts, self.length)[index + 1])
        self.move_to(starts[index])
        return continues

    def move_to(self, position: int) -> None:
        shared.cursor, shared.now = position, shared.base + position

    def find(self, name: str, inputs: list[StorageRecord]) -> int:
        """The operator's position, or -1. Its inputs take their slots."""
        position = shared.position = self._search(name, inputs)
        if position >= 0:
            self.bind(self._ops[position].inputs, inputs)
        return position

    def bind(self, slots: tuple[int, ...], records: list[StorageRecord]) -> None:
        """A record is in at most one slot, since the gate empties only that one when the storage dies."""
        bound = self._bound
        for slot, record in zip(slots, records, strict=False):
            if previous := self.record_in(slot):
                previous.slot = -1
            if record.slot >= 0:
                bound[record.slot] = 0
            record.slot = slot
            bound[slot] = record.key

    def record_in(self, slot: int) -> StorageRecord | None:
        return self._registry.at(key) if (key := self._bound[slot]) else None

    def next_use(self, record: StorageRecord) -> float:
        slot, base = record.slot, shared.base
        if slot < 0 or not (uses := self._uses[slot]):
            return inf
        index = bisect_left(uses, shared.now - base)
        if index < len(uses):
            return base + uses[index]
        dies = self.trace.tensors[slot].dies
        return base + self.length + uses[0] if dies is None or dies >= self.length + uses[0] else inf

    def _search(self, name: str, inputs: list[StorageRecord]) -> int:
        """Where the step is now, having left its trace. Weights and other lasting tensors tell it best."""
        cursor = shared.cursor
        if cursor == self.length:
            return -1
        if self._fits(cursor, name, inputs):
            return cursor
        known = [record.slot for record in inputs if record.slot >= 0]
        lasting = [slot for slot in known if self._lasting[slot]]
        for slot in lasting or known:
            uses = self._uses[slot]
            first, ahead, stop = (
                bisect_left(uses, at) for at in (self._batch.start, cursor, self._batch.stop)
            )
            behind = reversed(uses[first:ahead][-LOOKAHEAD:]) if lasting else ()
            for position in itertools.chain(uses[ahead:stop][:LOOKAHEAD], behind):
                if self._fits(position, name, inputs, exactly=True):
                    return position
        nearby = range(cursor + 1, min(cursor + 1 + LOOKAHEAD, self.length))
        return next((position for position in nearby if self._fits(position, name, inputs)), -1)

    def _fits(self, position: int, name: str, inputs: list[StorageRecord], exactly: bool = False) -> bool:
        op = self._ops[position]
        if op.name != name or len(op.inputs) != len(inputs):
            return False
        for slot, record in zip(op.inputs, inputs, strict=True):
            if record.slot == slot:
                continue
            if record.slot >= 0 and (
                self._lasting[record.slot] or (exactly and not any(self._lasting[s] for s in op.inputs))
            ):
                return False
            if self._lasting[slot] and (occupant := self.record_in(slot)) and occupant.label:
                return False
        return True
