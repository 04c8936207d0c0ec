"""What a plan costs the drive, and what other hardware or batches would buy."""

from __future__ import annotations

from dataclasses import replace

from teraio_lightning.planning.plan import Plan
from teraio_lightning.planning.planner import least_seconds
from teraio_lightning.planning.trace import Trace
from teraio_lightning.planning.variations import with_larger_batch
from teraio_lightning.units import format_size

_SECONDS_A_DAY = 24 * 3600
_PCIE_4_LINK = 24e9  # for a host tier that the plan's machine did not have, and so did not measure
_NOTHING_TO_GAIN = 0.98


def terabytes_a_day(plan: Plan) -> float:
    return sum(plan.prediction.ssd_written.values()) / plan.prediction.seconds * _SECONDS_A_DAY / 1e12


def what_if(trace: Trace, plan: Plan, *, recompute: bool) -> dict[str, float]:
    """The bound on the share of ideal speed after each of a few changes."""
    if plan.prediction.share_of_ideal >= _NOTHING_TO_GAIN:
        return {}
    machine, shares = plan.machine, {}
    for factor in (2, 4):
        faster = replace(machine, ssd_read=machine.ssd_read * factor, ssd_write=machine.ssd_write * factor)
        change = f"{factor}x the SSDs ({format_size(faster.ssd_read)}/s)"
        shares[change] = trace.seconds / least_seconds(trace, faster, recompute=recompute)
    excess = plan.prediction.demand - machine.memory - machine.host_memory
    for extra in (excess // 2, excess) if excess > 0 else ():
        link = machine.host_link if machine.host_link > 1 else _PCIE_4_LINK
        larger = replace(machine, host_memory=machine.host_memory + extra, host_link=link)
        change = f"{format_size(larger.host_memory)} of host RAM"
        shares[change] = trace.seconds / least_seconds(trace, larger, recompute=recompute)
    doubled = with_larger_batch(trace, 2)
    if all(
        sum(doubled.tensors[slot].size for slot in {*op.inputs, *op.outputs}) <= machine.memory
        for op in doubled.ops
    ):
        shares["twice the batch size"] = doubled.seconds / least_seconds(
            doubled, machine, recompute=recompute
        )
    return shares
