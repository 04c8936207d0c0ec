"""Moves slices of the optimizer's update into backward, each to where its gradients are complete.

Such a slice works on copies, and the tensors' previous contents stay until the optimizer's real step.
In the trace the tensors change early, and a twin of each stands for its previous contents.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from teraio_lightning.planner.trace import Op, TensorRecord, Trace

COPY_FOR_UPDATE = "copy_for_update"
_COPY_SECONDS = 0.25  # of the slice's own: fused Adam passes over memory about as often, others more


def movable_slices(trace: Trace) -> tuple[int, ...]:
    """Those whose inputs nothing changes, and whose outputs nothing uses, between backward and the update."""
    if not trace.slices:
        return ()
    first, update = min(part.ready for part in trace.slices), min(part.start for part in trace.slices)
    last_use: dict[int, int] = {}
    last_change: dict[int, int] = {}
    for position in range(first, update):
        last_use.update(dict.fromkeys(trace.ops[position].inputs, position))
        last_change.update(dict.fromkeys(trace.ops[position].writes + trace.ops[position].outputs, position))
    return tuple(
        part.number
        for part in trace.slices
        if all(
            last_change.get(slot, -1) < part.ready
            and (slot not in op.writes or last_use.get(slot, -1) < part.ready)
            for op in trace.ops[part.start : part.stop]
            for slot in op.inputs
        )
    )


def with_early_slices(trace: Trace, numbers: Sequence[int]) -> Trace:
    """The step in the order in which it then runs. Tensors keep their indices."""
    if not numbers:
        return trace
    length, update = len(trace.ops), min(part.start for part in trace.slices)
    early = [part for part in trace.slices if part.number in numbers]
    ready = defaultdict(list)
    for part in early:
        ready[part.ready].append(part)
    moved = {position: part for part in early for position in range(part.start, part.stop)}

    ops: list[Op] = []
    twins: list[TensorRecord] = []
    place, passed = [0] * length, [0] * length  # of each operator, and of the last one before its old place
    for position, op in enumerate(trace.ops):
        for part in ready.get(position, ()):
            own = trace.ops[part.start : part.stop]
            changed = sorted(
                {slot for op in own for slot in op.writes} - {slot for op in own for slot in op.outputs}
            )
            slots = range(len(trace.tensors) + len(twins), len(trace.tensors) + len(twins) + len(changed))
            twins += [trace.tensors[slot]._replace(born=len(ops), twin_of=slot) for slot in changed]
            seconds = sum(op.seconds for op in own) * _COPY_SECONDS
            ops.append(Op(COPY_FOR_UPDATE, seconds, tuple(changed), tuple(slots), updates=True))
            place[part.start : part.stop] = range(len(ops), len(ops) + len(own))
            ops += own
        if position == update:
            twins = [twin._replace(dies=len(ops) - 1) for twin in twins]
        if position not in moved:
            place[position] = len(ops)
            ops.append(op)
        passed[position] = len(ops) - 1

    def relocated(tensor: TensorRecord) -> TensorRecord:
        if tensor.born is None or tensor.dies is None:
            return tensor
        if tensor.born in moved:
            dies = place[min(tensor.dies, moved[tensor.born].stop - 1)]
        else:
            dies = passed[tensor.dies % length] + tensor.dies // length * len(ops)
        return tensor._replace(born=place[tensor.born], dies=dies)

    starts = (0, *(passed[start - 1] + 1 if start else 0 for start in trace.batch_starts[1:]))
    tensors = (*map(relocated, trace.tensors), *twins)
    return replace(trace, ops=tuple(ops), tensors=tensors, batch_starts=starts, slices=())
