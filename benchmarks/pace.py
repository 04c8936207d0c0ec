"""Tells the simulator's own error from that of the profiled operator times."""

from __future__ import annotations

from dataclasses import replace

from teraio_lightning.planning.lifetimes import Lifetimes
from teraio_lightning.planning.measurement import Measurement
from teraio_lightning.planning.plan import Plan
from teraio_lightning.planning.schedule import from_moves
from teraio_lightning.planning.simulator import simulate
from teraio_lightning.planning.trace import Trace


def simulated_seconds(trace: Trace, plan: Plan, pace: float) -> float:
    """The plan's step if every operator took `pace` times as long as in the trace."""
    workload = Lifetimes(plan.reordered(trace)).workload(plan.recipes)
    paced = replace(workload, seconds=workload.seconds * pace)
    return simulate(paced, plan.machine, from_moves(paced, plan.moves)).prediction.seconds


def measured_pace(plan: Plan, step: Measurement) -> float:
    """For a CPU. A GPU goes on computing during part of what the host counts as a stall."""
    return (step.seconds - step.stall_seconds) / (plan.prediction.seconds - plan.prediction.stall_seconds)
