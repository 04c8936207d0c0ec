"""Carries out a plan: starts its evictions, reads and recomputations as their moments pass."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from math import inf

import torch

from teraio_lightning.execution.matcher import LOOKAHEAD, TraceMatcher
from teraio_lightning.execution.recompute import Recomputer
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.planning.early_update import COPY_FOR_UPDATE
from teraio_lightning.planning.plan import Move, Plan, Recipe
from teraio_lightning.planning.trace import Trace
from teraio_lightning.tracking.record import EVICTED, EVICTING, RESIDENT, StorageRecord

_UNPLANNED_LEAD = 1 / 16  # of a batch: how early a storage that left outside the plan is fetched

# What the fast path checks and needs at one position: the operator's name, its inputs' slots and bytes, its
# outputs' slots and bytes, and whether anything is evicted after it. Plain tuples unpack fastest.
Expected = tuple[str, list[int], int, tuple[int, ...], int, bool]
_NOTHING: Expected = ("", [], 0, (), 0, False)


class Prefetcher:
    """Owns the plan's timetable, and the reads that wait for their time or for room."""

    def __init__(
        self,
        trace: Trace,
        plan: Plan,
        records: Sequence[StorageRecord | None],
        memory: MemoryManager,
        recomputer: Recomputer,
    ) -> None:
        """`records` are the storages that the trace's tensors were last."""
        trace = plan.reordered(trace)
        self.plan, self.matcher = plan, TraceMatcher(trace, plan.recipes, records)
        self.next_use = self.matcher.next_use
        self._memory, self._residency, self._recomputer = memory, memory.residency, recomputer
        self._ops, sizes = trace.ops, [tensor.size for tensor in trace.tensors]
        self._input_bytes = [sum(sizes[slot] for slot in op.inputs) for op in trace.ops]
        self._growth = [sum(sizes[slot] for slot in op.outputs) for op in trace.ops]
        self._evictions_after: dict[int, list[Move | Recipe]] = defaultdict(list)
        self._moves_of: dict[int | None, list[Move]] = defaultdict(list)
        for move in plan.moves:
            self._evictions_after[move.after].append(move)
            self._moves_of[move.tensor].append(move)
        self.sources_at: dict[int, set[int]] = defaultdict(set)  # for the operators that recipes run again
        self._restores_at: dict[int, list[int]] = defaultdict(list)
        for recipe in plan.recipes:
            self._evictions_after[recipe.after].append(recipe)
            self._restores_at[recipe.until].append(recipe.tensor)
            for position in recipe.ops:
                self.sources_at[position].update(recipe.sources)
        self.expected = [*map(self._expected_at, range(len(trace.ops))), _NOTHING]
        self._lead = max(int(len(trace.ops) / len(trace.batch_starts) * _UNPLANNED_LEAD), 2)

        self._order = itertools.count()
        self._scheduled: list[tuple[int, int, int, StorageRecord]] = []  # reads, by when to issue them
        self._waiting: list[tuple[int, int, StorageRecord]] = []  # issued reads that lack room, by deadline
        self.postponed: list[tuple[StorageRecord, Move, int]] = []  # evictions of storages that were pinned
        self.wake_at: float = inf  # when `prefetch` next has work

    def _expected_at(self, position: int) -> Expected:
        op = self._ops[position]
        if position in self.sources_at or position in self._restores_at or not op.inputs:
            return _NOTHING
        given, growth = self._input_bytes[position], self._growth[position]
        return op.name, list(op.inputs), given, op.outputs, growth, position in self._evictions_after

    def start_batch(self, index: int, *, last: bool | None, resumed: bool) -> None:
        """`resumed` says that another plan has been followed, or none, since this one's last batch."""
        continues = self.matcher.start_batch(index, last=last)
        if resumed:
            self.matcher.reclaim_slots(self._memory.registry.records.values())
        if resumed or not continues:
            self.catch_up()

    def before_operator(self, name: str, inputs: list[StorageRecord]) -> int | None:
        """Returns what the operator will allocate, if the trace can tell."""
        matcher = self.matcher
        if (position := matcher.find(name, inputs)) < 0:
            return None
        if position != matcher.cursor:
            self._jump(position)
        matcher.cursor, matcher.now = position + 1, matcher.base + position
        for slot in self._restores_at.get(position, ()):
            if record := matcher.record_in(slot):
                self._recomputer.keep(record)
        if inputs and sum([record.size for record in inputs]) == self._input_bytes[position]:
            return self._growth[position]
        return None

    def after_operator(self, outputs: list[StorageRecord]) -> None:
        matcher = self.matcher
        if (position := matcher.position) < 0:
            return
        if outputs:
            op = self._ops[position]
            matcher.bind(op.outputs, outputs)
            if op.name == COPY_FOR_UPDATE:  # the copies take the tensors' places in the trace
                for slot, copy in zip(op.inputs, outputs, strict=False):
                    if original := matcher.record_in(slot):
                        matcher.swap_slots(original, copy)
        for eviction in self._evictions_after.get(position, ()):
            self._evict(matcher.record_in(eviction.tensor), eviction, matcher.base)
        postponed, self.postponed = self.postponed, []
        for record, move, base in postponed:
            self._evict(record, move, base)

    def is_due(self, record: StorageRecord) -> bool:
        return record.due == self.matcher.now

    def schedule_fetch(self, record: StorageRecord) -> None:
        """Arranges the return of a storage that is evicted outside the plan."""
        record.due = due = self.next_use(record)
        if due < inf:
            self._schedule(record, max(int(due) - self._lead, self.matcher.now + 1), int(due))

    def prefetch(self, reserved: int) -> None:
        """Starts the reads that are due, as far as they leave `reserved` bytes free."""
        scheduled, waiting, now = self._scheduled, self._waiting, self.matcher.now
        while scheduled and scheduled[0][0] <= now:
            heapq.heappush(waiting, heapq.heappop(scheduled)[1:])
        while waiting:
            due, _, record = waiting[0]
            if record.due == due >= now and not self._fetch(record, reserved):
                break
            heapq.heappop(waiting)
            if record.due == due < now and record.state in (EVICTING, EVICTED):  # its use was skipped
                self.schedule_fetch(record)
        self.wake_at = -inf if waiting else scheduled[0][0] if scheduled else inf

    def catch_up(self) -> None:
        """Brings storages and reads to where the plan has them at the cursor, whatever happened before."""
        matcher = self.matcher
        self._scheduled.clear()
        self._waiting.clear()
        self.postponed.clear()
        self.wake_at = inf
        for record in [record for record in self._memory.registry.records.values() if record.offloadable]:
            for move in self._moves_of.get(record.slot, ()):
                base = matcher.base if move.after < matcher.cursor else matcher.base - matcher.length
                if base + move.until >= matcher.now:
                    if record.state is RESIDENT:
                        self._evict(record, move, base)
                    else:
                        self._schedule_move(record, move, base)
                    break
            else:
                if record.state in (EVICTING, EVICTED):
                    self.schedule_fetch(record)

    def _jump(self, position: int) -> None:
        matcher = self.matcher
        skipped = range(matcher.cursor, position)
        matcher.move_to(position)
        if not 0 < len(skipped) <= LOOKAHEAD:
            self.catch_up()
            return
        for missed in skipped:
            for eviction in self._evictions_after.get(missed, ()):
                if isinstance(eviction, Move):
                    self._evict(matcher.record_in(eviction.tensor), eviction, matcher.base)

    def _fetch(self, record: StorageRecord, reserved: int) -> bool:
        """False if it has to wait for room."""
        memory, residency = self._memory, self._residency
        if record.state is EVICTING:
            residency.cancel(record)
        while record.state is EVICTED:
            excess = memory.registry.resident + record.size + reserved - memory.budget.limit
            if excess <= 0:
                try:
                    memory.fetch(record, record.due)
                except torch.OutOfMemoryError:  # it is fetched when it is used
                    return True
                continue
            residency.poll()
            if residency.free_one():
                continue
            if download := residency.next_download():
                memory.stall(download)
            elif residency.evicting < excess:  # the step needs more than its trace did
                if not memory.evict(excess - residency.evicting, not_before=record.due + self._lead):
                    return False
            elif memory.device.runs_ahead and not memory.registry.dead:
                # The host is early. Going on would hand this room to later operators, and delay the read.
                memory.stall()
            else:
                return False
        return True

    def _evict(self, record: StorageRecord | None, eviction: Move | Recipe, base: int) -> None:
        if record is None or not record.offloadable or record.state:
            return
        if isinstance(eviction, Recipe):
            if not record.pins:
                self._recomputer.drop(record)
        elif base + (eviction.fetch_at or eviction.until) <= self.matcher.now:
            return
        elif record.pins:
            self.postponed.append((record, eviction, base))
        else:
            self._schedule_move(record, eviction, base)
            self._residency.evict(record, to_host=eviction.tier == "host")

    def _schedule_move(self, record: StorageRecord, move: Move, base: int) -> None:
        record.due = inf
        if move.fetch_at is not None:
            record.due = base + move.until
            self._schedule(record, base + move.fetch_at, base + move.until)

    def _schedule(self, record: StorageRecord, issue: int, due: int) -> None:
        heapq.heappush(self._scheduled, (issue, due, next(self._order), record))
        self.wake_at = min(self.wake_at, issue)
