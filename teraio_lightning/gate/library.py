"""Loads the gate, and runs Python functions under its lock or out of its sight.

The lock is taken by C++ around a call, and not by a `with` block, because an exception can come between any
two lines of Python and would then leave it held. See also Note [The lock] in threads.h.
"""

from __future__ import annotations

import ctypes
import os
from collections import deque
from collections.abc import Callable
from ctypes import py_object
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from teraio_lightning.gate.build import find_or_build
from teraio_lightning.gate.shared import orders, status
from teraio_lightning.torch_private import implement_for_good, kernel_of, never_compile

Result = TypeVar("Result")

_EXCLUSIVELY, _AS_USER, _AS_KERNEL, _UNSEEN, _IN_SCOPE, _UNLOCKED, _OUTSIDE = range(7)  # `How` in gate.cpp

native: Any = SimpleNamespace()  # the functions of gate.cpp, once `load` has run
handlers: Any = SimpleNamespace(wake=None, idle=tuple)  # what the gate calls; the session sets them
_postponed: deque[Callable[[], object]] = deque()
os.register_at_fork(after_in_child=_postponed.clear)


@cache
def load() -> None:
    library = ctypes.PyDLL(str(find_or_build()))
    native.values, native.answer, native.rethrow = (
        kernel_of(getattr(torch.ops.teraio, name).default) for name in ("values", "answer", "rethrow")
    )
    implement_for_good("teraio", "wake", _wake)
    ctypes.pythonapi.Py_IncRef(py_object(native.rethrow))  # the gate keeps it for good
    library.load(
        py_object(native),
        ctypes.byref(orders),
        ctypes.byref(status),
        py_object(_idle),
        py_object(native.rethrow),
    )


def start() -> None:
    """Puts the gate under every operator. The caller holds the lock."""
    stop()  # a forked child has its parent's records
    native.start()


def stop() -> None:
    """Takes the gate off every operator, and forgets all records. The caller holds the lock."""
    ctypes.memset(ctypes.addressof(orders), 0, ctypes.sizeof(orders))
    native.stop()


def after_fork() -> None:
    if vars(native):
        orders.cache_limit = 0
        native.after_fork()


def _wake(reason: str, records: list[int], numbers: list[int]) -> int:
    return int(handlers.wake(reason, records, numbers) or 0)


def _idle() -> None:
    handlers.idle()
    run_postponed()


def is_watching() -> bool:
    """Whether the gate is on, and the calling thread is in the user's code."""
    return bool(status.enabled) and not native.is_busy()


def has_device() -> bool:
    """Whether the session has chosen its device."""
    return bool(orders.device_kind)


def is_any_kernel_running() -> bool:
    """Of PyTorch's own, on another thread. One that is itself waiting for room does not count."""
    return bool(status.launched - native.is_launching())


def set_troubled(is_troubled: bool) -> None:
    """While this is set, the gate does nothing without waking Python first."""
    orders.troubled = is_troubled


def set_unverified(is_unverified: bool) -> None:
    """While this is set, the gate wakes Python before any tensor is copied to host RAM."""
    orders.unverified = is_unverified


def note_effects() -> None:
    """From now on, the gate notes which storages operators write, and what a checkpointed function uses."""
    orders.notes_effects = True


def _call(how: int, function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    result: Result = native.call(partial(function, *args), how)
    return result


def locked(function: Callable[..., Result], *args: Any) -> Result:
    """Runs it with the reentrant lock. Its operators skip the gate, autograd, autocast and modes."""
    result = _call(_EXCLUSIVELY, function, args)
    if _postponed and not native.is_busy() and (native.trains() or not status.enabled):
        run_postponed()
    return result


def postpone(function: Callable[..., object], *args: Any) -> None:
    """Calls what may run the user's code, such as a log handler, as soon as the thread has left the runtime.

    See Note [The user's code] in collector.h.
    """
    if status.enabled and native.is_busy():
        _postponed.append(partial(function, *args))
        native.call_when_idle()
    else:
        function(*args)


def run_postponed() -> None:
    """Inside the runtime, this lets other threads and the user's code in, so all records must be in order.

    That is worth it before a long wait, which a message is to explain.
    """
    while _postponed:
        try:
            function = _postponed.popleft()
        except IndexError:  # another thread has taken it
            return
        _call(_OUTSIDE, function, ())


def wait_idly(wait: Callable[[], Result]) -> Result:
    """Lets garbage be collected meanwhile. `wait` is written in C, so that it runs no finalizer itself."""
    return _call(_OUTSIDE, wait, ()) if vars(native) else wait()


def unlocked(function: Callable[..., Result], *args: Any) -> Result:
    """Lends the lock to other threads while the function waits for one of them."""
    return _call(_UNLOCKED, function, args)


def unseen(function: Callable[..., Result], *args: Any) -> Result:
    """The gate ignores its operators, pointers and allocations, so it must use no tensor that may be away."""
    return _call(_UNSEEN, function, args) if status.enabled else function(*args)


def traced(function: Callable[..., Result], *args: Any) -> Result:
    """From inside the runtime: its operators pass through the gate as the user's do."""
    return _call(_AS_USER, function, args)


def allocating(function: Callable[..., Result], *args: Any) -> Result:
    """From inside the runtime: the gate makes room for what it allocates, as it does for a kernel."""
    return _call(_AS_KERNEL, function, args)


def scoped(function: Callable[..., Result], *args: Any) -> Result:
    """What its operators allocate, and what it gives to `pin_in_scope`, is pinned until it returns."""
    return _call(_IN_SCOPE, function, args)


# torch.compile must not trace the runtime. Only `scoped` runs the user's code, which it may go on compiling.
never_compile(_wake, _idle, is_watching, locked, unseen, postpone, run_postponed)
never_compile(_call, scoped, nor_callees=False)
