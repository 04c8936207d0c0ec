"""Plans of format 1 may have moved the update into the next forward pass. Reports still show them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from teraio_lightning.planning.trace import Delay, Trace


def with_delays(trace: Trace, delays: Sequence[Delay]) -> Trace:
    """The step in the order in which it then runs. Tensors keep their indices."""
    if not delays:
        return trace
    length, delayed = len(trace.ops), {delay.op for delay in delays}
    inserted: dict[int, list[int]] = defaultdict(list)
    for delay in delays:
        inserted[delay.before].append(delay.op)
    order: list[int] = []
    # For each old position: where it is now, and the last operator up to it that has stayed.
    moved_to, stayed, batch_start = [0] * length, [0] * length, [0] * length
    for position in range(length):
        batch_start[position] = len(order)
        for op in inserted.get(position, ()):
            moved_to[op] = length + len(order)
            order.append(op)
        if position not in delayed:
            moved_to[position] = len(order)
            order.append(position)
        stayed[position] = len(order) - 1
    last_touch = {
        slot: moved_to[op] for op, _ in delays for slot in trace.ops[op].inputs + trace.ops[op].outputs
    }

    tensors = []
    for slot, tensor in enumerate(trace.tensors):
        if tensor.born is not None and tensor.dies is not None:
            born = moved_to[tensor.born]
            dies = max(
                stayed[tensor.dies % length] + tensor.dies // length * length, last_touch.get(slot, 0), born
            )
            shift = born // length * length
            tensor = tensor._replace(born=born - shift, dies=min(dies, born + length - 1) - shift)
        tensors.append(tensor)
    starts = tuple(min(batch_start[start], length - 1) for start in trace.batch_starts)
    return Trace(tuple(trace.ops[position] for position in order), tuple(tensors), starts)
