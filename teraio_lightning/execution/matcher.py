"""Finds the running operator in a trace. Times count operators since the trace was first followed."""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from math import inf

from teraio_lightning.planning.plan import Recipe
from teraio_lightning.planning.trace import Trace
from teraio_lightning.tracking.record import StorageRecord

LOOKAHEAD = 6  # operators that may have been skipped


class TraceMatcher:
    """Owns the place in the trace, and which storage stands in which of its tensors' slots."""

    def __init__(
        self, trace: Trace, recipes: Iterable[Recipe], records: Sequence[StorageRecord | None]
    ) -> None:
        self.trace, self._ops, self.length = trace, trace.ops, len(trace.ops)
        self._bound = [*records, *[None] * (len(trace.tensors) - len(records))]
        self._lasting = [tensor.born is None for tensor in trace.tensors]
        self._uses: list[list[int]] = [[] for _ in trace.tensors]
        for position, op in enumerate(trace.ops):
            for slot in op.inputs:
                self._uses[slot].append(position)
        for recipe in recipes:
            for slot in recipe.sources:
                insort(self._uses[slot], recipe.until)
        self.base = -self.length  # when this step began
        self.now = 0
        self.cursor = self.length  # the operator expected next
        self.position = -1  # of the running operator; -1 if the trace does not have it
        self.misses = 0
        self._batch = range(self.length)

    def start_batch(self, index: int, *, last: bool | None) -> bool:
        """Returns whether the batch starts where the one before it ended."""
        starts = self.trace.batch_starts
        if index == 0:
            self.base += self.length
        elif last or (last is None and index >= len(starts) - 1):
            index = len(starts) - 1
        else:
            index = min(index, max(len(starts) - 2, 0))
        continues = starts[index] == self.cursor
        self._batch = range(starts[index], (*starts, self.length)[index + 1])
        self.move_to(starts[index])
        return continues

    def move_to(self, position: int) -> None:
        self.cursor, self.now = position, self.base + position

    def find(self, name: str, inputs: list[StorageRecord]) -> int:
        """The operator's position, or -1. Its inputs take their slots."""
        position = self.cursor
        slots = tuple([record.slot for record in inputs])
        if position == self.length or (op := self._ops[position]).name != name or op.inputs != slots:
            position = self._search(name, inputs)
            self.misses += position != self.cursor
            if position >= 0:
                self.bind(self._ops[position].inputs, inputs)
        self.position = position
        return position

    def bind(self, slots: tuple[int, ...], records: list[StorageRecord]) -> None:
        bound = self._bound
        for slot, record in zip(slots, records):  # noqa: B905 (the keyword costs more than the loop)
            previous = bound[slot]
            if previous is not None and previous.slot == slot:
                previous.slot = None
            record.slot, bound[slot] = slot, record

    def swap_slots(self, first: StorageRecord, second: StorageRecord) -> None:
        first.slot, second.slot = second.slot, first.slot
        for record in (first, second):
            if record.slot is not None:
                self._bound[record.slot] = record

    def reclaim_slots(self, records: Iterable[StorageRecord]) -> None:
        """After another trace has been followed."""
        for record in records:
            record.slot = None
        for slot, bound in enumerate(self._bound):
            if bound is not None:
                bound.slot = slot

    def record_in(self, slot: int) -> StorageRecord | None:
        record = self._bound[slot]
        return record if record is not None and record.slot == slot else None

    def next_use(self, record: StorageRecord) -> float:
        if record.slot is None or not (uses := self._uses[record.slot]):
            return inf
        index = bisect_left(uses, self.now - self.base)
        if index < len(uses):
            return self.base + uses[index]
        dies = self.trace.tensors[record.slot].dies
        return self.base + self.length + uses[0] if dies is None or dies >= self.length + uses[0] else inf

    def _search(self, name: str, inputs: list[StorageRecord]) -> int:
        """Where the step is now, having left its trace. Weights and other lasting tensors tell it best."""
        cursor = self.cursor
        if cursor == self.length:
            return -1
        if self._fits(cursor, name, inputs):
            return cursor
        known = [record.slot for record in inputs if record.slot is not None]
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
            if record.slot is not None and (
                self._lasting[record.slot] or (exactly and not any(self._lasting[s] for s in op.inputs))
            ):
                return False
            occupant = self._bound[slot]
            if self._lasting[slot] and occupant is not None and occupant.label and occupant() is not None:
                return False
        return True
