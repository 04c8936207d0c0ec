"""Keeps the gate on its plan: after a step has left it, and when a prefetch finds no room.

While a step follows the plan, the gate starts its evictions and fetches by itself (gate/plan.h).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from math import inf

from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import EVICTED, EVICTING, NEVER, RESIDENT
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.planner.lifetimes import Lifetimes
from teraio_lightning.planner.plan import Plan
from teraio_lightning.planner.trace import Trace
from teraio_lightning.runtime.call import Call
from teraio_lightning.runtime.matcher import LOOKAHEAD, TraceMatcher
from teraio_lightning.runtime.operators import DIRECT_ACCESS
from teraio_lightning.runtime.table import NOWHERE, Table

_UNPLANNED_LEAD = 1 / 16  # of a batch: how early a storage that left outside the plan is fetched


class Prefetcher:
    """Owns one plan's table."""

    def __init__(
        self, trace: Trace, plan: Plan, records: Sequence[StorageRecord | None], memory: MemoryManager
    ) -> None:
        """`records` are the storages that the trace's tensors were last."""
        self.table, self._memory = Table(trace, plan), memory
        self.matcher = TraceMatcher(trace, plan.recipes, self.table, records, memory.registry)
        self.time_to_use = self.matcher.time_to_use
        self._moves_of: dict[int, list[tuple[int, int]]] = defaultdict(list)  # each one's position and row
        for position in range(len(trace.ops)):
            for row in self.table.evictions_after(position):
                if self.table.evictions[row].destination != NOWHERE:
                    self._moves_of[self.table.evictions[row].slot].append((position, row))
        self._dormant = set(Lifetimes(trace).dormant.nonzero()[0].tolist() if plan.moves else ())
        self._lead = max(int(len(trace.ops) / len(trace.batch_starts) * _UNPLANNED_LEAD), 2)

    def start_batch(self, number: int, *, is_new_step: bool, resumed: bool) -> None:
        """`resumed` says that another plan has been followed, or none, since this one's last batch."""
        if not self.matcher.start_batch(number, is_new_step=is_new_step) or resumed:
            self._catch_up()
        if resumed and self._dormant:
            # Evicted only as room is needed, they would keep the pool full, and compaction evicting others.
            self._memory.put_aside(r for r in self._memory.registry.offloadable() if r.slot in self._dormant)

    def find(self, call: Call, *, is_unexpected: bool) -> bool:
        """Finds the step's place again, at an operator that the gate did not expect.

        Returns whether it has one. It has none if it `is_unexpected`, even if an earlier operator is like it.
        """
        matcher, cursor = self.matcher, self.matcher.cursor
        native.start_evictions()
        if (position := matcher.find("" if is_unexpected else call.op.name, call.inputs)) < 0:
            # Taking a pointer shows in a trace only where the storage had to be made ready for that.
            self._memory.counters.misses += call.op is not DIRECT_ACCESS
            return False
        if position != cursor:
            matcher.move_to(position)
            if 0 < position - cursor <= LOOKAHEAD:
                self._start_skipped_moves(range(cursor, position))
            else:
                self._catch_up()
        matcher.move_past(position)
        return True

    def schedule_fetch(self, record: StorageRecord, *, has_room: bool = False) -> None:
        """Arranges the return of a storage that is evicted outside the plan.

        One that `has_room`, and only lay in the way, is asked for early enough to queue behind other reads.
        """
        if (wait := self.time_to_use(record)) == inf:
            native.schedule(record, NEVER, NEVER)
            return
        now, lead = self.matcher.now, max(self._lead, int(wait) // 2 * has_room)
        native.schedule(record, now + max(int(wait) - lead, 1), now + int(wait))

    def room_for_prefetch(self, record: StorageRecord, size: int) -> bool:
        """The gate has freed all that it could. Returns whether it is worth its trying again at once."""
        memory = self._memory
        if (missing := memory.budget.excess(size) - memory.residency.evicting) > 0:
            # The step needs more than its trace did.
            return memory.evict(missing, not_within=record.due - self.matcher.now + self._lead)
        if memory.device.runs_ahead:
            # The host is early. Going on would hand this room to later operators, and delay the read.
            memory.stall()
        return memory.device.runs_ahead

    def _catch_up(self) -> None:
        """Brings storages and reads to where the plan has them at the cursor, whatever happened before."""
        matcher = self.matcher
        native.clear_schedule()
        for record in self._memory.registry.offloadable():
            for after, row in self._moves_of.get(record.slot, ()):
                _, _, fetch_at, until = self.table.evictions[row]
                base = matcher.base if after < matcher.cursor else matcher.base - matcher.length
                if base + until >= matcher.now:
                    if record.state == RESIDENT:
                        native.start_eviction(record, row, base)
                    else:
                        native.schedule(record, base + fetch_at, NEVER if fetch_at < 0 else base + until)
                    break
            else:
                if record.state in (EVICTING, EVICTED):
                    self.schedule_fetch(record)

    def _start_skipped_moves(self, positions: range) -> None:
        for position in positions:
            for row in self.table.evictions_after(position):
                if (eviction := self.table.evictions[row]).destination != NOWHERE:
                    native.start_eviction(native.in_slot(eviction.slot), row, self.matcher.base)
