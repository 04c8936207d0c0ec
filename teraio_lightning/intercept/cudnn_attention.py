"""Works around a bug in cuDNN's attention backward, which offloading would turn into wrong gradients.

Before 2.14, PyTorch builds that kernel for the strides of the first incoming gradient, and caches it under a
key that lacks those strides. A later gradient with other strides is then read at the wrong places. Flux has
such a pair, in its two kinds of block. Stock PyTorch may crash there, by reading beyond a segment. teraio's
pool is one large segment, so the same read would succeed.

So each gradient is given the strides of the first of its shape. Where they agree anyway, nothing changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from teraio_lightning.torch_private import overriding_kernel

HAS_THE_BUG = torch.__version__ < "2.14"
_OPERATORS = "_scaled_dot_product_cudnn_attention_backward", "_cudnn_attention_backward"
# For the life of the process, as PyTorch's cache is.
_first_strides: dict[torch.Size, tuple[int, ...]] = {}


@contextmanager
def keeping_gradient_strides() -> Iterator[None]:
    """It replaces the CUDA kernels, below the gate, so that it also works inside compiled regions."""
    with ExitStack() as undo:
        for name in _OPERATORS if HAS_THE_BUG else ():
            undo.enter_context(overriding_kernel(name, "CUDA", _backward))
        yield


def _backward(original: Callable[..., Any], gradient: Tensor, *args: Any, **kwargs: Any) -> Any:
    if gradient.dim() == 4 and not gradient.is_nested:  # batches of mixed lengths are not cached
        _query, _key, _value, output, *_ = args
        strides = _first_strides.setdefault(
            gradient.shape, (gradient if _can_serve_as_pattern(gradient) else output).stride()
        )
        pairs = zip(gradient.shape, gradient.stride(), strides, strict=True)
        if any(size > 1 and stride != wanted for size, stride, wanted in pairs):
            gradient = gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)
    return original(gradient, *args, **kwargs)


def _can_serve_as_pattern(gradient: Tensor) -> bool:
    """PyTorch itself copies one whose last stride is not 1, and no other fits in one that is expanded."""
    reach = 1
    for stride, size in sorted(zip(gradient.stride(), gradient.shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += stride * (size - 1)
    return gradient.stride(-1) == 1
