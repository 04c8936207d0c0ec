"""Compares ways of living with the CUDA caching allocator, on Llama3-8B in bf16 within 36 GiB.

python benchmarks/allocator.py   # on a GPU of 40 GiB or more, with 120 GB of RAM
tests/standin_gpu/run --timed --card h100 --memory 40GiB .venv-cuda/bin/python benchmarks/allocator.py
"""

from __future__ import annotations

import os
import subprocess
import sys
from statistics import mean
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from teraio_lightning import TeraIOStrategy
from teraio_lightning.backends import cuda
from teraio_lightning.memory import manager
from teraio_lightning.tools.estimation.models import Stepped, from_config
from teraio_lightning.units import GIB, MIB

BUDGET, STEPS, STEADY = 36 * GIB, 6, 3
# Whether segments are expandable, the share of the budget left free, and what else is done.
WAYS = {
    "PyTorch's default segments": (False, 0.04, ""),
    "the same, planned for 14% fragmentation": (False, 0.14, ""),
    "one segment for the whole budget, 14% left free": (False, 0.14, "reserve"),
    "expandable segments": (True, 0.04, ""),
    "the same, 14% left free": (True, 0.14, ""),
    "expandable segments and compaction (teraio)": (True, 0.04, "compact"),
}


class Model(Stepped):
    def __init__(self, name: str) -> None:
        super().__init__(from_config("llama3-8b").net, lambda net, x: net(x, labels=x, use_cache=False).loss)
        self.name, self.meta, self.steps = name, [self.net], list[tuple[int, int, int]]()
        del self.net

    def configure_model(self) -> None:
        if WAYS[self.name][2] == "reserve":
            torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(BUDGET - 128 * MIB))
        self.net = type(self.meta[0])(self.meta[0].config)

    def on_train_batch_end(self, *_: Any) -> None:
        stats = torch.cuda.memory_stats()
        self.steps.append((stats["num_ooms"], stats["num_alloc_retries"], stats["allocated_bytes.all.peak"]))
        torch.cuda.reset_accumulated_memory_stats()
        torch.cuda.reset_peak_memory_stats()

    def on_train_end(self) -> None:
        ooms, flushes, peak = map(mean, zip(*self.steps[-STEADY:], strict=True))
        print(f"| {self.name} | {ooms:.0f} | {flushes:.0f} | {peak / BUDGET:.0%} |", flush=True)
        os._exit(0)  # teardown would write the model to the drive


def measure(name: str) -> None:
    _, cuda.FRAGMENTATION, extra = WAYS[name]
    if extra != "compact":
        manager.Compactor = lambda *_: None
    strategy = TeraIOStrategy(memory_budget=BUDGET, host_memory="110GiB", ssd_bandwidth="100MB/s")
    trainer = L.Trainer(strategy=strategy, devices=1, precision="bf16-true", max_epochs=1, barebones=True)
    trainer.fit(Model(name), DataLoader(torch.randint(2048, (4 * STEPS, 2048)), 4))


def main() -> None:
    print("| | OOMs a step | cache flushes a step | budget used |\n|---|---|---|---|", flush=True)
    for name, (expandable, *_) in WAYS.items():
        variables = {"PYTORCH_ALLOC_CONF": f"expandable_segments:{expandable}", "USE_HUB_KERNELS": "0"}
        done = subprocess.run(
            [sys.executable, __file__, name], env=os.environ | variables, stderr=subprocess.PIPE, text=True
        )
        if done.returncode:
            print(f"| {name} | {done.stderr.splitlines()[-1][:120]} | | |", flush=True)


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
