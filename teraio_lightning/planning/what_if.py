"""What other hardware or batches would buy."""

from __future__ import annotations

from dataclasses import replace

from teraio_lightning.planning.lifetimes import Lifetimes
from teraio_lightning.planning.measurement import Measurement
from teraio_lightning.planning.plan import Machine, Plan
from teraio_lightning.planning.planner import rough_seconds
from teraio_lightning.planning.trace import Trace
from teraio_lightning.planning.variations import with_larger_batch
from teraio_lightning.units import format_size

_PCIE_4_LINK = 24e9  # for a host tier that the plan's machine did not have, and so did not measure
_NOTHING_TO_GAIN = 0.98
_NOTICEABLY_SLOWER = 1.05


def better_machines(machine: Machine, demand: int) -> dict[str, Machine]:
    machines = {}
    for factor in (2, 4):
        faster = replace(machine, ssd_read=machine.ssd_read * factor, ssd_write=machine.ssd_write * factor)
        machines[f"{factor}x the SSDs ({format_size(faster.ssd_read)}/s)"] = faster
    excess = demand - machine.memory - machine.host_memory
    for extra in (excess // 2, excess) if excess > 0 else ():
        link = machine.host_link if machine.host_link > 1 else _PCIE_4_LINK
        larger = replace(machine, host_memory=machine.host_memory + extra, host_link=link)
        machines[f"{format_size(larger.host_memory)} of host RAM"] = larger
    return machines


def what_if(
    trace: Trace, plan: Plan, *, recompute: bool, measured: Measurement | None = None
) -> dict[str, float]:
    """The share of ideal speed after each of a few changes.

    Each shortens the measured step, or else the predicted one, as it shortens the bound at that step's pace.
    """
    expected, machine, shares = plan.prediction, plan.machine, {}
    ideal, seconds = trace.seconds, (measured or expected).seconds
    if ideal / seconds >= _NOTHING_TO_GAIN:
        return {}
    if measured:
        busy, planned = seconds - measured.stall_seconds, expected.seconds - expected.stall_seconds
        if busy > planned * _NOTICEABLY_SLOWER:
            shares["kernels and Python as fast as when profiled"] = ideal / (seconds - busy + planned)
            trace = replace(
                trace, ops=tuple(op._replace(seconds=op.seconds * busy / planned) for op in trace.ops)
            )
        machine = replace(machine, **measured.slow_links(machine))  # type: ignore[arg-type]
    if not (plan.moves or plan.recipes):
        return shares
    lifetimes = Lifetimes(trace)
    now = rough_seconds(lifetimes, machine, recompute=recompute)

    def share(changed: Lifetimes, other: Machine) -> float:
        work = changed.trace.seconds / trace.seconds
        least = rough_seconds(changed, other, recompute=recompute)
        return min(ideal * work / (least + max(seconds - now, 0)), 1)

    others = {"links as fast as when measured for the plan": plan.machine} if machine != plan.machine else {}
    for change, other in (others | better_machines(machine, expected.demand)).items():
        shares[change] = share(lifetimes, other)
    if doubled := share(Lifetimes(with_larger_batch(trace, 2)), machine):
        shares["twice the batch size"] = doubled
    return shares
