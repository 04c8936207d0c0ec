"""Runs teraio beside stock and its peers, and keeps each row as a file under benchmarks/results.

python benchmarks/scoreboard.py paper lora       # stages, the most important first
python benchmarks/scoreboard.py paper --rehearse # at a tiny size, keeping nothing
python benchmarks/tables.py                      # then makes the manual's tables from those files
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import shlex
import subprocess
import sys
import tarfile
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from agreement import DIFFERS, NOT_FINITE
from gpu import CASES, compared, measure
from gpu_row import Job
from tables import RESULTS, table

ROOT = Path(__file__).parents[1]
LORA_PEERS, FLUX_PEERS = (
    "activation-offloading fsdp-offload-checkpointing",
    "group-offloading fsdp-offload-checkpointing",
)
# Each stage's cases, with their methods. On an H100, a stage is meant to take under eight minutes.
STAGES = {
    "paper": {"paper": "stock teraio-drive teraio zero-offload zero-infinity"},
    "lora": dict.fromkeys(("8b-lora", "8b-lora-24g"), f"stock ideal teraio {LORA_PEERS}"),
    "flux": dict.fromkeys(("flux-lora-12g", "flux-lora"), f"stock ideal teraio {FLUX_PEERS}"),
    "more": {
        "3b-bf16": "stock teraio zero-offload fsdp-offload-checkpointing",
        "pretrained": "stock teraio",
        "compiled": "stock teraio",
    },
    # These two are for the timed stand-in, whose host has too little RAM for the peers at full size.
    "desktop": dict.fromkeys(("8b-lora-24g", "flux-lora", "32b-lora"), "stock ideal teraio"),
    "small": {
        "flux-third-lora": "stock teraio group-offloading",
        "400m-10g": "stock teraio fsdp-offload-checkpointing",
        "400m-6g": "stock teraio fsdp-offload-checkpointing",
    },
}
PACKAGES = ("torch", "lightning", "transformers", "diffusers", "peft", "trl", "deepspeed")
DESCRIBE = """
import pathlib, torch
from teraio_lightning.backends import open_device
from teraio_lightning.tools.doctor import describe_directory, describe_machine
device = open_device(torch.device("cuda"))
print(*describe_machine(device), *describe_directory(pathlib.Path("/var/tmp"), device, 2), sep="\\n")
"""


def provenance() -> dict[str, Any]:
    """The hardware is measured in another process, since a row cannot be forked once CUDA has started."""
    git = subprocess.run(
        "git describe --always --dirty || cat .whl/commit", shell=True, cwd=ROOT, capture_output=True
    )
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    prefix, ignored = "STANDIN_GPU_", "STANDIN_GPU_KERNELS"
    return {
        "commit": git.stdout.decode().strip(),
        "hardware": subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True).splitlines(),
        "standin": {k.removeprefix(prefix): v for k, v in os.environ.items() if prefix in k and k != ignored},
        "versions": versions,
        "command": shlex.join(["python", "benchmarks/scoreboard.py", *sys.argv[1:]]),
    }


def tiny(job: Job) -> Job:
    model = job.model if job.model == "pretrained" else "flux-tiny" if "flux" in job.model else "tiny"
    options = job.options | {"min_tensor_size": "64KiB", "host_memory": "1GiB"}
    job = replace(job, compiler=job.compiler and "aot_eager")  # the stand-in cannot run Triton's kernels
    return replace(job, model=model, rows=1, length=16, steps=4, budget=400 << 20, options=options)


def run_case(
    name: str, methods: list[str], facts: dict[str, Any], settings: argparse.Namespace
) -> list[dict[str, Any]]:
    """The methods take turns, so that a machine whose speed drifts treats them alike."""
    case = tiny(CASES[name]) if settings.rehearse else CASES[name]
    rows = {
        method: facts | {"case": name, "method": method, "job": asdict(case), "runs": []}
        for method in methods
    }
    for _ in range(settings.rounds):
        stock = None
        for method, row in rows.items():
            result = measure(job := replace(case, method=method), settings.seconds)
            stock = result if method == "stock" and "problem" not in result else stock
            result["agreement"] = "" if "problem" in result else compared(job, result, stock)
            row["runs"].append(result)
            if not settings.rehearse:
                keep(row)
    return list(rows.values())


def keep(row: dict[str, Any]) -> None:
    """At once, since a stage may be cut off. A lent machine returns only what is under $OUT."""
    folder = RESULTS / ("standin" if row["standin"] else "gpu")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{row['case']}.{row['method']}.json").write_text(json.dumps(row, indent=1) + "\n")
    if "OUT" in os.environ:
        with tarfile.open(Path(os.environ["OUT"], "results.tar.gz"), "w:gz") as archive:
            archive.add(folder, folder.relative_to(ROOT))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--rounds", type=int, default=1, help="runs of each row")
    parser.add_argument("--seconds", type=float, default=200, help="after which a run is given up")
    parser.add_argument("--rehearse", action="store_true")
    settings, failed = parser.parse_args(), False
    facts = provenance()
    print(*facts["hardware"], sep="\n", flush=True)
    for stage in settings.stages:
        for name, methods in STAGES[stage].items():
            rows = run_case(name, methods.split(), facts, settings)
            print(table(rows), flush=True)
            outcomes = {run.get("problem") or run["agreement"] for row in rows for run in row["runs"]}
            failed |= bool(outcomes & {"failed", DIFFERS, NOT_FINITE})
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
