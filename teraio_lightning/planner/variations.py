"""Traces of steps that were not run, derived from one that was."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress, pairwise

import numpy as np

from teraio_lightning.planner.trace import Op, Region, TensorRecord, Trace

_PAIRED = 3 / 4  # of a batch's weights must have counterparts for its plan to serve those too


def counterparts(trace: Trace) -> dict[int, int]:
    """Pairs the first batch's frozen tensors with others of the same sizes, as a second expert has them.

    The result is empty unless most weights find a pair, and no batch uses both of any pair.
    """
    tensors, written = trace.tensors, {slot for op in trace.ops for slot in op.writes}
    batches = pairwise((*trace.batch_starts, len(trace.ops)))
    first, *later = ({slot for op in trace.ops[start:stop] for slot in op.inputs} for start, stop in batches)
    by_size = defaultdict[int, tuple[list[int], list[int]]](lambda: ([], []))
    for slot, tensor in enumerate(tensors):  # which are in the order in which they were made
        if tensor.born is None and slot not in written:
            by_size[tensor.size][slot not in first].append(slot)
    pairs = {
        ours: theirs
        for used, others in by_size.values()
        if len(used) == len(others)
        for ours, theirs in zip(used, others, strict=True)
        if not any(ours in batch and theirs in batch for batch in later)
    }
    weights = {slot: tensors[slot].size for slot in first if tensors[slot].kind == "weights"}
    return pairs if sum(weights.get(slot, 0) for slot in pairs) > _PAIRED * sum(weights.values()) else {}


def with_first_weights_throughout(trace: Trace) -> Trace:
    """Where experts take turns at random, a plan for their order in one step would prefetch the wrong one."""
    if len(trace.batch_starts) == 1 or not (pairs := counterparts(trace)):
        return trace
    first = {theirs: ours for ours, theirs in pairs.items()}
    ops = (op._replace(inputs=tuple([first.get(slot, slot) for slot in op.inputs])) for op in trace.ops)
    return replace(trace, ops=tuple(ops))


def with_batches(trace: Trace, count: int) -> Trace:
    """Lengthens a step of three batches or more to `count`, by repeating its second."""
    extra = count - len(trace.batch_starts)
    if extra <= 0:
        return trace
    start, stop = trace.batch_starts[1:3]
    length, period = len(trace.ops), stop - start

    def later(position: int | None) -> int | None:
        if position is None:
            return None
        return position + extra * period * (position // length + (position % length >= start))

    # The repeats go before the original, so that what it leaves to the next batch needs no new name.
    ops = list(trace.ops[:start])
    tensors = [tensor._replace(born=later(tensor.born), dies=later(tensor.dies)) for tensor in trace.tensors]
    own = {slot: t for slot, t in enumerate(trace.tensors) if t.born is not None and start <= t.born < stop}
    regions = [region for region in trace.regions if region.start < start]
    for shift in range(0, extra * period, period):
        twin = {slot: len(tensors) + index for index, slot in enumerate(own)}
        for tensor in own.values():
            assert tensor.born is not None and tensor.dies is not None
            tensors.append(tensor._replace(born=tensor.born + shift, dies=min(tensor.dies, stop - 1) + shift))
        for op in trace.ops[start:stop]:
            inputs, outputs, writes = (tuple([twin.get(slot, slot) for slot in slots]) for slots in op[2:5])
            ops.append(op._replace(inputs=inputs, outputs=outputs, writes=writes))
        regions += (_moved(region, shift, twin) for region in trace.regions if start <= region.start < stop)
    regions += (_moved(region, extra * period, {}) for region in trace.regions if region.start >= start)
    launches = trace.launches
    launches[start:start] = launches[start:stop] * extra
    repeats = range(start, start + extra * period, period)
    starts = (0, *repeats, *(position + extra * period for position in trace.batch_starts[1:]))
    return replace(
        trace,
        ops=(*ops, *trace.ops[start:]),
        tensors=tuple(tensors),
        batch_starts=starts,
        host_seconds=sum(launches),
        host_shares=tuple(launches) * bool(trace.host_shares),
        regions=tuple(regions),
    )


def _moved(region: Region, shift: int, slots: dict[int, int]) -> Region:
    twins = tuple((slots.get(second, second), slots.get(first, first)) for second, first in region.twins)
    return Region(region.number, region.start + shift, region.stop + shift, twins)


def with_regions_kept(trace: Trace, numbers: Collection[int]) -> Trace:
    """Backward takes what those regions' first passes saved, and their second passes do not run.

    Every tensor keeps its slot, so that a run can change between the two traces. Those of the second passes
    have no size any more.
    """
    kept = [region for region in trace.regions if region.number in numbers]
    if not kept:
        return trace
    length, twin = len(trace.ops), {second: first for region in kept for second, first in region.twins}
    runs = np.ones(length, bool)
    for region in kept:
        runs[region.start : region.stop] = False
    below = [0, *np.cumsum(runs).tolist()]  # how many operators are left before each position

    def at_or_before(position: int) -> int:
        return position // length * below[-1] + below[position % length + 1] - 1

    tensors = list(trace.tensors)
    for second, first in twin.items():
        if (dies := tensors[first].dies) is not None:
            tensors[first] = tensors[first]._replace(dies=max(dies, tensors[second].dies or 0))
    for slot, (size, kind, name, movable, born, dies) in enumerate(tensors):
        if born is not None and dies is not None:
            remains = bool(runs[born])
            life = at_or_before(born), at_or_before(dies if remains else born)
            tensors[slot] = TensorRecord(size * remains, kind, name, movable and remains, *life)
    ops = [
        op._replace(
            inputs=tuple(map(twin.get, op.inputs, op.inputs)),
            writes=tuple(map(twin.get, op.writes, op.writes)),
        )
        if not twin.keys().isdisjoint(op.inputs + op.writes)
        else op
        for op in compress(trace.ops, runs)
    ]
    others = (region for region in trace.regions if region.number not in numbers)
    return replace(
        trace,
        ops=tuple(ops),
        tensors=tuple(tensors),
        batch_starts=tuple(min(below[start], len(ops) - 1) for start in trace.batch_starts),
        host_seconds=sum(compress(trace.launches, runs)),
        host_shares=tuple(compress(trace.host_shares, runs)),
        regions=tuple(r._replace(start=below[r.start], stop=below[r.stop]) for r in others),
    )


def with_sizes(trace: Trace, sizes: Sequence[int]) -> Trace:
    """The same operators on tensors of other sizes. Each takes longer as its results grow, or its inputs."""

    def scaled(op: Op) -> Op:
        slots = op.outputs or op.inputs
        before, after = sum(trace.tensors[slot].size for slot in slots), sum(sizes[slot] for slot in slots)
        return op._replace(seconds=op.seconds * after / before) if after > before > 0 else op

    tensors = (tensor._replace(size=size) for tensor, size in zip(trace.tensors, sizes, strict=False))
    return replace(trace, ops=tuple(map(scaled, trace.ops)), tensors=tuple(tensors))


def with_largest_batch_throughout(trace: Trace) -> Trace:
    """Where batches differ only in size, any of the next step's may be as large as this one's largest."""
    tensors, ops = list(trace.tensors), list(trace.ops)

    def in_every_batch(op: Op) -> bool:
        """The first batch casts weights, and the others add to gradients."""
        made, changed = ({tensors[slot].kind for slot in slots} for slots in (op.outputs, op.writes))
        return not (op.updates or "weights" in made or "gradients" in changed)

    edges = pairwise((*trace.batch_starts, len(ops)))
    batches = [[at for at in range(start, stop) if in_every_batch(ops[at])] for start, stop in edges]
    common = min(map(len, batches))
    if len({tuple(ops[at].name for at in batch[:common]) for batch in batches}) > 1:
        return trace
    volumes = [
        sum(tensors[slot].size for at in batch[:common] for slot in ops[at].outputs) for batch in batches
    ]
    largest = batches[volumes.index(max(volumes))]
    for batch in (batch for batch, volume in zip(batches, volumes, strict=True) if volume < max(volumes)):
        for at, model in zip(batch[:common], largest, strict=False):
            ops[at] = ops[at]._replace(seconds=ops[model].seconds)
            for slot, like in zip(ops[at].outputs, ops[model].outputs, strict=False):
                if tensors[slot].size < tensors[like].size:
                    tensors[slot] = tensors[slot]._replace(
                        size=tensors[like].size, movable=tensors[like].movable
                    )
    return replace(trace, ops=tuple(ops), tensors=tuple(tensors))
