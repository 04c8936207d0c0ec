"""Simulates a plan with other operator times than those it was made for."""

from __future__ import annotations

from dataclasses import replace

from teraio_lightning.planner.lifetimes import Lifetimes
from teraio_lightning.planner.plan import Plan
from teraio_lightning.planner.schedule import from_moves
from teraio_lightning.planner.simulator import simulate
from teraio_lightning.planner.trace import Trace


def simulated_seconds(trace: Trace, plan: Plan, pace: float) -> float:
    """The plan's step if every operator took `pace` times as long as in the trace."""
    workload = Lifetimes(trace).workload(plan.recipes)
    paced = replace(workload, seconds=workload.seconds * pace)
    return simulate(paced, plan.machine, from_moves(paced, plan.moves)).prediction.seconds
