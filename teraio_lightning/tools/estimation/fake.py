"""The runtime without kernels, with a clock that the roofline advances.

A fake tensor here is an ordinary CPU tensor whose memory is never touched, so views cost nothing. What an
operator returns for such tensors is worked out once for each set of shapes.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from teraio_lightning.backends.cpu import CpuDevice
from teraio_lightning.backends.extents import PAGE
from teraio_lightning.backends.store import Store
from teraio_lightning.errors import ConfigError
from teraio_lightning.gate import library as gate
from teraio_lightning.gate.shared import ANSWERED
from teraio_lightning.libc import Mapping
from teraio_lightning.memory.budget import UNLIMITED
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.runtime.call import Call
from teraio_lightning.runtime.executor import Executor
from teraio_lightning.runtime.forecast import forecast
from teraio_lightning.runtime.operators import Operator
from teraio_lightning.session import Session
from teraio_lightning.tools.estimation.roofline import GROUPED_MM, Gpu, seconds_on
from teraio_lightning.torch_private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    storage_of,
)
from teraio_lightning.units import MIB

# Positions, masks and counters are computed, so that code which branches on them takes its usual path.
_LARGEST_REAL_TENSOR = MIB
# On the CPU, autocast and fused attention need no driver.
_CPU = torch.device("cpu")

# Each call's results and seconds. Advice traces the same model several times.
_known: dict[Gpu, dict[object, tuple[Any, float]]] = {}

_Module = TypeVar("_Module", bound=torch.nn.Module)


class _Layout(NamedTuple):
    """All that there is to a fake tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> _Layout:
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def fake(self) -> Tensor:
        extent = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        size = extent * self.dtype.itemsize * all(self.shape)
        try:
            storage = (
                Mapping(size).storage() if size >= PAGE else storage_of(torch.zeros(size, dtype=torch.uint8))
            )
        except (OSError, OverflowError):  # even untouched memory needs addresses
            raise ConfigError(
                f"The job is too large to estimate, at a tensor of shape {tuple(self.shape)}. "
                "Check the config, the batch and lora_rank for a slip of a few zeros."
            ) from None
        vars(storage)["is_fake"] = True
        return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.stride)


def _map(convert: Any, kind: type, value: Any, sequence: type | None = None) -> Any:
    """Converts the leaves of that kind, and lists and tuples to `sequence` if that is given."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return (sequence or type(value))([_map(convert, kind, item, sequence) for item in value])
    return value


def _has_fakes(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.nbytes >= _LARGEST_REAL_TENSOR or "is_fake" in vars(storage_of(value))
    return isinstance(value, (list, tuple)) and any(map(_has_fakes, value))


class _Clock(CpuDevice):
    """Owns the simulated time."""

    now = 0.0

    def stamp(self) -> float:
        return self.now


class FakeExecutor(Executor):
    """Answers operators on fake tensors in their kernels' place, and advances the clock by their time."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._clock = gpu, _Clock()
        self._mode = FakeTensorMode()
        self._known = _known.setdefault(gpu, {})
        super().__init__(MemoryManager(Store(self._clock, ()), UNLIMITED, MIB))
        self.simulate()

    def acquire(self, call: Call) -> None:
        super().acquire(call)
        op, (args, kwargs) = call.op, call.arguments
        values = (*args, *kwargs.values())
        if not op.builtin or torch.Tag.inplace_view in op.func.tags:
            return
        if not _has_fakes(values) and (forecast(op, args, kwargs, _CPU) or 0) < _LARGEST_REAL_TENSOR:
            return
        key = op.name, _map(_Layout.of, Tensor, values, tuple), *kwargs
        if key not in self._known:
            self._known[key] = self._work_out(op, args, kwargs)
        layouts, seconds = self._known[key]
        self._clock.now += seconds
        call.flags |= ANSWERED
        if layouts is None or not op.in_place:
            call.answer(_map(_Layout.fake, _Layout, layouts))
            return
        written: list[Any] = [(*args, *map(kwargs.get, op.keywords))[at] for at in op.written]
        if isinstance(layouts, _Layout) and written[0].shape != layouts.shape:  # an `out` argument
            written[0].set_(layouts.fake())
        call.answer(written[0] if isinstance(layouts, _Layout) else tuple(written))

    def _work_out(self, op: Operator, args: Any, kwargs: Any) -> tuple[Any, float]:
        def empty_like(tensor: Tensor) -> Tensor:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)

        if op.name == GROUPED_MM:  # PyTorch can work out its result only for bf16
            left, right = args[:2]
            groups = (
                (len(args[2]),)
                if left.dim() == right.dim() == 2
                else left.shape[:1] * (left.dim() + right.dim() == 6)
            )
            result = torch.empty(*groups, left.size(-2), right.size(-1), dtype=left.dtype, device="meta")
            return _Layout.of(result), seconds_on(self._gpu, op, args, kwargs, result)
        try:
            with self._mode:
                options = {name: _map(empty_like, Tensor, value) for name, value in kwargs.items()}
                result = op.func(*_map(empty_like, Tensor, args), **options)
        except DataDependentOutputException:  # `item` and its like
            return 1.0 if op.name != "aten.equal.default" and args[0].is_floating_point() else True, 0.0
        except DynamicOutputShapeException:
            raise ConfigError(
                f"The size of {op.name}'s result depends on data, which an estimate does not have. "
                "Measure a few real steps instead, with `teraio run --stop-after 5`."
            ) from None
        return _map(_Layout.of, Tensor, result), seconds_on(self._gpu, op, args, kwargs, result)

    def copy_of(self, module: _Module) -> _Module:
        """The module with fake weights. The original may be on any device."""
        fakes: dict[int, Any] = {}
        for tensor in (*module.parameters(), *module.buffers()):
            parameter = isinstance(tensor, torch.nn.Parameter)
            if parameter or tensor.device != _CPU or tensor.nbytes >= _LARGEST_REAL_TENSOR:
                fake = gate.locked(_Layout.of(tensor).fake)
                gate.locked(self.memory.registry.track, storage_of(fake))
                fakes[id(tensor)] = torch.nn.Parameter(fake, tensor.requires_grad) if parameter else fake
        return copy.deepcopy(module, fakes)


@contextmanager
def simulating(gpu: Gpu) -> Iterator[FakeExecutor]:
    """Puts the gate in front of a `FakeExecutor`."""
    Session.make_way()
    if Session.current:
        raise ConfigError(
            "An estimate cannot be made while teraio is offloading. Make it before training starts."
        )
    gate.load()
    try:
        gate.locked(gate.start)
        executor = gate.locked(FakeExecutor, gpu)
        gate.handlers.wake = executor.wake
        yield executor
    finally:
        gate.locked(gate.stop)
        gate.handlers.wake = None
