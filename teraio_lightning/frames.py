"""Tells whether a Python call is still in progress, for code that is told of its start but not of its end."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from teraio_lightning.gate.library import postpone


def while_running(frame: FrameType) -> Callable[[], bool]:
    """For a frame of the calling thread. The result is true until that returns or raises, on any thread."""
    thread, frames = threading.get_ident(), [frame]

    def is_running() -> bool:
        current = sys._current_frames().get(thread) if frames else None
        while current is not None and current not in frames:
            current = current.f_back
        if current is None:
            postpone(frames.clear)  # its variables must be free to die, and may have finalizers
        return current is not None

    return is_running


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def modules_at_work() -> set[str]:
    """Those with a call in progress on any thread, since a backward pass on a GPU has its own."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return {str(frame.f_globals.get("__name__")) for stack in stacks for frame, _ in stack}


def running_methods_of(kind: type) -> list[Any]:
    """The objects of that type whose methods are in progress on this thread."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_varnames[:1] == ("self",))
    return [owner for frame in frames if issubclass(type(owner := frame.f_locals.get("self")), kind)]
