"""The stand-in's Python side. `import torch` calls `install`, through the entry point that `run` provides."""

from __future__ import annotations

import ctypes
import os
import warnings
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

TIMED = os.environ["STANDIN_GPU_TIMED"] == "1"

_ENGINES = {"compute": 1, "upload": 2, "download": 3}
_CYCLES_A_SECOND = 1.7e9
# These launch no kernel, so PyTorch's own CUDA code serves.
_KEPT = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "is_pinned"}
_KEPT |= {"_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice"}
# These have no CUDA kernel of their own, but reach one without the dispatcher, or are needed below.
_ADDED = {"copy_", "convolution", "convolution_backward"}
_ADDED |= {
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
}

_runtime = ctypes.CDLL(None)
_runtime.standin_pinned_bytes.restype = ctypes.c_size_t
_runtime.standin_busy_seconds.restype = ctypes.c_double
_runtime.standin_spin.argtypes = ctypes.c_void_p, ctypes.c_double
_library = torch.library.Library("aten", "IMPL")


def pinned_bytes() -> int:
    return int(_runtime.standin_pinned_bytes())


def reseed(seed: int) -> None:
    """Draws other moments for queued work, from this number and `--seed`."""
    _runtime.standin_reseed(ctypes.c_uint(seed))


def busy_seconds() -> dict[str, float]:
    """In timed mode, the work that each engine has been given so far."""
    return {name: _runtime.standin_busy_seconds(number) for name, number in _ENGINES.items()}


def install() -> None:
    kernels = ctypes.CDLL(os.environ["STANDIN_GPU_KERNELS"])
    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.partition(".")
        if name.startswith("aten::") and _launches_a_kernel(name, overload, qualified):
            kernels.standin_replace_kernel(name.encode(), overload.encode())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for name, kernel in _COMPOSED.items():
            _library.impl(name, kernel, "CUDA")
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.cuda._lazy_call(kernels.standin_poison_freed_memory)
    torch.cuda._sleep = _sleep


def _launches_a_kernel(name: str, overload: str, qualified: str) -> bool:
    short = name.removeprefix("aten::")
    if short in _ADDED:
        return not overload
    if short in _KEPT or not torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
        return False
    results = torch._C._get_schema(name, overload).returns
    return not any(result.alias_info and not result.alias_info.is_write for result in results)


def _sleep(cycles: int) -> None:
    _runtime.standin_spin(torch.cuda.current_stream().cuda_stream, cycles / _CYCLES_A_SECOND)


# Operators that only CUDA has, or whose CPU kernel draws from the host's generator, made of other ones.


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    _with_sums: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    result, sums = aten._scaled_dot_product_flash_attention_for_cpu.default(
        query, key, value, dropout, causal, attn_mask=bias, scale=scale
    )
    return result, sums, torch.empty((), dtype=torch.long), torch.empty((), dtype=torch.long)


def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    result: Tensor,
    sums: Tensor,
    _seed: Tensor,
    _offset: Tensor,
    dropout: float,
    _wanted: list[bool],
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        gradient, query, key, value, result, sums, dropout, causal, attn_mask=bias, scale=scale
    )
    return *gradients, None


def _dropout(values: Tensor, chance: float, train: bool | None) -> tuple[Tensor, Tensor]:
    keep = 1.0 if train is False else 1 - chance
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(keep)
    return (values * mask).mul_(1 / keep if keep else 0.0), mask


def _rms_norm(
    values: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    inner = tuple(range(-len(shape), 0))
    scale = values.float().square().mean(inner, keepdim=True).add_(eps or torch.finfo().eps).rsqrt_()
    result = (values * scale).to(values.dtype)
    return result if weight is None else result.mul_(weight), scale


def _rms_norm_backward(
    gradient: Tensor,
    values: Tensor,
    shape: list[int],
    scale: Tensor,
    weight: Tensor | None,
    _wanted: list[bool],
) -> tuple[Tensor, Tensor | None]:
    normal, inner = values * scale, tuple(range(-len(shape), 0))
    of_weight = None if weight is None else (gradient * normal).sum_to_size(shape).to(weight.dtype)
    gradient = gradient if weight is None else gradient * weight
    along = (gradient * normal).mean(inner, keepdim=True)
    return normal.mul_(-along).add_(gradient).mul_(scale).to(values.dtype), of_weight


_COMPOSED: dict[str, Any] = {
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "native_dropout": _dropout,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
}
