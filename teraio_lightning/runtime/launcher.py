"""Calls an operator's kernel: into spare memory where it can, and again if the allocator refuses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from teraio_lightning.errors import BudgetError
from teraio_lightning.runtime.operators import PLAIN_TENSORS, Operator
from teraio_lightning.runtime.room import Room
from teraio_lightning.torch_private import Storage
from teraio_lightning.units import format_size

Launch = Callable[[Room, Operator, tuple[Any, ...], dict[str, Any], int], Any]

_SCALARS = (float, int, bool)


def launch(room: Room, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], growth: int) -> Any:
    """The inputs are resident, and there is room for the `growth` that the operator is expected to cause."""
    if growth >= room.table.min_size:
        if op.out_form and not kwargs and growth in room.spares:
            dtype = _common_dtype(args)
            if dtype and (spare := room.take_spare(growth)) is not None:
                return _run_into(spare, dtype, op, args)
        room.expect_allocation(growth)
    random_state = device.rng_state() if op.random and (device := room.residency.device).runs_ahead else None
    try:
        return op.kernel(*args, **kwargs)
    except torch.OutOfMemoryError as error:
        if op.written or op.opaque or op.collective:  # it may be half done
            raise _out_of_memory(room, op) from error
    return _retry(room, op, args, kwargs, random_state)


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


def _retry(room: Room, op: Operator, args: Any, kwargs: Any, random_state: Tensor | None) -> Any:
    def attempt() -> Any:
        if random_state is not None:
            room.residency.device.set_rng_state(random_state)
        return op.kernel(*args, **kwargs)

    try:
        return room.with_relief(attempt)
    except torch.OutOfMemoryError as error:
        raise _out_of_memory(room, op) from error


def _out_of_memory(room: Room, op: Operator) -> BudgetError:
    advice = " Compile the model's blocks one by one instead." if op.compiled else ""
    return BudgetError(
        f"{op.name} ran out of memory within memory_budget={format_size(room.budget)}, "
        f"with {format_size(room.table.resident)} of tensors resident. "
        f"Raise memory_budget, or use smaller batches and accumulate_grad_batches.{advice}"
    )
