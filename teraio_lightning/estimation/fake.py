"""The runtime on fake tensors, which have shapes and no memory, with a clock that the roofline advances."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch

from teraio_lightning.devices.cpu import CpuDevice
from teraio_lightning.dispatch.mode import OffloadMode
from teraio_lightning.dispatch.runner import OperatorRunner, Records
from teraio_lightning.errors import ConfigError
from teraio_lightning.estimation.roofline import Gpu, seconds_on
from teraio_lightning.execution.launcher import Launcher
from teraio_lightning.memory.budget import UNLIMITED
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.operators.facts import Operator
from teraio_lightning.operators.forecast import forecast
from teraio_lightning.storage.store import Store
from teraio_lightning.torch_private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    Storage,
    tree_leaves,
)
from teraio_lightning.tracking.registry import StorageRegistry
from teraio_lightning.units import MIB

# Positions, masks and counters stay real, so that code which branches on them takes its usual path.
_LARGEST_REAL_TENSOR = MIB
# Fake tensors claim the CPU, where autocast and fused attention need no driver.
_CPU = torch.device("cpu")

_Module = TypeVar("_Module", bound=torch.nn.Module)


class _Clock(CpuDevice):
    """Owns the simulated time."""

    now = 0.0

    def stamp(self) -> float:
        return self.now


class _FakeRegistry(StorageRegistry):
    """Fake storages have no address, and count as offloadable all the same."""

    def is_own_memory(self, storage: Storage) -> bool:
        return True


class _FakeLauncher(Launcher):
    """Owns the fake mode, and advances the clock by each kernel's time."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._clock = gpu, _Clock()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.memory = MemoryManager(
            _FakeRegistry(torch.device("meta"), MIB), Store(self._clock, ()), UNLIMITED
        )
        super().__init__(self.memory)

    def launch(self, op: Operator, args: Any, kwargs: Any, given: int, growth: int) -> Any:
        fake = any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs)))
        if not fake and (forecast(op, args, kwargs, _CPU) or 0) <= _LARGEST_REAL_TENSOR:
            return op.kernel(*args, **kwargs)
        try:
            with self.fake:
                result = op.kernel(*args, **kwargs)
        except DataDependentOutputException:  # `item` and its like
            return 1.0 if op.name != "aten.equal.default" and args[0].is_floating_point() else True
        except DynamicOutputShapeException:
            raise ConfigError(
                f"The size of {op.name}'s result depends on data, which an estimate does not have. "
                "Train a few steps with plan_file set instead, and give that file to `teraio report`."
            ) from None
        self._clock.now += seconds_on(self._gpu, op, args, kwargs, result)
        return result


class FakeRunner(OperatorRunner):
    """Runs operators on fake tensors, with unlimited memory."""

    def __init__(self, gpu: Gpu) -> None:
        launcher = _FakeLauncher(gpu)
        super().__init__(launcher.memory, launcher)
        self._fake = launcher.fake

    def copy_of(self, module: _Module, floats: torch.dtype | None) -> _Module:
        """The module with fake weights, of type `floats` if given. The original may be on any device."""
        fakes: dict[int, Any] = {}
        for tensor in (*module.parameters(), *module.buffers()):
            dtype = floats if floats and tensor.is_floating_point() else tensor.dtype
            parameter = isinstance(tensor, torch.nn.Parameter)
            if parameter or tensor.device != _CPU or tensor.nbytes > _LARGEST_REAL_TENSOR:
                with self._fake:
                    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=_CPU)
                    fakes[id(tensor)] = torch.nn.Parameter(fake, tensor.requires_grad) if parameter else fake
            elif dtype != tensor.dtype:
                fakes[id(tensor)] = tensor.to(dtype)
        return copy.deepcopy(module, fakes)

    def _operands(
        self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Records, Records, list[int]]:
        """A real run tracks the tensors that stay real here, so they must not forbid recomputation."""
        inputs, written, _ = super()._operands(op, args, kwargs)
        return inputs, written, []


class FakeMode(OffloadMode):
    """Handles fake tensors itself, where other subclasses are left to their own dispatch."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.prim.device.default:
            return _CPU
        return super().__torch_dispatch__(func, (), args, kwargs)
