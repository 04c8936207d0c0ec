"""Makes the scoreboard's tables in docs/benchmarks.md from the files under benchmarks/results."""

from __future__ import annotations

import json
import re
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

RESULTS, PAGE = Path(__file__).with_name("results"), Path(__file__).parents[1] / "docs/benchmarks.md"
GIB = 1 << 30
STEADY_STEPS = 3
_BASELINES = ("stock", "ideal")
_COLUMNS = "Case|Method|Step, s (range)|Of stock|Of ideal|Times the best peer|Peak, GiB|Loss".split("|")  # noqa: SIM905

Row = dict[str, Any]


def steady_steps(run: dict[str, Any]) -> list[dict[str, float]]:
    """Two steps are profiled, and the third starts from another state."""
    steps: list[dict[str, float]] = run.get("steps", [])
    return steps[3:][-STEADY_STEPS:] or steps[-1:]


def table(rows: list[Row]) -> str:
    lines = [_COLUMNS, ["---"] * len(_COLUMNS)]
    for _, alike in groupby(sorted(rows, key=_order), lambda row: row["case"]):
        lines += _lines_of_one_case(list(alike))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _order(row: Row) -> tuple[Any, ...]:
    return (
        row["case"],
        row["method"] != "stock",
        row["method"] != "ideal",
        "teraio" not in row["method"],
        row["method"],
    )


def _lines_of_one_case(rows: list[Row]) -> list[list[str]]:
    steps = {row["method"]: [step for run in row["runs"] for step in steady_steps(run)] for row in rows}
    medians = {method: median(step["seconds"] for step in some) for method, some in steps.items() if some}
    peers = [
        seconds for method, seconds in medians.items() if method not in _BASELINES and "teraio" not in method
    ]
    lines = []
    for row in rows:
        method, case = row["method"], f"`{row['case']}`, {row['job']['budget'] / GIB:.3g} GiB"
        notes = ", ".join(dict.fromkeys(run.get("problem") or run["agreement"] for run in row["runs"]))
        if method not in medians:
            lines.append([case, method, notes, *[""] * (len(_COLUMNS) - 3)])
            continue
        ours, seconds, losses = (
            medians[method],
            [step["seconds"] for step in steps[method]],
            row["runs"][0].get("losses"),
        )
        stock = medians.get("stock")
        ideal = medians.get("ideal") if row["job"].get("lora") else stock  # only the LoRA jobs checkpoint
        shares = (f"{baseline / ours:.0%}" if baseline else "" for baseline in (stock, ideal))
        if losses and row["job"]["model"] == "pretrained":
            notes = f"{losses[0]:.2f} to {losses[-1]:.2f}; {notes}".rstrip("; ")
        lines.append(
            [
                *(case, method, f"{ours:.2f} ({min(seconds):.2f} to {max(seconds):.2f})", *shares),
                f"{min(peers) / ours:.2f}" if peers and "teraio" in method else "",
                f"{max(step['peak'] for step in steps[method]) / GIB:.1f}",
                notes,
            ]
        )
    return lines


def section(kind: str) -> str:
    rows = [json.loads(path.read_text()) for path in sorted(RESULTS.glob(f"{kind}/*.json"))]
    if not rows:
        return "No row has been run yet."
    commits = ", ".join(sorted({row["commit"] for row in rows}))
    versions = ", ".join(sorted({row["versions"]["torch"] for row in rows}))
    return f"{table(rows)}\n\nMeasured at commit {commits}, with PyTorch {versions}."


def page_with_tables() -> str:
    return re.sub(
        r"(<!-- results/(\w+) -->\n).*?(\n<!-- end -->)",
        lambda found: f"{found[1]}\n{section(found[2])}\n{found[3]}",
        PAGE.read_text(),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(page_with_tables())
