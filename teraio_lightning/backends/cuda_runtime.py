"""The calls to the CUDA runtime that cost too much through PyTorch, or that PyTorch does not offer.

Importing PyTorch loads its own runtime library for the whole process, so that is the one that is found here.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_size_t, c_void_p
from functools import cache

import torch

_TO_DEVICE, _TO_HOST = 1, 2  # cudaMemcpyKind


@cache
def _runtime() -> ctypes.CDLL:
    runtime = ctypes.CDLL(None)
    runtime.cudaMemcpyAsync.argtypes = [c_void_p, c_void_p, c_size_t, c_int, c_void_p]
    return runtime


def queue_copy(on_device: int, on_host: int, length: int, stream: int, *, to_host: bool) -> None:
    """Between two addresses. `Tensor.copy_` would need two new tensors and a change of stream."""
    if to_host:
        status = _runtime().cudaMemcpyAsync(on_host, on_device, length, _TO_HOST, stream)
    else:
        status = _runtime().cudaMemcpyAsync(on_device, on_host, length, _TO_DEVICE, stream)
    if status:
        torch.cuda.check_error(status)


def forget_error() -> None:
    """After a call whose failure is dealt with. Otherwise PyTorch would blame it on the next kernel."""
    _runtime().cudaGetLastError()
