"""`estimate`: does a model fit, how fast would it train, and what would help."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule

from teraio_lightning.backends.calibration import Speed
from teraio_lightning.backends.cuda_allocator import FRAGMENTATION
from teraio_lightning.config import (
    UNLIMITED_WRITES,
    Share,
    Size,
    parse_count,
    parse_option,
    reject_unknown,
    resolve,
)
from teraio_lightning.errors import ConfigError
from teraio_lightning.planner.files import StoredPlan, StoredTrace, is_plan_file, load_trace
from teraio_lightning.planner.plan import Machine
from teraio_lightning.planner.regions import plan_with_regions
from teraio_lightning.planner.variations import with_batches
from teraio_lightning.planner.wear import ENDURANCE, SPARING, SPARING_UNDER_ALLOWANCE, terabytes_a_day
from teraio_lightning.reporting.timeline import Timeline
from teraio_lightning.tools.estimation import local
from teraio_lightning.tools.estimation.job import Job
from teraio_lightning.tools.estimation.models import OPTIMIZERS, Setup, Stepped
from teraio_lightning.tools.estimation.result import Estimate
from teraio_lightning.tools.estimation.roofline import GPUS, PCIE_4_DRIVE, Gpu, with_assumed_links
from teraio_lightning.tools.progress import progress_bar
from teraio_lightning.units import SECONDS_A_DAY

_PRECISIONS = {"32-true": "32-true", "32": "32-true", "bf16-mixed": "bf16-mixed", "bf16": "bf16-mixed"}
_PRECISIONS |= {"bf16-true": "bf16-true", "16-mixed": "bf16-mixed", "16-true": "bf16-true"}  # of equal cost
_DEFAULT_WORK = Setup(), (1, 2048), 1, "32-true", 1
_MOST_TOKENS, _MOST_SEQUENCES = 1 << 22, 1 << 20  # in a batch, and in a step
_MOST_DEVICES = 1024
_MOST_OPERATORS, _FEWEST_BATCHES = 150_000, 8  # that are planned; a longer step repeats one of them


def estimate(
    model: Any,
    batch: Any = None,
    *,
    step: Callable[[Any, Any], Any] | None = None,
    batch_size: int = 1,
    sequence_length: int = 2048,
    accumulate_grad_batches: int = 1,
    precision: str | int = "32-true",
    gradient_clip_val: float | None = None,
    gpu: str | None = None,
    devices: int = 1,
    memory_budget: Size | None = None,
    ssd_bandwidth: Size | None = None,
    host_memory: Size | None = None,
    recompute: bool = True,
    override_checkpointing: bool = True,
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
        model: A module, which is left unchanged and may be on the `meta` device. Or a config of
            Transformers or Diffusers, its file, its directory or its hub name. Or the plan file of a real
            run, whose times are measured ones, and whose budget, RAM and drive are then the defaults.
        batch: An example of what `step`, or a LightningModule's `training_step`, receives.
        step: For a module that is no LightningModule: a function of it and a batch that returns the loss.
        batch_size: Sequences in one batch on one GPU, for a config.
        sequence_length: Tokens in one sequence, or patches in one image or video, for a config.
        accumulate_grad_batches: As in the Trainer.
        precision: As in the Trainer.
        gradient_clip_val: As in the Trainer.
        gpu: A preset such as "rtx4090", or "local" to measure this machine's GPU, RAM and drive. The
            default is "h100".
        devices: GPUs that the model is sharded over with FSDP.
        memory_budget: For each GPU: a size, or a share of its memory. The default is 90%.
        ssd_bandwidth: For each GPU, in each direction. The default is one PCIe 4 drive for all.
        host_memory: The host RAM tier of each GPU. The default is none.
        recompute: Whether the plan may drop activations and compute them again.
        override_checkpointing: Whether a function under gradient checkpointing may run only once.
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
    reject_unknown([precision := str(precision)], _PRECISIONS, "precision")
    reject_unknown([optimizer := optimizer.lower()], OPTIMIZERS, "optimizer")
    rank = parse_count("lora_rank", lora_rank) if lora_rank else 0
    setup = Setup(optimizer, rank, chunked_loss, gradient_checkpointing, load_in_4bit)
    if load_in_4bit and not rank:
        raise ConfigError("A 4-bit base is frozen, so it needs adapters. Give lora_rank too, such as 16.")
    shape = parse_count("batch_size", batch_size), parse_count("sequence_length", sequence_length)
    batches, devices = (
        parse_count("accumulate_grad_batches", accumulate_grad_batches),
        parse_count("devices", devices),
    )
    _refuse_the_absurd(*shape, batches, devices)
    rates: tuple[Any, ...] = (
        gpu_memory and _size("gpu_memory", gpu_memory),
        fp32_tflops and _number("fp32_tflops", fp32_tflops) * 1e12,
        bf16_tflops and _number("bf16_tflops", bf16_tflops) * 1e12,
        memory_bandwidth and parse_option("ssd_bandwidth", memory_bandwidth, "memory_bandwidth"),
    )
    given = _given_tiers(host_memory, host_link, ssd_bandwidth, ssd_write_bandwidth, max_ssd_writes)
    wanted, endurance = int(_number("tokens", tokens)), _size("ssd_endurance", ssd_endurance) / 1e12
    share = None if memory_budget is None else parse_option("memory_budget", memory_budget)

    if path := _plan_file(model):
        if (setup, shape, batches, precision, devices) != _DEFAULT_WORK or gradient_clip_val:
            raise ConfigError(
                "A plan file has its run's batches, precision, optimizer, adapters and ranks. Change them in "
                "the script, and measure it again with `teraio run --stop-after 5`."
            )
        if gpu or any(rates):
            raise ConfigError(
                "A plan file has the kernels' times of the card that it ran on, so no other card can be "
                "named. Try another amount of its memory with --memory-budget."
            )
        job, machine = _from_run(load_trace(path), share)
    else:
        model, batch = _with_batch(model, batch, step, setup, shape)
        preset, drive, ram = _hardware(gpu or "h100")
        card = Gpu._make(own or default for own, default in zip((*rates, None), preset, strict=True))
        budget = resolve(share or Share(0.9), card.memory)
        job = Job(
            model, batch, batches, _PRECISIONS[precision], gradient_clip_val, setup, card, devices, budget
        )
        machine = Machine(
            int(budget * (1 - FRAGMENTATION)),
            drive.read / devices,  # the cards share a machine
            drive.write / devices,
            ram // devices,
            card.host_link,
            ssd_duplex=drive.duplex if drive.read else 2,
            sparing=SPARING_UNDER_ALLOWANCE,
        )
    job, machine = replace(job, overrides=override_checkpointing), replace(machine, **given)
    if not (machine.ssd_read or machine.host_memory):
        raise ConfigError("Without a drive or a host tier, tensors have nowhere to go. Give ssd_bandwidth.")
    stored, seconds, ideal, written = _simulate(job, machine, recompute)
    return Estimate(
        stored.plan.prediction.peak <= machine.memory,
        stored.plan.prediction.demand,
        seconds,
        ideal / seconds,
        terabytes_a_day(written, seconds),
        job.tokens and job.tokens / seconds,
        *(stored, job, recompute, wanted, endurance),
    )


def _refuse_the_absurd(rows: int, length: int, batches: int, devices: int) -> None:
    """A slip of a few zeros would take all RAM, or hours."""
    if rows * length > _MOST_TOKENS:
        raise ConfigError(
            f"A batch of {rows:,} x {length:,} tokens is beyond any GPU, and at most {_MOST_TOKENS:,} can be "
            "estimated. Lower batch_size or sequence_length. The length of the whole training is `tokens`."
        )
    if devices > _MOST_DEVICES:
        raise ConfigError(f"devices={devices:,} cannot be estimated. Give at most {_MOST_DEVICES:,}.")
    if rows * batches > _MOST_SEQUENCES:
        raise ConfigError(
            f"A step of {batches:,} batches of {rows:,} cannot be estimated. Lower accumulate_grad_batches "
            f"or batch_size, to at most {_MOST_SEQUENCES:,} sequences a step."
        )


def _given_tiers(
    host_memory: Size | None,
    host_link: Size | None,
    ssd_bandwidth: Size | None,
    ssd_write_bandwidth: Size | None,
    max_ssd_writes: Size | None,
) -> dict[str, Any]:
    """The fields of `Machine` that the user has chosen."""
    given: dict[str, Any] = {}
    if host_memory is not None:
        given["host_memory"] = parse_option("host_memory", host_memory)
        if isinstance(given["host_memory"], Share):
            raise ConfigError(
                'An estimate has no host to take a share of. Give host_memory as a size: "200GB".'
            )
    if host_link:
        given["host_link"] = parse_option("ssd_bandwidth", host_link, "host_link")
    if ssd_bandwidth:  # it holds in each direction at once, as the strategy's option does
        rate = parse_option("ssd_bandwidth", ssd_bandwidth)
        given |= {"ssd_read": rate, "ssd_write": rate, "ssd_duplex": 2}
    if ssd_write_bandwidth:
        given["ssd_write"] = parse_option("ssd_bandwidth", ssd_write_bandwidth, "ssd_write_bandwidth")
    if max_ssd_writes:
        daily = parse_option("max_ssd_writes", max_ssd_writes)
        given |= {
            "write_cap": None if daily == UNLIMITED_WRITES else daily / SECONDS_A_DAY,
            "sparing": SPARING,
        }
    return given


def _plan_file(model: Any) -> Path | None:
    if not isinstance(model, (str, os.PathLike)):
        return None
    if (path := Path(os.path.expanduser(model))).suffix == ".py":
        raise ConfigError(
            "A script cannot be estimated without running it. Measure a few real steps with "
            f"`teraio run --stop-after 5 {path}`, and estimate the plan file that this writes."
        )
    return path if is_plan_file(path) else None


def _from_run(stored: StoredTrace, budget: int | Share | None) -> tuple[Job, Machine]:
    """Under another budget, the same share of it is taken to be usable by tensors."""
    if isinstance(budget, Share):
        raise ConfigError(
            'A plan file has no card to take a share of. Give memory_budget as a size: "20GiB".'
        )
    budget, machine = budget or stored.budget, with_assumed_links(stored.plan.machine)
    return Job.of_run(stored.trace, budget), replace(machine, memory=machine.memory * budget // stored.budget)


def _with_batch(
    model: Any, batch: Any, step: Callable[[Any, Any], Any] | None, setup: Setup, shape: tuple[int, int]
) -> tuple[Any, Any]:
    """A config or a LightningModule, and its batch."""
    if not isinstance(model, torch.nn.Module):
        return model, torch.zeros(shape, dtype=torch.long) if batch is None else batch
    if batch is None:
        raise ConfigError("To estimate a module, pass an example batch: estimate(module, batch).")
    if setup != Setup(setup.optimizer if step else "adamw"):
        raise ConfigError(
            "A module has its own adapters and loss, and a LightningModule its optimizer. Change them there."
        )
    if not (step or isinstance(model, LightningModule)):
        raise ConfigError("Say how the module gives its loss: step=lambda model, batch: model(batch).mean().")
    return Stepped(model, step, setup.optimizer) if step else model, batch


def _hardware(name: str) -> tuple[Gpu, Speed, int]:
    """The card, the drive and the host tier."""
    name = re.sub(r"[\s_]|nvidia|geforce|(?<=rtx)-|-(?=ti)", "", name.lower())
    if name == "local":
        return local.measure_gpu(), *local.measure_tiers()
    if name not in GPUS:
        raise ConfigError(
            f"Unknown GPU {name!r}. Describe it with --gpu-memory, --bf16-tflops, --fp32-tflops, "
            "--memory-bandwidth and --host-link, or measure it with --gpu local. "
            f"The presets are {', '.join(GPUS)}."
        )
    return GPUS[name], PCIE_4_DRIVE, 0


def _simulate(job: Job, machine: Machine, recompute: bool) -> tuple[StoredPlan, float, float, float]:
    """With the whole step's seconds, its ideal seconds, and what it writes to the SSD."""
    with progress_bar("tracing and planning", 3) as bar:
        width = len(job.trace.ops) // len(job.trace.batch_starts)
        bar.update()
        trace = with_batches(job.trace, min(job.batches, max(_MOST_OPERATORS // width, _FEWEST_BATCHES)))
        plan = plan_with_regions(trace, machine, recompute=recompute)
    stored, count = StoredPlan("estimate", job.budget, trace, plan), len(trace.batch_starts)
    totals = np.array(
        [plan.prediction.seconds, trace.ideal_seconds, sum(plan.prediction.ssd_written.values())]
    )
    if job.batches > count > 1:
        timeline, edges = Timeline(stored), list(stored.followed.batch_starts[count // 2 :][:2])
        (start, end), ideal = timeline.starts[edges], np.ptp(timeline.ideal_starts[edges])
        twice = (region for region in stored.followed.regions if edges[0] <= region.start < edges[1])
        ideal -= sum(map(stored.followed.second_pass_seconds, twice))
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
