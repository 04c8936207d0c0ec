"""Trains once for turns.py, in a process of its own, and writes what it measured as JSON."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L
import psutil
import torch
from pace import simulated_seconds
from transformers import LlamaConfig, LlamaForCausalLM

from teraio_lightning import TeraIOStrategy
from teraio_lightning.planner.measurement import Measurement

WARM_UP_STEPS = 3  # two are profiled, and one settles into the plan
OWN_MEMORY = re.compile(rb"Rss(?:Anon|Shmem):\s+(\d+) kB")


@dataclass
class Job:
    hidden: int
    layers: int
    vocabulary: int
    rows: int
    length: int
    accumulate: int
    steps: int
    directory: str
    method: str = "stock"  # or teraio or deepspeed
    checkpointing: bool = False
    budget: int | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def network(self) -> Any:
        torch.manual_seed(0)
        config = LlamaConfig(
            hidden_size=self.hidden,
            intermediate_size=self.hidden * 8 // 3 // 32 * 32,
            num_hidden_layers=self.layers,
            num_attention_heads=self.hidden // 64,
            vocab_size=self.vocabulary,
            use_cache=False,
        )
        net = LlamaForCausalLM(config)
        if self.checkpointing:
            net.gradient_checkpointing_enable({"use_reentrant": False})
        return net

    def batches(self) -> list[torch.Tensor]:
        shape = self.steps * self.accumulate, self.rows, self.length
        return list(torch.randint(self.vocabulary, shape, generator=torch.Generator().manual_seed(1)))


class Probe(L.Callback):
    """Memory and bytes written come from the kernel, not from teraio's counters."""

    def __init__(self, job: Job) -> None:
        self.job, self.process = job, psutil.Process()
        self.losses: list[float] = []
        self.steps: list[list[float]] = []  # seconds, tokens and bytes written
        self.tokens = self.peak = 0
        self.status = os.open("/proc/self/status", os.O_RDONLY)
        self.baseline = self.held()
        self.session: Any = None
        self.measured: list[Measurement] = []
        threading.Thread(target=self.watch, daemon=True).start()

    def held(self) -> int:
        # Kept short, because every operator of a teraio row waits while this holds the GIL.
        return sum(map(int, OWN_MEMORY.findall(os.pread(self.status, 4096, 0)))) * 1024

    def watch(self) -> None:
        while True:
            self.peak = max(self.peak, self.held())
            time.sleep(0.01)

    def note(self, loss: torch.Tensor, tokens: torch.Tensor) -> None:
        self.losses.append(float(loss))
        self.tokens += tokens.numel()
        if len(self.losses) % self.job.accumulate == 0:
            self.steps.append([now - before for now, before in zip(self.totals(), self.start, strict=True)])
            self.await_turn()

    def totals(self) -> tuple[float, int, int]:
        return time.perf_counter(), self.tokens, self.process.io_counters().write_bytes

    def await_turn(self) -> None:
        signal.raise_signal(signal.SIGSTOP)
        self.start = self.totals()

    def on_train_start(self, trainer: Any = None, *_: Any) -> None:
        self.peak = 0
        self.session = trainer and getattr(trainer.strategy, "session", None)
        if self.session:
            self.session.steps.on_step.append(self.measured.append)
        self.await_turn()

    def on_train_batch_end(
        self, trainer: L.Trainer, _: Any, outputs: Any, tokens: torch.Tensor, __: int
    ) -> None:
        self.note(outputs["loss"], tokens)

    def on_train_end(self, *_: Any) -> None:
        steps = self.steps[WARM_UP_STEPS:]
        self.result = {
            "losses": self.losses,
            "steady": [seconds for seconds, _, _ in steps],
            "seconds": median(seconds for seconds, _, _ in steps),
            "tokens_a_second": median(tokens / seconds for seconds, tokens, _ in steps),
            "written": median(written for _, _, written in steps),
            "peak": self.peak - self.baseline,
        }
        if self.session and self.session.stats.plan:
            self.result |= self.against_the_plan(self.result["steady"])

    def against_the_plan(self, seconds: list[float]) -> dict[str, float]:
        """`seconds` are the steady steps' own. The meter's include the wait for a turn."""
        stats, steps = self.session.stats, self.measured[WARM_UP_STEPS:]
        figures = {"unplanned": max(step.unplanned_fetches for step in steps)}
        expected = stats.plan.prediction
        figures["predicted"] = expected.seconds
        busy = median(whole - step.stall_seconds for whole, step in zip(seconds, steps, strict=True))
        pace = busy / (expected.seconds - expected.stall_seconds)
        figures["repaced"] = simulated_seconds(stats.trace, stats.plan, pace)
        return figures


class Module(L.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.net = job, job.network()

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.net(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


def with_lightning(job: Job, probe: Probe) -> None:
    strategy: Any = "auto"
    if job.method == "teraio":
        strategy = TeraIOStrategy(memory_budget=job.budget, offload_dirs=job.directory, **job.options)
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=1,
        accumulate_grad_batches=job.accumulate,
        max_epochs=1,
        callbacks=[probe],
        barebones=True,
    )
    trainer.fit(Module(job), iter(job.batches()))


def with_deepspeed(job: Job, probe: Probe) -> None:
    os.environ |= {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    import deepspeed

    net = job.network()
    largest = max(parameter.numel() for parameter in net.parameters())
    with tempfile.TemporaryDirectory(dir=job.directory) as directory:
        torch.distributed.init_process_group("gloo", f"file://{directory}/group", rank=0, world_size=1)
        nvme = {"device": "nvme", "nvme_path": directory}
        zero = {
            "stage": 3,
            "offload_optimizer": nvme,
            "offload_param": nvme | {"buffer_size": 4 * largest, "buffer_count": 12, "max_in_cpu": 0},
            "sub_group_size": 3 * largest,
            "reduce_bucket_size": 4 * largest,
            "stage3_max_live_parameters": 4 * largest,
            "stage3_prefetch_bucket_size": 2 * largest,
            "stage3_max_reuse_distance": 0,
        }
        config = {
            "train_micro_batch_size_per_gpu": job.rows,
            "gradient_accumulation_steps": job.accumulate,
            "gradient_clipping": 0,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
            "zero_optimization": zero,
        }
        engine, *_ = deepspeed.initialize(model=net, model_parameters=net.parameters(), config=config)
        probe.on_train_start()
        for tokens in job.batches():
            loss = engine(input_ids=tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()
            probe.note(loss.detach() / job.accumulate, tokens)
        probe.on_train_end()


def main(specification: str, output: str) -> None:
    job = Job(**json.loads(specification))
    torch.set_num_threads(1)  # one core computes, and the other is free for I/O
    probe = Probe(job)
    (with_deepspeed if job.method == "deepspeed" else with_lightning)(job, probe)
    Path(output).write_text(json.dumps(probe.result))


if __name__ == "__main__":
    main(*sys.argv[1:])
