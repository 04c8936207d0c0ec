"""Carries out a plan: starts its evictions, reads and recomputations as their moments pass."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from math import inf

import torch

from teraio_lightning.gate.shared import EVICTED, EVICTING, MATCHED, RESIDENT, shared
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.planner.plan import Move, Plan, Recipe
from teraio_lightning.planner.trace import Trace
from teraio_lightning.runtime.call import Call
from teraio_lightning.runtime.matcher import LOOKAHEAD, NEVER, TraceMatcher
from teraio_lightning.runtime.recompute import Recomputer

_UNPLANNED_LEAD = 1 / 16  # of a batch: how early a storage that left outside the plan is fetched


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
        self.plan, self.matcher = plan, TraceMatcher(trace, plan.recipes, records, memory.registry)
        self.next_use = self.matcher.next_use
        self._memory, self._residency, self._recomputer = memory, memory.residency, recomputer
        self._evictions_after: dict[int, list[Move | Recipe]] = defaultdict(list)
        self._moves_of: dict[int, list[Move]] = defaultdict(list)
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
        self.matcher.build_tables({*self.sources_at, *self._restores_at}, self._evictions_after)
        self._lead = max(int(len(trace.ops) / len(trace.batch_starts) * _UNPLANNED_LEAD), 2)

        self._order = itertools.count()
        self._scheduled: list[tuple[int, int, int, StorageRecord]] = []  # reads, by when to issue them
        self._waiting: list[tuple[int, int, StorageRecord]] = []  # issued reads that lack room, by deadline
        self._postponed: list[tuple[StorageRecord, Move, int]] = []  # evictions of storages that were pinned

    def start_batch(self, index: int, *, last: bool | None, resumed: bool) -> None:
        """`resumed` says that another plan has been followed, or none, since this one's last batch."""
        if not self.matcher.start_batch(index, last=last) or resumed:
            self.catch_up()

    def before_operator(self, call: Call) -> int | None:
        """Returns the most that the operator will allocate, if the trace can tell."""
        matcher = self.matcher
        if not call.flags & MATCHED:
            if (position := matcher.find(call.op.name, call.inputs)) < 0:
                self._memory.counters.misses += 1
                return None
            if position != shared.cursor:
                self._jump(position)
            shared.cursor, shared.now = position + 1, shared.base + position
        position = shared.position
        for slot in self._restores_at.get(position, ()):
            if record := matcher.record_in(slot):
                self._recomputer.keep(record)
        if not _has_traced_sizes(call) or call.given > matcher.given[position]:
            return None
        call.workspace = matcher.workspaces.get(position, 0)
        return matcher.growth[position]

    def note_forecast(self, call: Call) -> None:
        """For an operator that `before_operator` could not size, since its batch is the longest yet."""
        if shared.position >= 0 and _has_traced_sizes(call) and not call.guessed:
            # While the workspace is still being measured, its twins must wake Python to learn the result.
            self.matcher.grow(call.inputs, call.growth, call.workspace, with_twins=not call.counters)

    def after_python_call(self, outputs: list[StorageRecord]) -> None:
        """What the gate does after its own operators."""
        if (position := shared.position) >= 0:
            self.matcher.bind(self.matcher.trace.ops[position].outputs, outputs)
            if position in self._evictions_after:
                shared.passed = position

    def start_evictions(self) -> None:
        """Those after an operator start when the next one arrives, which spares waking Python twice."""
        if (position := shared.passed) >= 0:
            shared.passed = -1
            for eviction in self._evictions_after[position]:
                self._evict(self.matcher.record_in(eviction.tensor), eviction, shared.base)
        if self._postponed:
            postponed, self._postponed = self._postponed, []
            for record, move, base in postponed:
                self._evict(record, move, base)

    def is_due(self, record: StorageRecord) -> bool:
        return record.due == shared.now

    def schedule_fetch(self, record: StorageRecord, *, has_room: bool = False) -> None:
        """Arranges the return of a storage that is evicted outside the plan.

        One that `has_room`, and only lay in the way, is asked for early enough to queue behind other reads.
        """
        record.due = due = self.next_use(record)
        if due < inf:
            lead = max(self._lead, int(due - shared.now) // 2 * has_room)
            self._schedule(record, max(int(due) - lead, shared.now + 1), int(due))

    def prefetch(self, reserved: int) -> None:
        """Starts the reads that are due, as far as they leave `reserved` bytes free."""
        scheduled, waiting, now = self._scheduled, self._waiting, shared.now
        while scheduled and scheduled[0][0] <= now:
            heapq.heappush(waiting, heapq.heappop(scheduled)[1:])
        while waiting:
            due, _, record = waiting[0]
            if record.due == due >= now and not self._fetch(record, reserved):
                break
            heapq.heappop(waiting)
            if record.due == due < now and record.state in (EVICTING, EVICTED):  # its use was skipped
                self.schedule_fetch(record)
        shared.wake_at = now if waiting or self._postponed else scheduled[0][0] if scheduled else NEVER

    def catch_up(self) -> None:
        """Brings storages and reads to where the plan has them at the cursor, whatever happened before."""
        matcher = self.matcher
        self._scheduled.clear()
        self._waiting.clear()
        self._postponed.clear()
        shared.wake_at = NEVER
        for record in self._memory.registry.offloadable():
            for move in self._moves_of.get(record.slot, ()):
                base = shared.base if move.after < shared.cursor else shared.base - matcher.length
                if base + move.until >= shared.now:
                    if record.state == RESIDENT:
                        self._evict(record, move, base)
                    else:
                        self._schedule_move(record, move, base)
                    break
            else:
                if record.state in (EVICTING, EVICTED):
                    self.schedule_fetch(record)

    def _jump(self, position: int) -> None:
        matcher = self.matcher
        skipped = range(shared.cursor, position)
        matcher.move_to(position)
        if not 0 < len(skipped) <= LOOKAHEAD:
            self.catch_up()
            return
        for missed in skipped:
            for eviction in self._evictions_after.get(missed, ()):
                if isinstance(eviction, Move):
                    self._evict(matcher.record_in(eviction.tensor), eviction, shared.base)

    def _fetch(self, record: StorageRecord, reserved: int) -> bool:
        """False if it has to wait for room."""
        memory, residency, swept = self._memory, self._residency, False
        if record.state == EVICTING:
            residency.cancel(record)
        while record.state == EVICTED:
            excess = shared.resident + record.size + reserved - shared.limit
            if excess > 0 and not swept:  # see Note [Deaths] in gate/registry.h
                residency.collect()
                swept = True
                continue
            if excess <= 0:
                if record.due > shared.now and not memory.before_allocation(record.size, can_wait=True):
                    return False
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
            elif memory.device.runs_ahead:
                # The host is early. Going on would hand this room to later operators, and delay the read.
                memory.stall()
            else:
                return False
        return True

    def _evict(self, record: StorageRecord | None, eviction: Move | Recipe, base: int) -> None:
        if record is None or not record.offloadable or record.state:
            return
        if isinstance(eviction, Recipe):
            if not (record.pins or record.users):
                self._recomputer.drop(record)
        elif base + (eviction.fetch_at or eviction.until) <= shared.now:
            return
        elif record.pins or record.users:
            self._postponed.append((record, eviction, base))
            shared.wake_at = shared.now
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
        shared.wake_at = min(shared.wake_at, issue)


def _has_traced_sizes(call: Call) -> bool:
    """Whether its place in the trace, given inputs of the same sizes, tells the size of its results.

    A search may put an operator in the place of a namesake, such as a cast in the other direction. So only
    those that the gate has matched count, and those for which there is no other forecast.
    """
    return bool(call.inputs and (call.flags & MATCHED or not call.op.builtin))
