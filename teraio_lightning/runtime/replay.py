"""Follows the running step through a trace, and starts the plan's transfers as their moments pass."""

from __future__ import annotations

import heapq
import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from math import inf

import torch

from teraio_lightning.planning.early_update import COPY_FOR_UPDATE
from teraio_lightning.planning.plan import Move, Plan, Recipe
from teraio_lightning.planning.trace import Trace
from teraio_lightning.runtime.blocks import AWAY, LEAVING, RESIDENT, Block
from teraio_lightning.runtime.recompute import Recomputer
from teraio_lightning.runtime.room import Room

_LOOKAHEAD = 6  # operators that may have been skipped
_UNPLANNED_LEAD = 1 / 16  # of a batch: how early a block that left outside the plan is fetched

# What the shortcut checks and needs at one position: the operator's name, its inputs' slots and bytes, its
# outputs' slots and bytes, and whether anything departs after it. Plain tuples unpack fastest.
Cue = tuple[str, list[int], int, tuple[int, ...], int, bool]
_NO_CUE: Cue = ("", [], 0, (), 0, False)


class Replay:
    """Times such as `now` and `Block.due` count operators since this replay began."""

    def __init__(
        self, trace: Trace, plan: Plan, room: Room, recomputer: Recomputer, blocks: Sequence[Block | None]
    ) -> None:
        trace = plan.reordered(trace)
        self.trace, self.plan = trace, plan
        self._room, self._residency, self._recomputer = room, room.residency, recomputer
        self._ops, self._length = trace.ops, len(trace.ops)
        self._bound = [*blocks, *[None] * (len(trace.tensors) - len(blocks))]
        sizes = [tensor.size for tensor in trace.tensors]
        self._input_bytes = [sum(sizes[slot] for slot in op.inputs) for op in trace.ops]
        self._growth = [sum(sizes[slot] for slot in op.outputs) for op in trace.ops]
        self._lasting = [tensor.born is None for tensor in trace.tensors]
        self._uses: list[list[int]] = [[] for _ in sizes]
        for position, op in enumerate(trace.ops):
            for slot in op.inputs:
                self._uses[slot].append(position)
        self._departures: dict[int, list[Move | Recipe]] = defaultdict(list)
        self._moves: dict[int, list[Move]] = defaultdict(list)
        for move in plan.moves:
            self._departures[move.after].append(move)
            self._moves[move.tensor].append(move)
        self.sources_at: dict[int, set[int]] = defaultdict(set)  # for the operators that recipes run again
        self.restores_at: dict[int, list[int]] = defaultdict(list)
        for recipe in plan.recipes:
            self._departures[recipe.after].append(recipe)
            self.restores_at[recipe.until].append(recipe.tensor)
            for position in recipe.ops:
                self.sources_at[position].update(recipe.sources)
            for slot in recipe.sources:
                self._uses[slot].insert(bisect_left(self._uses[slot], recipe.until), recipe.until)
        self.cues = [*map(self._cue, range(self._length)), _NO_CUE]
        self._lead = max(int(self._length / len(trace.batch_starts) * _UNPLANNED_LEAD), 2)

        self.base = -self._length
        self.cursor = self._length  # the operator expected next
        self._batch = range(self._length)
        self.position = -1  # of the running operator; -1 if the trace does not have it
        self.now = 0
        self.misses = 0
        self._order = itertools.count()
        self._agenda: list[tuple[int, int, int, Block]] = []  # reads, by when to issue them
        self._waiting: list[tuple[int, int, Block]] = []  # issued reads that lack room, by deadline
        self.postponed: list[tuple[Block, Move, int]] = []  # departures of blocks that were held
        self.wake_at: float = inf  # when `prefetch` next has work

    def _cue(self, position: int) -> Cue:
        op = self._ops[position]
        recomputes = position in self.sources_at or position in self.restores_at
        if recomputes or not op.inputs or (op.deferrable and self.plan.delays):
            return _NO_CUE
        given, growth = self._input_bytes[position], self._growth[position]
        return op.name, list(op.inputs), given, op.outputs, growth, position in self._departures

    def start_batch(self, index: int, *, last: bool | None, resumed: bool) -> None:
        """`resumed` says that something else has been replayed, or nothing, since this one's last batch."""
        starts = self.trace.batch_starts
        if index == 0:
            self.base += self._length
        elif last or (last is None and index >= len(starts) - 1):
            index = len(starts) - 1
        else:
            index = min(index, max(len(starts) - 2, 0))
        continues = starts[index] == self.cursor and not resumed
        self._batch = range(starts[index], (*starts, self._length)[index + 1])
        self.cursor = starts[index]
        self.now = self.base + self.cursor
        if resumed:
            self._reclaim_slots()
        if not continues:
            self.catch_up()

    def locate(self, name: str, blocks: list[Block]) -> int | None:
        """Finds the operator in the trace. Returns what it will allocate, if the trace can tell."""
        position = self.cursor
        slots = tuple([block.slot for block in blocks])
        if position == self._length or (op := self._ops[position]).name != name or op.inputs != slots:
            position = self._search(name, blocks)
            if position < 0:
                self.position = -1
                self.misses += 1
                return None
            self.bind(self._ops[position].inputs, blocks)
            if position != self.cursor:
                self._jump(position)
        self.position, self.cursor, self.now = position, position + 1, self.base + position
        if blocks and sum([block.size for block in blocks]) == self._input_bytes[position]:
            return self._growth[position]
        return None

    def finish(self, outputs: list[Block]) -> None:
        """Called after an operator that `locate` found."""
        if outputs:
            op = self._ops[self.position]
            self.bind(op.outputs, outputs)
            if op.name == COPY_FOR_UPDATE:  # the copies take the tensors' places in the trace
                for slot, copy in zip(op.inputs, outputs, strict=False):
                    if (original := self._bound[slot]) is not None:
                        self.trade_slots(original, copy)
        if self.position in self._departures:
            for departure in self._departures[self.position]:
                if (block := self._bound[departure.tensor]) is not None and block.slot == departure.tensor:
                    self._depart(block, departure, self.base)
        if self.postponed:
            postponed, self.postponed = self.postponed, []
            for block, move, base in postponed:
                self._depart(block, move, base)

    def expects_deferred(self) -> bool:
        return bool(self.plan.delays) and self.cursor < self._batch.stop and self._ops[self.cursor].deferrable

    def skip(self) -> None:
        self._jump(self.cursor + 1)

    def trade_slots(self, first: Block, second: Block) -> None:
        first.slot, second.slot = second.slot, first.slot
        for block in (first, second):
            if block.slot is not None:
                self._bound[block.slot] = block

    def block_of(self, slot: int) -> Block | None:
        return self._bound[slot]

    def next_use(self, block: Block) -> float:
        if block.slot is None or not (uses := self._uses[block.slot]):
            return inf
        index = bisect_left(uses, self.now - self.base)
        if index < len(uses):
            return self.base + uses[index]
        dies = self.trace.tensors[block.slot].dies
        return self.base + self._length + uses[0] if dies is None or dies >= self._length + uses[0] else inf

    def expect(self, block: Block) -> None:
        """Arranges the return of a block that leaves, or is away, outside the plan."""
        block.due = due = self.next_use(block)
        if due < inf:
            self._schedule(block, max(int(due) - self._lead, self.now + 1), int(due))

    def prefetch(self, reserved: int) -> None:
        """Starts the reads that are due, as far as they leave `reserved` bytes free."""
        agenda, waiting = self._agenda, self._waiting
        while agenda and agenda[0][0] <= self.now:
            heapq.heappush(waiting, heapq.heappop(agenda)[1:])
        while waiting:
            due, _, block = waiting[0]
            if block.due == due and due >= self.now and not self._bring_back(block, reserved):
                break
            heapq.heappop(waiting)
            if block.due == due < self.now and block.state in (LEAVING, AWAY):  # its use was skipped
                self.expect(block)
        self.wake_at = -inf if waiting else agenda[0][0] if agenda else inf

    def _bring_back(self, block: Block, reserved: int) -> bool:
        room, residency = self._room, self._residency
        if block.state == LEAVING:
            residency.keep(block)
        while block.state == AWAY:
            excess = room.table.resident + block.size + reserved - room.limit
            if excess <= 0:
                try:
                    room.fetch(block, block.due)
                except torch.OutOfMemoryError:  # it is fetched when it is used
                    return True
                continue
            residency.settle()
            if residency.free_one():
                continue
            if residency.leaving < excess:  # the step needs more than its trace did
                if not room.evict(excess - residency.leaving, not_before=block.due + self._lead):
                    return False
            elif residency.device.runs_ahead and not room.table.dead:
                # The host is early. Going on would hand this room to later operators, and delay the read.
                room.stall()
            else:
                return False
        return True

    def _depart(self, block: Block, departure: Move | Recipe, base: int) -> None:
        if not block.movable or block.state != RESIDENT:
            return
        if isinstance(departure, Recipe):
            if not block.holds:
                self._recomputer.drop(block)
        elif base + (departure.fetch_at or departure.until) <= self.now:
            return
        elif block.holds:
            self.postponed.append((block, departure, base))
        else:
            self._plan_return(block, departure, base)
            self._residency.leave(block, to_host=departure.tier == "host")

    def _plan_return(self, block: Block, move: Move, base: int) -> None:
        block.due = inf
        if move.fetch_at is not None:
            block.due = base + move.until
            self._schedule(block, base + move.fetch_at, base + move.until)

    def _schedule(self, block: Block, issue: int, due: int) -> None:
        heapq.heappush(self._agenda, (issue, due, next(self._order), block))
        self.wake_at = min(self.wake_at, issue)

    def catch_up(self) -> None:
        """Brings blocks and agenda to where the plan has them at the cursor, whatever happened before."""
        self._agenda.clear()
        self._waiting.clear()
        self.postponed.clear()
        self.wake_at = inf
        for block in list(self._room.table.blocks.values()):
            if not block.movable:
                continue
            for move in self._moves.get(block.slot, ()) if block.slot is not None else ():
                base = self.base if move.after < self.cursor else self.base - self._length
                if base + move.until >= self.now:
                    if block.state == RESIDENT:
                        self._depart(block, move, base)
                    else:
                        self._plan_return(block, move, base)
                    break
            else:
                if block.state in (LEAVING, AWAY):
                    self.expect(block)

    def _reclaim_slots(self) -> None:
        for block in self._room.table.blocks.values():
            block.slot = None
        for slot, bound in enumerate(self._bound):
            if bound is not None:
                bound.slot = slot

    def bind(self, slots: tuple[int, ...], blocks: list[Block]) -> None:
        bound = self._bound
        for slot, block in zip(slots, blocks):  # noqa: B905 (the keyword costs more than the loop)
            previous = bound[slot]
            if previous is not None and previous.slot == slot:
                previous.slot = None
            block.slot, bound[slot] = slot, block

    def _search(self, name: str, blocks: list[Block]) -> int:
        """Where the step is now, having left its trace. Weights and other lasting tensors are landmarks."""
        cursor = self.cursor
        if cursor == self._length:
            return -1
        if self._fits(cursor, name, blocks):
            return cursor
        known = [block.slot for block in blocks if block.slot is not None]
        landmarks = [slot for slot in known if self._lasting[slot]]
        for slot in landmarks or known:
            uses = self._uses[slot]
            first, ahead, stop = (
                bisect_left(uses, at) for at in (self._batch.start, cursor, self._batch.stop)
            )
            behind = reversed(uses[first:ahead][-_LOOKAHEAD:]) if landmarks else ()
            for position in itertools.chain(uses[ahead:stop][:_LOOKAHEAD], behind):
                if self._fits(position, name, blocks, exactly=True):
                    return position
        nearby = range(cursor + 1, min(cursor + 1 + _LOOKAHEAD, self._length))
        return next((position for position in nearby if self._fits(position, name, blocks)), -1)

    def _fits(self, position: int, name: str, blocks: list[Block], exactly: bool = False) -> bool:
        op = self._ops[position]
        if op.name != name or len(op.inputs) != len(blocks):
            return False
        for slot, block in zip(op.inputs, blocks, strict=True):
            if block.slot == slot:
                continue
            if block.slot is not None and (
                self._lasting[block.slot] or (exactly and not self._any_lasting(op.inputs))
            ):
                return False
            occupant = self._bound[slot]
            if self._lasting[slot] and occupant is not None and occupant.label and occupant() is not None:
                return False
        return True

    def _any_lasting(self, slots: tuple[int, ...]) -> bool:
        return any(self._lasting[slot] for slot in slots)

    def _jump(self, position: int) -> None:
        skipped = range(self.cursor, position)
        self.misses += 1
        self.cursor, self.now = position, self.base + position
        if not 0 < len(skipped) <= _LOOKAHEAD:
            self.catch_up()
            return
        for missed in skipped:
            for departure in self._departures.get(missed, ()):
                block = self._bound[departure.tensor]
                if block is not None and block.slot == departure.tensor and isinstance(departure, Move):
                    self._depart(block, departure, self.base)
