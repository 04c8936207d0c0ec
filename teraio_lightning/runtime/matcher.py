"""Finds the running operator in a trace. Times count operators since the trace was first followed.

The gate does this by itself while each operator is the one at the cursor of its table. Python searches when
one is not. The gate keeps the place in the trace:

    cursor    the position of the operator expected next
    position  of the running operator, or -1 if the trace does not have it
    base      the time at which this step began
    now       base + position
"""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from math import inf

from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import DEAD, status
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import StorageRegistry
from teraio_lightning.planner.plan import Recipe
from teraio_lightning.planner.trace import Trace
from teraio_lightning.runtime.table import Table

LOOKAHEAD = 6  # operators that may have been skipped


_entered: list[Table] = []  # keeps alive the table that the gate may be reading


class TraceMatcher:
    """Owns the uses of each slot, and the slots' storages while the gate follows another trace or none."""

    def __init__(
        self,
        trace: Trace,
        recipes: Iterable[Recipe],
        table: Table,
        records: Sequence[StorageRecord | None],
        registry: StorageRegistry,
    ) -> None:
        self.trace, self._ops, self.length, self._registry = trace, trace.ops, len(trace.ops), registry
        self._table, self._saved = table, list(records)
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

    @property
    def cursor(self) -> int:
        return status.cursor

    @property
    def base(self) -> int:
        return status.base

    @property
    def now(self) -> int:
        return status.now

    def enter(self) -> None:
        """Has the gate follow this trace."""
        native.follow(self._table.address)
        _entered[:] = [self._table]
        native.move_to(self._base, self.length, -1, self._base + self.length)
        for slot, record in enumerate(self._saved):
            if record and record.key in self._registry.wrapped and record.state != DEAD:
                native.bind(slot, record)
        self._saved = []

    def leave(self) -> None:
        self._saved, self._base = self.records(), status.base
        native.follow(0)

    def records(self) -> list[StorageRecord | None]:
        """The storage in each slot."""
        return self._saved or [self._record_in(slot) for slot in range(len(self._uses))]

    def start_batch(self, index: int, *, last: bool | None) -> bool:
        """Returns whether the batch starts where the one before it ended."""
        starts = self.trace.batch_starts
        base = status.base + self.length * (index == 0)
        if index and (last or (last is None and index >= len(starts) - 1)):
            index = len(starts) - 1
        else:
            index = min(index, max(len(starts) - 2, 0))
        continues = starts[index] == status.cursor
        self._batch = range(starts[index], (*starts, self.length)[index + 1])
        native.move_to(base, starts[index], -1, base + starts[index])
        return continues

    def move_to(self, position: int) -> None:
        native.move_to(status.base, position, -1, status.base + position)

    def move_past(self, position: int) -> None:
        """The running operator is the one at that position."""
        native.move_to(status.base, position + 1, position, status.base + position)

    def find(self, name: str, inputs: list[StorageRecord]) -> int:
        """The operator's position, or -1. Its inputs take their slots."""
        native.move_to(status.base, status.cursor, -1, status.now)
        if (position := self._search(name, inputs)) >= 0:
            for slot, record in zip(self._ops[position].inputs, inputs, strict=True):
                native.bind(slot, record)
        return position

    def time_to_use(self, record: StorageRecord) -> float:
        """In how many operators the step next uses it."""
        slot, position = record.slot, status.now - status.base
        if slot < 0 or not (uses := self._uses[slot]):
            return inf
        if (index := bisect_left(uses, position)) < len(uses):
            return uses[index] - position
        dies = self.trace.tensors[slot].dies
        return self.length + uses[0] - position if dies is None or dies >= self.length + uses[0] else inf

    def _record_in(self, slot: int) -> StorageRecord | None:
        return self._registry.at(key) if (key := native.in_slot(slot)) else None

    def _search(self, name: str, inputs: list[StorageRecord]) -> int:
        """Where the step is now, having left its trace. Weights and other lasting tensors tell it best."""
        cursor = status.cursor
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
            if self._lasting[slot] and (occupant := self._record_in(slot)) and occupant.label:
                return False
        return True
