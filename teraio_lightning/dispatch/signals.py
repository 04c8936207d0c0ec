"""Python runs signal handlers between any two lines, also halfway through moving a tensor."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any

from teraio_lightning.execution.step import RunningStep
from teraio_lightning.memory.lock import OperatorLock

Handler = Callable[[int, FrameType | None], Any]


class Signals:
    """Owns the wrapped handlers, and the signals that wait."""

    def __init__(self, lock: OperatorLock, step: RunningStep) -> None:
        self._lock, self._step = lock, step
        self._replaced: dict[int, tuple[Handler, Handler]] = {}
        self._waiting: list[Callable[[], Any]] = []

    def watch(self, requeue_signal: int | None) -> None:
        """Ctrl-C waits for the next operator. SLURM's handler saves a checkpoint, so it waits for a batch."""
        if threading.current_thread() is threading.main_thread():
            self._wrap(signal.SIGINT, self._interrupt)
            if requeue_signal:
                self._wrap(requeue_signal, self._postpone)

    def run_postponed(self) -> None:
        while self._waiting:
            self._waiting.pop(0)()

    def restore(self) -> None:
        while self._replaced:
            number, (ours, theirs) = self._replaced.popitem()
            if signal.getsignal(number) is ours:
                signal.signal(number, theirs)

    def _wrap(self, number: int, wrapper: Callable[..., None]) -> None:
        handler = signal.getsignal(number)
        if callable(handler) and number not in self._replaced:
            self._replaced[number] = partial(wrapper, handler), handler
            signal.signal(number, self._replaced[number][0])

    def _interrupt(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        lock, step = self._lock, self._step
        try:
            handler(number, frame)
        except BaseException as error:
            # A second Ctrl-C does not wait: the drive may be hung.
            waits = lock.busy or step.updating or _in_finalizer(frame)
            if step.interruption or lock.disabled or not waits:
                raise
            step.interruption = error

    def _postpone(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        self._waiting.append(partial(handler, number, frame))


def _in_finalizer(frame: FrameType | None) -> bool:
    """Python ignores what is raised there."""
    return frame is not None and any(caller.f_code.co_name == "__del__" for caller, _ in walk_stack(frame))
