"""Measures teraio beside its peers on a CPU: the same Llama and batches, with the loss checked.

python benchmarks/training.py [--deepspeed]
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch
from agreement import DIFFERS, NOT_FINITE, agreement
from turns import Result, in_turns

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
SHAPE = {
    "hidden": 512,
    "layers": 8,
    "vocabulary": 2048,
    "rows": 2,
    "length": 256,
    "accumulate": 2,
    "steps": 9,
}


def add_rows(table: Table, options: argparse.Namespace) -> None:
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
    teraio("teraio", 2)
    teraio("teraio", 1 / 3)
    teraio("teraio", 1 / 6)
    teraio("teraio", 1 / 2, 0.4)
    teraio("teraio, recompute=False", 1 / 2, 0.4, {"recompute": False})
    table.measure()


class Table:
    def __init__(self, common: dict[str, Any]) -> None:
        self.common, self.failed = common, False
        self.jobs: dict[str, dict[str, Any]] = {}
        print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")

    def add(self, title: str, **changes: Any) -> None:
        self.jobs[title] = self.common | changes

    def measure(self) -> None:
        """The first row is the ideal."""
        results = in_turns(self.jobs.values())
        for (title, job), result in zip(self.jobs.items(), results, strict=True):
            self.show(title, job, result, results[0])

    def show(self, title: str, job: dict[str, Any], result: Result, stock: Result) -> None:
        if "problem" in result:
            self.failed = True
            print(f"| {title} | {result['problem']} |" + " |" * (len(COLUMNS) - 2), flush=True)
            return
        losses = agreement(result, stock, tolerance=0 if job.get("method") == "teraio" else 2e-3)
        self.failed |= losses in (DIFFERS, NOT_FINITE)
        cells = (
            title,
            f"{result['tokens_a_second']:.0f}",
            f"{result['tokens_a_second'] / stock['tokens_a_second']:.0%}",
            f"{result['seconds']:.2f} ({min(result['steady']):.1f} to {max(result['steady']):.1f})",
            *(
                f"{result[key] / result['seconds'] - 1:+.0%}" if key in result else ""
                for key in ("predicted", "repaced")
            ),
            result["peak"] // MIB,
            f"{result['written'] / MIB:.0f}",
            result.get("unplanned", ""),
            losses,
        )
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--deepspeed", action="store_true", help="needs the deepspeed extra and libaio-dev")
    parser.add_argument("--directory", default="/var/tmp", help="on the SSD to use")
    options = parser.parse_args()
    print(f"Measured on a CPU, torch {torch.__version__}\n")
    add_rows(table := Table(SHAPE | {"directory": options.directory}), options)
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
