"""Trains on a GPU, or on the timed stand-in: stock with the whole card, then others within a budget.

python benchmarks/gpu.py 1b-fits 3b-24g
python benchmarks/gpu.py 3b-24g --methods stock teraio --deterministic   # also compares bits
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from agreement import DIFFERS, NOT_FINITE, agreement
from gpu_row import METHODS, OURS, Job, methods_for, train
from tables import GIB, steady_steps

MIXED, CLIPPED = {"precision": "bf16-mixed"}, {"gradient_clip_val": 1.0}
ACCUMULATED = MIXED | CLIPPED | {"accumulate_grad_batches": 4}
CARD_24 = int(0.9 * 24 * GIB)


def long_step(batches: int) -> dict[str, Any]:
    return ACCUMULATED | {"accumulate_grad_batches": batches}


# A 24 GB card's default budget is 21 GiB.
HOME = {"host_memory": "48GB"}  # the default tier of a PC with 60 GB free
LORA = Job("32b", 1, CARD_24, MIXED | CLIPPED, length=4096, steps=6, lora=True, options=HOME)
CASES = {
    "flux-lora": replace(LORA, model="flux"),
    "flux-lora-12g": replace(LORA, model="flux", budget=12 * GIB),
    "flux-third-lora": replace(LORA, model="flux-third", budget=6 * GIB),
    "8b-lora-24g": replace(LORA, model="8b"),
    "32b-lora": LORA,
    # These suit a machine with an 80 GB card for stock, and only 64 GiB of disk.
    "paper": Job("1b", 2, 14 * GIB, {"accumulate_grad_batches": 4}, steps=6, options=HOME),
    "3b-bf16": Job("3b", 4, 14 * GIB, ACCUMULATED | {"precision": "bf16-true"}, steps=6, options=HOME),
    "pretrained": Job("pretrained", 2, 300 << 20, MIXED | CLIPPED, length=128, steps=30, deterministic=True),
    "compiled": Job("1b", 4, 21 * GIB, MIXED, compiler="inductor"),
    "8b-lora": replace(LORA, model="8b", budget=12 * GIB, length=2048),
    "70b-lora": replace(LORA, model="70b", rows=2, steps=5),
    "400m-6g": Job("400m", 2, 6 * GIB, ACCUMULATED, steps=6),
    "400m-10g": Job("400m", 8, 10 * GIB, ACCUMULATED, steps=6),
    "1b-fits": Job("1b", 4, 70 * GIB, MIXED, steps=12),
    "1b-24g": Job("1b", 4, 21 * GIB, ACCUMULATED),
    "3b-24g": Job("3b", 1, 21 * GIB, ACCUMULATED),
    "3b-pure-24g": Job("3b", 4, 21 * GIB, ACCUMULATED | {"precision": "bf16-true"}),
    "3b-fp32-24g": Job("3b", 1, 21 * GIB, {"accumulate_grad_batches": 2}),
    "8b-fp32-ssd": Job(
        "8b", 4, 72 * GIB, {"accumulate_grad_batches": 4}, steps=6, options={"host_memory": 0}
    ),
    "8b-24g": Job("8b", 2, 21 * GIB, ACCUMULATED, steps=6),
    "8b-4x8": Job("8b", 4, CARD_24, long_step(8), steps=5, options=HOME),
    "8b-4x32": Job("8b", 4, CARD_24, long_step(32), steps=4, options=HOME),
    "8b-16x8": Job("8b", 16, CARD_24, long_step(8), steps=4, options=HOME, chunked_loss=True),
    "8b-pure-24g": Job("8b", 2, 21 * GIB, ACCUMULATED | {"precision": "bf16-true"}),
}
COLUMNS = "case|method|tokens/s|of stock|step s (range)|predicted s|peak GiB|OOMs, flushes|loss".split("|")  # noqa: SIM905


def measure(job: Job, seconds: float | None = None) -> dict[str, Any]:
    """In a process of its own, so that no row inherits memory. One that is cut off keeps its steps."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        output = Path(folder, "result.json")
        process = multiprocessing.get_context("fork").Process(target=train, args=(job, output))
        process.start()
        process.join(seconds)
        problem = {"problem": "cut off" if process.is_alive() else "failed"} if process.exitcode != 0 else {}
        process.kill()
        process.join()
        return (json.loads(output.read_text()) if output.exists() else {}) | problem


def seconds_of(result: dict[str, Any]) -> list[float]:
    return [step["seconds"] for step in steady_steps(result)]


def compared(job: Job, result: dict[str, Any], stock: dict[str, Any] | None) -> str:
    if os.environ.get("STANDIN_GPU_TIMED") == "1":  # which computes nothing
        return ""
    if stock is None:
        return NOT_FINITE if agreement(result, result) == NOT_FINITE else ""
    # The fastest attention kernels sum in no fixed order, so two stock runs differ too.
    return agreement(result, stock, tolerance=0 if job.deterministic and job.method in OURS else 0.01)


def cells(job: Job, result: dict[str, Any], stock: dict[str, Any] | None) -> list[str]:
    if "problem" in result:
        return [result["problem"], *[""] * (len(COLUMNS) - 3)]
    seconds, steady = seconds_of(result), steady_steps(result)
    return [
        f"{job.tokens_a_step / median(seconds):,.0f}",
        f"{median(seconds_of(stock)) / median(seconds):.0%}" if stock else "",
        f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})",
        f"{result['predicted']:.2f}" if "predicted" in result else "",
        f"{max(step['peak'] for step in steady) / GIB:.1f}",
        ", ".join(str(sum(step[key] for step in steady)) for key in ("ooms", "flushes")),
        compared(job, result, stock),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--options", type=json.loads, default={}, help="teraio's, as JSON")
    parser.add_argument("--job", type=json.loads, default={}, help="changes to the cases, as JSON")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="show each step")
    settings = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|", flush=True)
    failed = False
    for name in settings.cases:
        stock = None
        for method in settings.methods or methods_for(CASES[name]):
            options = CASES[name].options | settings.options
            changes = {
                "method": method,
                "options": options,
                "deterministic": settings.deterministic or CASES[name].deterministic,
            }
            job = replace(CASES[name], **changes | settings.job)
            result = measure(job)
            if method == "stock" and "problem" not in result:
                stock = result
            row = cells(job, result, stock)
            failed |= bool({"failed", DIFFERS, NOT_FINITE} & {*row})
            print("| " + " | ".join([name, method, *row]) + " |", flush=True)
            for step in result.get("steps", ()) if settings.verbose else ():
                print("   ", *(f"{key}={value:.3g}" for key, value in step.items()), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
