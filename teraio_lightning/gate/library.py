"""Loads the gate, and runs Python functions under its lock or out of its sight.

The lock is taken by C++ around a call, and not by a `with` block, because an exception can come between any
two lines of Python and would then leave it held. See also Note [The lock] in threads.h.
"""

from __future__ import annotations

import ctypes
import os
from collections import deque
from collections.abc import Callable
from ctypes import c_bool, c_int64, py_object
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from teraio_lightning.gate.build import find_or_build
from teraio_lightning.gate.shared import shared
from teraio_lightning.torch_private import implement_for_good, kernel_of, never_compile

Result = TypeVar("Result")
Wake = Callable[[int, int, int, list[int], list[int]], int]

_EXCLUSIVELY, _AS_USER, _AS_REPLAY, _AS_KERNEL, _IN_SCOPE, _UNLOCKED, _OUTSIDE = range(7)  # `How` in gate.cpp

# The functions of gate.cpp: what each returns, and how many integers it takes. Addresses are integers.
_FUNCTIONS: dict[str, tuple[Any, int]] = {
    **dict.fromkeys(("has_hook", "is_busy", "trains", "wants_collector"), (c_bool, 0)),
    **dict.fromkeys(("start", "stop", "after_fork", "clear_layout"), (None, 0)),
    **dict.fromkeys(("use_cpu_cache", "shrink_cpu_cache"), (None, 0)),
    **dict.fromkeys(("listed", "pop_dead"), (c_int64, 0)),
    **dict.fromkeys(("find", "track", "list"), (c_int64, 1)),
    **dict.fromkeys(("refresh", "arm", "forget", "forbid", "sweep", "want_collector"), (None, 1)),
    **dict.fromkeys(("add_segment", "add_free", "take", "place", "vacate"), (None, 2)),
    "pin_in_scope": (c_bool, 1),
    "share": (py_object, 1),
    **dict.fromkeys(("choose", "guard_export"), (c_int64, 3)),
    "exchange": (None, 3),
}

native: Any = SimpleNamespace()  # those functions, once `load` has run
handlers: Any = SimpleNamespace(wake=None, idle=tuple)  # what the gate calls; the session sets them
_postponed: deque[Callable[[], object]] = deque()
os.register_at_fork(after_in_child=_postponed.clear)


@cache
def load() -> None:
    library = ctypes.PyDLL(str(find_or_build()))
    for name, (result, count) in _FUNCTIONS.items():
        function = vars(native)[name] = library[f"gate_{name}"]
        function.restype, function.argtypes = result, [c_int64] * count
    native.call = library.gate_call
    native.call.restype, native.call.argtypes = py_object, [py_object, c_int64]
    native.around_collection = library.gate_around_collection
    native.around_collection.restype, native.around_collection.argtypes = None, [py_object, py_object]
    native.values, native.answer = (
        kernel_of(getattr(torch.ops.teraio, n).default) for n in ("values", "answer")
    )
    implement_for_good("teraio", "wake", _wake)
    library.gate_load(ctypes.byref(shared), py_object(_idle))


def _wake(reason: int, facts: int, flags: int, records: list[int], written: list[int]) -> int:
    reply: int = handlers.wake(reason, facts, flags, records, written)
    return reply


def _idle() -> None:
    handlers.idle()
    run_postponed()


def is_watching() -> bool:
    """Whether the gate is on, and the calling thread is in the user's code."""
    return bool(shared.enabled) and not native.is_busy()


def _call(how: int, function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    result: Result = native.call(partial(function, *args), how)
    return result


def locked(function: Callable[..., Result], *args: Any) -> Result:
    """Runs it with the reentrant lock. Its operators skip the gate, autograd, autocast and modes."""
    result = _call(_EXCLUSIVELY, function, args)
    if _postponed and not native.is_busy() and (native.trains() or not shared.enabled):
        run_postponed()
    return result


def postpone(function: Callable[..., object], *args: Any) -> None:
    """Calls what may run the user's code, such as a log handler, as soon as the thread has left the runtime.

    See Note [The user's code] in collector.h.
    """
    if shared.enabled and native.is_busy():
        _postponed.append(partial(function, *args))
        shared.awaits_python = True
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
    """The gate ignores its operators and pointers, so it must use no tensor that could be away."""
    return _call(_AS_KERNEL, function, args) if shared.enabled else function(*args)


def traced(function: Callable[..., Result], *args: Any) -> Result:
    """From inside the runtime: its operators pass through the gate as the user's do."""
    return _call(_AS_USER, function, args)


def replayed(function: Callable[..., Result], *args: Any) -> Result:
    """Likewise, but they are no part of the step's trace."""
    return _call(_AS_REPLAY, function, args)


def scoped(function: Callable[..., Result], *args: Any) -> Result:
    """What its operators allocate, and what it gives to `pin_in_scope`, is pinned until it returns."""
    return _call(_IN_SCOPE, function, args)


# torch.compile must not trace the runtime. Only `scoped` runs the user's code, which it may go on compiling.
never_compile(_wake, _idle, is_watching, locked, unseen, postpone, run_postponed)
never_compile(_call, scoped, nor_callees=False)
