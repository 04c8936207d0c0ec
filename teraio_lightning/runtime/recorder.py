"""Turns the operators of one step into a trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

from teraio_lightning.gate.shared import DEAD
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.planner.trace import WORKSPACE, Op, Region, TensorRecord, Trace
from teraio_lightning.runtime.audit import SecondPass
from teraio_lightning.runtime.timer import Launch, OperatorTimer, Stamps

_MOST_OPERATORS = 1_000_000  # which take about 600 MB. A step that never ends must not fill the RAM


class Recording(NamedTuple):
    """A recorded step."""

    trace: Trace
    records: list[StorageRecord]  # what each of the trace's tensors is, or last was
    steady: bool  # the step left behind no more than it found, so the next will look the same
    launches: list[Launch]


class Recorder:
    """Owns the operators, births and deaths that it has been told of."""

    def __init__(self, memory: MemoryManager, label_state: Callable[[], None], *, distributed: bool) -> None:
        """`label_state` names the model's and the optimizer's tensors."""
        label_state()
        memory.residency.collect(small_too=True)
        self._residency, self._label_state = memory.residency, label_state
        self._residency.on_death.append(self._died)
        self._timer = OperatorTimer(memory.device, distributed=distributed)
        self._slots = {record: slot for slot, record in enumerate(memory.registry.all())}
        self._offloadable = [record.offloadable for record in self._slots]
        self._born: dict[int, int] = {}
        self._dies: dict[int, int] = {}
        self._ops: list[Op] = []
        self._workspaces: dict[int, int] = {}
        self._batch_starts: list[int] = []
        self._second_passes: list[tuple[SecondPass, int, int]] = []  # with the operators of each
        self.is_full = False  # it has given up, and forgotten the step

    @property
    def position(self) -> int:
        """Of the next operator."""
        return len(self._ops)

    def start_batch(self) -> None:
        self._batch_starts.append(len(self._ops))
        self._timer.pause()

    def note(
        self,
        name: str,
        inputs: list[StorageRecord],
        outputs: list[StorageRecord],
        written: list[StorageRecord],
        replayable: bool,
        updates: bool,
        stamps: Stamps,
    ) -> None:
        self._timer.add(stamps)
        made = self._slots_of(outputs)
        self._born.update(dict.fromkeys(made, len(self._ops)))
        self._ops.append(
            Op(name, 0.0, self._slots_of(inputs), made, self._slots_of(written), replayable, updates)
        )
        if len(self._ops) >= _MOST_OPERATORS:
            self.stop()
            self.is_full, self._ops, self._slots, self._born, self._dies = True, [], {}, {}, {}

    def note_write(self, record: StorageRecord) -> None:
        """One that is no operator's, and counts as the last operator's."""
        if self._ops and record in self._slots:
            self._ops[-1] = self._ops[-1]._replace(writes=(*self._ops[-1].writes, self._slots[record]))

    def note_workspace(self, size: int) -> None:
        """What the last operator allocated and freed again."""
        if size and self._ops:
            self._workspaces[len(self._ops) - 1] = size

    def note_second_pass(self, second: SecondPass, start: int) -> None:
        """It has just ended, and could have been left out."""
        if 0 < start < self.position:
            self._second_passes.append((second, start, self.position))

    def stop(self) -> None:
        self._residency.collect(small_too=True)
        if self._died in self._residency.on_death:
            self._residency.on_death.remove(self._died)

    def _died(self, record: StorageRecord) -> None:
        if record in self._slots:
            self._dies[self._slots[record]] = len(self._ops) - 1

    def finish(self) -> Recording | None:
        """After `stop`. None if no operator ran, or too many."""
        self._label_state()
        if not self._ops:
            return None
        records, length = list(self._slots), len(self._ops)
        successor = self._match_carried(records)
        for earlier, later in successor.items():
            self._dies[later] = length + self._dies[earlier]
        # What died before the first operator was never part of the step.
        kept = [
            slot for slot in range(len(records)) if slot not in successor and self._dies.get(slot, 0) >= 0
        ]
        index = {slot: position for position, slot in enumerate(kept)}
        index.update({earlier: index[later] for earlier, later in successor.items()})

        ops, weight_near = [], []
        name = ""
        for op, seconds in zip(self._ops, self._timer.finish(), strict=True):
            inputs, outputs, writes = (tuple(index[slot] for slot in slots) for slots in op[2:5])
            ops.append(op._replace(seconds=seconds, inputs=inputs, outputs=outputs, writes=writes))
            for slot in op.inputs:
                if (label := records[slot].label) and label[0] == "weights":
                    name = label[1].rpartition(".")[0]
            weight_near.append(name)

        tensors, grown = [], 0
        for slot in kept:
            record, born, dies = records[slot], self._born.get(slot), self._dies.get(slot)
            if born is not None and dies is None:
                dies = length - 1
                grown += record.size if record.label else 0
            elif born is None and dies is not None:
                born = 0
            kind, name = record.label or ("activations", "" if born is None else weight_near[born])
            tensors.append(TensorRecord(record.size, kind, name, self._offloadable[slot], born, dies))
        for position, size in self._workspaces.items():
            tensors.append(TensorRecord(size, "activations", WORKSPACE, False, position, position))
        starts = tuple(min(start, length - 1) for start in self._batch_starts)
        launches = [launch.host_seconds for launch in self._timer.launches]
        regions = tuple(self._regions(ops, tensors, index))
        trace = Trace(
            tuple(ops),
            tuple(tensors),
            starts,
            sum(launches),
            median(launches or [0.0]),
            regions,
            tuple(launches),
        )
        return Recording(trace, [records[slot] for slot in kept], not grown, self._timer.launches)

    def _regions(self, ops: list[Op], tensors: list[TensorRecord], index: dict[int, int]) -> Iterator[Region]:
        """Those whose second pass gives later operators nothing but what the first pass also made."""
        last_use = (
            {slot: at for at, op in enumerate(ops) for slot in op.inputs} if self._second_passes else {}
        )
        reach = 0
        for second, start, stop in self._second_passes:
            made = {slot for op in ops[start:stop] for slot in op.outputs}
            pairs = ([index.get(self._slots.get(record, -1)) for record in pair] for pair in second.twins)
            twins = {later: first for later, first in pairs if later in made and first is not None}
            outlast = {slot for slot in made if last_use.get(slot, 0) >= stop}
            is_in_step = all((tensors[first].born or 0) < start for first in twins.values())
            if start >= reach and is_in_step and outlast <= twins.keys() and not second.site.differs:
                reach = stop
                yield Region(second.number, start, stop, tuple(twins.items()))

    def _slots_of(self, records: list[StorageRecord]) -> tuple[int, ...]:
        slots = self._slots
        for record in records:
            if record not in slots:
                slots[record] = len(slots)
                self._offloadable.append(record.offloadable)
            elif not record.offloadable and record.state != DEAD:
                self._offloadable[slots[record]] = False
        return tuple([slots[record] for record in records])

    def _match_carried(self, records: list[StorageRecord]) -> dict[int, int]:
        """Pairs what the last step left, such as gradients, with what this one leaves in its place."""
        left = defaultdict(list)
        for slot in sorted(self._born, reverse=True):
            if slot not in self._dies:
                left[records[slot].label, records[slot].size].append(slot)
        successor = {}
        for slot, dies in self._dies.items():
            matches = left[records[slot].label, records[slot].size]
            if slot not in self._born and matches and dies < self._born[matches[-1]]:
                successor[slot] = matches.pop()
        return successor
