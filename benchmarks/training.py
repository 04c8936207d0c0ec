"""Measures teraio beside its peers: the same Llama, batches and malloc setting, with the loss checked.

python benchmarks/training.py cpu [--deepspeed]
python benchmarks/training.py gpu
python benchmarks/training.py gpu --tiny     # the GPU's rows on a CPU, to check the script
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from turns import Result, in_turns

from teraio_lightning.doctor import default_device

MIB = 1 << 20
COLUMNS = (
    "row",
    "tokens/s",
    "of ideal",
    "step s (range)",
    "simulated, profiled pace",
    "simulated, measured pace",
    "peak MiB",
    "MiB written a step",
    "unplanned fetches",
    "loss",
)
SHAPES = {
    "cpu": {
        "hidden": 512,
        "layers": 8,
        "vocabulary": 2048,
        "rows": 2,
        "length": 256,
        "accumulate": 2,
        "steps": 9,
    },
    "gpu": {
        "hidden": 1536,
        "layers": 16,
        "vocabulary": 8192,
        "rows": 8,
        "length": 2048,
        "accumulate": 2,
        "steps": 6,
    },
    "tiny": {
        "hidden": 128,
        "layers": 8,
        "vocabulary": 256,
        "rows": 1,
        "length": 16,
        "accumulate": 1,
        "steps": 4,
    },
}


def cpu_rows(table: Table, options: argparse.Namespace) -> None:
    (stock,) = in_turns([table.common | {"steps": 4}])

    def teraio(title: str, share: float, turnover: float | None = None, extra: Any = (), **job: Any) -> None:
        """`turnover` is how many times its peak memory the SSD can move, each way, in an ideal step."""
        cap = turnover and int(turnover * stock["peak"] / stock["seconds"])
        budget, settings = (
            int(stock["peak"] * share),
            {"ssd_bandwidth": cap, "min_tensor_size": "64KiB", **dict(extra)},
        )
        title += f", {budget // MIB} MiB" + (f", {cap // MIB} MiB/s" if cap else "")
        table.add(title, method="teraio", budget=budget, options=settings, **job)

    table.add("stock")
    table.add("activation checkpointing", checkpointing=True)
    if options.deepspeed:
        table.add("DeepSpeed ZeRO-Infinity", method="deepspeed")
    teraio("teraio", 1 / 3)
    teraio("teraio", 1 / 6)
    teraio("teraio", 1 / 3, 2.8)
    teraio("teraio without a plan", 1 / 3, 2.8, {"profile_steps": 1000})
    teraio("teraio", 1 / 2, 0.6)
    teraio("teraio, recompute=False", 1 / 2, 0.6, {"recompute": False})
    teraio("teraio and checkpointing", 1 / 2, 0.6, {"recompute": False}, checkpointing=True)
    table.measure()
    table.add("stock, lengths vary 2x", vary_lengths=True)
    teraio("teraio, lengths vary 2x", 1 / 3, vary_lengths=True)
    table.measure()
    table.add("stock, default malloc", default_malloc=True)
    teraio("teraio, default malloc", 2, default_malloc=True)
    teraio("teraio, default malloc", 1 / 3, default_malloc=True)
    table.measure()


def gpu_rows(table: Table, options: argparse.Namespace) -> None:
    def run(title: str, **changes: Any) -> Result:
        """One at a time: they would not fit in one GPU together."""
        table.add(title, **changes)
        return table.measure()[0]

    for precision in ("32-true", "bf16-mixed")[options.tiny :]:
        peak = run(f"{precision}: stock, uncapped", precision=precision)["peak"]
        capped = {"precision": precision, "budget": 8 * MIB if options.tiny else peak // 3}
        run(f"{precision}: activation checkpointing", checkpointing=True, **capped)
        run(f"{precision}: save_on_cpu", method="save_on_cpu", **capped)
        run(
            f"{precision}: FSDP2 CPU offload and checkpointing",
            method="fsdp_offload",
            checkpointing=True,
            **capped,
        )
        settings = {"host_memory": peak * 4 // 5} | ({"min_tensor_size": "16KiB"} if options.tiny else {})
        run(f"{precision}: teraio", method="teraio", options=settings, **capped)


class Table:
    def __init__(self, common: dict[str, Any]) -> None:
        self.common, self.rows, self.failed = common, {}, False
        self.waiting: dict[str, dict[str, Any]] = {}
        self.stock: dict[object, Result] = {}  # the first row with the same work and malloc is the ideal
        print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")

    def add(self, title: str, **changes: Any) -> None:
        self.waiting[title] = self.common | changes

    def measure(self) -> list[Result]:
        jobs, self.waiting = self.waiting, {}
        results = in_turns(jobs.values())
        for (title, job), result in zip(jobs.items(), results, strict=True):
            self.show(title, job, result)
        return results

    def show(self, title: str, job: dict[str, Any], result: Result) -> None:
        conditions = job["precision"], job.get("default_malloc"), job.get("vary_lengths")
        stock = self.stock.setdefault(conditions, result)
        if "problem" in result:
            self.failed |= result["problem"] == "failed"
            print(f"| {title} | {result['problem']} |" + " |" * (len(COLUMNS) - 2), flush=True)
            return
        # A GPU's default kernels are not deterministic; tests/gpu compares bits with ones that are.
        exact = job.get("method") == "teraio" and job["device"] == "cpu"
        same = result["losses"] == stock["losses"]
        close = not exact and np.allclose(result["losses"], stock["losses"], rtol=2e-3)
        self.failed |= not (same or close)
        self.rows[title] = result | {"share": result["tokens_a_second"] / stock["tokens_a_second"]}
        cells = (
            title,
            f"{result['tokens_a_second']:.0f}",
            f"{self.rows[title]['share']:.0%}",
            f"{result['seconds']:.2f} ({min(result['steady']):.1f} to {max(result['steady']):.1f})",
            *(
                f"{result[key] / result['seconds'] - 1:+.0%}" if key in result else ""
                for key in ("predicted", "repaced")
            ),
            result["peak"] // MIB,
            f"{result['written'] / MIB:.0f}",
            result.get("unplanned", ""),
            "same bits" if same else "within 0.2%" if close else "DIFFERS",
        )
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    def plot(self, path: Path, hardware: str) -> None:
        figure = Figure((10, 0.33 * len(self.rows) + 1.2), layout="constrained")
        colours = ["#0072b2" if "teraio" in title else "#999999" for title in self.rows]
        speed, memory = figure.subplots(1, 2, sharey=True)
        for axes, key, scale, label in (
            (speed, "share", 0.01, "% of ideal speed"),
            (memory, "peak", MIB, "peak MiB"),
        ):
            axes.bar_label(
                axes.barh(list(self.rows), [row[key] / scale for row in self.rows.values()], color=colours),
                fmt=" %.0f",
            )
            axes.set_xlabel(label)
            axes.spines[["top", "right"]].set_visible(False)
        speed.invert_yaxis()
        figure.suptitle(f"Measured on {hardware}")
        figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", choices=["cpu", "gpu"])
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--deepspeed", action="store_true", help="needs the deepspeed extra and libaio-dev")
    parser.add_argument("--directory", default="/var/tmp", help="on the SSD to use")
    parser.add_argument("--plot", type=Path, default=Path("benchmark.png"))
    options = parser.parse_args()
    device = "cuda" if options.rows == "gpu" and not options.tiny else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU here. Use the cpu rows, or add --tiny.")
    hardware = f"{default_device().describe() if device == 'cuda' else 'a CPU'}, torch {torch.__version__}"
    print(f"Measured on {hardware}\n")
    shape = SHAPES["tiny" if options.tiny else options.rows]
    table = Table(shape | {"device": device, "precision": "32-true", "directory": options.directory})
    (cpu_rows if options.rows == "cpu" else gpu_rows)(table, options)
    table.plot(options.plot, hardware)
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
