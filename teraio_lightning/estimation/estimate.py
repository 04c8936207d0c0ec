"""`estimate`: does a model fit, how fast would it train, and what would help."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from teraio_lightning.config import Size, parse_count, parse_option, reject_unknown, resolve
from teraio_lightning.devices.cuda_allocator import FRAGMENTATION
from teraio_lightning.errors import ConfigError
from teraio_lightning.estimation.causal_lm import CausalLM
from teraio_lightning.estimation.roofline import GPUS
from teraio_lightning.estimation.tracing import trace_module
from teraio_lightning.planning.files import StoredPlan, save_plan
from teraio_lightning.planning.plan import Machine
from teraio_lightning.planning.planner import make_plan
from teraio_lightning.planning.summary import summarise
from teraio_lightning.planning.what_if import terabytes_a_day, what_if
from teraio_lightning.units import format_size

_PRECISIONS = {"32-true": "32-true", "32": "32-true", "bf16-mixed": "bf16-mixed", "bf16": "bf16-mixed"}
_PRECISIONS |= {"bf16-true": "bf16-true", "16-mixed": "bf16-mixed", "16-true": "bf16-true"}  # of equal cost


@dataclass(frozen=True)
class Estimate:
    """Simulated figures for one GPU. `str` gives them as text."""

    fits: bool
    demand: int  # bytes, without offloading
    step_seconds: float
    share_of_ideal: float
    terabytes_written_a_day: float
    what_if: dict[str, float]  # the best share of ideal that any plan reaches after each change
    _stored: StoredPlan = field(repr=False)

    def save(self, path: str | Path) -> None:
        """Writes the file that `teraio report` reads."""
        save_plan(Path(path).expanduser(), self._stored)

    def __str__(self) -> str:
        plan, budget = self._stored.plan, self._stored.budget
        if not self.fits:
            needed = format_size(plan.prediction.peak / (1 - FRAGMENTATION))
            return (
                f"Does not fit: one operator needs a budget of {needed}, not {format_size(budget)}. "
                "Use a smaller batch with more accumulation, or more GPUs."
            )
        lines = ["Fits. Simulated, for each GPU:", *summarise(plan, budget)]
        if plan.moves:
            space = max(self.demand - plan.machine.memory - plan.machine.host_memory, 0)
            lines.append(
                f"SSD: {format_size(space)} or more, {self.terabytes_written_a_day:.0f} TB written a day"
            )
        lines += [f"with {change}: at best {share:.0%} of ideal" for change, share in self.what_if.items()]
        return "\n  ".join(lines)


def estimate(
    model: Any,
    batch: Any = None,
    *,
    batch_size: int = 1,
    sequence_length: int = 2048,
    accumulate_grad_batches: int = 1,
    precision: str | int = "32-true",
    gradient_clip_val: float | None = None,
    gpu: str = "h100",
    devices: int = 1,
    memory_budget: Size = "90%",
    ssd_bandwidth: Size = "6GB/s",
    host_memory: Size = 0,
    recompute: bool = True,
) -> Estimate:
    """Traces training on fake tensors, times it with a roofline model, and plans it. Needs no GPU.

    Args:
        model: A LightningModule, which is left unchanged and may be on the `meta` device. Or a Hugging Face
            causal language model's config, config file, directory or hub name, trained with fused AdamW.
        batch: An example of what the LightningModule's `training_step` receives.
        batch_size: Sequences in one batch on one GPU, for a Hugging Face config.
        sequence_length: Tokens in one sequence, for a Hugging Face config.
        accumulate_grad_batches: As in the Trainer.
        precision: As in the Trainer.
        gradient_clip_val: As in the Trainer.
        gpu: "a100", "h100", "h100-nvl" or "rtx4090".
        devices: GPUs that the model is sharded over with FSDP.
        memory_budget: For each GPU: a size, or a share of its memory.
        ssd_bandwidth: For each GPU, in each direction. The default is one PCIe 4 drive.
        host_memory: The host RAM tier of each GPU.
        recompute: Whether the plan may drop activations and compute them again.
    """
    gpu, precision = gpu.lower(), str(precision)
    reject_unknown([gpu], GPUS, "GPU")
    reject_unknown([precision], _PRECISIONS, "precision")
    budget = resolve(parse_option("memory_budget", memory_budget), GPUS[gpu].memory)
    bandwidth, host = parse_option("ssd_bandwidth", ssd_bandwidth), parse_option("host_memory", host_memory)
    if not isinstance(host, int):
        raise ConfigError('An estimate has no host to take a share of. Give host_memory as a size: "200GB".')
    batches, devices = (
        parse_count("accumulate_grad_batches", accumulate_grad_batches),
        parse_count("devices", devices),
    )
    if not isinstance(model, LightningModule):
        shape = parse_count("batch_size", batch_size), parse_count("sequence_length", sequence_length)
        model, batch = CausalLM(model), torch.zeros(shape, dtype=torch.long) if batch is None else batch
    elif batch is None:
        raise ConfigError("To estimate a LightningModule, pass an example batch: estimate(module, batch).")

    trace = trace_module(
        model,
        batch,
        GPUS[gpu],
        budget=budget,
        batches=batches,
        devices=devices,
        precision=_PRECISIONS[precision],
        gradient_clip_val=gradient_clip_val,
    )
    machine = Machine(int(budget * (1 - FRAGMENTATION)), bandwidth, bandwidth, host, GPUS[gpu].host_link)
    plan = make_plan(trace, machine, recompute=recompute)
    fits = plan.prediction.peak <= machine.memory
    return Estimate(
        fits=fits,
        demand=plan.prediction.demand,
        step_seconds=plan.prediction.seconds,
        share_of_ideal=plan.prediction.share_of_ideal,
        terabytes_written_a_day=terabytes_a_day(plan),
        what_if=what_if(trace, plan, recompute=recompute) if fits else {},
        _stored=StoredPlan("estimate", budget, trace, plan),
    )
