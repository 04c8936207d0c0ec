"""Compares DDP with sharding, for cards that share one machine's RAM, drive and PCIe links."""

from __future__ import annotations

from dataclasses import replace

from teraio_lightning.planner.lifetimes import Lifetimes
from teraio_lightning.planner.plan import Machine
from teraio_lightning.planner.planner import USUAL_LOSS, rough_seconds
from teraio_lightning.planner.trace import Trace


def with_state_scaled(trace: Trace, factor: float) -> Trace:
    """With `factor` times the weights, gradients and optimizer state, and so that much to update."""
    tensors = (t if t.kind == "activations" else t._replace(size=int(t.size * factor)) for t in trace.tensors)
    ops = (op._replace(seconds=op.seconds * factor) if op.updates else op for op in trace.ops)
    return replace(trace, ops=tuple(ops), tensors=tuple(tensors))


def exchange_seconds(trace: Trace, ranks: int, link: float, *, sharded: bool) -> float:
    """What a step's collectives take. None of it is hidden, since offloading keeps the same link busy.

    DDP reduces the gradients once. Sharding reduces them in every batch, and gathers the weights twice.
    """
    weights = sum(t.size for t in trace.tensors if t.kind == "weights" and t.born is None and t.movable)
    gradients = sum(t.size for t in trace.tensors if t.kind == "gradients")
    if sharded:  # the sizes are those of one rank's shards
        return len(trace.batch_starts) * (2 * weights + gradients) * (ranks - 1) / link
    return 2 * gradients * (ranks - 1) / ranks / link


def seconds_the_other_way(
    trace: Trace, machine: Machine, ranks: int, *, sharded: bool, recompute: bool, more_batches: int = 0
) -> float:
    """A rough step under DDP, from the trace of a `sharded` rank, or the reverse. It may be infinite."""
    other = with_state_scaled(trace, ranks if sharded else 1 / ranks)
    bound = rough_seconds(Lifetimes(other), machine, recompute=recompute, more_batches=more_batches)
    repeats = 1 if sharded else 1 + more_batches / len(trace.batch_starts)
    return bound * USUAL_LOSS + repeats * exchange_seconds(
        other, ranks, machine.host_link, sharded=not sharded
    )


def describe_choice(ranks: int, seconds: float, other: float, *, sharded: bool) -> str:
    """`seconds` is the step as it is, and `other` the other way."""
    with_ddp, with_sharding = (other, seconds) if sharded else (seconds, other)
    better = "teraio" if with_ddp <= with_sharding else "teraio_fsdp"
    return (
        f"on {ranks} cards, with their traffic over PCIe, a step takes about {with_ddp:.3g} s with DDP and "
        f'{with_sharding:.3g} s sharded, so strategy="{better}" is the faster'
    )
