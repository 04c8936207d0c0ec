"""A plan, and a step that was measured under it, in a few lines of text."""

from __future__ import annotations

from math import ceil

from teraio_lightning.planner.measurement import Measurement
from teraio_lightning.planner.plan import UNMEASURED, Plan
from teraio_lightning.planner.trace import Kind, Trace
from teraio_lightning.units import format_duration, format_size

_NOTABLE_STALLS = 0.2  # of a step


def summarise(plan: Plan, budget: int) -> list[str]:
    machine, expected = plan.machine, plan.prediction
    lines = [f"the step needs {format_size(expected.demand)}, and the budget is {format_size(budget)}"]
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
    return [*lines, f"{speed}; this machine allows at most {plan.best_share_of_ideal:.0%}"]


def advise_on_batch_size(trace: Trace, plan: Plan, tokens: int, flops: float, *, trains: bool) -> list[str]:
    """Each batch reads the weights however small it is, and only its own compute can hide that.

    A small batch's kernels do not fill a GPU, so their measured time says little of a larger one's. Where
    a batch's `tokens` and the device's `flops` are known, those give the size instead.
    """
    expected, machine = plan.prediction, plan.machine
    from_ssd, from_host = expected.ssd_read.get("weights", 0), expected.host_read.get("weights", 0)
    reading = max(
        from_ssd and from_ssd / machine.ssd_read, (from_ssd + from_host) / machine.host_link * bool(from_host)
    )
    if reading < expected.seconds / 2 or expected.stall_seconds < expected.seconds * _NOTABLE_STALLS:
        return []
    factor = max(reading, expected.seconds) / expected.ideal_seconds
    size = f"{ceil(factor)} times the size"
    if tokens and flops:
        used = {slot for op in trace.ops for slot in op.inputs if trace.tensors[slot].kind == "weights"}
        # A 16-bit weight takes one operation a byte for each token, and as many again in the backward pass.
        per_token = sum(trace.tensors[slot].size for slot in used) * (1 + trains) / flops
        enough = max(reading / len(trace.batch_starts) / per_token, factor * tokens)
        size = f"about {float(f'{enough:.2g}'):,.0f} tokens, where these have {tokens:,},"
    how = "Pack short samples, or raise the batch size" if trains else "Run more inputs or prompts at once"
    return [
        f"moving weights takes {min(reading / expected.seconds, 1):.0%} of the time, whatever the batch. "
        f"Batches of {size} would hide that. {how}."
    ]


def describe_run(steps: int, samples: int, seconds: float, waited: float) -> str:
    """Start-up is left out, but profiling, planning and all that the script does between steps count."""
    pace = f"{steps / seconds:.3g} steps a second" if steps > seconds else f"{seconds / steps:.3g} s a step"
    pace += f", {samples / seconds:.3g} samples a second" * bool(samples)
    return (
        f"{steps:,} step{'s' * (steps > 1)} in {format_duration(seconds)}: {pace}; "
        f"{waited / seconds:.0%} of that time was spent waiting for tensors to move"
    )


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
        f"SSD: {format_size(disk_space)} in use, {format_size(step.ssd_written)} written a step",
    ]


def _traffic(title: str, by_kind: dict[Kind, int]) -> str:
    parts = ", ".join(f"{kind} {format_size(size)}" for kind, size in by_kind.items() if size)
    return f"{title}: {format_size(sum(by_kind.values()))}" + (f" ({parts})" if parts else "")
