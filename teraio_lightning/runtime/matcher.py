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
        self._table, self._lasting_in = table, dict[int, set[int]]()
        self._lasting = [tensor.born is None for tensor in trace.tensors]
        self._save(records)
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
        self._save([])

    def leave(self) -> None:
        self._save(self.records())
        self._base = status.base
        native.follow(0)

    def records(self) -> list[StorageRecord | None]:
        """The storage in each slot."""
        return self._saved or [self._record_in(slot) for slot in range(len(self._uses))]

    def batch_for(self, index: int, *, last: bool | None) -> int:
        """Which of the trace's batches stands for that batch of a step, which may be longer or shorter."""
        final = len(self.trace.batch_starts) - 1
        if index and (last or (last is None and index >= final)):
            return final
        return min(index, max(final - 1, 0))

    def start_batch(self, number: int, *, is_new_step: bool) -> bool:
        """Returns whether that batch of the trace starts where the one before it ended."""
        base, self._batch = status.base + self.length * is_new_step, self._positions_of(number)
        continues = self._batch.start == status.cursor
        native.move_to(base, self._batch.start, -1, base + self._batch.start)
        return continues

    def lasting_in(self, number: int) -> set[int]:
        """The slots of the large tensors that outlast the step, and that this batch uses outside updates."""
        if number not in self._lasting_in:
            ops = (self._ops[position] for position in self._positions_of(number))
            used = {slot for op in ops if not op.updates for slot in op.inputs}
            self._lasting_in[number] = {s for s in used if self._lasting[s] and self.trace.tensors[s].movable}
        return self._lasting_in[number]

    def weights_of(self, number: int) -> set[StorageRecord]:
        """The storages in those slots."""
        records = (self._saved[s] if self._saved else self._record_in(s) for s in self.lasting_in(number))
        return {record for record in records if record}

    def batches_with(self, record: StorageRecord) -> list[int]:
        """Those that have this storage among their weights."""
        slot = self._saved_slots.get(record, -1) if self._saved else record.slot
        return [number for number in range(len(self.trace.batch_starts)) if slot in self.lasting_in(number)]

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

    def _save(self, records: Sequence[StorageRecord | None]) -> None:
        self._saved = list(records)
        self._saved_slots = {record: slot for slot, record in enumerate(records) if self._lasting[slot]}

    def _positions_of(self, number: int) -> range:
        starts = self.trace.batch_starts
        return range(starts[number], (*starts, self.length)[number + 1])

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
