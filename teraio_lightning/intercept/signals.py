"""Keeps the user's signal handlers out of the runtime and out of an optimizer's update.

Python runs a handler between any two lines, also halfway through moving a tensor. A preempted job's handler
saves the model, and must find it whole. So each handler is wrapped, whenever it is installed, and one whose
signal comes at a bad moment runs as soon as that has passed. `signal.getsignal` shows the user's own.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from teraio_lightning.gate.library import native
from teraio_lightning.libc import keeping_signal_action
from teraio_lightning.patching import patched

Handler = Callable[[int, FrameType | None], Any]


class _Wrapped:
    """A user's handler, as Python has it while a session runs."""

    def __init__(self, signals: Signals, handler: Handler) -> None:
        self.signals, self.handler = signals, handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.signals.deliver(self.handler, number, frame)


class Signals:
    """Owns the wrapped handlers, and the signals that wait."""

    def __init__(self, is_updating: Callable[[], bool]) -> None:
        self._is_updating = is_updating
        self._waiting: dict[int, tuple[Handler, FrameType | None]] = {}
        self._installed = False
        # SLURM's handler in Lightning saves a checkpoint, which with several ranks takes all of them.
        self.between_batches: int | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(patched("get_signal", lambda original, number: _unwrap(original(number))))
            undo.callback(self._unwrap_all)
            undo.enter_context(patched("set_signal", self._set_signal))
            self._installed = True
            _set_handlers_again()
            yield

    def deliver(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C does not wait: the drive may be hung.
        impatient = handler is signal.default_int_handler and number in self._waiting
        if self._installed and not impatient and (self._must_wait() or number == self.between_batches):
            self._waiting[number] = handler, frame
            native.call_when_idle()
            return
        self._waiting.pop(number, None)
        handler(number, frame)

    def run_waiting(self, *, between_batches: bool = False) -> None:
        if not self._waiting or threading.current_thread() is not threading.main_thread():
            return
        native.call_when_idle()  # in case one has to go on waiting, or an earlier one raises
        for number in [] if self._must_wait() else list(self._waiting):
            if (between_batches or number != self.between_batches) and (
                entry := self._waiting.pop(number, None)
            ):
                entry[0](number, entry[1])

    def forget_waiting(self) -> None:
        """In a forked child, whose handlers have no runtime to wait for."""
        self._waiting, self._installed = {}, False

    def _must_wait(self) -> bool:
        return native.is_busy() or self._is_updating()

    def _set_signal(self, original: Callable[..., Any], number: int, handler: Any) -> Any:
        wrap = callable(handler) and self._installed
        return _unwrap(original(number, _Wrapped(self, _unwrap(handler)) if wrap else handler))

    def _unwrap_all(self) -> None:
        self._installed = False
        _set_handlers_again()


def _unwrap(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Wrapped) else handler


def _set_handlers_again() -> None:
    """Only the main thread may. Wrappers that another thread leaves behind pass signals straight on."""
    for number in signal.valid_signals() if threading.current_thread() is threading.main_thread() else ():
        if callable(handler := signal.getsignal(number)):
            with keeping_signal_action(number):
                signal.signal(number, handler)
