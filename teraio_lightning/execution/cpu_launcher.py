"""Calls an operator's kernel on the CPU: into cached memory where it can."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from teraio_lightning.execution.launcher import Launcher
from teraio_lightning.operators.facts import PLAIN_TENSORS, Operator
from teraio_lightning.torch_private import Storage

_SCALARS = (float, int, bool)


class CpuLauncher(Launcher):
    """PyTorch's CPU allocator cannot be replaced, so cached memory reaches kernels as their `out`."""

    def launch(
        self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], given: int, growth: int
    ) -> Any:
        if growth >= self._registry.min_size:
            if op.out_form and not kwargs and growth in (self._device.cache or ()):
                dtype = _common_dtype(args)
                if dtype and (memory := self._memory.take_cached(growth)) is not None:
                    return _run_into(memory, dtype, op, args)
            self._memory.before_allocation(growth)
        return op.kernel(*args, **kwargs)


def _common_dtype(args: tuple[Any, ...]) -> torch.dtype | None:
    """None unless all tensors are ordinary ones of one floating-point type, so that nothing is promoted."""
    dtype = None
    for value in args[0] if type(args[0]) is list else args:
        if type(value) in PLAIN_TENSORS:
            dtype = dtype or value.dtype
            if value.dtype != dtype or not value.is_cpu or value.layout != torch.strided or value.is_nested:
                return None
        elif type(value) not in _SCALARS:
            return None
    return dtype if dtype and dtype.is_floating_point else None


def _run_into(memory: Storage, dtype: torch.dtype, op: Operator, args: tuple[Any, ...]) -> Tensor:
    """Given an empty tensor, the `out` form picks the shape and strides that the plain form would."""
    assert op.out_form is not None
    kernel, keyword = op.out_form
    empty = torch.empty(0, dtype=dtype, device="cpu").set_(memory, 0, (0,), (1,))
    result: Tensor = kernel(*args, **{keyword: empty})
    return result if result.nbytes == memory.nbytes() else result.clone()
