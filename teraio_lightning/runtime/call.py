"""One call of an operator, as Python sees it while the gate is waiting."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from teraio_lightning.gate.library import native
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.runtime.operators import Operator

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Call:
    """What `Executor.acquire` is given, and what it leaves for `Executor.commit`."""

    exposes = False  # the writes to `written` are only possible ones, by code that the gate cannot see
    growth = 0  # the bytes that it is expected to allocate
    workspace = 0  # what it allocates and frees again
    guessed = False  # nothing could tell its growth
    captured: Any = None  # for a recipe to run it again
    stamps: Any = None  # while it is being recorded
    counters: Any = None  # the allocator's before the kernel, if its workspace is being measured
    undo: Callable[[], object] | None = None  # takes back an attempt that was refused halfway
    ways_to_free: Iterator[None] | None = None

    def __init__(
        self, op: Operator, flags: int, inputs: list[StorageRecord], written: list[StorageRecord]
    ) -> None:
        self.op, self.flags, self.inputs, self.written = op, flags, inputs, written
        self.given = sum([record.size for record in inputs])
        self._arguments: Arguments | None = None

    @property
    def arguments(self) -> Arguments:
        """Fetched from the gate only if they are needed, which must be before the kernel runs."""
        if self._arguments is None:
            values, keywords = native.values(), self.op.keywords
            positional = len(values) - len(keywords)
            named = zip(keywords, values[positional:], strict=True)
            self._arguments = (
                tuple(values[:positional]),
                {key: value for key, value in named if value is not None},
            )
        return self._arguments

    @arguments.setter
    def arguments(self, arguments: Arguments) -> None:
        self._arguments = arguments

    def answer(self, results: Any) -> None:
        """Gives the gate what the operator would have returned, so that its kernel need not run."""
        results = () if results is None else results if isinstance(results, tuple) else (results,)
        native.answer(tuple(tuple(result) if isinstance(result, list) else result for result in results))
