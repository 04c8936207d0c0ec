"""Times one rank of several on the timed stand-in, whose collectives take their link's time.

python benchmarks/ranks.py ddp teraio            # a model that fits, replicated
python benchmarks/ranks.py fsdp teraio_fsdp      # and sharded
python benchmarks/ranks.py teraio_fsdp --budget 10GiB
"""

from __future__ import annotations

import argparse
import json
import logging
import multiprocessing
import tempfile
from pathlib import Path
from statistics import median

import lightning as L
import torch
import torch.distributed as dist
from gpu_row import Job, Module, Probe
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from tables import GIB
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend)

from teraio_lightning import TeraIOFSDPStrategy, TeraIOStrategy


class ShardsItself(Module):
    def configure_model(self) -> None:
        super().configure_model()
        for module in [*self.net.model.layers, self.net]:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def train(name: str, settings: argparse.Namespace, output: Path) -> None:
    import standin_gpu

    standin_gpu.time_collectives()
    dist.init_process_group("fake", rank=0, world_size=settings.ranks, store=dist.HashStore())
    ours = {"memory_budget": settings.budget, "host_memory": "48GB", "profile_steps": 2}
    strategy = {
        "ddp": DDPStrategy,
        "fsdp": lambda: ModelParallelStrategy(settings.ranks, 1),
        "teraio": lambda: TeraIOStrategy(**ours),
        "teraio_fsdp": lambda: TeraIOFSDPStrategy(**ours),
    }[name]()
    job = Job(settings.model, settings.rows, 0, {}, steps=8)
    logging.disable(logging.NOTSET if settings.verbose else logging.INFO)
    place = {"devices": 1, "num_nodes": settings.ranks, "plugins": LightningEnvironment()}
    options = {"precision": "bf16-true", "max_epochs": 1, "use_distributed_sampler": False, "barebones": True}
    trainer = L.Trainer(strategy=strategy, callbacks=[Probe(job, output)], **place, **options)
    batches = torch.zeros(job.steps, job.rows, job.length, dtype=torch.long)
    trainer.fit((ShardsItself if name == "fsdp" else Module)(job), torch.utils.data.DataLoader(batches, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("strategies", nargs="+", choices=("ddp", "fsdp", "teraio", "teraio_fsdp"))
    parser.add_argument("--model", default="3b")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--budget", default="90%")
    parser.add_argument("--verbose", action="store_true")
    settings = parser.parse_args()
    for name in settings.strategies:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "result.json")
            process = multiprocessing.get_context("fork").Process(target=train, args=(name, settings, output))
            process.start()
            process.join()
            steps = json.loads(output.read_text())["steps"][-3:]
        seconds, peak = [step["seconds"] for step in steps], max(step["peak"] for step in steps)
        print(
            f"{name}: {median(seconds):.2f} s a step ({min(seconds):.2f} to {max(seconds):.2f}), "
            f"peak {peak / GIB:.1f} GiB, {sum(step['flushes'] for step in steps)} flushes",
            flush=True,
        )


if __name__ == "__main__":
    main()
