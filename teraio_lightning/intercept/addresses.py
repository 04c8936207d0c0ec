"""What `data_ptr()` returns for a tensor that may move.

Callers use an address in two ways: as a pointer for a kernel, and as a name for the tensor, to find tied
weights or to count them. Offloading gives one tensor many addresses, and one address to many tensors. So the
integer's value is the present address, while its hash, order and equality are those of a name that is never
reused. What the caller does with it also tells how long the tensor has to stay where it is.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from typing import Any

from teraio_lightning.memory.names import Holder


def _comparing(compare: Callable[[Any, Any], bool]) -> Callable[[Address, Any], bool]:
    def method(self: Address, other: Any) -> bool:
        if not isinstance(other, Address):
            # A set or a dict hashes first. Its key may be a plain integer, from before offloading began.
            is_key = self.holder.use.hashed and type(other) is int and other == self.name
            return compare(self.name if is_key else int(self), other)
        self.holder.use.compared = other.holder.use.compared = True
        if self.holder.name.moves and other.holder.name.moves:
            return compare(self.name, other.name)
        return compare(int(self), int(other))  # one may be a view of the other's memory, through NumPy

    return method


def _computing(
    compute: Callable[[Any, Any], Any], *, reflected: bool = False
) -> Callable[[Address, Any], Any]:
    def method(self: Address, other: Any) -> Any:
        other = int(other) if isinstance(other, Address) else other
        return self.derive(compute(other, int(self)) if reflected else compute(int(self), other))

    return method


class Address(int):
    """An address, with the name of the byte that is there."""

    name: int
    holder: Holder

    def __new__(cls, value: int, name: int, holder: Holder) -> Address:
        address = super().__new__(cls, value)
        address.name, address.holder = name, holder
        return address

    __eq__, __ne__ = _comparing(operator.eq), _comparing(operator.ne)
    __lt__, __le__ = _comparing(operator.lt), _comparing(operator.le)
    __gt__, __ge__ = _comparing(operator.gt), _comparing(operator.ge)
    __add__, __radd__ = _computing(operator.add), _computing(operator.add, reflected=True)
    __and__, __rand__ = _computing(operator.and_), _computing(operator.and_, reflected=True)  # to align it
    __or__, __ror__ = _computing(operator.or_), _computing(operator.or_, reflected=True)

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, Address):
            return self.derive(int(self) - other)
        return self.name - other.name if self.holder.name is other.holder.name else int(self) - int(other)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy calls this for arithmetic that has its own scalar or array on the left."""
        plain = (int(value) if isinstance(value, Address) else value for value in inputs)
        return self.derive(getattr(ufunc, method)(*plain, **options))

    def derive(self, result: Any) -> Any:
        """Has a result that was computed from this address keep the tensor in place, as the address does."""
        if isinstance(result, Integral):
            offset = int(result) - int(self)
            is_address = abs(offset) < int(self) // 2  # and not a remainder, or a few bits of it
            return Address(int(result), self.name + offset, self.holder) if is_address else result
        with suppress(TypeError):  # an array or a tensor of addresses can be referred to weakly
            weakref.finalize(result, id, self.holder).atexit = False
        return result

    def __hash__(self) -> int:
        self.holder.use.hashed = True
        return hash(self.name)

    def __repr__(self) -> str:
        """Text is used as a key too, so it shows the name."""
        self.holder.use.compared = True
        return repr(self.name)

    def __format__(self, specification: str) -> str:
        return format(int(repr(self)), specification)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self.name,)

    def __deepcopy__(self, _: Any) -> Address:
        return self
