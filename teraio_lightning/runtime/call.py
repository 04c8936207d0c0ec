"""One call of an operator, as Python sees it while the gate is waiting."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from teraio_lightning.gate.library import native
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.runtime.operators import Operator

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Records = list[StorageRecord]


class Call:
    """What `Executor.acquire` and `Executor.commit` are given."""

    exposes = False  # the writes to `written` are only possible ones, by code that the gate cannot see
    workspace = 0  # what its kernel has allocated and freed again

    def __init__(self, op: Operator, flags: int, inputs: Records, written: Records, outputs: Records) -> None:
        self.op, self.flags, self.inputs, self.written, self.outputs = op, flags, inputs, written, outputs

    @property
    def given(self) -> int:
        return sum(record.size for record in set(self.inputs))

    @cached_property
    def arguments(self) -> Arguments:
        """Fetched from the gate only if they are needed."""
        values, keywords = native.values(False), self.op.keywords
        positional = len(values) - len(keywords)
        named = zip(keywords, values[positional:], strict=True)
        return tuple(values[:positional]), {key: value for key, value in named if value is not None}

    def results(self) -> list[Any]:
        """Once the kernel has run."""
        return list(native.values(True))

    def add_written(self, records: Records) -> None:
        """For writes that the schema does not show."""
        for record in records:
            native.add_written(record)
        self.inputs += [record for record in records if record not in self.inputs]
        self.written += records

    def answer(self, results: Any) -> None:
        """Gives the gate what the operator would have returned, so that its kernel need not run."""
        results = () if results is None else results if isinstance(results, tuple) else (results,)
        native.answer(tuple(tuple(result) if isinstance(result, list) else result for result in results))
