"""Guards the table of C functions in `Tensor.__dlpack_c_exchange_api__`. See gate/dlpack.h.

The table itself is changed, and not the attribute, since its users look that up once and keep the result.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from teraio_lightning.gate.library import is_watching, native
from teraio_lightning.torch_private import never_compile

Guard = Callable[[torch.Tensor], torch.Tensor]

# Where DLPack 1.x has `managed_tensor_from_py_object_no_sync` and `dltensor_from_py_object_no_sync`.
_OFFSETS = 24, 40
_active: list[Guard] = []
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _guard(index: int, tensor: torch.Tensor) -> torch.Tensor:
    is_guarded = _active and isinstance(tensor, torch.Tensor) and is_watching()
    return _active[index](tensor) if is_guarded else tensor


never_compile(_guard)
_GUARDS = partial(_guard, 0), partial(_guard, 1)  # for good, since someone may have copied the table


@contextmanager
def guarding_c_exports(owning: Guard, borrowing: Guard) -> Iterator[None]:
    """An `owning` export lasts until its user deletes it, and a `borrowing` one until their call returns."""
    table = _pointer_in(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    entries = [ctypes.c_int64.from_address(table + offset) for offset in _OFFSETS]
    stock = [entry.value for entry in entries]
    try:
        _active[:] = owning, borrowing
        for index, entry in enumerate(entries):
            entry.value = native.guard_export(index, entry.value, _GUARDS[index])
        yield
    finally:
        _active.clear()
        for entry, function in zip(entries, stock, strict=True):
            entry.value = function
