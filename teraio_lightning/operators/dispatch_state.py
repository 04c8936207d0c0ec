"""Gives a kernel, run from a dispatch mode, the dispatcher's state that it would have without the mode.

PyTorch switches off every key above Python while a mode runs. Without the mode, the operators that a kernel
calls are still autocast, still have conjugate and negative views resolved, and may use `torch.func`.
This is private API throughout; tests/operators/test_dispatch_state.py fails when it changes.
"""

from __future__ import annotations

import functools
import operator
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_C: Any = torch._C

# Tensors carry these, so they concern what a kernel makes, not what it was given. Autograd stays off, as it
# does below an autograd kernel, and so do tracing and functionalization, which have seen the operator.
_TENSOR_KEY_NAMES = """Conjugate Negative ZeroTensor Batched BatchedNestedTensor FuncTorchBatched
    FuncTorchVmapMode FuncTorchGradWrapper FuncTorchDynamicLayerFrontMode FuncTorchDynamicLayerBackMode"""
_TENSOR_KEYS = functools.reduce(
    operator.or_, (_C.DispatchKeySet(_C._parse_dispatch_key(name)) for name in _TENSOR_KEY_NAMES.split())
)
_AUTOCAST_KEYS = {name: _C._parse_dispatch_key(name) for name in ("AutocastCPU", "AutocastCUDA")}
# Too frequent to watch, and what they call either has an autocast kernel or calls nothing that has.
_UNWATCHED = ("aten::linear", "aten::matmul")


class _Casting(threading.local):
    """The autocast keys whose kernels this thread is inside. Those switch their key off."""

    keys: tuple[Any, ...] = ()


_casting = _Casting()


def has_kernel(name: str, key: str) -> bool:
    """`name` is as in "aten::add.Tensor"."""
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key))


def with_dispatch_state(kernel: Callable[..., Any], name: str, *, autocast: bool) -> Callable[..., Any]:
    """With `autocast`, the result may only be called while the mode handles that very operator."""
    casting = [key for label, key in _AUTOCAST_KEYS.items() if autocast and not has_kernel(name, label)]

    def run(*args: Any, **kwargs: Any) -> Any:
        excluded = _C._dispatch_tls_local_exclude_set() - _TENSOR_KEYS
        if casting:
            # The snapshot is from the outermost operator, before any autocast kernel ran.
            with _C._RestorePythonTLSSnapshot():
                on_entry = _C._dispatch_tls_local_exclude_set()
            for key in casting:
                if not on_entry.has(key) and key not in _casting.keys:
                    excluded = excluded.remove(key)
        with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
            return kernel(*args, **kwargs)

    return run


@contextmanager
def watching_autocast() -> Iterator[None]:
    """Notes when an autocast kernel runs for a composite operator, of which a mode sees only the parts."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
            for label, key in _AUTOCAST_KEYS.items():
                for name in filter(_needs_watching, _C._dispatch_get_registrations_for_dispatch_key(label)):
                    watched = functools.partial(_cast, key, torch.library.get_kernel(name, label))
                    library.impl(name.removeprefix("aten::"), watched, label, with_keyset=True)
        yield


def _needs_watching(name: str) -> bool:
    return (
        name.startswith("aten::") and name not in _UNWATCHED and has_kernel(name, "CompositeImplicitAutograd")
    )


def _cast(key: Any, kernel: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer = _casting.keys
    _casting.keys = (*outer, key)
    try:
        return kernel.call_boxed(keyset, *args, **kwargs)
    finally:
        _casting.keys = outer
