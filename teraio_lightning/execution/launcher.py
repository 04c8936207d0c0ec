"""Calls kernels, and tracks what they allocate."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any

from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.operators.facts import Operator
from teraio_lightning.operators.forecast import forecast
from teraio_lightning.torch_private import is_faking
from teraio_lightning.tracking.record import StorageRecord


class Launcher(ABC):
    """Owns what is known of how much operators allocate. Each device has its own way to call them."""

    def __init__(self, memory: MemoryManager) -> None:
        self._memory, self._registry, self._device = memory, memory.registry, memory.device
        self.workspace = 0  # what the last kernel allocated and freed again
        self._last_growth: dict[str, int] = {}  # of the operators that have no forecast

    @abstractmethod
    def launch(
        self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], given: int, growth: int
    ) -> Any:
        """The `given` bytes of inputs are resident, and there is room for `growth` more."""

    def expected_growth(self, op: Operator, args: Any, kwargs: Any, inputs: list[StorageRecord]) -> int:
        if is_faking():
            return 0
        growth = forecast(op, args, kwargs, self._registry.device)
        if growth is None:  # a guess is no reason to wait, or to call the budget too small
            given = sum(record.size for record in inputs)
            guess = self._last_growth.setdefault(op.name, 0 if op.collective else 2 * given)
            return max(min(guess, (self._memory.budget.limit - given) // 2), 0)
        return growth

    def track_outputs(
        self, op: Operator, inputs: list[StorageRecord], result: Any, untracked: Container[int] = ()
    ) -> list[StorageRecord]:
        if self._registry.dead:  # a new storage may have the id of one that just died
            self._memory.residency.collect()
        outputs = self._registry.register(result, untracked)
        if self._device.is_on_side_stream() or op.name == "aten.record_stream.default":
            for record in inputs + outputs:
                record.on_side_stream = True
        return outputs

    def account(self, op: Operator, outputs: list[StorageRecord]) -> None:
        if op.name in self._last_growth:
            grown = sum(record.size for record in outputs)
            self._last_growth[op.name] = max(grown, self._last_growth[op.name] * 15 // 16)
        self._memory.account(outputs)

    def run_unrecorded(self, op: Operator, args: Any, kwargs: Any) -> Any:
        """Runs an operator that writes nothing, under the budget but outside any trace."""
        inputs = self._registry.gather([args, list(kwargs.values())])
        growth = self.expected_growth(op, args, kwargs, inputs)
        self._memory.make_resident(inputs, growth)
        result = self.launch(op, args, kwargs, sum(record.size for record in inputs), growth)
        self.account(op, self.track_outputs(op, inputs, result))
        return result
