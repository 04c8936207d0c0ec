"""A plan, and a step that was measured under it, in a few lines of text."""

from __future__ import annotations

from teraio_lightning.planner.measurement import Measurement
from teraio_lightning.planner.plan import UNMEASURED, Plan
from teraio_lightning.planner.trace import Kind
from teraio_lightning.planner.wear import describe_wear, terabytes_a_day
from teraio_lightning.units import format_size


def summarise(plan: Plan, budget: int) -> list[str]:
    machine, expected = plan.machine, plan.prediction
    lines = [f"demand {format_size(expected.demand)}, budget {format_size(budget)}"]
    speed = f"predicted {expected.share_of_ideal:.0%} of ideal speed ({expected.seconds:.2f} s a step)"
    if plan.checkpointed_seconds:
        lines.append(
            f"{len(plan.kept)} checkpointed calls a batch run once instead of twice, which should be "
            f"{plan.checkpointed_seconds / expected.seconds:.2f}x as fast"
        )
    if not plan.moves and not plan.recipes:
        return [*lines, "the step fits: nothing is offloaded", speed]
    lines[0] += f" ({expected.demand / budget:.1f}x)"
    if machine.ssd_read > UNMEASURED:
        lines.append(_traffic(f"SSD reads per step, at {format_size(machine.ssd_read)}/s", expected.ssd_read))
        lines.append(
            _traffic(f"SSD writes per step, at {format_size(machine.ssd_write)}/s", expected.ssd_written)
        )
    if machine.host_memory:
        lines.append(
            _traffic(f"read from {format_size(machine.host_memory)} of host RAM", expected.host_read)
        )
        lines.append(_traffic("written to host RAM", expected.host_written))
    if plan.recipes:
        size, seconds = format_size(expected.recomputed), expected.recompute_seconds
        lines.append(f"recomputed per step: {size} of activations in {seconds:.2f} s")
    if plan.uncapped_seconds:
        cause = "max_ssd_writes" if machine.write_cap else "sparing the drive"
        lines.append(f"{cause} costs {max(1 - plan.uncapped_seconds / expected.seconds, 0):.0%} of the speed")
    return [*lines, f"{speed}; no plan exceeds {plan.best_share_of_ideal:.0%}"]


def explain(plan: Plan, step: Measurement, disk_space: int) -> list[str]:
    """Where a measured step's time went."""
    expected, losses = plan.prediction, step.losses()
    if not plan.machine.host_memory:  # so the rest is the pause that keeps to the cap on writes
        losses["waiting for the drive"] += losses.pop("waiting for the host link")
    # Kernels are not timed in a planned step, so these two are the profile's.
    busy = max(step.seconds - sum(losses.values()), 0)
    scale = min(busy / (expected.ideal_seconds + expected.recompute_seconds), 1)
    parts = {"kernels": expected.ideal_seconds * scale, "recomputation": expected.recompute_seconds * scale}
    parts |= losses
    parts["unexplained"] = step.seconds - sum(parts.values())
    headline = f"measured {step.seconds:.2f} s a step, predicted {expected.seconds:.2f} s"
    if plan.checkpointed_seconds:
        headline += f" ({plan.checkpointed_seconds:.2f} s if all checkpointed calls ran twice)"
    period = step.seconds + step.seconds_before
    if step.seconds_before > step.seconds / 20:
        headline += f"; {period:.2f} s with the generation, evaluation and data loading between steps"
    return [
        headline,
        ", ".join(f"{name} {seconds:.2f} s" for name, seconds in parts.items() if seconds >= 0.005),
        f"SSD: {format_size(disk_space)} in use; " + describe_wear(terabytes_a_day(step.ssd_written, period)),
    ]


def _traffic(title: str, by_kind: dict[Kind, int]) -> str:
    parts = ", ".join(f"{kind} {format_size(size)}" for kind, size in by_kind.items() if size)
    return f"{title}: {format_size(sum(by_kind.values()))}" + (f" ({parts})" if parts else "")
