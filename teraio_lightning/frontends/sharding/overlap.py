"""Lets FSDP2's collectives overlap with kernels, although all of its memory is on the training stream.

FSDP2 overlaps them by working on streams of its own, whose pools cannot be compacted. Here each is instead
started as an asynchronous collective, and waited for as late as is safe.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from teraio_lightning.frontends.sharding import private


class Reductions:
    """Owns the one reduction that is still running, if there is one."""

    def __init__(self) -> None:
        self._work: Any = None
        self._watching = ExitStack()

    def wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            work.wait()

    def start(self, reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """FSDP2 goes on as if this had ended. As a rule it only makes views of the result, which is safe.

        Any other operator first waits: a cast, an addition to earlier gradients, or a hook of the user's.
        Once FSDP2 has handed out the gradients, tensor.py waits before any use of a sharded tensor.
        """
        self.wait()
        self._work = reduce(*args, **kwargs | {"async_op": True})
        self._watching.enter_context(private.before_any_kernel(self.wait))

    def attach_to(self, unit: Any) -> None:
        private.replace_reductions(unit, self.start, self._watching.close, self.wait)


reductions = Reductions()  # of the process, since a rank's collectives run one after another anyway
