"""`estimate`: does a model fit, how fast would it train, and what would help."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule

from teraio_lightning.backends.calibration import Speed
from teraio_lightning.backends.cuda_allocator import FRAGMENTATION
from teraio_lightning.config import UNLIMITED_WRITES, Size, parse_count, parse_option, reject_unknown, resolve
from teraio_lightning.errors import ConfigError
from teraio_lightning.planner.files import StoredPlan
from teraio_lightning.planner.plan import Machine
from teraio_lightning.planner.planner import make_plan
from teraio_lightning.planner.variations import with_batches
from teraio_lightning.planner.wear import ENDURANCE, SPARING, SPARING_UNDER_ALLOWANCE, terabytes_a_day
from teraio_lightning.reporting.timeline import Timeline
from teraio_lightning.tools.estimation import local
from teraio_lightning.tools.estimation.job import Job
from teraio_lightning.tools.estimation.models import OPTIMIZERS, Setup, Stepped
from teraio_lightning.tools.estimation.result import Estimate
from teraio_lightning.tools.estimation.roofline import GPUS, Gpu
from teraio_lightning.tools.estimation.script import is_script, trace_script
from teraio_lightning.tools.progress import progress_bar
from teraio_lightning.units import SECONDS_A_DAY

_PRECISIONS = {"32-true": "32-true", "32": "32-true", "bf16-mixed": "bf16-mixed", "bf16": "bf16-mixed"}
_PRECISIONS |= {"bf16-true": "bf16-true", "16-mixed": "bf16-mixed", "16-true": "bf16-true"}  # of equal cost
_PCIE_4_DRIVE = Speed(6e9, 6e9, 3e9, 3e9)
_MOST_OPERATORS, _FEWEST_BATCHES = 150_000, 8  # that are planned; a longer step repeats one of them


def estimate(
    model: Any,
    batch: Any = None,
    *,
    step: Callable[[Any, Any], Any] | None = None,
    arguments: Sequence[str] = (),
    batch_size: int = 1,
    sequence_length: int = 2048,
    accumulate_grad_batches: int = 1,
    precision: str | int = "32-true",
    gradient_clip_val: float | None = None,
    gpu: str = "h100",
    devices: int = 1,
    memory_budget: Size = "90%",
    ssd_bandwidth: Size | None = None,
    host_memory: Size | None = None,
    recompute: bool = True,
    optimizer: str = "adamw",
    lora_rank: int | None = None,
    chunked_loss: bool = False,
    gradient_checkpointing: bool = False,
    load_in_4bit: bool = False,
    tokens: float | str = "1B",
    gpu_memory: Size | None = None,
    fp32_tflops: float | None = None,
    bf16_tflops: float | None = None,
    memory_bandwidth: Size | None = None,
    host_link: Size | None = None,
    ssd_write_bandwidth: Size | None = None,
    ssd_endurance: Size = f"{ENDURANCE}TB",
    max_ssd_writes: Size | None = None,
) -> Estimate:
    """Traces training on fake tensors, times it with a roofline model, and plans it. Needs no GPU.

    Args:
        model: A module, which is left unchanged and may be on the `meta` device. Or the path of a training
            script. Or a config of Transformers or Diffusers, its file, its directory or its hub name.
        batch: An example of what `step`, or a LightningModule's `training_step`, receives.
        step: For a module that is no LightningModule: a function of it and a batch that returns the loss.
        arguments: The script's command line.
        batch_size: Sequences in one batch on one GPU, for a config.
        sequence_length: Tokens in one sequence, or patches in one image or video, for a config.
        accumulate_grad_batches: As in the Trainer.
        precision: As in the Trainer.
        gradient_clip_val: As in the Trainer.
        gpu: A preset such as "rtx4090", or "local" to measure this machine's GPU, RAM and drive.
        devices: GPUs that the model is sharded over with FSDP.
        memory_budget: For each GPU: a size, or a share of its memory.
        ssd_bandwidth: For each GPU, in each direction. The default is one PCIe 4 drive for all.
        host_memory: The host RAM tier of each GPU. The default is none.
        recompute: Whether the plan may drop activations and compute them again.
        optimizer: "adamw", "adamw-8bit", "adafactor" or "sgd", for a config or with `step`.
        lora_rank: Trains adapters of this rank on all linear layers, for a config.
        chunked_loss: Makes logits for 2,048 tokens at a time, for a config.
        gradient_checkpointing: Of every block, for a config.
        load_in_4bit: Keeps the linear layers under LoRA in 4 bits, as QLoRA does, for a config.
        tokens: How many the training time is given for, such as "500M".
        gpu_memory: In place of the preset's, as the next four are.
        fp32_tflops: What training sustains, which is well below the data sheet's rate.
        bf16_tflops: Likewise.
        memory_bandwidth: Of the GPU's own memory.
        host_link: In each direction.
        ssd_write_bandwidth: What the drive sustains once its cache is full. The default is `ssd_bandwidth`.
        ssd_endurance: What the drive is rated to write in its life.
        max_ssd_writes: As in the strategy.
    """
    gpu, precision, optimizer = (
        re.sub(r"[\s_]|nvidia|geforce|(?<=rtx)-|-(?=ti)", "", gpu.lower()),
        str(precision),
        optimizer.lower(),
    )
    if gpu not in (*GPUS, "local"):
        raise ConfigError(
            f"Unknown GPU {gpu!r}. Describe it with --gpu-memory, --bf16-tflops, --fp32-tflops, "
            "--memory-bandwidth and --host-link, or measure it with --gpu local. "
            f"The presets are {', '.join(GPUS)}."
        )
    reject_unknown([precision], _PRECISIONS, "precision")
    reject_unknown([optimizer], OPTIMIZERS, "optimizer")
    rank = parse_count("lora_rank", lora_rank) if lora_rank else 0
    setup = Setup(optimizer, rank, chunked_loss, gradient_checkpointing, load_in_4bit)
    if load_in_4bit and not rank:
        raise ConfigError("A 4-bit base is frozen, so it needs adapters. Give lora_rank too, such as 16.")
    if is_script(model):
        if (setup, batch_size, accumulate_grad_batches, precision) != (Setup(), 1, 1, "32-true"):
            raise ConfigError(
                "A script has its own batches, precision, optimizer and adapters. Change them there."
            )
    elif not isinstance(model, torch.nn.Module):
        shape = parse_count("batch_size", batch_size), parse_count("sequence_length", sequence_length)
        batch = torch.zeros(shape, dtype=torch.long) if batch is None else batch
    elif batch is None:
        raise ConfigError("To estimate a module, pass an example batch: estimate(module, batch).")
    elif setup != Setup(optimizer if step else "adamw"):
        raise ConfigError(
            "A module has its own adapters and loss, and a LightningModule its optimizer. Change them there."
        )
    elif step:
        model = Stepped(model, step, optimizer)
    elif not isinstance(model, LightningModule):
        raise ConfigError("Say how the module gives its loss: step=lambda model, batch: model(batch).mean().")
    own: tuple[Any, ...] = (
        gpu_memory and _size("gpu_memory", gpu_memory),
        fp32_tflops and _number("fp32_tflops", fp32_tflops) * 1e12,
        bf16_tflops and _number("bf16_tflops", bf16_tflops) * 1e12,
        memory_bandwidth and parse_option("ssd_bandwidth", memory_bandwidth, "memory_bandwidth"),
        host_link and parse_option("ssd_bandwidth", host_link, "host_link"),
    )
    read = ssd_bandwidth and parse_option("ssd_bandwidth", ssd_bandwidth)
    write = (
        parse_option("ssd_bandwidth", ssd_write_bandwidth, "ssd_write_bandwidth")
        if ssd_write_bandwidth
        else read
    )
    host = None if host_memory is None else parse_option("host_memory", host_memory)
    if not isinstance(host, int | None):
        raise ConfigError('An estimate has no host to take a share of. Give host_memory as a size: "200GB".')
    daily = max_ssd_writes and parse_option("max_ssd_writes", max_ssd_writes)
    cap = daily / SECONDS_A_DAY if daily and daily != UNLIMITED_WRITES else None
    wanted, endurance = int(_number("tokens", tokens)), _size("ssd_endurance", ssd_endurance) / 1e12
    batches, share = (
        parse_count("accumulate_grad_batches", accumulate_grad_batches),
        parse_option("memory_budget", memory_budget),
    )

    preset = local.measure_gpu() if gpu == "local" else GPUS[gpu]
    card = Gpu._make(given or default for given, default in zip(own, preset, strict=True))
    drive, ram = local.measure_tiers() if gpu == "local" else (_PCIE_4_DRIVE, 0)
    budget, devices = resolve(share, card.memory), parse_count("devices", devices)
    drive, ram = Speed._make(rate / devices for rate in drive), ram // devices  # the cards share a machine
    if is_script(model):
        model, batch, precision = trace_script(os.path.expanduser(model), arguments, card, budget)
        batches = len(model.batch_starts)
    job = Job(model, batch, batches, _PRECISIONS[precision], gradient_clip_val, setup, card, devices, budget)
    usable, host = int(budget * (1 - FRAGMENTATION)), ram if host is None else host
    machine = Machine(usable, read or drive.read, write or drive.write, host, card.host_link, cap)
    # A bandwidth that is given holds in each direction, as the strategy's option does.
    duplex, sparing = (
        2 if read or not drive.read else drive.duplex,
        SPARING if daily else SPARING_UNDER_ALLOWANCE,
    )
    machine = replace(machine, ssd_duplex=duplex, sparing=sparing)
    stored, seconds, ideal, written = _simulate(job, machine, recompute)
    return Estimate(
        stored.plan.prediction.peak <= usable,
        stored.plan.prediction.demand,
        seconds,
        ideal / seconds,
        terabytes_a_day(written, seconds),
        job.tokens and job.tokens / seconds,
        *(stored, job, recompute, wanted, endurance),
    )


def _simulate(job: Job, machine: Machine, recompute: bool) -> tuple[StoredPlan, float, float, float]:
    """With the whole step's seconds, its ideal seconds, and what it writes to the SSD."""
    with progress_bar("tracing and planning", 3) as bar:
        width = len(job.trace.ops) // len(job.trace.batch_starts)
        bar.update()
        trace = with_batches(job.trace, min(job.batches, max(_MOST_OPERATORS // width, _FEWEST_BATCHES)))
        plan = make_plan(trace, machine, recompute=recompute)
    stored, count = StoredPlan("estimate", job.budget, trace, plan), len(trace.batch_starts)
    totals = np.array([plan.prediction.seconds, trace.seconds, sum(plan.prediction.ssd_written.values())])
    if job.batches > count > 1:
        timeline, edges = Timeline(stored), list(trace.batch_starts[count // 2 :][:2])
        (start, end), ideal = timeline.starts[edges], np.ptp(timeline.ideal_starts[edges])
        written = sum(
            span.size for span in timeline.spans if span.track == "SSD write" and start <= span.start < end
        )
        totals += (job.batches - count) * np.array([end - start, ideal, written])
        totals[0] = max(totals[0], totals[2] / (machine.write_cap or inf))
    totals[0] += job.exchange_seconds(trace, machine.host_link)
    return stored, float(totals[0]), float(totals[1]), float(totals[2])


def _size(name: str, value: object) -> int:
    size = parse_option("min_tensor_size", str(value).upper().replace("TBW", "TB"), name)
    if size < 10**6:
        raise ConfigError(
            f'{name}={value!r} is not valid. Give a size with its unit, such as "24GB" or "600TB".'
        )
    return int(size)


def _number(name: str, value: object) -> float:
    found = re.fullmatch(
        r"(\d+\.?\d*(?:e\+?\d\d?)?) ?([kmbt]?)", re.sub("[,_]", "", str(value).strip().lower())
    )
    if not found or not float(found[1]):
        raise ConfigError(f'{name}={value!r} is not valid. Give a positive number, such as 150, 2e9 or "2B".')
    return float(found[1]) * 1000.0 ** " kmbt".index(found[2] or " ")
