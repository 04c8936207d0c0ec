"""Trains once for gpu.py, and writes what it measured as JSON."""

from __future__ import annotations

import json
import logging
import os
import sys
import time
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from peft import LoraConfig, inject_adapter_in_model
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from zero import train_with_zero

from teraio_lightning import TeraIOStrategy, offload
from teraio_lightning.session import Session
from teraio_lightning.tools.estimation.models import chunked_loss

# The strategy, the same without a host tier, and a stock Trainer inside `offload`
OURS = ("teraio", "teraio-drive", "offload")
UNLIMITED = ("stock", "ideal")  # the job as it is written, and without its gradient checkpointing
METHODS = (
    *UNLIMITED,
    *OURS,
    "checkpointing",
    "fsdp-offload",
    "fsdp-offload-checkpointing",
    "group-offloading",
    "activation-offloading",
    "zero-offload",
    "zero-infinity",
)
FLUXES = {
    "flux": {},
    "flux-third": {"num_layers": 6, "num_single_layers": 13},
    "flux-tiny": {"num_layers": 2, "num_single_layers": 4, "num_attention_heads": 2},
}  # which need diffusers
LLAMAS = {  # width, inner width, layers, heads, key and value heads, vocabulary
    "tiny": (256, 512, 24, 4, 4, 32000),
    "400m": (1024, 2816, 26, 16, 16, 32000),
    "1b": (2048, 5632, 22, 32, 32, 32000),
    "3b": (3072, 8192, 26, 24, 24, 32000),
    "8b": (4096, 14336, 32, 32, 8, 128256),
    "32b": (5120, 24576, 64, 40, 40, 152064),
    "70b": (8192, 23808, 80, 64, 64, 128256),
}
# A hub name or a directory. A machine without a network needs the second.
PRETRAINED = os.environ.get("PRETRAINED_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
SHAPE = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"


@dataclass(frozen=True)
class Job:
    model: str
    rows: int
    budget: int
    trainer: dict[str, Any]
    length: int = 2048
    steps: int = 7
    fused: bool = True
    chunked_loss: bool = False
    lora: bool = False  # on a base that is frozen in bf16, with every block checkpointed, as such scripts do
    compiler: str | None = None  # the backend with which the whole model is compiled
    method: str = "stock"
    deterministic: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def batches_a_step(self) -> int:
        return int(self.trainer.get("accumulate_grad_batches", 1))

    @property
    def tokens_a_step(self) -> int:
        return self.rows * self.length * self.batches_a_step


def methods_for(job: Job) -> tuple[str, ...]:
    if job.model in FLUXES:
        return *UNLIMITED, "teraio", "group-offloading"
    return (
        (*UNLIMITED, "teraio")
        if job.lora
        else ("stock", "teraio", "checkpointing", "fsdp-offload-checkpointing")
    )


class Module(L.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.hidden = job, list[torch.nn.Parameter]()
        self.saving: Any = nullcontext()  # around the forward pass

    def configure_model(self) -> None:
        torch.set_default_dtype(torch.bfloat16 if self.job.lora else torch.float32)
        with torch.device("cuda"):
            self.net = self.build()
        torch.set_default_dtype(torch.float32)
        if self.job.lora:
            targets = r".*(\.([qkvo]|gate|up|down)_proj|\.to_[qkv]|\.to_out\.0)"
            inject_adapter_in_model(LoraConfig(r=16, target_modules=targets), self.net)
            for adapter in self.trained():
                adapter.data = adapter.data.float()
        if self.job.compiler:
            self.net.compile(backend=self.job.compiler)
        if self.job.method == "ideal":
            return
        if self.job.model in FLUXES:
            self.net.enable_gradient_checkpointing()
        elif self.job.lora or self.job.method.endswith("checkpointing"):
            self.net.gradient_checkpointing_enable({"use_reentrant": False})

    def build(self) -> torch.nn.Module:
        if self.job.model in FLUXES:
            from diffusers import FluxTransformer2DModel

            return FluxTransformer2DModel(**FLUXES[self.job.model])
        if self.job.model == "pretrained":
            return AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32).train()
        shape = dict(zip(SHAPE.split(), LLAMAS[self.job.model], strict=True))
        return LlamaForCausalLM(LlamaConfig(**shape, use_cache=False))

    def trained(self) -> list[torch.nn.Parameter]:
        return self.hidden or [parameter for parameter in self.parameters() if parameter.requires_grad]

    def on_fit_start(self) -> None:
        if self.job.method == "group-offloading":
            self.hidden = self.trained()
            offload_groups(self.net, self.device)
        elif self.job.method == "activation-offloading":
            from trl.models.activation_offloading import get_act_offloading_ctx_manager

            # It leaves the head's activations on the card, if it finds the head at the top.
            with_head = torch.nn.ModuleDict({"net": self.net, "lm_head": self.net.lm_head})
            self.saving = get_act_offloading_ctx_manager(with_head)
        elif self.job.method == "fsdp-offload":
            self.saving = torch.autograd.graph.save_on_cpu(pin_memory=True)

    def denoising_loss(self, rows: int, length: int) -> torch.Tensor:
        torch.cuda.manual_seed(self.global_step)  # since some strategies seed again as they start
        with torch.device("cuda"):
            noisy, text, pooled = (torch.randn(rows, *shape) for shape in ((length, 64), (512, 4096), (768,)))
            places = {"img_ids": torch.zeros(length, 3), "txt_ids": torch.zeros(512, 3)}
            times = torch.rand(rows)
        return torch.nn.functional.mse_loss(
            self.net(noisy, text, pooled, times, **places).sample.float(), noisy
        )

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.job.model in FLUXES:
            return self.denoising_loss(*tokens.shape)
        with self.saving:
            return (
                chunked_loss(self.net, tokens)
                if self.job.chunked_loss
                else self.net(tokens, labels=tokens).loss
            )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.trained(), lr=1e-5, fused=self.job.fused or None)

    def configure_gradient_clipping(
        self, _: Any, gradient_clip_val: Any = None, *__: Any, **___: Any
    ) -> None:
        """Lightning refuses to clip for a fused optimizer under autocast, although bf16 has no scaler."""
        if gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.trained(), gradient_clip_val)


def offload_groups(net: Any, device: torch.device) -> None:
    """diffusers' offloading of whole blocks, with streams, and the two changes that training needs.

    The adapters are hidden from it, and stay. And it offloads a block only when the block's forward returns,
    which a checkpoint's recomputation cuts short, so backward would end with the whole model on the card.
    """
    from diffusers.hooks import apply_group_offloading

    for module in net.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.requires_grad:
                delattr(module, name)
                vars(module)[name] = weight
    streams = {"use_stream": True, "record_stream": True, "non_blocking": True}
    apply_group_offloading(net, device, num_blocks_per_group=1, **streams)
    blocks = [*net.transformer_blocks, *net.single_transformer_blocks]
    groups = [block._diffusers_hook.get_hook("group_offloading").group for block in blocks]

    def offload_later_blocks(index: int, *_: Any) -> None:
        """The next block has ended its backward, and had prefetched the one after it."""
        for group in groups[index + 1 : index + 3]:
            group.offload_()

    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(partial(offload_later_blocks, index))


class Sharded(Module):
    def configure_model(self) -> None:
        super().configure_model()
        mixed = self.job.trainer.get("precision") == "bf16-mixed"
        policies = {
            "offload_policy": CPUOffloadPolicy(),
            "mp_policy": MixedPrecisionPolicy(torch.bfloat16 if mixed else None),
        }
        is_flux = self.job.model in FLUXES
        blocks = (
            [*self.net.transformer_blocks, *self.net.single_transformer_blocks]
            if is_flux
            else self.net.model.layers
        )
        for module in [*blocks, self.net]:
            fully_shard(module, mesh=self.device_mesh["data_parallel"], **policies)

    def configure_gradient_clipping(
        self, _: Any, gradient_clip_val: Any = None, *__: Any, **___: Any
    ) -> None:
        """With one rank the shards are whole, so there is nothing to reduce."""
        if gradient_clip_val:
            gradients = [parameter.grad.to_local() for parameter in self.trained()]
            scale = gradient_clip_val / (torch.nn.utils.get_total_norm(gradients) + 1e-6)
            torch._foreach_mul_(gradients, scale.clamp(max=1))


class HostResident(ModelParallelStrategy):
    def model_to_device(self) -> None:
        """FSDP's CPU offload wants the shards left on the host, and buffers are on the GPU already."""


class Probe(L.Callback):
    """Times each optimizer step. Memory figures are PyTorch's."""

    def __init__(self, job: Job, output: Path) -> None:
        self.job, self.output = job, output
        self.result: dict[str, Any] = {"losses": [], "steps": [], "digest": None}
        self.measured: list[Any] = []

    def on_train_start(self, trainer: L.Trainer, _: Any) -> None:
        if Session.current:
            Session.current.steps.on_step.append(self.measured.append)
        else:
            self.cap()
        self.before = self.totals()

    def cap(self) -> None:
        if self.job.method not in UNLIMITED:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(self.job.budget / torch.cuda.mem_get_info()[1])
            if torch.cuda.memory_allocated() > self.job.budget:
                raise torch.OutOfMemoryError

    def on_train_batch_end(self, trainer: L.Trainer, _: Any, outputs: Any, __: Any, index: int) -> None:
        if (index + 1) % self.job.batches_a_step:
            return
        launched = time.perf_counter() - self.before["seconds"]
        self.result["losses"].append(float(outputs["loss"]))  # waits for the card, as logging does
        now = self.totals()
        step = {key: now[key] - self.before[key] for key in now}
        self.result["steps"].append(step | {"launched": launched, "peak": torch.cuda.max_memory_allocated()})
        torch.cuda.reset_peak_memory_stats()
        self.output.write_text(json.dumps(self.result))
        self.before = self.totals()

    def totals(self) -> dict[str, float]:
        stats = torch.cuda.memory_stats()
        clocks = {"seconds": time.perf_counter(), "cpu": time.process_time()}
        return clocks | {"ooms": stats["num_ooms"], "flushes": stats["num_alloc_retries"]}

    def on_train_end(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        for step, measured in zip(self.result["steps"], self.measured, strict=False):
            names = "stall_seconds host_read host_written ssd_read ssd_written recomputed unplanned_fetches"
            step |= {name: getattr(measured, name) for name in names.split()}
        if Session.current and (plan := Session.current.stats.plan):
            self.result["predicted"] = plan.prediction.seconds
        if self.job.deterministic and self.job.method in (*UNLIMITED, *OURS):
            with torch.no_grad():
                self.result["finite"] = all(p.isfinite().all() for p in model.parameters() if p.requires_grad)
                self.result["digest"] = [int(p.view(torch.int16).sum()) for p in model.parameters()]
        self.output.write_text(json.dumps(self.result))
        sys.stderr.flush()
        os._exit(0)  # teardown would move the model to the host, which is not what is measured


def train(job: Job, output: Path) -> None:
    os.environ |= {"USE_HUB_KERNELS": "0", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    warnings.filterwarnings("ignore", module="lightning")
    logging.getLogger("lightning.pytorch.accelerators").setLevel(logging.ERROR)
    if job.deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    if job.model in FLUXES:  # with cuDNN's attention, stock's gradients are wrong before PyTorch 2.14
        torch.backends.cuda.enable_cudnn_sdp(False)
    L.seed_everything(0, verbose=False)
    sharded, strategy = job.method.startswith("fsdp"), "auto"
    if sharded:
        strategy = HostResident(data_parallel_size=1, tensor_parallel_size=1, process_group_backend="gloo")
    elif job.method.startswith("teraio"):
        drive = {"host_memory": 0, "max_ssd_writes": "unlimited"} if job.method == "teraio-drive" else {}
        strategy = TeraIOStrategy(memory_budget=job.budget, **{"profile_steps": 2} | job.options | drive)
    settings = {"accelerator": "cuda", "devices": 1, "max_epochs": 1, "barebones": True} | job.trainer
    logging.disable(logging.INFO)  # barebones explains itself at length
    trainer = L.Trainer(strategy=strategy, callbacks=[Probe(job, output)], **settings)
    logging.disable(logging.NOTSET)
    try:
        batches = batches_for(job)
        if job.method.startswith("zero"):
            train_with_zero(job, Module(job), Probe(job, output), batches, output.parent)
        with offload(memory_budget=job.budget, **job.options) if job.method == "offload" else nullcontext():
            trainer.fit((Sharded if sharded else Module)(job), torch.utils.data.DataLoader(batches, None))
    except torch.OutOfMemoryError:
        output.write_text(json.dumps({"problem": "out of memory"}))


def batches_for(job: Job) -> torch.Tensor:
    """Random tokens, or for a pretrained model the text of Python's own help."""
    shape = torch.Size([job.steps * job.batches_a_step, job.rows, job.length])
    random = torch.Generator().manual_seed(1)
    if job.model != "pretrained":
        return torch.randint(32000, shape, generator=random)
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(PRETRAINED)("".join(topics.values()), verbose=False).input_ids
    )
    return tokens[
        torch.randint(len(tokens) - job.length, (*shape[:2], 1), generator=random) + torch.arange(job.length)
    ]
