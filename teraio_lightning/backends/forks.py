"""Tells which copies a forked child may still read.

On the CPU, an evicted tensor is a mapping of the offload file. A forked child inherits that mapping, and
expects the tensor to stay as it was at the fork. So the parent must not reuse the file's space meanwhile.
"""

from __future__ import annotations

import os
from contextlib import suppress
from math import inf

from teraio_lightning.backends.copies import Copy


class Forks:
    """Holds one end of a pipe for each child. The pipe closes when the child exits or calls exec."""

    def __init__(self) -> None:
        self.generation = self.exits = 0
        self._children: dict[int, float] = {}  # the pipe, and the last generation of copies that it can see
        self._forking: list[tuple[int, int]] = []

    def before_fork(self) -> None:
        ours, theirs = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self._forking.append((ours, theirs))
        self._children[ours] = inf  # other threads may evict more until the fork happens

    def after_fork_in_parent(self) -> None:
        while self._forking:
            ours, theirs = self._forking.pop()
            self._children[ours] = self.generation
            os.close(theirs)
        self.generation += 1

    def may_read(self, copy: Copy) -> bool:
        return any(last >= copy.generation for last in list(self._children.values()))

    def note_exits(self) -> None:
        """Closes the pipes of the children that have ended. The caller holds the gate's lock."""
        for pipe in list(self._children):
            with suppress(BlockingIOError):
                os.read(pipe, 1)
                del self._children[pipe]
                os.close(pipe)
                self.exits += 1

    def close(self) -> None:
        while self._children:
            os.close(self._children.popitem()[0])
