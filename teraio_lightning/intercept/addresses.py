"""What `data_ptr()` returns for a tensor that may move.

Callers use an address in two ways: as a pointer for a kernel, and as a name for the tensor, to find tied
weights or to count them. Offloading gives one tensor many addresses, and one address to many tensors. So the
integer's value is the present address, while its hash, order and equality are those of a name that is never
reused. What the caller does with it also tells how long the tensor has to stay where it is.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any


class Use:
    """What has been done with the addresses from one call of `data_ptr`."""

    hashed = False  # it is a key, and so only a name
    compared = False


class Holder:
    """Lives as long as those addresses do. An `int` itself cannot be referred to weakly."""

    def __init__(self, storage: int) -> None:
        self.storage, self.use = storage, Use()  # the former is the name of the storage's first byte


def _comparing(compare: Callable[[Any, Any], bool]) -> Callable[[Address, Any], bool]:
    def method(self: Address, other: Any) -> bool:
        if isinstance(other, Address):
            self.holder.use.compared = other.holder.use.compared = True
            return compare(self.name, other.name)
        return compare(int(self), other)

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

    def __hash__(self) -> int:
        self.holder.use.hashed = True
        return hash(self.name)

    def __add__(self, offset: Any) -> Any:
        return (
            Address(int(self) + offset, self.name + offset, self.holder)
            if type(offset) is int
            else int(self) + offset
        )

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, Address) and self.holder.storage == other.holder.storage:
            return self.name - other.name
        return self + -other if type(other) is int else int(self) - other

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
