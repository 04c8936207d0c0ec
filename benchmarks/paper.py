"""Simulates an RTX 4090, the TERAIO paper's experiments, bf16 training and the planner's scaling.

python benchmarks/paper.py [one_card] [activity] [configurations] [sweep] [bf16] [mistimed] [scaling]
"""

from __future__ import annotations

import time
import tracemalloc
from dataclasses import replace
from functools import cache
from statistics import mean

import numpy as np
import torch
from algorithm1 import algorithm1
from experiments import chosen
from pace import simulated_seconds

from teraio_lightning import estimate
from teraio_lightning.backends.cuda_allocator import FRAGMENTATION
from teraio_lightning.planner.lifetimes import Lifetimes
from teraio_lightning.planner.plan import Machine, Plan
from teraio_lightning.planner.planner import make_plan
from teraio_lightning.planner.trace import Trace
from teraio_lightning.planner.variations import with_batches
from teraio_lightning.tools.estimation.models import from_config
from teraio_lightning.tools.estimation.roofline import GPUS
from teraio_lightning.tools.estimation.tracing import trace_module

GB = 10**9
# Rows and length of a micro-batch on each of two GPUs, global batch sizes, and host RAM for both GPUs.
PAPER = {
    "llama3-8b": (4, 2048, (32, 64, 128), 170 * GB),
    "granite-code-8b": (4, 4096, (32, 64, 128), 170 * GB),
    "llama3-70b": (2, 2048, (8, 16, 32), 770 * GB),
}


def machine(gpu: str = "h100-nvl", ssd: float = 16 * GB, host: int = 0) -> Machine:
    return Machine(int(GPUS[gpu].memory * (1 - FRAGMENTATION)), ssd, ssd, host, GPUS[gpu].host_link)


@cache
def traced(model: str, rows: int, length: int, batches: int, devices: int, precision: str) -> Trace:
    tokens, gpu = torch.zeros(rows, length, dtype=torch.long), GPUS["h100"]
    return trace_module(
        from_config(model),
        tokens,
        gpu,
        budget=gpu.memory,
        batches=batches,
        devices=devices,
        precision=precision,
    )


def paper_trace(model: str, global_batch: int) -> Trace:
    rows, length, *_ = PAPER[model]
    batches = global_batch // rows // 2
    return with_batches(traced(model, rows, length, min(batches, 3), 2, "32-true"), batches)


def timed_plan(trace: Trace, hardware: Machine, recompute: bool = True) -> tuple[Plan, float]:
    start = time.perf_counter()
    return make_plan(trace, hardware, recompute=recompute), time.perf_counter() - start


def show(*cells: object, header: bool = False) -> None:
    text = [f"{cell:.1%}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(("\n" if header else "") + "| " + " | ".join(text) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|")


def one_card() -> None:
    columns = "tokens/s", "of ideal", "bound", "GB written a step", "TB a day", "estimate s"
    show("host tier", "loss", "batch x accumulation", *columns, header=True)
    job = {"gpu": "rtx4090", "precision": "bf16-mixed", "gradient_clip_val": 1.0}
    for host, chunked, rows in ((48, False, 4), (48, True, 16), (48, True, 32), (700, True, 16)):
        split, start = {"batch_size": rows, "accumulate_grad_batches": 128 // rows}, time.perf_counter()
        result = estimate("llama3-8b", host_memory=host * GB, chunked_loss=chunked, **job | split)
        seconds, plan = time.perf_counter() - start, result._stored.plan
        written = result.terabytes_written_a_day
        show(
            f"{host} GB",
            "chunked" if chunked else "whole",
            f"{rows} x {128 // rows}",
            f"{result.tokens_per_second:,.0f}",
            result.share_of_ideal,
            plan.best_share_of_ideal,
            round(written * 1000 * result.step_seconds / 86400),
            round(written),
            round(seconds),
        )


def activity() -> None:
    show(
        "model",
        "times the memory",
        "active share of memory",
        "idle periods over 10 ms, by bytes",
        "over 1 s",
        header=True,
    )
    for model, (_, _, sizes, _) in PAPER.items():
        trace = paper_trace(model, sizes[1])
        workload, memory = Lifetimes(trace).plain, GPUS["h100-nvl"].memory
        active = [sum(trace.tensors[slot].size for slot in {*op.inputs, *op.outputs}) for op in trace.ops]
        clock, periods = np.concatenate([[0], np.cumsum(np.tile(workload.seconds, 2))]), workload.periods
        idle = clock[periods.end] - clock[periods.start + 1]
        longer = (float(periods.size[idle > seconds].sum() / periods.size.sum()) for seconds in (0.01, 1))
        share = float(np.average(active, weights=workload.seconds) / memory)
        show(model, f"{workload.peak_demand / memory:.1f}", share, *longer)


def configurations() -> None:
    """Offloading alone, as in the paper."""
    columns = [
        f"{tiers}: {planner}" for tiers in ("SSD", "mixed") for planner in ("Algorithm 1", "ours", "bound")
    ]
    show("model", "batch", *columns, "planning s", header=True)
    table = []
    for model, (_, _, sizes, host) in PAPER.items():
        for size in sizes:
            trace, shares, slowest = paper_trace(model, size), [], 0.0
            for hardware in (machine(), machine(host=host // 2)):
                plan, seconds = timed_plan(trace, hardware, recompute=False)
                baseline = algorithm1(trace, hardware).share_of_ideal
                shares += [baseline, plan.prediction.share_of_ideal, plan.best_share_of_ideal]
                slowest = max(slowest, seconds)
            table.append(shares)
            show(model, size, *shares, f"{slowest:.1f}")
    show("mean", "", *map(mean, zip(*table, strict=True)), "")


def sweep() -> None:
    show(
        "Llama3-8B, batch 32: SSD GB/s",
        "Algorithm 1",
        "ours",
        "bound",
        "with recomputation",
        "its bound",
        header=True,
    )
    trace = paper_trace("llama3-8b", 32)
    for rate in (2, 4, 8, 16, 32):
        hardware = machine(ssd=rate * GB)
        plans = (make_plan(trace, hardware, recompute=recompute) for recompute in (False, True))
        shares = (
            share for plan in plans for share in (plan.prediction.share_of_ideal, plan.best_share_of_ideal)
        )
        show(rate, algorithm1(trace, hardware).share_of_ideal, *shares)


def bf16() -> None:
    columns = "offloading", "and recomputation", "bound"
    show("tokens", *columns, header=True)
    for length, batches in ((8192, 8), (32768, 2)):
        trace, hardware = traced("llama3-8b", 1, length, batches, 1, "bf16-mixed"), machine("h100")
        plans = make_plan(trace, hardware, recompute=False), make_plan(trace, hardware)
        show(
            f"{batches} x {length}",
            *(plan.prediction.share_of_ideal for plan in plans),
            plans[-1].best_share_of_ideal,
        )


def mistimed() -> None:
    """What it costs to plan from a profile whose operators were faster or slower than they really are."""
    errors = (0.8, 1.0, 1.25)
    show("model", "batch", *(f"profiled at {error:g}x the true times" for error in errors), header=True)
    for model, (_, _, sizes, _) in PAPER.items():
        trace, shares = paper_trace(model, sizes[0]), []
        for error in errors:
            profiled = replace(trace, ops=tuple(op._replace(seconds=op.seconds * error) for op in trace.ops))
            plan = make_plan(profiled, machine())
            shares.append(trace.seconds / simulated_seconds(profiled, plan, 1 / error))
        show(model, sizes[0], *shares)


def scaling() -> None:
    """Times and memory here are measured, on this CPU."""
    show("trace", "operators", "planning s", "planner's peak MiB", "ours", "bound", header=True)
    cases = {
        f"{model}, batch {size}": (paper_trace(model, size), machine())
        for model, size in (("llama3-70b", 32), ("llama3-8b", 136), ("llama3-8b", 1360))
    }
    mixed = with_batches(traced("llama3-8b", 1, 8192, 8, 1, "bf16-mixed"), 13)
    cases["llama3-8b in bf16, 13 x 8192"] = mixed, machine("h100")
    for title, (trace, hardware) in cases.items():
        plan, seconds = timed_plan(trace, hardware)
        tracemalloc.start()
        make_plan(trace, hardware)
        peak = tracemalloc.get_traced_memory()[1] >> 20
        tracemalloc.stop()
        shares = plan.prediction.share_of_ideal, plan.best_share_of_ideal
        show(title, len(trace.ops), f"{seconds:.1f}", peak, *shares)


if __name__ == "__main__":
    experiments = chosen(one_card, activity, configurations, sweep, bf16, mistimed, scaling)
    print("Simulated: shares of ideal speed, from roofline times.")
    for experiment in experiments:
        experiment()
