"""Imitates popular trainers' loops at full size inside `offload`, to show how soon each reaches its pace.

python benchmarks/trainer_loops.py adapters-outside    # one loop in each process; needs diffusers
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from itertools import count, islice
from statistics import median
from typing import Any

import torch
from gpu_row import LLAMAS, SHAPE
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from teraio_lightning import offload

EXPERTS = "AAABABBABAABBABABBAB"  # chosen at random, once


def built(kind: Any, *args: Any, dtype: torch.dtype = torch.bfloat16, **kwargs: Any) -> Any:
    torch.set_default_dtype(dtype)
    with torch.device("cuda"):
        net = kind(*args, **kwargs)
    torch.set_default_dtype(torch.float32)
    return net


def llama(size: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    shape = dict(zip(SHAPE.split(), LLAMAS[size], strict=True))
    return built(LlamaForCausalLM, LlamaConfig(**shape, use_cache=False), dtype=dtype)


def denoiser(name: str) -> Any:
    import diffusers

    net = built(getattr(diffusers, f"{name}Transformer{'3D' if name == 'Wan' else '2D'}Model"))
    net.enable_gradient_checkpointing()
    return net


def flux_loss(net: Any) -> Tensor:
    with torch.device("cuda"), torch.autocast("cuda", torch.bfloat16):
        inputs = torch.randn(1, 4096, 64), torch.randn(1, 512, 4096), torch.randn(1, 768), torch.rand(1)
        result = net(*inputs, img_ids=torch.zeros(4096, 3), txt_ids=torch.zeros(512, 3))
    return result.sample.float().square().mean()


def attach_adapters(net: nn.Module) -> torch.optim.Optimizer:
    """They replace the frozen layers' `forward`, and belong to no module that is called."""
    weights: list[nn.Parameter] = []
    for name, layer in net.requires_grad_(False).named_modules():
        if isinstance(layer, nn.Linear) and ".to_" in name:
            pair = nn.Sequential(
                nn.Linear(layer.in_features, 16, False), nn.Linear(16, layer.out_features, False)
            )
            pair.cuda()
            layer.forward = lambda x, frozen=layer.forward, pair=pair: frozen(x) + pair(x)
            weights += pair.parameters()
    return torch.optim.AdamW(weights)


def update(optimizer: torch.optim.Optimizer) -> None:
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def adapters_outside(encodes_each_step: bool = False) -> Iterator[Tensor]:
    """kohya's Flux LoRA, which first caches its captions' embeddings."""
    encoder, caption = llama("3b").model, torch.zeros(1, 512, dtype=torch.long, device="cuda")
    with torch.no_grad():
        for _ in range(8):
            encoder(caption)
    encoder = encoder if encodes_each_step else None
    optimizer = attach_adapters(net := denoiser("Flux"))
    while True:
        with torch.no_grad():
            encoder and encoder(caption)
        (loss := flux_loss(net)).backward()
        update(optimizer)
        yield loss


def encoder_in_the_step() -> Iterator[Tensor]:
    """ai-toolkit's, which encodes each step's caption."""
    return adapters_outside(encodes_each_step=True)


def fused_backward() -> Iterator[Tensor]:
    """kohya's full fine-tune of Flux, whose hooks update each weight."""

    @torch.no_grad()
    def step(weight: Tensor) -> None:
        weight.add_(weight.grad, alpha=-1e-5)
        weight.grad = None

    for weight in (net := denoiser("Flux")).parameters():
        weight.register_post_accumulate_grad_hook(step)
    while True:
        (loss := flux_loss(net)).backward()
        yield loss


def two_experts() -> Iterator[Tensor]:
    """musubi-tuner's Wan 2.2, whose timestep chooses the weights."""
    net, idle, active = denoiser("Wan"), denoiser("Wan").state_dict(), "A"
    optimizer = attach_adapters(net)
    for index in count():
        if (wanted := EXPERTS[index % len(EXPERTS)]) != active:
            previous = net.state_dict()
            net.load_state_dict(idle, assign=True)
            active, idle = wanted, previous
        with torch.device("cuda"), torch.autocast("cuda", torch.bfloat16):
            result = net(torch.randn(1, 16, 4, 64, 64), torch.rand(1), torch.randn(1, 512, 4096))
        (loss := result.sample.float().square().mean()).backward()
        update(optimizer)
        yield loss


def language_model(net: Any, rows: int, length: int, batches: int) -> Iterator[Tensor]:
    optimizer = torch.optim.AdamW([weight for weight in net.parameters() if weight.requires_grad], fused=True)
    while True:
        for _ in range(batches):
            tokens = torch.zeros(rows, length, dtype=torch.long).cuda()
            with torch.autocast("cuda", torch.bfloat16):
                loss = net(tokens, labels=tokens).loss
            loss.backward()
        update(optimizer)
        yield loss


def peft_lora() -> Iterator[Tensor]:
    """LLaMA-Factory's and ms-swift's, which accumulate."""
    (net := llama("8b")).gradient_checkpointing_enable({"use_reentrant": False})
    yield from language_model(get_peft_model(net, LoraConfig(target_modules="all-linear")), 1, 2048, 2)


def pretraining() -> Iterator[Tensor]:
    """nanoGPT's, without its compilation."""
    yield from language_model(llama("1b", torch.float32), 4, 1024, 4)


def main() -> None:
    loops = (adapters_outside, encoder_in_the_step, fused_backward, two_experts, peft_lora, pretraining)
    named = {loop.__name__.replace("_", "-"): loop for loop in loops}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("loop", choices=named)
    parser.add_argument("--steps", type=int, default=10)
    settings, ends = parser.parse_args(), list[float]()
    with offload(host_memory="48GB", profile_steps=2):  # the second option keeps a cached trace out
        for loss in islice(named[settings.loop](), settings.steps):
            loss.item()
            ends.append(time.perf_counter())
        seconds = torch.tensor(ends, dtype=torch.float64).diff().tolist()  # from the second step on
        steady = median(seconds[-4:])
        print(f"{settings.loop}: steady {steady:.2f} s; slowest from step 5 {max(seconds[3:]) / steady:.2f}x")
        print("from step 2:", *(f"{each:.1f}" for each in seconds), flush=True)


if __name__ == "__main__":
    main()
