"""Trains a small model with and without offloading, and compares the bits. `teraio doctor` runs this."""

from __future__ import annotations

import hashlib
import importlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from teraio_lightning.frontends.offloading import offload
from teraio_lightning.units import MIB, format_size

Layer = Callable[[Tensor], Tensor]

_BLOCKS, _ROWS, _STEPS = 24, 32, 4
_COMPILED = "a compiled block"
# With these widths the model, its gradients and its optimizer's state take twice the budget or more.
_WIDTHS, _BUDGETS = {"cuda": 1280, "cpu": 256}, {"cuda": 256 * MIB, "cpu": 8 * MIB}


def _convolve(x: Tensor) -> Tensor:
    images = x.view(len(x), 16, 4, -1)
    return x + nn.functional.conv2d(images, images[:16, :, :3, :3], padding=1).view_as(x) / 144


def _attend(x: Tensor) -> Tensor:
    heads = x.bfloat16().view(1, len(x), -1, 64).transpose(1, 2)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return x + attended.transpose(1, 2).reshape_as(x)


def _gate(x: Tensor) -> Tensor:
    return x + x * x.sigmoid()


def _features(device: str) -> dict[str, Callable[[], Layer]]:
    """Each gives a layer without weights of its own."""
    has_cudnn = device == "cuda" and torch.backends.cudnn.enabled
    common: dict[str, Callable[[], Layer]] = {
        "cuDNN convolutions" if has_cudnn else "convolutions without cuDNN": lambda: _convolve,
        "flash attention": lambda: _attend,
    }
    if device == "cpu":
        return common
    return common | {
        _COMPILED: lambda: torch.compile(_gate),
        "a Triton kernel": lambda: importlib.import_module("teraio_lightning.tools.triton_kernel").halve,
    }


def prove(device: str, directories: list[Path]) -> Iterator[tuple[str, bool]]:
    """Lines of text, each with whether it is good news."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:2")  # which deterministic algorithms require
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        layers = {}
        for name, make in _features(device).items():
            try:
                layer = make()
                layer(torch.ones(_ROWS, _WIDTHS[device], device=device, requires_grad=True)).sum().backward()
                layers[name] = layer
            except Exception as error:
                yield f"  left out, since it fails without teraio too: {name} ({_first_line(error)})", True
        yield f"  with {', '.join(layers) or 'linear layers alone'}", True
        yield from _compare(device, list(layers.values()), directories)
        if _COMPILED in layers:
            yield "  compiled as a whole, so that its tensors come and go between Inductor's kernels", True
            yield from _compare(device, [_gate], [], compiled=True)
    finally:
        torch.use_deterministic_algorithms(was_deterministic)


def _compare(
    device: str, layers: list[Layer], directories: list[Path], *, compiled: bool = False
) -> Iterator[tuple[str, bool]]:
    train = partial(_train, device, layers, compiled)
    try:
        stock, _ = train(None)
    except FloatingPointError:
        yield "  cannot tell, since the weights are not finite even without teraio", False
        return
    routes: dict[str, dict[str, Any]] = {"RAM": {"offload_dirs": "none", "host_memory": 8 * _BUDGETS[device]}}
    routes |= {str(directory): {"offload_dirs": directory, "host_memory": 0} for directory in directories}
    for name, options in routes.items():
        try:
            digest, moved = train(options)
        except Exception as error:
            yield f"  through {name}: FAILED with {_first_line(error)}", False
            continue
        if digest == stock:
            yield f"  through {name}: the same bits as stock, with {format_size(moved)} read back", moved > 0
        elif train(None)[0] != stock:
            yield f"  through {name}: cannot tell, since two runs without teraio differ too", False
        else:
            yield (
                f"  through {name}: OTHER BITS than stock. Do not train with teraio here; please report it.",
                False,
            )


def _train(
    device: str, layers: list[Layer], compiled: bool, options: dict[str, Any] | None
) -> tuple[bytes, int]:
    """Returns a digest of the weights, and the bytes that came back from a tier."""
    width, digest = _WIDTHS[device], hashlib.sha256()
    settings: dict[str, Any] = {
        "memory_budget": _BUDGETS[device],
        "min_tensor_size": "16KiB",
        "profile_steps": 2,
        "max_ssd_writes": "unlimited",  # or four quick steps would be warned of their wear
    }
    torch.manual_seed(0)
    with redirect_stderr(io.StringIO()), offload(**settings, **options) if options else nullcontext() as run:
        net = _Net(width, layers).to(device)
        if compiled:
            net.compile()
        optimizer = torch.optim.AdamW(net.parameters(), fused=True)
        for x in torch.randn(_STEPS, _ROWS, width).to(device):
            net(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        for parameter in net.parameters():
            if not np.isfinite(values := parameter.detach().cpu().numpy()).all():
                raise FloatingPointError("the weights are not finite")  # and equal NaNs would prove nothing
            digest.update(values.tobytes())
        return digest.digest(), run.stats.ssd_read_bytes + run.stats.host_read_bytes if run else 0


class _Net(nn.Module):
    """Linear layers, with the features' layers in turn between them."""

    def __init__(self, width: int, layers: list[Layer]) -> None:
        super().__init__()
        self.linears, self._layers = nn.ModuleList(nn.Linear(width, width) for _ in range(_BLOCKS)), layers

    def forward(self, x: Tensor) -> Tensor:
        for index, linear in enumerate(self.linears):
            x = linear(x).tanh()
            x = self._layers[index % len(self._layers)](x) if self._layers else x
        return x


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"
